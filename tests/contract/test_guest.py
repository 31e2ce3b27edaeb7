"""What the lifecycle relies on in a guest. The real one, the released one and the fake must all pass."""

import asyncio
import inspect
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sandkeeper_guest.protocol.limits import GENERATION_SHIFT
from sandkeeper_guest.protocol.supervision import Health, MainExit
from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded
from sandkeeper_server.link.commands import CommandRequest, Commands, Sessions
from sandkeeper_server.link.guest import Guest, GuestConfig
from sandkeeper_server.link.replies import GuestDraining, LinkLost, parse
from sandkeeper_server.spec import HealthCheck, SandboxSpec
from tests.harness.bare_guest import BareGuest
from tests.harness.fake_provider import FakeGuest, FakeInstance, FakeProvider
from tests.harness.refusals import refused
from tests.harness.waiting import PATIENCE

# The test steers a real sandbox through files: `sick` fails its health check, and `orders` is run by its
# main command.
SPEC = SandboxSpec(
    main_command=("bash", "-c", "until [ -e orders ]; do sleep 0.01; done; . ./orders; sleep infinity"),
    health_check=HealthCheck(command=("test", "!", "-e", "sick"), interval=0.02, failure_threshold=1),
)
CONFIG = GuestConfig(sandbox_uid="uid", instance_id="instance", generation=3, spec=SPEC)


def soon():
    return Deadline.after(PATIENCE)


class RealSandbox:
    def __init__(self, bare):
        self._bare = bare
        self.connect = bare.connect

    def set_health(self, healthy):
        sick = self._bare.workspace / "sick"
        sick.unlink() if healthy else sick.touch()

    def begin_unhealthy(self):
        self.set_health(False)

    def print(self, *lines):
        self._order("; ".join(f"echo {line}" for line in lines))

    def exit_main(self, code):
        self._order(f"exit {code}")

    async def work(self, guest):
        await Commands(guest.link, soon()).execute(CommandRequest(command_id="work", argv=("true",)))

    async def begin_long_work(self, guest):
        await Commands(guest.link, soon()).start(CommandRequest(command_id="long", argv=("sleep", "999")))

    async def create_session(self, guest, name):
        await Sessions(guest.link, soon()).create(name, "", {}, "")

    async def die(self):
        await self._bare.kill()

    def _order(self, script):
        draft = self._bare.workspace / "draft"
        draft.write_text(script)
        draft.rename(self._bare.workspace / "orders")


class FakeSandbox:
    def __init__(self):
        self._instance = it = FakeInstance(FakeProvider(Clock()), SimpleNamespace(instance_id="instance"), [])
        self.set_health, self.print, self.exit_main = it.set_health, it.print, it.exit_main

    async def connect(self):
        return FakeGuest(self._instance)

    def begin_unhealthy(self):
        self._instance.healthy = False

    async def work(self, guest):
        await guest.write("work")

    async def begin_long_work(self, guest):
        self._instance.holds += 1

    async def create_session(self, guest, name):
        self._instance.notify("session_created", session_id=name)

    async def die(self):
        self._instance.die()


@pytest.fixture(params=["real", "released", "fake"])
async def sandbox(request, tmp_path):
    if request.param == "fake":
        yield FakeSandbox()
        return
    bare = BareGuest(tmp_path, release=1 if request.param == "released" else None)
    try:
        await bare.start(configure=False)
        yield RealSandbox(bare)
    finally:
        await bare.kill()


@pytest.fixture
async def guest(sandbox):
    guest = await sandbox.connect()
    await guest.configure(CONFIG, soon())
    assert (await guest.wait_ready(soon())).health.healthy
    return guest


async def first(count, batches):
    found = []
    async with aclosing(batches), asyncio.timeout(PATIENCE):
        while len(found) < count:
            found += await anext(batches)
    return found


def test_the_fake_takes_no_call_that_the_real_guest_would_not():
    for name, fake in inspect.getmembers(FakeGuest, inspect.isfunction):
        if not name.startswith("_") and name not in ("write", "abort"):
            real = inspect.signature(getattr(Guest, name)).parameters
            for parameter in inspect.signature(fake).parameters.values():
                assert parameter == real[parameter.name].replace(annotation=parameter.empty), name


async def test_it_refuses_calls_until_it_is_configured_and_then_belongs_to_one_instance(sandbox):
    guest = await sandbox.connect()
    with pytest.raises(GuestDraining):
        await guest.status(soon())
    for _ in range(2):
        assert not (await guest.configure(CONFIG, soon())).draining
    with refused("INSTANCE_CHANGED"):
        await guest.configure(replace(CONFIG, instance_id="another"), soon())


