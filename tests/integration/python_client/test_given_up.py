"""Calls that are given up after the server has answered, when it no longer undoes them by itself."""

import asyncio
import sys
import threading

import pytest

import sandkeeper
from sandkeeper import errors
from sandkeeper._wire import deadlines
from sandkeeper._wire.lasting import MAX_THREADS
from sandkeeper._wire.transport import AsyncioTransport, BlockingTransport
from sandkeeper.v1.sandbox_service_pb2 import CreateSandboxRequest, DestroySandboxRequest, ForkSandboxRequest
from sandkeeper.v1.session_service_pb2 import KillCommandRequest, StartCommandRequest, WriteStdinRequest
from tests.harness.programs import run as run_program
from tests.harness.server import clean_environment
from tests.harness.waiting import PATIENCE

pytestmark = pytest.mark.slow

MAKING = CreateSandboxRequest | ForkSandboxRequest
UNDOING = DestroySandboxRequest | KillCommandRequest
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
def test_blocking_calls_leave_nothing(server, client, box, labels, monkeypatch, failure):
    unary = BlockingTransport.unary

    async def failing_late(transport, rpc, request, timeout):
        response = await unary(transport, rpc, request, timeout)
        if isinstance(request, MAKING):
            raise failure
        return response

    monkeypatch.setattr(BlockingTransport, "unary", failing_late)
    with sandkeeper.Client(server.address, api_key="", ca_file="") as other:
        for make in (other.create_sandbox, other.get_sandbox(box.id).fork):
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


def test_a_chosen_id_finds_the_sandbox_that_its_cancelled_block_made(client, labels, give_up):
    """The answer does not say whether this call made the sandbox, so the client may not destroy it."""
    give_up(lambda other: enter(other.sandbox(labels["test"], labels=labels)))
    (left,) = client.list_sandboxes(labels=labels)
    with client.sandbox(labels["test"], labels=labels) as again:
        assert again.info.uid == left.info.uid
    assert client.list_sandboxes(labels=labels) == []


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


def test_a_fork_that_is_answered_while_a_close_ends_blocks_leaves_nothing(
    server, client, box, labels, monkeypatch
):
    unary, forking, closing = AsyncioTransport.unary, asyncio.Event(), asyncio.Event()

    async def run():
        async def forking_late(transport, rpc, request, timeout):
            if isinstance(request, ForkSandboxRequest):
                forking.set()
                await closing.wait()
            elif isinstance(request, DestroySandboxRequest) and request.sandbox_id == older.id:
                closing.set()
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


def test_a_close_undoes_a_create_as_well_as_the_block_around_it(client, labels, give_up, monkeypatch):
    holding_back = AsyncioTransport.unary

    async def create_in_a_block(other):
        monkeypatch.setattr(AsyncioTransport, "unary", UNARY)
        async with other.sandbox(labels=labels):
            monkeypatch.setattr(AsyncioTransport, "unary", holding_back)
            await other.create_sandbox(labels=labels)

    give_up(create_in_a_block, "close")
    assert client.destroy_sandboxes(labels=labels) == []


@pytest.fixture
def out_of_time(server, monkeypatch):
    """Runs `use`, whose first `late` request takes effect and runs out of time, and then closes its client.

    No undo is sent until the caller has its error.
    """

    def run(use, late):
        unary, has_error, in_time = BlockingTransport.unary, threading.Event(), []

        async def failing_late(transport, rpc, request, timeout):
            if isinstance(request, UNDOING):
                in_time.append(has_error.wait(PATIENCE))
            response = await unary(transport, rpc, request, timeout)
            if isinstance(request, late):
                raise errors.DeadlineExceededError("it has passed")
            return response

        with (
            monkeypatch.context() as patch,
            sandkeeper.Client(server.address, api_key="", ca_file="") as other,
        ):
            patch.setattr(BlockingTransport, "unary", failing_late)
            with pytest.raises(errors.DeadlineExceededError):
                use(other)
            has_error.set()
        assert all(in_time), "the error waited for the undo"

    return run


def test_the_error_of_a_create_or_a_fork_does_not_wait_for_its_undo(client, box, labels, out_of_time):
    for use in (
        lambda other: other.create_sandbox(labels=labels),
        lambda other: other.sandbox(labels=labels).__enter__(),
        lambda other: other.get_sandbox(box.id).fork(2, labels=labels),
    ):
        out_of_time(use, MAKING)
        assert client.destroy_sandboxes(labels=labels) == []


