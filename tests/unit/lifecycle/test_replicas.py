import asyncio
from asyncio import sleep
from contextlib import suppress
from unittest import mock

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded
from sandkeeper_server.lifecycle.requests.forking import ForkRequest
from sandkeeper_server.lifecycle.requests.views import NewSandbox, SandboxUpdate
from sandkeeper_server.spec import SandboxSpec
from sandkeeper_server.store.records import State
from tests.harness.fake_provider import FakeGuest, Slow
from tests.harness.refusals import refused
from tests.harness.simulation import TENANT, simulated


@simulated(shared=True)
async def test_any_replica_serves_a_sandbox_that_is_not_bound_to_a_host(world):
    await world.start_server("b")
    await world.create(provider="cloud")
    assert await world.write("1", at="b") == ["1"]
    await world.call("stop", at="b")
    world.cloud.always["start"] = Slow(5)
    await asyncio.gather(world.write("2", at="a", within=6), world.write("2", at="b", within=6))
    assert world.cloud.calls["start"] == 2
    await sleep(1)
    world.cloud.always["destroy"] = Slow(20)
    await world.call("destroy", at="a", within=1)
    with refused("SANDBOX_NOT_FOUND"):
        await world.write(at="b")
    assert world.events()[2:] == ["stopped requested", "started woken", "destroyed requested"]


@simulated(shared=True)
async def test_another_host_says_where_a_sandbox_is(world):
    await world.start_server("b")
    await world.create()
    await world.call("snapshots.create", snapshot_id="snap")
    assert (await world.call("inspector.get", at="b")).state is State.RUNNING
    for method in (
        "stop",
        "start",
        "destroy",
        "logs.get",
        "inspector.usage",
        "inspector.check_health",
        "snapshots.create",
    ):
        with refused("SANDBOX_ELSEWHERE") as caught:
            await world.call(method, at="b")
        assert caught.value.metadata == {"address": "a:50051"}
    await world.kill_server("a")
    await sleep(30)
    with refused("SANDBOX_ELSEWHERE"):
        await world.write()
    with refused("SANDBOX_ELSEWHERE"):
        await world.create("fork", snapshot_id="snap")
    assert len(world.events()) == 3


@simulated(shared=True)
async def test_a_sandbox_on_a_host_that_is_down_can_be_destroyed(world):
    await world.create()
    await world.kill_server("a")
    await world.start_server("b")
    await sleep(16)
    assert await world.call("destroy") is True
    await world.start_server("a")
    await sleep(70)
    assert world.local.empty


@pytest.mark.parametrize("dies", [False, True])
@simulated(shared=True)
async def test_each_timer_and_transition_is_handled_once_whoever_lives(world, dies):
    await world.start_server("b")
    await world.start_server("c")
    await world.create("idle", provider="cloud", idle_timeout=50)
    await world.create("expiring", provider="cloud", ttl=50)
    await world.create("destroyed", provider="cloud")
    world.cloud.once["destroy"].append(Slow(10))
    await world.call("destroy", name="destroyed", within=0.1)
    world.cloud.once["start"].append(Slow(10))
    await world.create("starting", provider="cloud", no_wait=True)
    if dies:
        await world.kill_server("a")
    await sleep(100)
    assert world.events("idle")[2:] == ["stopped idle"]
    assert world.events("expiring")[2:] == ["destroyed expired"]
    assert world.events("starting") == ["created requested", "started requested"]
    assert world.cloud.running == [world.instance("starting")]
    assert len(world.cloud.instances) == 4


@simulated(shared=True)
async def test_secrets_updated_at_one_replica_hold_at_all(world):
    await world.start_server("b")
    await world.create(provider="cloud", secret_env={"KEY": "old"}, idle_timeout=20)
    await world.call("update", SandboxUpdate(secret_env={"KEY": "new"}), at="b")
    assert world.instance().config.secret_env == {"KEY": "new"}
    world.instance().cut_links()
    await world.write(at="a")
    await sleep(30)
    assert world.instance().config.secret_env == {"KEY": "new"}
    assert world.events()[2:] == ["stopped idle"]


@simulated(shared=True)
async def test_replicas_do_without_notifications(world):
    await world.start_server("b")
    world.database.notifications.deliver = lambda notifications: None
    world.cloud.always["start"] = Slow(10)
    await world.create(provider="cloud", no_wait=True)
    assert await world.write("a", at="b", within=16) == ["a"]
    await world.call("stop", at="b")
    await sleep(100)
    assert world.events()[2:] == ["stopped requested"]


@simulated(shared=True, heartbeat_interval=0.5)
async def test_a_replica_that_has_not_heard_of_a_stop_does_not_reopen_the_guest(world):
    await world.start_server("b")
    await world.create(provider="cloud")
    world.database.notifications.deliver = lambda notifications: None
    world.cloud.always["stop"] = Slow(3)
    stopping = asyncio.create_task(world.call("stop", at="b"))
    await sleep(2)
    await world.write("after the files were saved", at="a")
    await stopping
    assert await world.write("later", at="a") == ["after the files were saved", "later"]


