import asyncio
from asyncio import sleep

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.requests.forking import ForkRequest
from tests.harness.fake_provider import Failing, Slow
from tests.harness.refusals import refused
from tests.harness.simulation import TENANT, simulated

both_providers = pytest.mark.parametrize("provider", ["local", "cloud"])


def fork(world, count=3, *, within=100, fork_id="key", **labels):
    request = ForkRequest(TENANT, "box", fork_id, count, labels)
    return world.manager.fork(request, Deadline.after(within), max_labels=2)


async def assert_nothing_is_left(world):
    for row in world.rows("sandboxes"):
        await world.call("destroy", name=row.sandbox_id)
    await sleep(1000)
    assert all(provider.empty for provider in world.providers.values())
    assert world.rows("snapshots") == []


@both_providers
@simulated(tenant_max_snapshots=1)
async def test_copies_have_what_the_source_had_and_outlive_it(world, provider):
    source = await world.create(provider=provider, port=80, labels={"a": "1"}, secret_env={"KEY": "k"})
    await world.write("source")
    await world.call("snapshots.create", snapshot_id="quota")
    copies = await fork(world, b="2")
    await world.call("snapshots.delete", name="quota")
    await world.call("destroy")
    assert world.rows("snapshots") == []
    assert len({view.ports[80] for view in (source, *copies)}) == 4
    for copy in copies:
        assert (copy.state, copy.spec, copy.labels) == ("running", source.spec, {"a": "1", "b": "2"})
        assert world.instance(copy.sandbox_id).config.secret_env == {"KEY": "k"}
        assert await world.write("own", name=copy.sandbox_id) == ["source", "own"]
    assert [copy.uid for copy in await fork(world, b="2")] == [copy.uid for copy in copies]
    with refused("FORK_EXISTS"):
        await fork(world, 4, b="2")
    await assert_nothing_is_left(world)


each_limit = pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("tenant_max_sandboxes", "QUOTA_EXCEEDED"),
        ("tenant_max_running_sandboxes", "QUOTA_EXCEEDED"),
        ("max_running_sandboxes", "CAPACITY"),
    ],
)


@each_limit
@simulated
async def test_room_that_runs_out_during_the_snapshot_leaves_nothing(world, limit, reason):
    object.__setattr__(world.settings, limit, 4)
    await world.create()
    world.local.once["snapshot"].append(Slow(3))
    forking = asyncio.ensure_future(fork(world))
    await sleep(1)
    await world.create("other")
    with refused(reason, match="room for 2 more, not 3"):
        await forking
    await sleep(1)
    assert (len(world.rows("sandboxes")), world.local.snapshots) == (2, {})


@each_limit
@simulated
async def test_copies_that_do_not_all_fit_are_not_made(world, limit, reason):
    object.__setattr__(world.settings, limit, 3)
    await world.create(labels={"a": "1"})
    world.local.once["snapshot"].append(Slow(3))
    with refused(reason, match=f"{limit} is 3, which leaves room for 2 more, not 3"):
        await fork(world, within=1)
    with refused("LIMIT_EXCEEDED"):
        await fork(world, 1, b="2", c="3")
    await sleep(1)
    assert (len(world.journal()), world.local.snapshots) == (2, {})
    assert len(await fork(world, 2)) == 2


@simulated
async def test_one_failed_start_takes_all_with_it(world):
    await world.create()
    world.local.once["start"].extend([Slow(0), Failing(), Slow(5)])
    with refused("PROVIDER_FAILED"):
        await fork(world)
    assert len(world.rows("sandboxes")) == 1
    assert len(await fork(world)) == 3
    await assert_nothing_is_left(world)


@pytest.mark.parametrize("slow", ["snapshot", "start"])
@simulated
async def test_a_caller_that_gives_up_leaves_nothing_unless_it_retries(world, slow):
    await world.create(idle_timeout=0)
    for fork_id in ("given-up", "retried"):
        world.local.once[slow].append(Slow(3))
        with refused("DEADLINE_EXCEEDED"):
            await fork(world, within=2, fork_id=fork_id)
    first, second = await asyncio.gather(*(fork(world, fork_id="retried") for _ in range(2)))
    await sleep(1000)
    assert {row.uid for row in world.rows("sandboxes")} == {world.record().uid, *(copy.uid for copy in first)}
    assert [copy.uid for copy in first] == [copy.uid for copy in second]
    await assert_nothing_is_left(world)


@both_providers
@pytest.mark.parametrize("ending", ["cancelled", "killed", "killed and retried"])
@simulated
async def test_whenever_a_fork_is_cut_short_it_leaves_all_or_none(world, provider, ending):
    await world.create(provider=provider, idle_timeout=0)
    outcomes = set()
    for milliseconds in range(30):
        key = f"at-{milliseconds}"
        forking = asyncio.create_task(fork(world, within=5, fork_id=key, round=key))
        await sleep(milliseconds / 1000 + 0.0002)
        await (sleep(0, forking.cancel()) if ending == "cancelled" else world.restart_server())
        (answer,) = await asyncio.gather(forking, return_exceptions=True)
        assert isinstance(answer, list | SandkeeperError | asyncio.CancelledError)
        if ending == "killed and retried":
            answer = await fork(world, fork_id=key, round=key)
        await sleep(30)
        left = [row.sandbox_id for row in world.rows("sandboxes") if row.sandbox_id != "box"]
        # A server can die between its last commit and its answer.
        assert len(left) in ((3,) if isinstance(answer, list) else (0, 3) if ending == "killed" else (0,))
        outcomes.add(len(left))
        for name in left:
            await world.call("destroy", name=name)
    assert outcomes == ({3} if ending == "killed and retried" else {0, 3})
    await assert_nothing_is_left(world)


@pytest.mark.parametrize("retried", [False, True])
@simulated
async def test_a_copy_that_has_been_used_outlasts_the_rest_of_its_fork(world, retried):
    await world.create()
    used, _, slow = ForkRequest(TENANT, "box", "key", 3, {}).ids(3)
    world.local.once["start"].extend([Slow(0), Slow(0), Slow(20)])
    forking = asyncio.create_task(fork(world))
    await sleep(1)
    await world.write("work", name=used)
    if retried:
        await world.restart_server()
    await world.call("destroy", name=slow)
    await asyncio.gather(forking, return_exceptions=True)
    if retried:
        assert [copy.sandbox_id for copy in await fork(world)] == [used]
    assert {row.sandbox_id for row in world.rows("sandboxes")} == {"box", used}
    assert await world.write("more", name=used) == ["work", "more"]