async def test_waiting_for_health_ends_with_the_deadline_or_a_shutdown(sandbox):
    sandbox.begin_unhealthy()
    guest = await sandbox.connect()
    await guest.configure(CONFIG, soon())
    with pytest.raises(DeadlineExceeded, match="health"):
        await guest.wait_ready(Deadline.after(0.05))
    await guest.shutdown(0, soon())
    with pytest.raises(GuestDraining):
        await guest.wait_ready(soon())


async def test_a_change_of_health_is_announced(sandbox, guest):
    after = 0
    for healthy in (False, True):
        sandbox.set_health(healthy)
        (notice,) = await first(1, guest.follow_outbox(after))
        after = notice.position
        assert (notice.kind, parse(Health, notice.data).healthy) == ("health_changed", healthy)
        assert (await guest.status(soon())).health.healthy is healthy
        assert (await guest.check_health(soon())).healthy is healthy


async def test_the_end_of_the_main_command_is_announced_and_is_unhealthy(sandbox, guest):
    sandbox.exit_main(3)
    (notice,) = await first(1, guest.follow_outbox(0))
    assert (notice.kind, parse(MainExit, notice.data).exit_code) == ("main_exited", 3)
    status = await guest.status(soon())
    assert (status.main_exit.exit_code, status.health.healthy) == (3, False)
    with refused("START_FAILED") as caught:
        await guest.wait_ready(soon())
    assert caught.value.metadata == {"exit_code": "3"}


async def test_a_drained_guest_refuses_work_until_it_is_undrained(sandbox, guest):
    assert not (await guest.drain(3600, soon())).draining
    assert (await guest.drain(0, soon())).draining
    with pytest.raises(GuestDraining):
        await sandbox.work(guest)
    await guest.undrain(soon())
    await sandbox.work(guest)


async def test_a_guest_at_work_is_not_idle(sandbox, guest):
    await sandbox.begin_long_work(guest)
    status = await guest.drain(0, soon())
    assert (status.idle_seconds, status.draining) == (0, False)
    assert (await guest.drain(None, soon())).draining


async def test_a_shutdown_refuses_work_and_leaves_the_outbox_readable(sandbox, guest):
    await sandbox.create_session(guest, "s")
    status = await guest.shutdown(0, soon())
    assert (status.draining, status.main_exit) == (True, None)
    with pytest.raises(GuestDraining):
        await sandbox.work(guest)
    assert [notice.kind for notice in await guest.read_outbox(0, soon())] == ["session_created"]


async def test_notices_stay_until_they_are_acknowledged(sandbox, guest):
    for name in "ab":
        await sandbox.create_session(guest, name)
    a, b = await guest.read_outbox(0, soon())
    assert (a.data, a.instance_id, a.position >> GENERATION_SHIFT) == ({"session_id": "a"}, "instance", 3)
    assert await guest.read_outbox(a.position, soon()) == [b]
    assert await guest.read_outbox(0, soon()) == [a, b]
    await guest.acknowledge(a.position, soon())
    assert await guest.read_outbox(0, soon()) == [b]


async def test_the_log_is_read_by_tail_or_followed_from_a_position(sandbox, guest):
    sandbox.print("a", "b", "c")
    a, b, c = await first(3, guest.follow_log(soon()))
    assert [(entry.source, entry.line) for entry in (a, b, c)] == [("main", line) for line in "abc"]
    assert await guest.read_log(soon(), tail=2) == [b, c]
    assert await guest.read_log(soon(), tail=0) == []
    rest = guest.follow_log(soon(), after=a.position, follow=False)
    assert [entry async for batch in rest for entry in batch] == [b, c]


async def test_closing_one_link_leaves_the_others_and_a_death_ends_all(sandbox, guest):
    other = await sandbox.connect()
    await guest.close()
    with pytest.raises(LinkLost):
        await guest.status(soon())
    assert not (await other.status(soon())).draining
    await sandbox.die()
    with pytest.raises(LinkLost):
        await other.status(soon())
    assert (guest.closed, other.closed) == (True, True)


async def test_an_undrain_does_not_undo_a_drain_that_its_sender_has_not_seen(request, sandbox, guest):
    seen = await guest.drain(None, soon())
    latest = await (await sandbox.connect()).drain(None, soon())
    await guest.undrain(soon(), seen=seen)
    is_released = request.node.callspec.params["sandbox"] == "released"
    assert (await guest.status(soon())).draining != is_released
    await guest.undrain(soon(), seen=latest)
    await sandbox.work(guest)
