import asyncio
from asyncio import sleep
from contextlib import suppress

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle.requests.views import SandboxUpdate
from sandkeeper_server.providers.contract import Instance, StartRequest
from sandkeeper_server.spec import SandboxSpec
from sandkeeper_server.store.records import State
from tests.harness.fake_provider import Slow
from tests.harness.simulation import simulated


async def kill_during(world, call, seconds):
    task = asyncio.create_task(call)
    await sleep(seconds)
    await world.restart_server()
    with suppress(SandkeeperError):
        await task


@pytest.mark.parametrize("provider", ["local", "cloud"])
@pytest.mark.parametrize("milliseconds", range(2, 20))
@simulated
async def test_a_stop_and_a_start_finish_wherever_the_server_dies(world, provider, milliseconds):
    await world.create(provider=provider)
    await world.write("a")
    await kill_during(world, world.call("stop"), milliseconds / 1000)
    await sleep(20)
    assert (world.record().state, world.providers[provider].running) == (State.STOPPED, [])
    await kill_during(world, world.call("start"), milliseconds / 1000)
    await sleep(20)
    assert world.events()[2:] == ["stopped requested", "started requested"]
    assert await world.write("b") == ["a", "b"]
    assert len(world.providers[provider].instances) == 2
    assert len(world.cloud.snapshots) == (provider == "cloud")


@simulated
async def test_a_guest_left_draining_takes_work_again(world):
    await world.create()
    await world.kill_server()
    world.instance().draining = True
    await world.start_server()
    assert await world.write("a", within=1) == ["a"]


@simulated
async def test_after_a_reboot_sandboxes_are_stopped_and_interrupted_starts_finish(world):
    await world.create()
    await world.write("a")
    world.local.always["connect"] = Slow(5)
    await world.create("starting", no_wait=True)
    await sleep(1)
    await world.kill_server()
    world.local.always.clear()
    for instance in world.local.running:
        instance.die()
    await world.start_server()
    await sleep(1)
    assert world.events()[2:] == ["stopped crashed"]
    assert world.events("starting") == ["created requested", "started requested"]
    assert await world.write("b") == ["a", "b"]


@simulated
async def test_a_renewed_expiry_holds_across_a_restart(world):
    view = await world.create(ttl=100)
    assert view.expire_time == view.create_time + 100
    await world.call("update", SandboxUpdate(expire_time=world.clock.now() + 5000))
    await world.restart_server(downtime=200)
    await sleep(4799.9)
    assert world.record() is not None
    await sleep(0.2)
    assert world.events()[-1] == "destroyed expired"


@simulated
async def test_instances_without_an_owner_are_removed(world):
    owned = await world.create()
    await world.create("stopped")
    stopped = await world.call("stop", name="stopped")
    for uid in ("0" * 32, owned.uid, stopped.uid):
        request = StartRequest(Instance(uid, uid[::-1]), SandboxSpec(), resume=uid != "0" * 32)
        await world.local.start(request, Deadline.after(1))
    await world.restart_server()
    await sleep(1)
    assert world.local.running == [world.instance()]
    assert world.local.kept.keys() == {owned.uid, stopped.uid}


@simulated
async def test_an_instance_that_stops_during_a_listing_is_no_orphan(world):
    list_now = world.local.list

    async def list_slowly(deadline):
        listed = await list_now(deadline)
        await sleep(10)
        return listed

    await world.create()
    world.local.list = list_slowly
    await sleep(65)
    await world.call("stop")
    await sleep(10)
    assert world.local.calls["stop"] == 1


@pytest.mark.parametrize("microseconds", range(0, 2500, 400))
@simulated
async def test_a_notice_becomes_one_event_wherever_the_server_dies(world, microseconds):
    await world.create()
    await sleep(1)
    world.instance().notify("session_created", "a" * 32, session_id="s")
    await sleep(microseconds / 1e6)
    await world.kill_server()
    world.instance().notify("command_finished", session_id="s", command_id="c", result={"exit_code": 0})
    await world.start_server()
    await sleep(1)
    assert world.events()[2:] == ["session.created", "command.finished"]
    assert world.journal()[2].trace_id == "a" * 32
    assert world.instance().outbox == []


@pytest.mark.parametrize("method", ["stop", "destroy"])
@simulated
async def test_the_last_notices_come_before_the_end(world, method):
    await world.create()
    world.instance().notify("session_created", session_id="\x00 not an id")
    world.instance().notify("session_deleted", session_id="s")
    await world.call(method)
    assert world.events()[2:-1] == ["session.deleted"]


@pytest.mark.parametrize("expires", [False, True])
@simulated
async def test_the_last_notices_are_fetched_for_a_destroy_straight_after_a_restart(world, expires):
    await world.create(ttl=5 if expires else None)
    await world.kill_server()
    world.instance().notify("session_deleted", session_id="s")
    world.local.always["connect"] = Slow(2)
    await sleep(10)
    await world.start_server()
    await (sleep(3) if expires else world.call("destroy"))
    assert world.events()[2:-1] == ["session.deleted"]


@simulated
async def test_a_hung_sandbox_delays_no_others_expiry(world):
    await world.create("hung", ttl=10)
    await world.create(ttl=11)
    world.instance("hung").frozen = True
    await sleep(11.1)
    assert (world.record("hung").state, world.record()) == (State.RUNNING, None)
    await sleep(5)
    assert world.local.empty


@simulated
async def test_work_goes_on_without_the_store_and_transitions_finish_when_it_returns(world):
    await world.create(idle_timeout=0)
    world.local.once["start"].append(Slow(5))
    await world.create("starting", no_wait=True)
    world.database.failure = SandkeeperError(Reason.STORE_UNAVAILABLE, "down")
    world.instance().notify("session_created", session_id="s")
    await sleep(100)
    assert await world.write("a") == ["a"]
    world.database.failure = None
    await sleep(20)
    assert world.events()[2:] == ["session.created"]
    assert world.events("starting") == ["created requested", "started requested"]
    assert len(world.local.instances) == 2
