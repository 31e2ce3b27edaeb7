import asyncio
import gc
import warnings
from asyncio import sleep
from unittest import mock

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.requests.views import SandboxUpdate
from sandkeeper_server.store.records import State
from tests.harness.fake_provider import FLAKY, NEVER, Failing, Slow
from tests.harness.refusals import refused
from tests.harness.simulation import simulated


@pytest.mark.parametrize("provider", ["local", "cloud"])
@simulated
async def test_files_survive_stops_and_nothing_survives_the_destroy(world, provider):
    await world.create(provider=provider)
    for count in (1, 2, 3):
        assert await world.write() == ["x"] * count
        instance = world.instance()
        assert (await world.call("stop", grace=count)).state is State.STOPPED
        assert (instance.running, instance.graces) == (False, [count])
    await sleep(1)
    assert len(world.cloud.snapshots) == (provider == "cloud")
    assert await world.call("destroy") is False
    await sleep(1)
    assert world.providers[provider].empty
    assert not [row for table in ("sandboxes", "cleanups", "saved_logs") for row in world.rows(table)]


@simulated
async def test_a_stop_goes_on_after_its_deadline_until_it_is_confirmed(world):
    await world.create()
    world.local.once["stop"].extend([NEVER, FLAKY, Failing()])
    with refused("DEADLINE_EXCEEDED", "phase 'terminate'"):
        await world.call("stop", within=1)
    assert world.record().state is State.STOPPING
    await sleep(35)
    assert world.events()[2:] == ["stopped requested"]


@simulated
async def test_a_start_asked_for_during_a_stop_follows_it(world):
    await world.create()
    world.local.once["stop"].append(Slow(10))
    stopping = asyncio.create_task(world.call("stop"))
    await sleep(1)
    assert (await world.call("start", no_wait=True)).state is State.STOPPING
    assert (await stopping).state is State.STOPPED
    await sleep(1)
    assert world.events()[2:] == ["stopped requested", "started requested"]


@simulated
async def test_a_hung_guest_does_not_hold_a_stop(world):
    await world.create()
    world.instance().frozen = True
    assert (await world.call("stop", within=11)).state is State.STOPPED


@simulated
async def test_a_sandbox_whose_files_cannot_be_saved_stays_up(world):
    await world.create(provider="cloud")
    await world.write("a")
    world.cloud.always["snapshot"] = FLAKY
    with refused("PROVIDER_UNAVAILABLE", "could not be saved, so the sandbox stays up"):
        await world.call("stop")
    assert await world.write("b") == ["a", "b"]
    await sleep(1100)
    assert world.events()[2:] == ["stop_failed save_failed"] * 2
    world.cloud.always.clear()
    await sleep(200)
    assert world.events()[-1] == "stopped idle"
    assert await world.write("c") == ["a", "b", "c"]


@simulated
async def test_lost_files_are_reported_until_a_rollback_is_allowed(world):
    await world.create(provider="cloud", restart_policy="always")
    await world.write("saved")
    await world.call("stop")
    await world.write("lost")
    world.instance().die()
    await sleep(100)
    with refused("FILES_LOST", "its last saved files"):
        await world.write()
    with refused("FILES_LOST"):
        await world.call("snapshots.create")
    await world.call("start", allow_rollback=True)
    assert await world.write("new") == ["saved", "new"]
    assert world.events()[-2:] == ["stopped crashed", "started files_lost"]


@simulated
async def test_files_that_a_provider_no_longer_has_are_lost_not_replaced(world):
    await world.create()
    await world.call("stop")
    world.local.kept.clear()
    for _ in range(2):
        with refused("FILES_LOST", "with no files"):
            await world.write()
    assert world.events()[3:] == ["failed files_lost"]
    await world.call("start", allow_rollback=True)
    assert await world.write("a") == ["a"]


@simulated
async def test_the_start_before_an_sdk_command_looks_again_for_missing_files(world):
    await world.create()
    await world.write("a")
    await world.call("stop")
    kept, world.local.kept = world.local.kept, {}
    with refused("FILES_LOST"):
        await world.call("start", wake=True)
    world.local.kept = kept
    await world.call("start", wake=True)
    assert await world.write("b") == ["a", "b"]
    assert world.events()[-2:] == ["failed files_lost", "started woken"]


