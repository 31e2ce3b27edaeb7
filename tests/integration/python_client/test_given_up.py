"""Calls that are given up after the server has answered, when it no longer undoes them by itself."""

import asyncio

import pytest

import sandkeeper
from sandkeeper import errors
from sandkeeper._wire.transport import AsyncioTransport, BlockingTransport
from sandkeeper.v1.sandbox_service_pb2 import CreateSandboxRequest, DestroySandboxRequest, ForkSandboxRequest
from tests.harness.waiting import PATIENCE

pytestmark = pytest.mark.slow

MAKING = CreateSandboxRequest | ForkSandboxRequest
UNARY = AsyncioTransport.unary


@pytest.fixture
def give_up(server, monkeypatch):
    """Runs `use` with an asyncio client, and ends it while the answer to its create or fork is held back."""
    unary, answered = AsyncioTransport.unary, asyncio.Event()

    async def holding_back(transport, rpc, request, timeout):
        response = await unary(transport, rpc, request, timeout)
        if isinstance(request, MAKING):
            answered.set()
            await asyncio.Event().wait()
        return response

    async def run(use, by):
        async with (
            asyncio.timeout(PATIENCE),
            sandkeeper.AsyncClient(server.address, api_key="", ca_file="") as client,
        ):
            call = asyncio.create_task(use(client))
            await answered.wait()
            if by == "close":
                await client.close()
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call

    monkeypatch.setattr(AsyncioTransport, "unary", holding_back)
    return lambda use, by="cancel": asyncio.run(run(use, by))


async def fork(client, source, **options):
    await (await client.get_sandbox(source.id)).fork(2, **options)


async def enter(block):
    async with block:
        pass


@pytest.mark.parametrize("by", ["cancel", "close"])
def test_a_create_leaves_nothing(client, labels, give_up, by):
    give_up(lambda other: other.create_sandbox(labels=labels), by)
    assert client.destroy_sandboxes(labels=labels) == []


@pytest.mark.parametrize("by", ["cancel", "close"])
def test_a_fork_leaves_only_its_source(client, box, labels, give_up, by):
    give_up(lambda other: fork(other, box, labels=labels), by)
    assert client.destroy_sandboxes(labels=labels) == []
    assert box.refresh().state == "running"


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), errors.DeadlineExceededError("it has passed")])
def test_blocking_calls_leave_nothing(client, box, labels, monkeypatch, failure):
    unary = BlockingTransport.unary

    async def failing_late(transport, rpc, request, timeout):
        response = await unary(transport, rpc, request, timeout)
        if isinstance(request, MAKING):
            raise failure
        return response

    monkeypatch.setattr(BlockingTransport, "unary", failing_late)
    for make in (client.create_sandbox, box.fork):
        with pytest.raises(type(failure)):
            make(labels=labels)
    assert client.destroy_sandboxes(labels=labels) == []


@pytest.mark.parametrize("in_block", [False, True])
def test_a_create_spares_the_sandbox_that_already_had_its_id(client, labels, give_up, in_block):
    earlier = client.create_sandbox(labels["test"], labels=labels)
    if in_block:
        give_up(lambda other: enter(other.sandbox(earlier.id, labels=labels)))
    else:
        give_up(lambda other: other.create_sandbox(earlier.id, labels=labels))
    assert client.destroy_sandboxes(labels=labels) == [earlier.id]


def test_a_fork_spares_the_copies_that_already_had_its_id(client, box, labels, give_up):
    box.fork(2, labels=labels, fork_id=labels["test"])
    give_up(lambda other: fork(other, box, labels=labels, fork_id=labels["test"]))
    assert len(client.destroy_sandboxes(labels=labels)) == 2


def test_closing_spares_what_calls_have_returned(server, client, labels):
    with sandkeeper.Client(server.address, api_key="", ca_file="") as other:
        other.create_sandbox(labels=labels).fork()
    assert len(client.destroy_sandboxes(labels=labels)) == 2


def test_an_answer_that_arrives_during_a_close_is_not_handed_out(server, client, labels, monkeypatch):
    unary = BlockingTransport.unary

    async def closing_meanwhile(transport, rpc, request, timeout):
        response = await unary(transport, rpc, request, timeout)
        if isinstance(request, MAKING):
            other.close()
        return response

    monkeypatch.setattr(BlockingTransport, "unary", closing_meanwhile)
    other = sandkeeper.Client(server.address, api_key="", ca_file="")
    with pytest.raises(errors.SandkeeperError, match="the client is closed"):
        other.create_sandbox(labels=labels)
    assert client.destroy_sandboxes(labels=labels) == []


def test_a_fork_that_is_answered_after_a_close_has_undone_it_leaves_nothing(
    server, client, box, labels, monkeypatch
):
    unary, forking, undone = AsyncioTransport.unary, asyncio.Event(), asyncio.Event()

    async def run():
        async def forking_late(transport, rpc, request, timeout):
            if isinstance(request, ForkSandboxRequest):
                forking.set()
                await undone.wait()
            elif isinstance(request, DestroySandboxRequest) and request.sandbox_id == older.id:
                undone.set()
                await asyncio.wait([call])
            return await unary(transport, rpc, request, timeout)

        other = sandkeeper.AsyncClient(server.address, api_key="", ca_file="")
        async with asyncio.timeout(PATIENCE), other.sandbox(labels=labels) as older:
            monkeypatch.setattr(AsyncioTransport, "unary", forking_late)
            call = asyncio.create_task(fork(other, box, labels=labels))
            await forking.wait()
            await other.close()
            with pytest.raises(errors.SandkeeperError, match="the client is closed"):
                await call

    asyncio.run(run())
    assert client.destroy_sandboxes(labels=labels) == []


def test_a_block_with_a_chosen_id_makes_no_call_after_its_deadline(client, labels, monkeypatch):
    sent = []

    async def never_answered(transport, rpc, request, timeout):
        sent.append(type(request))
        raise errors.DeadlineExceededError("it has passed")

    with monkeypatch.context() as patch:
        patch.setattr(BlockingTransport, "unary", never_answered)
        with pytest.raises(errors.DeadlineExceededError), client.sandbox(labels["test"]):
            pass
    assert sent == [CreateSandboxRequest]


def test_a_slow_undo_does_not_keep_a_close_from_the_open_blocks(client, labels, give_up, monkeypatch):
    holding_back = AsyncioTransport.unary

    async def create_in_a_block(other):
        monkeypatch.setattr(AsyncioTransport, "unary", UNARY)
        async with other.sandbox(labels=labels):
            monkeypatch.setattr(AsyncioTransport, "unary", destroying_in_ten_seconds)
            await other.create_sandbox(labels=labels)

    async def destroying_in_ten_seconds(transport, rpc, request, timeout):
        response = await holding_back(transport, rpc, request, timeout)
        if isinstance(request, DestroySandboxRequest) and timeout < 10:
            raise errors.DeadlineExceededError("it has passed")
        return response

    give_up(create_in_a_block, "close")
    assert client.destroy_sandboxes(labels=labels) == []
