import asyncio
import hashlib
from asyncio import sleep
from dataclasses import replace

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.lifecycle.requests.views import NewSandbox, SandboxUpdate
from sandkeeper_server.observability.tracing import rpc_span
from sandkeeper_server.store import sandboxes
from sandkeeper_server.store.records import State
from tests.harness.fake_provider import FLAKY, NEVER, Failing, Late, Slow
from tests.harness.refusals import refused
from tests.harness.simulation import TENANT, simulated


@simulated
async def test_a_create_is_two_commits_and_work_on_it_is_none(world):
    await sleep(1)
    before = world.database.transactions
    view = await world.create()
    assert (view.state, view.healthy, view.spec.provider) == (State.RUNNING, True, "local")
    assert await world.write("a") == ["a"]
    await sleep(1)
    assert world.database.transactions - before == 2
    assert world.events() == ["created requested", "started requested"]


@simulated
async def test_a_destroy_is_a_commit_and_the_end_of_its_cleanup(world):
    await world.create()
    await sleep(1)
    before = world.database.transactions
    await world.call("destroy")
    await sleep(1)
    assert world.database.transactions - before == 2
    assert (world.record(), world.rows("cleanups")) == (None, [])


@simulated
async def test_events_carry_the_trace_of_the_call_that_caused_them(world):
    world.local.once["start"].append(Slow())
    with rpc_span("Create", f"00-{'a' * 32}-{'1' * 16}-01", 1):
        await world.create(no_wait=True, idle_timeout=60)
    await world.restart_server()
    await sleep(200)
    created, started, stopped = (event.trace_id for event in world.journal())
    assert created == started == "a" * 32 != stopped
    assert len(stopped) == 32


@simulated
async def test_fifty_callers_cause_one_start(world):
    world.local.always["start"] = Slow()
    await world.create(no_wait=True)
    callers = [world.create, world.write, lambda: world.call("start", no_wait=True)] * 17
    await asyncio.gather(*(caller() for caller in callers))
    assert world.local.calls["start"] == 1

    await world.call("stop")
    await asyncio.gather(*(caller() for caller in callers))
    assert world.local.calls["start"] == 2


@simulated
async def test_the_id_is_the_retry_key(world):
    views = await asyncio.gather(*(world.create(labels={"a": "1"}, secret_env={"K": "v"}) for _ in range(10)))
    assert len({view.uid for view in views}) == 1
    assert world.events() == ["created requested", "started requested"]
    with refused("SANDBOX_EXISTS"):
        await world.create(labels={"a": "2"})
    with refused("SANDBOX_EXISTS"):
        await world.create(labels={"a": "1"}, env={"X": "1"})


@pytest.mark.parametrize("fault", [Slow(3), Slow(60), Late(60), NEVER])
@simulated
async def test_a_creator_that_gives_up_leaves_nothing(world, fault):
    world.local.always["start"] = fault
    with refused("DEADLINE_EXCEEDED", "phase 'create'"):
        await world.create(within=1)
    await sleep(4.9)
    assert world.record() is not None
    await sleep(0.2)
    with refused("SANDBOX_NOT_FOUND", r"was destroyed at 1970-01-12T13:46:46Z \(reason: deadline_exceeded\)"):
        await world.call("inspector.get")
    await sleep(150)
    assert world.local.empty
    assert not world.rows("cleanups")


@pytest.mark.parametrize("microseconds", range(100, 9000, 300))
@simulated
async def test_a_create_is_either_answered_or_undone_wherever_it_is_cancelled(world, microseconds):
    creating = asyncio.create_task(world.create())
    await sleep(microseconds / 1e6)
    creating.cancel()
    await sleep(6)
    assert (world.record() is None) == creating.cancelled()


@pytest.mark.parametrize("microseconds", range(6100, 9000, 250))
@simulated
async def test_use_just_as_the_creator_leaves_keeps_the_sandbox(world, microseconds):
    creating = asyncio.create_task(world.create())
    await sleep(microseconds / 1e6)
    creating.cancel()
    await sleep(0.0006)
    await world.write()
    await sleep(6)
    assert world.record() is not None


@simulated
async def test_an_answered_create_survives_a_crash_straight_after(world):
    await world.create(within=1)
    await world.restart_server()
    await sleep(100)
    assert world.record().state is State.RUNNING


@simulated
async def test_a_claim_lapses_after_a_crash_too(world):
    world.local.once["start"].append(Late(50))
    world.local.always["start"] = NEVER
    creating = asyncio.create_task(world.create(within=10))
    await sleep(1)
    await world.restart_server()
    with refused("SHUTTING_DOWN"):
        await creating
    await sleep(15)
    assert world.record() is None
    await sleep(55)
    assert len(world.local.instances) == 1
    assert world.local.empty


@pytest.mark.parametrize("use", ["retry", "no_wait", "write", "start"])
@simulated
async def test_a_retry_or_any_use_keeps_the_sandbox(world, use):
    world.local.always["start"] = Slow(30)
    with refused("DEADLINE_EXCEEDED"):
        await world.create(within=1)
    await sleep(4)
    uses = {
        "retry": world.create,
        "no_wait": lambda: world.create(no_wait=True),
        "write": world.write,
        "start": lambda: world.call("start"),
    }
    await uses[use]()
    await sleep(100)
    assert world.events() == ["created requested", "started requested"]


