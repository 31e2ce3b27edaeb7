import asyncio
from asyncio import sleep

import pytest

from sandkeeper_server.lifecycle.requests.views import SandboxUpdate
from sandkeeper_server.store.records import State
from tests.harness.fake_provider import Failing
from tests.harness.refusals import refused
from tests.harness.simulation import simulated


@simulated
async def test_an_idle_sandbox_stops_and_the_next_command_wakes_it(world):
    await world.create()
    await sleep(500)
    await world.write("a")
    used = world.clock.now()
    for _ in range(5):
        await sleep(119.9)
        await world.call("inspector.check_health")
        assert (await world.call("inspector.get")).state is State.RUNNING
    await sleep(1)
    view = await world.call("inspector.get")
    assert (view.state, view.state_reason, world.local.running) == (State.STOPPED, "idle", [])
    assert view.last_activity_time == pytest.approx(used, abs=0.01)
    assert await world.write("b") == ["a", "b"]
    assert world.events()[2:] == ["stopped idle", "started woken"]


@pytest.mark.parametrize("provider", ["local", "cloud"])
@pytest.mark.parametrize("milliseconds", range(-2, 16))
@simulated
async def test_a_command_that_races_an_idle_stop_runs_exactly_once(world, provider, milliseconds):
    await world.create(provider=provider, idle_timeout=10)
    await sleep(10 + milliseconds / 1000)
    await world.write("a")
    assert await world.write("b") == ["a", "b"]


@simulated
async def test_a_running_command_keeps_a_sandbox_awake(world):
    await world.create()
    world.instance().holds = 1
    await sleep(5000)
    assert world.record().state is State.RUNNING


@simulated
async def test_a_follower_earns_one_extension_and_a_warning(world):
    await world.create(idle_action="destroy")
    world.instance().followers = 1
    await sleep(899)
    assert world.events()[2:] == ["idle_warning idle"]
    await sleep(2)
    assert world.events()[3:] == ["destroyed idle"]


@simulated
async def test_a_shorter_idle_timeout_holds_at_once(world):
    await world.create(idle_timeout=0)
    await sleep(1001)
    await world.call("update", SandboxUpdate(idle_timeout=60))
    await sleep(1)
    assert world.record().state is State.STOPPED


@simulated
async def test_idle_sandboxes_cost_no_transactions(world):
    await asyncio.gather(*(world.create(f"box{n}", idle_timeout=0) for n in range(20)))
    await sleep(70)
    before, writes = world.database.transactions, world.database.writes
    await sleep(600)
    assert world.database.writes == writes
    assert world.database.transactions - before <= 4 * 10


@simulated
async def test_a_failing_health_check_is_unhealthy_until_it_passes(world):
    await world.create()
    await sleep(1)
    world.instance().set_health(False)
    await sleep(0.1)
    view = await world.call("inspector.get")
    assert (view.state, view.healthy, view.state_message) == (State.UNHEALTHY, False, "refused")
    await sleep(100)
    assert await world.write("still reachable")
    world.instance().set_health(True)
    await sleep(0.1)
    assert world.events()[2:] == ["unhealthy health_check_failed", "recovered"]


@simulated
async def test_a_lost_heartbeat_is_unhealthy_and_then_restarts_by_policy(world):
    await world.create(restart_policy="on_failure")
    await sleep(0.1)
    world.instance().frozen = True
    await sleep(89.8)
    assert world.record().state is State.RUNNING
    await sleep(10)
    assert world.record().state is State.UNHEALTHY
    assert not (await world.call("inspector.check_health")).healthy
    await sleep(60)
    assert world.events()[2:] == ["unhealthy heartbeat_lost", "stopped heartbeat_lost", "started restarted"]
    assert world.record().restart_count == 1


@simulated
async def test_a_heartbeat_that_returns_is_a_recovery(world):
    await world.create()
    world.instance().frozen = True
    await sleep(200)
    world.instance().frozen = False
    await sleep(60)
    assert world.events()[2:] == ["unhealthy heartbeat_lost", "recovered"]


@simulated
async def test_a_closed_link_is_not_a_death(world):
    await world.create()
    await sleep(1)
    world.local.once["get_info"].append(Failing())
    world.instance().cut_links()
    assert await world.write("a") == ["a"]
    await sleep(100)
    assert world.events() == ["created requested", "started requested"]
    assert len(world.instance().links) == 1


