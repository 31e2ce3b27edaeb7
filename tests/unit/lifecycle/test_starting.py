import asyncio
from asyncio import sleep

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.spec import HealthCheck
from sandkeeper_server.store.records import State
from tests.harness.fake_provider import FLAKY, NEVER, Failing, Late, Slow
from tests.harness.refusals import refused
from tests.harness.simulation import EPOCH, simulated


@pytest.mark.parametrize(
    ("call", "phase"), [("prepare", "image"), ("start", "create"), ("connect", "connect")]
)
@simulated
async def test_a_caller_is_answered_by_its_deadline_with_the_phase(world, call, phase):
    world.cloud.always[call] = NEVER
    began = world.clock.now()
    with refused("DEADLINE_EXCEEDED") as caught:
        await world.create(image="debian", within=2)
    assert caught.value.metadata == {"phase": phase}
    assert world.clock.now() - began == pytest.approx(2)


@simulated
async def test_a_command_whose_caller_left_during_the_wake_never_runs(world):
    await world.create()
    await world.call("stop")
    world.local.always["start"] = Slow(10)
    with refused("DEADLINE_EXCEEDED", "phase 'create'"):
        await world.write("late", within=1)
    await sleep(20)
    assert world.events()[-1] == "started woken"
    assert await world.write("next") == ["next"]


@simulated
async def test_the_watchdog_fails_a_start_with_the_health_detail_and_the_log(world):
    world.local.healthy_at_start = False
    await world.create(no_wait=True, health_check=HealthCheck(tcp_port=1))
    await sleep(1)
    world.instance().print("cannot bind \x1b[2J")
    with refused("START_FAILED", r"(?s)within 120 s, in phase 'health'.*said: refused.*cannot bind \\x1b"):
        await world.call("start")
    assert world.clock.now() - EPOCH == pytest.approx(120, abs=0.1)
    await sleep(1)
    assert world.events()[-1] == "failed start_timeout"
    assert not world.local.running
    assert (await world.call("logs.get"))[0].entry.line == "cannot bind \x1b[2J"


@simulated
async def test_an_image_has_a_budget_of_its_own_and_its_progress_is_in_the_log(world):
    world.cloud.always["prepare"] = Slow(800)
    await world.create(image="debian", no_wait=True)
    await sleep(1)
    assert [line.entry.line for line in await world.call("logs.get")] == ["pulling debian"]
    await world.call("start")
    world.instance().print("hello")
    assert [line.entry.line for line in await world.call("logs.get")] == ["pulling debian", "pulled", "hello"]


@simulated
async def test_an_instance_that_dies_while_it_boots_is_explained_by_its_boot_output(world):
    world.local.always["connect"] = Slow(2)
    await world.create(no_wait=True)
    await sleep(1)
    world.instance().die()
    with refused("START_FAILED", "(?s)ended before it was ready.*boot says hello"):
        await world.call("start")


@pytest.mark.parametrize("reason", [Reason.PROVIDER_UNAVAILABLE, Reason.CAPACITY])
@simulated
async def test_transient_errors_are_retried_and_never_open_the_breaker(world, reason):
    world.local.once["start"].extend([Failing(reason)] * 5)
    await world.create()
    assert len(world.local.instances) == 1
    await world.call("stop")

    world.local.always["start"] = Failing(reason)
    for _ in range(4):
        with refused(reason.name):
            await world.call("start")
    assert world.record().breaker.failures == 0


@simulated
async def test_a_caller_who_waits_on_a_full_provider_is_told_that_it_is_full(world):
    world.local.always["start"] = Failing(Reason.CAPACITY)
    with refused("CAPACITY") as caught:
        await world.create(within=2)
    assert caught.value.retry_after
    world.local.always["start"] = FLAKY
    with refused("DEADLINE_EXCEEDED") as caught:
        await world.create("other", within=2)
    assert "the last attempt failed: start failed" in caught.value.message


@simulated
async def test_three_failures_open_the_breaker_for_five_minutes(world):
    await world.create()
    await world.call("stop")
    world.local.always["start"] = Failing()
    for _ in range(3):
        with refused("PROVIDER_FAILED"):
            await world.write()
    world.local.always.clear()
    await sleep(100)
    with refused("CIRCUIT_OPEN") as caught:
        await world.write(within=0.1)
    assert caught.value.retry_after == pytest.approx(200, abs=0.1)
    assert (await world.manager.inspector.counts(Deadline.after(1))).open_breakers == 1
    await sleep(caught.value.retry_after)
    assert await world.write("a") == ["a"]
    assert (await world.manager.inspector.counts(Deadline.after(1))).open_breakers == 0


@simulated
async def test_an_instance_that_appears_after_its_start_has_failed_is_ended(world):
    world.local.once["start"].append(Late(200))
    with refused("START_FAILED", "phase 'create'"):
        await world.create()
    await sleep(100)
    assert len(world.local.instances) == 1
    assert not world.local.running


@simulated
async def test_a_start_waits_until_the_failed_instance_before_it_has_ended(world):
    world.local.healthy_at_start = False
    world.local.always["stop"] = FLAKY
    with refused("START_FAILED"):
        await world.create()
    world.local.healthy_at_start = True
    await world.call("start", no_wait=True)
    await sleep(60)
    assert len(world.local.instances) == 1
    world.local.always.clear()
    await world.call("start")
    assert world.local.running == [world.instance()]


@pytest.mark.parametrize(
    ("method", "last"), [("stop", "stopped requested"), ("destroy", "destroyed requested")]
)
@simulated
async def test_a_stop_or_destroy_overtakes_a_start(world, method, last):
    world.local.once["start"].append(Late(10))
    creating = asyncio.create_task(world.create())
    await sleep(1)
    await asyncio.gather(world.call(method, within=1), world.call(method, within=1))
    with refused("INTERRUPTED"):
        await creating
    await sleep(30)
    assert world.events() == ["created requested", last]
    assert not world.local.running


@simulated
async def test_a_fault_in_a_provider_fails_the_start(world):
    world.local.start = None
    with refused("INTERNAL"):
        await world.create()
    assert world.record().state is State.FAILED
