import asyncio
from asyncio import sleep

import pytest

from tests.harness.fake_provider import NEVER, Failing, Late
from tests.harness.simulation import simulated

LOST = "events_lost unreachable"


async def crash_with_a_notice(world, **spec):
    await world.create(**spec)
    instance = world.instance()
    instance.notify("session_created", session_id="s")
    instance.die()
    return instance


@pytest.mark.parametrize("noticed", [False, True])
@simulated
async def test_a_crashed_sandboxs_notices_come_before_its_end(world, noticed):
    crashed = await crash_with_a_notice(world)
    await sleep(noticed)
    await world.call("destroy")
    assert world.events()[2:] == ["stopped crashed", "session.created", "destroyed requested"]
    assert world.journal()[3].data["instance_id"] == crashed.name.instance_id
    await sleep(1)
    assert world.local.empty
    assert not world.rows("cleanups")


@simulated
async def test_the_instance_that_collects_at_an_expiry_runs_nothing_and_gets_no_secrets(world):
    await crash_with_a_notice(world, ttl=60, main_command=("serve",), secret_env={"KEY": "hunter2"})
    await world.call("stop")
    await world.restart_server(downtime=100)
    await sleep(1)
    assert world.events()[-2:] == ["session.created", "destroyed expired"]
    config = list(world.local.instances.values())[-1].config
    assert (config.spec.main_command, config.secret_env, config.proxy) == ((), {}, False)


@simulated
async def test_a_sandbox_that_stopped_in_order_is_not_started_to_be_destroyed(world):
    await crash_with_a_notice(world)
    await sleep(1)
    await world.call("start")
    await world.call("stop")
    await world.call("destroy")
    assert world.local.calls["start"] == 2
    assert (world.events().count("session.created"), LOST in world.events()) == (1, False)


@pytest.mark.parametrize("fault", [NEVER, Failing(), Late(20)])
@simulated
async def test_a_collection_that_fails_is_reported_and_neither_delays_nor_leaks(world, fault):
    await crash_with_a_notice(world)
    await sleep(1)
    world.local.once["start"].append(fault)
    async with asyncio.timeout(4):
        await world.call("destroy", within=4)
    assert world.events()[-2:] == [LOST, "destroyed requested"]
    await sleep(200)
    assert world.local.empty
    assert not world.rows("cleanups")


@pytest.mark.parametrize("milliseconds", range(2, 16, 2))
@simulated
async def test_a_server_that_dies_while_it_collects_leaves_one_instance_and_one_event(world, milliseconds):
    await crash_with_a_notice(world)
    await sleep(1)
    destroying = asyncio.ensure_future(world.call("destroy"))
    await sleep(milliseconds / 1000)
    await world.restart_server()
    await asyncio.gather(destroying, return_exceptions=True)
    if world.record():
        await world.write()
    await sleep(1)
    assert len(world.local.running) == bool(world.record())
    assert world.events().count("session.created") == 1


@simulated
async def test_an_instance_that_takes_its_files_with_it_is_reported_once(world):
    await crash_with_a_notice(world, provider="cloud")
    await sleep(1)
    await world.call("destroy")
    assert world.events()[2:] == ["events_lost files_lost", "stopped crashed", "destroyed requested"]


@simulated
async def test_a_guest_that_hangs_is_killed_so_that_its_files_can_be_read(world):
    await world.create()
    world.instance().frozen = True
    world.instance().notify("session_created", session_id="s")
    await world.call("destroy")
    assert world.events()[2:] == ["stopped heartbeat_lost", "session.created", "destroyed requested"]


@simulated
async def test_a_guest_that_hangs_for_all_the_time_that_a_destroy_has_is_reported(world):
    await world.create()
    world.instance().frozen = True
    await world.call("destroy", within=4)
    assert world.events()[2:] == [LOST, "destroyed requested"]


@simulated
async def test_only_a_real_gap_in_the_notices_is_reported(world):
    await world.create()
    instance = world.instance()
    instance.notify("health_changed")
    await sleep(1)
    await world.restart_server()
    for name in "abc":
        instance.notify("session_created", session_id=name)
    del instance.outbox[1]
    await sleep(1)
    assert world.events()[2:] == ["session.created", "events_lost dropped", "session.created"]


