"""The parts of the provider contract that have defaults: pending instances, kept files and async opening."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError, StartupError
from sandkeeper_server.providers.contract import KeptFiles, ProviderContext, ProviderPlugin
from sandkeeper_server.store.records import State
from sandkeeper_server.units import SettingsGroup
from tests.harness.fake_provider import NEVER, Slow
from tests.harness.simulation import TENANT, simulated


def hold_pending(provider, **status):
    """Instances are pending with this status until the dictionary that is returned is emptied."""
    info = provider._info

    def pending_info(name):
        found = info(name)
        return replace(found, running=False, pending=True, **status) if status and found.running else found

    provider._info = pending_info
    return status


def list_files(provider, seconds=0):
    async def list_kept_files(deadline):
        await asyncio.sleep(seconds)
        return KeptFiles(sandbox_uids=list(provider.kept), snapshots={uid: uid for uid in provider.snapshots})

    provider.list_kept_files = list_kept_files


@simulated
async def test_a_pending_instance_shows_its_message_and_outlasts_the_reconciler_and_a_restart(world):
    status = hold_pending(world.local, message="0/2 nodes\x1b are free")
    instance_id = (await world.create(no_wait=True)).instance_id
    await asyncio.sleep(70)
    view = await world.call("inspector.get")
    assert (view.state, view.state_message) == (State.STARTING, "0/2 nodes\\x1b are free")
    assert await world.local.health_check(world.instance().name, Deadline.after(1))
    writes = world.database.writes
    await asyncio.sleep(10)
    assert world.database.writes == writes

    await world.restart_server()
    status["message"] = "pulling"
    await asyncio.sleep(1)
    assert (await world.call("inspector.get")).state_message == "pulling"
    assert not world.local.calls["connect"]
    status.clear()
    view = await world.call("start")
    assert (view.state, view.state_message, view.instance_id) == (State.RUNNING, "", instance_id)
    assert world.events() == ["created requested", "started requested"]


@pytest.mark.parametrize(
    ("no_capacity", "within", "reason"),
    [
        (True, 10, Reason.CAPACITY),
        (True, 1000, Reason.CAPACITY),
        (False, 10, Reason.DEADLINE_EXCEEDED),
        (False, 1000, Reason.PROVIDER_UNAVAILABLE),
    ],
)
@simulated
async def test_a_timeout_while_pending_says_why_and_leaks_nothing(world, no_capacity, within, reason):
    hold_pending(world.local, message="no node fits", no_capacity=no_capacity)
    with pytest.raises(SandkeeperError) as caught:
        await world.create(within=within)
    assert caught.value.reason is reason
    assert "no node fits" in caught.value.message
    await asyncio.sleep(10)
    assert not world.local.running


@simulated
async def test_an_instance_that_ends_while_pending_fails_the_start(world):
    hold_pending(world.local, message="waiting")
    await world.create(no_wait=True)
    await asyncio.sleep(5)
    world.instance().die()
    await asyncio.sleep(5)
    assert world.events() == ["created requested", "failed start_failed"]


@simulated
async def test_each_start_is_told_the_tenant_and_the_labels(world):
    requests, start = [], world.local._start
    world.local._start = lambda request: requests.append(request) or start(request)
    await world.create(labels={"team": "a"})
    await world.call("stop")
    await world.write()
    assert [(request.tenant, request.labels) for request in requests] == [(TENANT, {"team": "a"})] * 2


@simulated
async def test_kept_files_without_a_record_are_removed_and_all_others_stay(world):
    for name, provider in world.providers.items():
        list_files(provider)
        await world.create(name, provider=name)
        await world.call("snapshots.create", name=name)
        await world.write("kept", name=name)
        await world.call("stop", name=name)
    await asyncio.sleep(1)
    before = [(dict(provider.kept), dict(provider.snapshots)) for provider in world.providers.values()]
    world.local.kept["0" * 32] = world.cloud.snapshots["1" * 32] = ["stray"]
    await asyncio.sleep(200)
    assert [(provider.kept, provider.snapshots) for provider in world.providers.values()] == before
    assert not world.rows("cleanups")


@simulated(reconcile_interval=0.001)
async def test_files_that_are_being_made_are_never_taken_for_orphans(world):
    list_files(world.local, seconds=0.0003)
    snapshot = world.local.snapshot

    async def slow_to_answer(*arguments):
        taken = await snapshot(*arguments)
        await asyncio.sleep(0.05)
        return taken

    world.local.snapshot = slow_to_answer
    world.local.always["connect"] = Slow(0.05)
    await world.create()
    await world.call("snapshots.create")
    await asyncio.sleep(0.05)
    assert (world.local.calls["destroy"], world.local.calls["delete_snapshot"]) == (0, 0)


@simulated
async def test_a_plugin_opens_with_a_plain_or_an_async_function_in_bounded_time(world):
    async def open_after(seconds, context):
        await asyncio.sleep(seconds)
        return world.cloud

    context = ProviderContext("0" * 16, Path("cloud"), world.clock)
    assert (
        await ProviderPlugin(SettingsGroup, lambda *_: world.local).open_provider(0, context) is world.local
    )
    assert await ProviderPlugin(SettingsGroup, open_after).open_provider(1, context) is world.cloud
    with pytest.raises(StartupError, match="cloud did not open in time"):
        await ProviderPlugin(SettingsGroup, open_after).open_provider(NEVER.seconds, context)