@simulated
async def test_a_caller_who_cannot_reach_a_running_sandbox_is_told_why(world):
    await world.create()
    world.local.always["connect"] = Failing()
    world.instance().cut_links()
    with refused("DEADLINE_EXCEEDED", "phase 'connect'") as caught:
        await world.write(within=5)
    assert "connect failed" in caught.value.message


@pytest.mark.parametrize(("out_of_memory", "reason"), [(False, "crashed"), (True, "out_of_memory")])
@simulated
async def test_a_dead_instance_is_stopped_with_its_files(world, out_of_memory, reason):
    await world.create()
    await world.write("a")
    world.instance().out_of_memory = out_of_memory
    world.instance().die()
    assert await world.write("b", within=1) == ["a", "b"]
    assert world.events()[2:] == [f"stopped {reason}", "started woken"]
    assert world.journal()[2].data["message"].endswith("its last output was: boot says hello")


@simulated
async def test_an_instance_killed_for_its_disk_use_is_not_restarted_but_can_be_woken(world):
    await world.create(restart_policy="always")
    world.instance().out_of_disk = True
    world.instance().die()
    await sleep(100)
    assert world.events()[2:] == ["stopped out_of_disk"]
    assert await world.write("a") == ["a"]


@pytest.mark.parametrize(
    ("policy", "code", "expected"),
    [
        ("never", 1, ["stopped crashed"]),
        ("on_failure", 0, ["stopped exited"]),
        ("on_failure", 1, ["stopped crashed", "started restarted"]),
        ("always", 0, ["stopped exited", "started restarted"]),
    ],
)
@simulated
async def test_the_main_command_is_restarted_by_policy(world, policy, code, expected):
    await world.create(restart_policy=policy)
    world.instance().exit_main(code)
    await sleep(10)
    assert world.events()[2:] == expected
    assert world.record().last_exit["exit_code"] == world.journal()[2].data["result"]["exit_code"] == code


async def seconds_until_restart(world, code):
    world.instance().exit_main(code)
    await sleep(0.1)
    pause = world.record().restart_time - world.clock.now()
    await sleep(pause + 0.1)
    if world.record().state is State.STOPPED:
        await sleep(world.record().restart_time - world.clock.now() + 0.1)
    stopped, started = world.journal()[-2:]
    assert started.reason == "restarted"
    return round(started.time - stopped.time)


@simulated
async def test_restarts_back_off_until_a_healthy_run(world):
    await world.create(restart_policy="always")
    assert [await seconds_until_restart(world, 0) for _ in range(7)] == [1, 2, 4, 8, 16, 30, 30]
    await sleep(60)
    assert await seconds_until_restart(world, 0) == 1


@simulated
async def test_early_crashes_open_the_breaker_although_each_start_succeeded(world):
    await world.create(restart_policy="always")
    assert [await seconds_until_restart(world, 1) for _ in range(3)] == [1, 2, 300]


@simulated
async def test_a_failed_restart_is_tried_again_and_a_stop_ends_the_restarts(world):
    await world.create(restart_policy="always")
    world.local.once["start"].append(Failing())
    world.instance().exit_main(0)
    await sleep(10)
    assert world.events()[2:] == ["stopped exited", "failed start_failed", "started restarted"]
    world.instance().exit_main(0)
    await sleep(0.5)
    await world.call("stop")
    await sleep(100)
    assert world.record().state is State.STOPPED


@simulated(max_running_sandboxes=1)
async def test_a_restart_waits_for_room(world):
    await world.create(restart_policy="always")
    world.instance().exit_main(0)
    await sleep(0.5)
    await world.create("other")
    await sleep(20)
    await world.call("destroy", name="other")
    await sleep(6)
    assert world.record().state is State.RUNNING


@simulated
async def test_the_idle_action_also_destroys_a_sandbox_that_went_down_unasked(world):
    world.local.once["start"].append(Failing())
    names = ("failed", "crashed", "woken", "spared", "stopped")
    for name in names:
        await world.create(name, idle_action="destroy", idle_timeout=100, no_wait=True)
    await sleep(1)
    for name in ("crashed", "woken", "spared"):
        world.instance(name).die()
    await world.call("stop", name="stopped")
    await sleep(90)
    await world.write(name="woken")
    await world.call("update", SandboxUpdate(idle_timeout=0), name="spared")
    assert all(map(world.record, names))
    await world.restart_server()
    await sleep(20)
    assert [name for name in names if world.record(name)] == ["woken", "spared", "stopped"]
    assert world.events("failed")[-1] == world.events("crashed")[-1] == "destroyed idle"
