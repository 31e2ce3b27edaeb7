import asyncio
from asyncio import sleep

import pytest

from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError
from tests.harness.fake_provider import Failing, Slow
from tests.harness.refusals import refused
from tests.harness.simulation import simulated

both_providers = pytest.mark.parametrize("provider", ["local", "cloud"])


async def diverge(world, **spec):
    await world.create(**spec)
    await world.write("saved")
    await world.call("snapshots.create", snapshot_id="snap")
    await world.write("later")


@both_providers
@pytest.mark.parametrize("stopped", [False, True])
@simulated(tenant_max_running_sandboxes=1)
async def test_a_restore_keeps_the_sandbox_and_its_history(world, provider, stopped):
    fake = world.providers[provider]
    await diverge(world, provider=provider, port=80)
    before = world.record()
    world.instance().notify("command_finished", command_id="last")
    if stopped:
        await world.call("stop")
    restored = await world.call("restore", "snap", "key")
    assert (restored.state, restored.uid, restored.ports) == ("running", before.uid, before.ports)
    assert world.instance().config.history.startswith(b"history of")
    assert world.events()[3:] == [
        "command.finished",
        "stopped requested",
        "restored requested",
        "started requested",
    ]
    assert await world.write("new") == ["saved", "new"]

    await world.call("snapshots.delete", name="snap")
    assert (await world.call("restore", "snap", "key")).instance_id == restored.instance_id
    with refused("RESTORE_EXISTS"):
        await world.call("restore", "other", "key")
    await world.call("stop")
    assert await world.write("woken") == ["saved", "new", "woken"]
    assert (world.instance().config.inherits, world.rows("histories")) == (False, [])
    await world.call("destroy")
    await sleep(1000)
    assert fake.empty


@simulated
async def test_a_snapshot_that_does_not_fit_changes_nothing(world):
    await diverge(world, image="debian")
    for name, spec in (("plain", {}), ("alpine", {"image": "alpine"})):
        created = await world.create(name, **spec)
        with refused("INVALID_ARGUMENT", "snapshot_id"):
            await world.call("restore", "snap", "key", name=name)
        with refused("SNAPSHOT_NOT_FOUND"):
            await world.call("restore", "absent", "key", name=name)
        assert (world.record(name).state, world.record(name).instance_id) == ("running", created.instance_id)


@both_providers
@simulated
async def test_it_outlasts_its_caller_and_the_deletion_of_its_snapshot(world, provider):
    await diverge(world, provider=provider)
    world.providers[provider].once["stop"].append(Slow(5))
    with refused("DEADLINE_EXCEEDED"):
        await world.call("restore", "snap", "key", within=1)
    await world.call("snapshots.delete", name="snap")
    assert await world.write("waited") == ["saved", "waited"]


@pytest.mark.parametrize(
    ("provider", "event"), [("local", "command.finished"), ("cloud", "events_lost files_lost")]
)
@simulated
async def test_a_hung_sandbox_is_restored_and_its_notices_are_read_or_reported_lost(world, provider, event):
    await diverge(world, provider=provider)
    world.instance().frozen = True
    world.instance().notify("command_finished", command_id="last")
    await world.call("restore", "snap", "key")
    assert await world.write("new") == ["saved", "new"]
    assert event in world.events()


@simulated
async def test_after_a_failed_start_the_next_has_the_snapshot_and_the_history(world):
    await diverge(world)
    first = world.record().instance_id
    world.local.once["start"].extend([Failing(), Failing()])
    for restore_id in ("one", "two"):
        with refused("PROVIDER_FAILED"):
            await world.call("restore", "snap", restore_id)
    await world.call("restore", "snap", "two")
    assert world.instance().config.history == f"history of {first}".encode()
    assert await world.write("new") == ["saved", "new"]


@simulated
async def test_a_stop_in_the_middle_leaves_it_stopped_with_the_snapshots_files(world):
    await diverge(world)
    world.local.once["stop"].append(Slow(5))
    restoring = asyncio.create_task(world.call("restore", "snap", "key"))
    await sleep(1)
    assert (await world.call("stop")).state == "stopped"
    with refused("INTERRUPTED"):
        await restoring
    assert await world.write("new") == ["saved", "new"]


@both_providers
@pytest.mark.parametrize("stopped", [False, True])
@simulated
async def test_whenever_the_server_dies_the_files_are_old_or_new_and_a_retry_restores_once(
    world, provider, stopped
):
    await diverge(world, provider=provider)
    seen = set()
    for milliseconds in range(36):
        key, old = f"at-{milliseconds}", await world.write("later")
        world.instance().notify("command_finished", command_id=key)
        if stopped:
            await world.call("stop")
        restoring = asyncio.create_task(world.call("restore", "snap", key))
        await sleep(milliseconds / 1000 + 0.0002)
        await world.restart_server()
        await asyncio.gather(restoring, return_exceptions=True)
        await sleep(1)
        files = (await world.write("probe"))[:-1]
        assert files in (old, ["saved"])
        seen.add(files == old)
        await world.call("restore", "snap", key)
        assert world.instance().files == (["saved"] if files == old else ["saved", "probe"])
        assert len(world.providers[provider].running) == 1
    assert seen == {False, True}
    events = world.events()
    assert events.count("restored requested") == events.count("command.finished") == 36
    assert not [event for event in events if "lost" in event]


@both_providers
@pytest.mark.parametrize(
    "failure", [SandkeeperError(Reason.STORE_UNAVAILABLE, ""), DeadlineExceeded("store")]
)
@simulated
async def test_a_failure_of_the_store_during_the_stop_loses_no_notice_and_no_history(
    world, provider, failure
):
    await diverge(world, provider=provider)
    instance = world.instance()
    restoring = asyncio.create_task(world.call("restore", "snap", "key"))
    await instance.changed.wait()
    instance.notify("command_finished", command_id="last")
    world.database.failure = failure
    await sleep(3)
    world.database.failure = None
    await restoring
    assert world.events()[3:5] == ["command.finished", "stopped requested"]
    assert world.instance().config.history == f"history of {instance.name.instance_id}".encode()