@simulated
async def test_saved_files_expire_when_the_provider_says(world):
    world.cloud.retention = 1000
    await world.create(provider="cloud")
    view = await world.call("stop")
    await sleep(view.files_expire_time - world.clock.now())
    with refused("FILES_LOST", "with no files"):
        await world.write()


@simulated
async def test_files_are_saved_before_the_providers_lifetime_ends(world):
    world.cloud.lifetime = 3600
    await world.create(provider="cloud", idle_timeout=0)
    await world.write("a")
    await sleep(2699)
    assert world.record().state is State.RUNNING
    await sleep(2)
    assert world.events()[2:] == ["stopped lifetime_limit"]
    assert await world.write("b") == ["a", "b"]


@simulated
async def test_a_stalled_destroy_is_pending_and_retried_until_confirmed(world):
    await world.create()
    world.local.always["destroy"] = NEVER
    assert await world.call("destroy", within=1) is True
    await sleep(29.2)
    assert await world.call("destroy", within=0.1) is True
    assert (await world.manager.inspector.counts(Deadline.after(1))).pending_cleanups == 1
    await world.create()
    await world.restart_server()
    world.local.always.clear()
    await sleep(35)
    assert world.local.running == [world.instance()]
    assert (await world.manager.inspector.counts(Deadline.after(1))).pending_cleanups == 0


@simulated
async def test_a_stalled_provider_holds_up_no_other(world):
    await asyncio.gather(*(world.create(f"c{n}", provider="cloud") for n in range(70)), world.create())
    world.cloud.always = dict.fromkeys(["destroy", "list", "connect", "get_info"], NEVER)
    await asyncio.gather(*(world.call("destroy", name=f"c{n}", within=1) for n in range(1, 70)))
    await asyncio.wait_for(world.restart_server(), 0.1)
    assert await world.write("a", within=0.1) == ["a"]
    assert await world.call("destroy", within=0.1) is False


@simulated
async def test_preconditions_guard_against_a_reused_id_and_a_new_instance(world):
    first = await world.create()
    await world.call("stop")
    with refused("INSTANCE_CHANGED"):
        await world.write(if_instance_id=first.instance_id)
    assert world.record().state is State.STOPPED
    await world.call("destroy", if_uid=first.uid)
    second = await world.create()
    for method, *arguments in (["stop"], ["destroy"], ["update", SandboxUpdate(labels={})]):
        with refused("UID_CHANGED"):
            await world.call(method, *arguments, if_uid=first.uid)
    with refused("UID_CHANGED"):
        await world.write(if_uid=first.uid)
    assert await world.write("a", if_instance_id=second.instance_id) == ["a"]


@pytest.mark.parametrize("provider", ["local", "cloud"])
@pytest.mark.parametrize("they_return", [False, True])
@simulated
async def test_files_that_a_provider_did_not_find_are_given_up_only_by_a_rollback(
    world, provider, they_return
):
    await world.create(provider=provider)
    await world.write("a")
    await world.call("stop")
    fake = world.providers[provider]
    with mock.patch.multiple(fake, kept={}, snapshots={}):
        if not they_return:
            await world.call("start", allow_rollback=True)
            assert await world.write("b") == ["b"]
            return
        with refused("FILES_LOST"):
            await world.write()
    await sleep(100)
    await world.call("start")
    assert await world.write("b") == ["a", "b"]


@simulated
async def test_a_destroy_that_runs_out_of_time_between_steps_leaves_no_work_unawaited(world, monkeypatch):
    await world.create()
    monkeypatch.setattr(Placement, "other_host", lambda *_: sleep(2))
    gc.collect()  # What earlier tests have left may warn too.
    with warnings.catch_warnings(record=True, action="always") as warned:
        with refused("DEADLINE_EXCEEDED"):
            await world.call("destroy", within=1)
        gc.collect()
    assert [str(warning.message) for warning in warned] == []
    assert world.record().state is State.RUNNING
