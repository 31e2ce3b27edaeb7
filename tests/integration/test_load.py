"""More input, output and events than the buffers between a caller and a process can hold."""

import hashlib
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import pytest

import sandkeeper
from sandkeeper.v1 import command_pb2, sandbox_service_pb2
from sandkeeper.v1 import session_service_pb2 as pb
from tests.harness.events import list_events
from tests.harness.observing import wait_for_state
from tests.harness.server import fails_with, failure_of
from tests.harness.waiting import PATIENCE, wait_for

MIB = 1 << 20


def start_sleeper(box, command_id):
    command = {"argv": ["sleep", "1000"]}
    request = pb.StartCommandRequest(
        sandbox_id=box.id, command_id=command_id, command=command, open_stdin=True
    )
    box.server.sessions.StartCommand(request, timeout=PATIENCE)


def write(box, command_id, size):
    request = pb.WriteStdinRequest(sandbox_id=box.id, command_id=command_id, data=bytes(size))
    return box.server.sessions.WriteStdin.future(request, timeout=PATIENCE)


def refusals(calls, count):
    wait_for(lambda: sum(call.done() for call in calls) >= count)
    failures = [failure_of(call.exception()) for call in calls if call.done()]
    assert all(failure.retry_after for failure in failures)
    return [(failure.reason, failure.metadata.get("scope")) for failure in failures]


@pytest.fixture
def create(server):
    with ExitStack() as stack:

        def create(**resources):
            box = server.create(resources=resources)
            stack.callback(box.destroy)
            return box

        yield create


@pytest.fixture
def small_box(create, memory_limit):
    return create(memory_bytes=32 * MIB)


def test_input_that_nobody_reads_fits_the_least_memory_limit(small_box):
    for n in range(12):
        start_sleeper(small_box, f"c{n}")
    writes = [write(small_box, f"c{n}", 3 * MIB) for n in range(12)]
    assert refusals(writes, 11) == [("OVERLOADED", "sandbox")] * 11
    assert small_box.output("echo alive") == "alive\n"
    assert small_box.get().instance_id == small_box.created.instance_id


def test_the_sdk_gets_more_input_through_than_the_sandbox_can_hold(server, small_box):
    """Queued input fills the allowance, and the command that it waits for needs room too."""
    sizes = [MIB, MIB // 4, MIB // 4] * 16
    with sandkeeper.Client(server.address) as client, ThreadPoolExecutor(len(sizes)) as threads:
        box = client.get_sandbox(small_box.id)
        counts = threads.map(lambda size: int(box.exec("sleep 0.02; wc -c", stdin=bytes(size)).stdout), sizes)
        assert list(counts) == sizes
    assert small_box.get().instance_id == small_box.created.instance_id


def test_a_burst_that_a_sandbox_cannot_hold_gets_through_for_a_client_that_does_not_retry(server, small_box):
    request = pb.ExecRequest(sandbox_id=small_box.id, command={"script": "wc -c", "stdin": bytes(3 * MIB)})
    calls = [server.sessions.Exec.future(request, timeout=PATIENCE) for _ in range(3)]
    assert [int(call.result().stdout.text) for call in calls] == [3 * MIB] * 3


def test_a_write_with_an_offset_gets_past_the_input_that_waits_for_its_command(server, small_box):
    start_sleeper(small_box, "full")
    waiting = [write(small_box, "full", 3 * MIB) for _ in range(2)]
    assert refusals(waiting, 1) == [("OVERLOADED", "sandbox")]
    names = {"sandbox_id": small_box.id, "command_id": "reader"}
    command = {"script": "sha256sum > /tmp/part; mv /tmp/part /tmp/sum"}
    server.sessions.StartCommand(pb.StartCommandRequest(**names, command=command, open_stdin=True))
    data = random.Random(1).randbytes(MIB + 5)
    written = server.sessions.WriteStdin(pb.WriteStdinRequest(**names, data=data, offset=0, close=True))
    assert written.next_offset == len(data)
    digest = small_box.output("until [ -e /tmp/sum ]; do sleep 0.05; done; cat /tmp/sum").split()[0]
    assert digest == hashlib.sha256(data).hexdigest()


def test_a_request_that_never_comes_gets_the_servers_own_error(server):
    never = threading.Event()
    call = server.channel.stream_unary("/sandkeeper.v1.SessionService/Exec")
    try:
        with fails_with("DEADLINE_EXCEEDED"):
            call(iter(never.wait, True), timeout=3)
    finally:
        never.set()


def test_bytes_in_flight_are_bounded_for_a_sandbox_and_for_the_server(start_server):
    server = start_server(sandbox_max_bytes_in_flight="4MiB", max_bytes_in_flight="7MiB")
    boxes = [server.create() for _ in range(3)]
    for box in boxes:
        start_sleeper(box, "c")
    first = [write(boxes[0], "c", 3 * MIB) for _ in range(3)]
    assert refusals(first, 2) == [("OVERLOADED", "sandbox")] * 2
    others = [write(box, "c", 3 * MIB) for box in boxes[1:]]
    assert refusals(others, 1) == [("OVERLOADED", "server")]

    server.sessions.KillCommand(pb.KillCommandRequest(sandbox_id=boxes[0].id, command_id="c"))
    wait_for(lambda: all(call.done() for call in first))
    assert boxes[0].output("wc -c", stdin=bytes(3 * MIB)) == f"{3 * MIB}\n"


def test_a_request_that_is_not_a_message_is_refused(server):
    with fails_with("INVALID_ARGUMENT"):
        server.channel.unary_unary("/sandkeeper.v1.SessionService/Exec")(b"\xff", timeout=PATIENCE)


def test_output_does_not_count_as_the_sandboxs_files(server, create):
    box = create(disk_bytes=16 * MIB)
    request = pb.StreamExecRequest(sandbox_id=box.id, command={"script": "head -c 10M /dev/zero"})
    for _ in range(3):
        assert sum(len(message.output.data) for message in server.sessions.StreamExec(request)) == 10 * MIB
    assert box.call("GetSandboxUsage").disk_bytes < 2 * MIB


def test_what_hides_among_the_guests_records_is_uncounted_only_up_to_a_bound(create):
    box = create(disk_bytes=16 * MIB)
    state = box.server.data_dir / "local/sandboxes" / box.created.uid / "files/var/lib/sandkeeper"
    with (state / "commands.new").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, 136 * MIB)
    assert 8 * MIB <= box.call("GetSandboxUsage").disk_bytes < 10 * MIB