@pytest.mark.parametrize("milliseconds", range(0, 30, 2))
@simulated
async def test_a_destroy_that_meets_the_end_of_a_start_reports_no_loss(world, milliseconds):
    creating = asyncio.ensure_future(world.create())
    await sleep(milliseconds / 1000)
    await world.call("destroy")
    await asyncio.gather(creating, return_exceptions=True)
    assert LOST not in world.events()


@simulated
async def test_notices_of_an_instance_that_starts_after_the_collection_are_not_lost_in_silence(world):
    await crash_with_a_notice(world)
    await sleep(1)
    last_notices = world.manager._timers._last_notices
    read_files = last_notices._read_files

    async def read_and_be_overtaken(*arguments):
        result = await read_files(*arguments)
        await world.write()
        world.instance().frozen = True
        world.instance().notify("session_created", session_id="late")
        return result

    last_notices._read_files = read_and_be_overtaken
    await world.call("destroy")
    assert world.events()[-2:] == [LOST, "destroyed requested"]


@pytest.mark.parametrize("relinks", [False, True])
@pytest.mark.parametrize("method", ["stop", "destroy"])
@simulated(shared=True)
async def test_a_moment_without_the_store_fails_no_save_and_loses_no_notice(world, method, relinks):
    for milliseconds in range(24):
        name = f"at-{milliseconds}"
        await world.create(name, provider="cloud")
        world.instance(name).notify("session_created", session_id="first")
        await sleep(0.01)
        world.instance(name).notify("session_created", session_id="last")
        if relinks:
            world.instance(name).cut_links()
        ending = asyncio.ensure_future(world.call(method, name=name))
        await sleep(milliseconds / 1000)
        world.routes["a"].cut = True
        await sleep(0.001)
        world.routes["a"].cut = False
        await asyncio.gather(ending, return_exceptions=True)
        await world.call(method, name=name)
        assert world.events(name)[2:-1] == ["session.created"] * 2


async def end_by_hasty_destroys(world, *deadlines):
    for seconds in deadlines:
        await asyncio.gather(world.call("destroy", within=seconds), return_exceptions=True)
    await sleep(60)
    return world.events()[2:]


@pytest.mark.parametrize("deadlines", [[0.005], [20 / 1000] * 3])
@simulated
async def test_a_short_deadline_costs_no_notice(world, deadlines):
    await crash_with_a_notice(world)
    await sleep(1)
    world.local.once["start"].append(Late(0.5))
    events = await end_by_hasty_destroys(world, *deadlines)
    assert events == ["stopped crashed", "session.created", "destroyed requested"]


@simulated
async def test_a_hasty_retry_does_not_cut_short_the_collection_before_it(world):
    await crash_with_a_notice(world)
    await sleep(1)
    world.local.once["start"].append(Late(5))
    first = asyncio.ensure_future(world.call("destroy", within=20))
    await sleep(1)
    assert await end_by_hasty_destroys(world, 1) == [
        "stopped crashed",
        "session.created",
        "destroyed requested",
    ]
    await first


@simulated
async def test_a_slow_store_costs_no_notice(world):
    await world.create()
    world.routes["a"].write_delay = 3
    world.instance().notify("session_created", session_id="first")
    await sleep(0.01)
    world.instance().notify("session_created", session_id="last")
    assert await end_by_hasty_destroys(world, 4) == ["session.created"] * 2 + ["destroyed requested"]


@pytest.mark.parametrize(("method", "last_event"), [("stop", "stopped"), ("destroy", "destroyed")])
@simulated
async def test_a_guest_whose_notices_never_end_cannot_keep_itself_alive(world, method, last_event):
    await world.create()
    instance = world.instance()

    async def one_more_just_before_the_deadline(after, deadline):
        async with deadline.phase("guest"):
            await sleep(deadline.remaining() - 0.01)
        instance.notify("health_changed")
        return instance.outbox[-1:]

    instance.links[0].read_outbox = one_more_just_before_the_deadline
    world.routes["a"].write_delay = 0.02
    await world.call(method, within=100)
    assert world.events()[-1] == f"{last_event} requested"


@simulated
async def test_a_store_that_stays_slow_fails_the_destroy_and_costs_no_notice(world):
    await world.create()
    world.routes["a"].write_delay = 25
    for name in "abc":
        world.instance().notify("session_created", session_id=name)
        await sleep(0.01)
    await end_by_hasty_destroys(world, 100)
    world.routes["a"].write_delay = 0
    assert await end_by_hasty_destroys(world, 100) == ["session.created"] * 3 + ["destroyed requested"]