@pytest.mark.parametrize(
    ("late", "options"),
    [(StartCommandRequest, {}), (WriteStdinRequest, {}), (WriteStdinRequest, {"command_id": "named"})],
)
def test_the_error_of_a_spawn_does_not_wait_for_its_kill(box, out_of_time, late, options):
    out_of_time(lambda other: other.get_sandbox(box.id).spawn(["cat"], stdin=[b"part"], **options), late)
    assert [command.info.result and command.info.result.outcome for command in box.list_commands()] == [
        "cancelled"
    ]


def test_an_unanswered_spawn_spares_the_command_that_already_had_its_id(box, out_of_time):
    options, late = {"command_id": "named", "open_stdin": True}, StartCommandRequest
    earlier = box.spawn(["cat"], stdin=[b"one "], **options)
    out_of_time(lambda other: other.get_sandbox(box.id).spawn(["cat"], stdin=[b"one "], **options), late)
    earlier.write_stdin("two", close=True)
    assert earlier.wait().check().stdout == "one two"


# It never closes its client, and no undo is sent until its loop and its main thread have ended.
EXITING_AT_ONCE = """
import asyncio, sys, threading, sandkeeper
from sandkeeper._wire.transport import AsyncioTransport, BlockingTransport

def hold_back(kind, unary):
    async def held_back(transport, rpc, request, timeout):
        if type(request).__name__ == "DestroySandboxRequest":
            threading.main_thread().join()
        response = await unary(transport, rpc, request, timeout)
        if type(request).__name__ == "CreateSandboxRequest":
            asyncio.current_task().cancel()
            await asyncio.Event().wait()
        return response
    kind.unary = held_back

for kind in (AsyncioTransport, BlockingTransport):
    hold_back(kind, kind.unary)
try:
    asyncio.run(sandkeeper.AsyncClient().create_sandbox(labels={"test": sys.argv[1]}))
except asyncio.CancelledError:
    print("cancelled")
"""


def test_a_script_that_exits_on_the_error_leaves_nothing(server, client, labels):
    environment = clean_environment(SANDKEEPER_ADDRESS=server.address)
    assert (
        run_program(sys.executable, "-c", EXITING_AT_ONCE, labels["test"], env=environment) == "cancelled\n"
    )
    assert client.destroy_sandboxes(labels=labels) == []


@pytest.mark.parametrize("server_answers", [True, False])
def test_many_undos_share_a_few_threads_and_one_wait_for_a_silent_server(server, monkeypatch, server_answers):
    all_given_up, sent, count = threading.Event(), [], 3 * MAX_THREADS

    async def held_back(transport, rpc, request, timeout):
        if isinstance(request, UNDOING):
            sent.append((threading.current_thread(), transport, deadlines.expiry()))
            all_given_up.wait(PATIENCE)
            if server_answers:
                return
        raise errors.DeadlineExceededError("it has passed")

    monkeypatch.setattr(BlockingTransport, "unary", held_back)
    with sandkeeper.Client(server.address, api_key="", ca_file="") as other:
        for _ in range(count):
            with pytest.raises(errors.DeadlineExceededError):
                other.create_sandbox()
        with deadlines.cleanup_deadline():
            one_wait = deadlines.expiry()
        all_given_up.set()
    threads, transports, expiries = zip(*sent, strict=True)
    assert (len(sent), len(set(transports))) == (count, 1)
    assert len(set(threads)) <= MAX_THREADS
    assert (max(expiries) > one_wait) == server_answers


CLOSING_AFTER_THE_MAIN_THREAD = """
import asyncio, threading, sandkeeper

async def give_up():
    async with sandkeeper.AsyncClient() as client:
        try:
            with sandkeeper.deadline(1e-9):
                await client.create_sandbox()
        except sandkeeper.errors.DeadlineExceededError:
            threading.main_thread().join()
    print("closed")

asyncio.run(asyncio.to_thread(int))
threading.Thread(target=asyncio.run, args=[give_up()]).start()
"""


def test_an_asyncio_client_closes_after_the_main_thread_has_ended(server):
    environment = clean_environment(SANDKEEPER_ADDRESS=server.address)
    assert run_program(sys.executable, "-c", CLOSING_AFTER_THE_MAIN_THREAD, env=environment) == "closed\n"


FORKING_DURING_AN_UNDO = """
import os, threading
from sandkeeper._wire.lasting import LastingWork

work, forked = LastingWork(), threading.Event()
work.start(forked.wait)
if os.fork() == 0:
    os._exit(work.count_threads())
print(os.wait()[1], work.count_threads())
forked.set()
"""


def test_the_child_of_a_fork_does_not_wait_for_its_parents_undos():
    assert run_program(sys.executable, "-W", "ignore", "-c", FORKING_DURING_AN_UNDO) == "0 1\n"