@simulated(shared=True, heartbeat_interval=0.5)
async def test_an_owner_does_not_reopen_a_guest_whose_last_events_a_replica_has_collected(world):
    replica = await world.start_server("b")
    await world.create(provider="cloud")
    await sleep(1)
    outbox = replica._timers._last_notices._outbox
    collect = outbox.collect

    async def collect_and_stall(*arguments):
        await collect(*arguments)
        await sleep(3)

    outbox.collect = collect_and_stall
    destroying = asyncio.create_task(world.call("destroy", at="b"))
    await sleep(2)
    with refused("SANDBOX_NOT_FOUND"):
        await world.write("work whose event nobody would collect", at="a")
    await destroying
    assert world.events()[2:] == ["destroyed requested"]


@simulated(shared=True)
async def test_a_guest_takes_work_again_if_the_replica_that_was_destroying_it_dies(world):
    await world.start_server("b")
    await world.create(provider="cloud")
    await sleep(1)
    destroying = asyncio.ensure_future(world.call("destroy", at="b"))
    while not world.instance().draining:  # noqa: ASYNC110
        await sleep(0.0001)
    await world.kill_server("b")
    await asyncio.gather(destroying, return_exceptions=True)
    assert await world.write("later", at="a", within=90) == ["later"]


@simulated(shared=True, heartbeat_interval=0.5)
async def test_an_owner_that_is_cut_off_does_not_reopen_a_guest_that_another_is_stopping(world):
    await world.start_server("b")
    await world.create(provider="cloud")
    world.routes["a"].cut = True
    world.cloud.always["stop"] = Slow(3)
    stopping = asyncio.create_task(world.call("stop", at="b"))
    await sleep(2)
    with refused("STORE_UNAVAILABLE"):
        await world.write("after the files were saved", at="a")
    await stopping


@simulated(shared=True)
async def test_a_sandbox_that_falls_idle_while_the_store_is_down_still_takes_work(world):
    await world.create(provider="cloud", idle_timeout=20)
    world.routes["a"].cut = True
    await sleep(100)
    assert await world.write("late") == ["late"]


@simulated(shared=True)
async def test_a_slow_undrain_does_not_undo_the_drain_of_a_later_destroy(world):
    await world.start_server("b")
    await world.create(provider="cloud")
    instance, undrain, sent = world.instance(), FakeGuest.undrain, asyncio.Event()

    async def slowly(guest, *arguments, **options):
        sent.set()
        await sleep(1)
        await undrain(guest, *arguments, **options)

    with mock.patch.object(FakeGuest, "undrain", slowly):
        instance.draining = True
        await sent.wait()
        world.cloud.always["destroy"] = Slow(5)
        with mock.patch.object(world.database.notifications, "deliver"):
            await world.call("destroy", at="b", within=2)
    assert instance.draining


@simulated(shared=True)
async def test_an_owner_that_is_cut_off_does_not_bring_back_old_secrets(world):
    await world.start_server("b")
    await world.create(provider="cloud", secret_env={"KEY": "old"})
    world.routes["a"].cut = True
    await world.call("update", SandboxUpdate(secret_env={"KEY": "new"}), at="b")
    world.instance().links[0].abort("cut")
    await sleep(60)
    world.routes["a"].cut = False
    await sleep(60)
    assert world.instance().config.secret_env == {"KEY": "new"}
    assert await world.write("back", at="a") == ["back"]


@pytest.mark.parametrize("dies", [False, True])
@simulated(shared=True)
async def test_after_an_outage_of_the_store_each_replica_has_time_to_return(world, dies):
    await world.start_server("b")
    await world.create(provider="cloud")
    owner = world.record().owner
    world.routes["a"].cut = world.routes["b"].cut = True
    await sleep(60)
    world.routes["b"].cut = False
    await sleep(8)
    world.routes["a"].cut = dies
    await sleep(30)
    assert (world.record().owner != owner) == dies


@pytest.mark.parametrize("retry_after", [0, 0.5, 1.5, 2.5, 3.5])
@pytest.mark.parametrize("within", [3, 5, 7, 9, 11])
@pytest.mark.parametrize("call", ["create", "create without waiting", "fork"])
@simulated(shared=True)
async def test_a_slow_replica_never_undoes_what_another_has_answered(world, call, within, retry_after):
    """Each of its commits takes two seconds, so some deadline passes during the one that clears the claim."""

    async def ask(server, within, **options):
        manager, deadline = world.servers[server], Deadline.after(within)
        if call == "fork":
            return await manager.fork(ForkRequest(TENANT, "box", "key", 2, {}), deadline, max_labels=1)
        new = NewSandbox(sandbox_id="new", spec=SandboxSpec(provider="cloud"))
        return [await manager.create(TENANT, new, deadline, **options)]

    await world.start_server("b")
    await world.create(provider="cloud")
    world.routes["a"].write_delay = 2
    with suppress(DeadlineExceeded):
        await ask("a", within)
    await sleep(retry_after)

    answer = await ask("b", 100, no_wait=call == "create without waiting")

    await sleep(60)
    assert {view.uid for view in answer} <= {row.uid for row in world.rows("sandboxes")}