@simulated
async def test_one_creator_leaving_fails_no_other(world):
    world.local.always["start"] = Slow(30)
    hasty, patient = await asyncio.gather(world.create(within=1), world.create(), return_exceptions=True)
    await sleep(100)
    assert hasty.reason is Reason.DEADLINE_EXCEEDED
    assert patient.state is world.record().state is State.RUNNING


@simulated
async def test_giving_up_on_a_repeat_does_not_endanger_a_wanted_sandbox(world):
    world.local.always["start"] = Slow(30)
    await world.create(no_wait=True)
    with refused("DEADLINE_EXCEEDED"):
        await world.create(within=1)
    await sleep(100)
    assert world.record().state is State.RUNNING


@simulated
async def test_a_failed_start_stays_failed_and_a_repeat_runs_nothing(world):
    world.local.once["start"].append(Failing())
    for _ in range(2):
        with refused("PROVIDER_FAILED", "start failed"):
            await world.create(within=10)
        await sleep(200)
    assert world.events() == ["created requested", "failed start_failed"]
    assert await world.write("a") == ["a"]


@simulated
async def test_a_repeat_starts_again_after_a_transient_failure(world):
    world.local.always["start"] = FLAKY
    with refused("PROVIDER_UNAVAILABLE") as caught:
        await world.create()
    assert caught.value.retry_after
    world.local.always.clear()
    assert (await world.create()).state is State.RUNNING


@simulated
async def test_a_spec_goes_to_a_provider_that_can_run_it(world):
    assert (await world.create("image", image="debian")).spec.provider == "cloud"
    with refused("INVALID_ARGUMENT", "spec.provider: .* it has: cloud, local"):
        await world.create(provider="nowhere")
    with refused("SPEC_UNSUPPORTED", "spec.image"):
        await world.create(provider="local", image="debian")
    assert world.record() is None


@simulated(max_running_sandboxes=1)
async def test_a_full_server_refuses_creates_and_wakes(world):
    await world.create("a")
    with refused("CAPACITY") as caught:
        await world.create("b")
    assert caught.value.retry_after
    assert world.events("b") == []
    await world.create("a")
    await world.call("stop", name="a")
    await world.create("b")
    with refused("CAPACITY"):
        await world.write(name="a")


@pytest.mark.parametrize("quota", ["tenant_max_sandboxes", "tenant_max_running_sandboxes"])
def test_quotas_are_per_tenant(quota):
    @simulated(**{quota: 2})
    async def scenario(world):
        outcomes = await asyncio.gather(*map(world.create, "abcde"), return_exceptions=True)
        assert [error.metadata for error in outcomes if isinstance(error, Exception)] == [
            {"limit": quota}
        ] * 3
        await world.manager.create("other", NewSandbox(sandbox_id="a"), Deadline.after(5))

    scenario()


@simulated
async def test_a_throwaway_is_removed_without_delaying_its_caller(world):
    world.local.once["destroy"].extend([NEVER, NEVER])
    async with world.manager.throwaway(TENANT, NewSandbox(), Deadline.after(10)) as view:
        await world.write(name=view.sandbox_id)
        done = world.clock.now()
    assert world.clock.now() == done
    await sleep(70)
    assert world.events(view.sandbox_id)[-1] == "destroyed finished"
    assert world.local.empty


@simulated
async def test_a_throwaway_does_not_outlive_a_crash(world):
    async with world.manager.throwaway(TENANT, NewSandbox(), Deadline.after(10)) as view:
        await world.write(name=view.sandbox_id)
        await world.restart_server()
    await sleep(16)
    assert world.local.empty


@pytest.mark.parametrize("first", [{}, {"A": "1", "B": "2"}])
@simulated
async def test_a_repeated_create_must_have_the_secrets_of_the_first_whatever_updates_came_since(world, first):
    uid = (await world.create(secret_env=first)).uid
    for update in ({"A": "1", "B": "3"}, {"A": "1"}, {} if first else {"A": ""}):
        with refused("SANDBOX_EXISTS"):
            await world.create(secret_env=update)
        await world.call("update", SandboxUpdate(secret_env=update))
        with refused("SANDBOX_EXISTS"):
            await world.create(secret_env=update, no_wait=True)
        assert (await world.create(secret_env=dict(reversed(first.items())))).uid == uid
        assert world.instance().config.secret_env == update


@simulated
async def test_a_create_that_was_stored_without_a_digest_of_its_secrets_can_be_retried(world):
    uid = (await world.create(secret_env={"A": "1"}, labels={"a": "1"})).uid
    await world.call("update", SandboxUpdate(secret_env={"A": "2"}))
    record = world.record()
    assert record.fingerprint == hashlib.sha256(b'[{}, {"a": "1"}]').hexdigest()
    world.database.now(
        lambda connection: sandboxes.write(connection, record, replace(record, sealed_secrets_digest=""))
    )
    assert (await world.create(secret_env={"A": "1"}, labels={"a": "1"})).uid == uid