@pytest.mark.parametrize("provider", ["local", "docker"])
def test_a_crashed_sandboxs_events_come_before_its_end(server_of, provider):
    box = server_of(provider).create()
    start_sleeper(box, "cut")
    os.kill(box.created.pid, signal.SIGKILL)
    wait_for_state(box, "STOPPED")
    box.destroy()
    *_, finished, destroyed = list_events(box.server, sandbox_id=box.id)
    assert (finished.data.command_id, destroyed.event_type) == ("cut", "sandbox.destroyed")
    assert finished.data.result.outcome == command_pb2.COMMAND_OUTCOME_LOST


def test_every_call_that_succeeded_before_a_destroy_has_its_event(server, box):
    done = []

    def churn(name):
        names = {"sandbox_id": box.id, "session_id": name}
        with suppress(grpc.RpcError):
            while True:
                done.append(server.sessions.CreateSession(pb.CreateSessionRequest(**names), timeout=PATIENCE))
                done.append(server.sessions.DeleteSession(pb.DeleteSessionRequest(**names), timeout=PATIENCE))

    with ThreadPoolExecutor(20) as threads:
        threads.map(churn, map(str, range(20)))
        wait_for(lambda: len(done) > 300)
        box.destroy()
    events = list_events(server, sandbox_id=box.id)
    assert len([event for event in events if event.data.session_id]) >= len(done)
    assert "sandbox.events_lost" not in [event.event_type for event in events]


@pytest.mark.slow
def test_calls_that_end_work_overtake_a_backlog_of_others(server):
    sandboxes, missing = sandbox_service_pb2, {"sandbox_id": "missing"}
    with ExitStack() as stack:
        server.create().destroy()  # The channel is connected from here on.
        server.process.send_signal(signal.SIGSTOP)
        stack.callback(server.process.send_signal, signal.SIGCONT)
        request = sandboxes.GetSandboxRequest(**missing)
        backlog = [server.sandboxes.GetSandbox.future(request, timeout=PATIENCE) for _ in range(1000)]
        urgent = [
            server.sessions.KillCommand.future(pb.KillCommandRequest(**missing, command_id="any"), PATIENCE),
            server.sandboxes.StopSandbox.future(sandboxes.StopSandboxRequest(**missing), PATIENCE),
            server.sandboxes.DestroySandbox.future(sandboxes.DestroySandboxRequest(**missing), PATIENCE),
        ]
        ended = []
        for call in (*backlog, *urgent):
            call.add_done_callback(ended.append)

    wait_for(lambda: len(ended) == len(backlog) + len(urgent))

    assert max(map(ended.index, urgent)) < max(map(ended.index, backlog[:800]))
    assert {failure_of(call.exception()).reason for call in backlog} == {"SANDBOX_NOT_FOUND"}
