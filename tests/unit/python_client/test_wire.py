"""The blocking client's requests, retries and errors, against grpcio-testing's scripted channel."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import NoneType, SimpleNamespace
from unittest.mock import AsyncMock

import grpc
import grpc_testing
import pytest
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2

import sandkeeper
from sandkeeper import errors
from sandkeeper._wire import connection
from sandkeeper._wire.transport import BlockingTransport
from sandkeeper.options import command_spec, sandbox_spec
from sandkeeper.v1 import event_pb2, file_service_pb2, sandbox_pb2, server_info_pb2, webhook_service_pb2
from sandkeeper.v1 import sandbox_service_pb2 as sandboxes
from sandkeeper.v1 import session_service_pb2 as sessions
from sandkeeper_server.errors import Reason
from tests.harness.waiting import wait_for

SERVICES = [
    service
    for module in (sandboxes, sessions, file_service_pb2, webhook_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
METHODS = {method.name: method for service in SERVICES for method in service.methods}
OK = (), grpc.StatusCode.OK, ""
LOST = (), grpc.StatusCode.UNAVAILABLE, "Socket closed"
EXITED = {"outcome": "COMMAND_OUTCOME_EXITED", "exit_code": 0}
CREDENTIAL = sandkeeper.Credential.bearer("a.example", "token")


def refusal(reason, code=None, retry_after=None, **metadata):
    details = [error_details_pb2.ErrorInfo(reason=reason, domain="sandkeeper", metadata=metadata)]
    if retry_after:
        details.append(error_details_pb2.RetryInfo(retry_delay={"seconds": retry_after}))
    status = status_pb2.Status(details=[any_pb2.Any() for _ in details])
    for packed, detail in zip(status.details, details, strict=True):
        packed.Pack(detail)
    trailer = (("grpc-status-details-bin", status.SerializeToString()),)
    return trailer, code or grpc.StatusCode[Reason[reason].code.name], "what to do"


def running(instance_id="one"):
    return sandbox_pb2.Sandbox(
        sandbox_id="box", uid="u", instance_id=instance_id, state="SANDBOX_STATE_RUNNING"
    )


class ScriptedChannel:
    """The test plays the server while the client's call runs in another thread."""

    def __init__(self):
        self.channel = grpc_testing.channel(SERVICES, grpc_testing.strict_real_time())
        self.begin = ThreadPoolExecutor(1).submit

    def __getattr__(self, kind):
        # The generated stubs pass an argument that grpcio-testing does not know.
        return lambda *arguments, _registered_method, **named: getattr(self.channel, kind)(
            *arguments, **named
        )

    def answer(self, method, response=None, status=OK):
        self.metadata, request, rpc = self.channel.take_unary_unary(METHODS[method])
        request = type(request).FromString(request.SerializeToString())
        rpc.terminate(response, *status)
        return request

    def stream(self, method, *responses, status=OK):
        _, request, rpc = self.channel.take_unary_stream(METHODS[method])
        request = type(request).FromString(request.SerializeToString())
        for response in responses:
            rpc.send_response(response)
        # grpcio-testing drops the responses that are unread when an error ends the call.
        wait_for(lambda: not rpc._rpc_state._responses)
        rpc.terminate(*status)
        return request


@pytest.fixture
def wire(monkeypatch):
    wire = ScriptedChannel()
    monkeypatch.setattr(BlockingTransport, "_open", lambda *_: wire)
    return wire


@pytest.fixture
def client(wire):
    return sandkeeper.Client("127.0.0.1:1", api_key="key", ca_file="")


@pytest.fixture
def box(wire, client):
    call = wire.begin(client.get_sandbox, "box")
    wire.answer("GetSandbox", sandboxes.GetSandboxResponse(sandbox=running()))
    return call.result()


def test_create_chooses_an_id_and_sends_the_key_and_the_options(wire, client):
    call = wire.begin(client.create_sandbox, allowed_hosts="pypi.org", idle_timeout=0, ttl=1.5, cpus=2)
    request = wire.answer("CreateSandbox", sandboxes.CreateSandboxResponse(sandbox=running()))
    assert call.result().info.state == "running"
    assert ("authorization", "Bearer key") in wire.metadata
    assert request.sandbox_id
    assert request.spec == sandbox_pb2.SandboxSpec(
        network={"mode": "NETWORK_MODE_ALLOWLIST", "allowed_hosts": ["pypi.org"]},
        resources={"cpus": 2},
        idle_timeout={},
        ttl={"seconds": 1, "nanos": 500_000_000},
    )


@pytest.mark.parametrize(("attempt_seconds", "survives"), [(100, True), (20, False)])
def test_the_time_that_a_call_was_connected_is_not_a_wait_for_the_server(
    wire, box, monkeypatch, attempt_seconds, survives
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(connection, "time", clock)
    monkeypatch.setattr(BlockingTransport, "sleep", AsyncMock())
    call = wire.begin(box.wait_for_port, 80, timeout=None)
    for _ in range(4):
        *_, rpc = wire.channel.take_unary_unary(METHODS["WaitForPort"])
        clock.now += attempt_seconds
        rpc.terminate(None, *LOST)
    if survives:
        wire.answer("WaitForPort", sandboxes.WaitForPortResponse())
    assert isinstance(call.exception(), NoneType if survives else errors.ConnectionFailedError)


def test_a_misspelled_option_or_word_is_refused_before_any_call(client):
    with pytest.raises(TypeError, match="'memory'"):
        client.create_sandbox(memory=1)
    with pytest.raises(ValueError, match="none, public, allowlist"):
        client.create_sandbox(network="open")


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda box: box.exec(b"ls"), "command must be a string or a list"),
        (lambda box: box.exec(["sleep", 1]), r"command\[1\] must be a string, not int"),
        (lambda box: box.exec("id", user=0), "user must be a string"),
        (lambda box: box.exec("env", env={"PORT": 80}), r"env\['PORT'\] must be a string"),
        (lambda box: box.exec("env", secret_env={"KEY": None}), r"secret_env\['KEY'\] must be a string"),
        (lambda box: box.exec("env", env=["A=1"]), "env must be a mapping"),
        (lambda box: box.exec("ls", timeout="10s"), "timeout must be a number of seconds"),
        (lambda box: box.exec("ls", timeout=math.inf), "timeout must be finite"),
        (lambda box: box.exec("cat", stdin=Path("f")), "stdin must be text, bytes, an open file"),
        (lambda box: box.stream("top", terminal=True), r"terminal must be \(rows, columns\)"),
        (lambda box: box.files.write("f.json", {"a": 1}), "data must be text, bytes"),
        (lambda box: box.update(network=True), "network must be one of"),
        (lambda box: box.update(labels={"run": 1}), r"labels\['run'\] must be a string"),
        (lambda box: box.expose_port("80"), "port must be a whole number"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_by_name(box, mistake, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        mistake(box)


def test_a_block_that_was_not_entered_says_so(client):
    with pytest.raises(AttributeError, match="create_sandbox"):
        client.sandbox().exec("ls")


def test_paths_are_text_and_whole_floats_are_numbers():
    command = command_spec(["ls", Path("a")], {"cwd": Path("/tmp")}, b"")
    spec = sandbox_spec({"workdir": Path("/app"), "memory_bytes": 2e9})
    assert (command.argv, command.cwd) == (["ls", "a"], "/tmp")
    assert (spec.workdir, spec.resources.memory_bytes) == ("/app", 2_000_000_000)


def test_update_masks_exactly_what_was_given(wire, box):
    call = wire.begin(box.update, ttl=None, labels={}, allowed_hosts=["a.example"])
    request = wire.answer("UpdateSandbox", sandboxes.UpdateSandboxResponse(sandbox=running()))
    call.result()
    assert request.update_mask.paths == ["expire_time", "labels", "network"]
    assert (request.if_uid, request.HasField("expire_time")) == ("u", False)


@pytest.mark.parametrize("reason", Reason.__members__)
def test_every_reason_of_the_server_has_its_own_exception_class(wire, reason):
    client = sandkeeper.Client("127.0.0.1:1", ca_file="", retry_for=0)
    call = wire.begin(client.delete_snapshot, "snapshot")
    wire.answer("DeleteSnapshot", status=refusal(reason, retry_after=3, field="f"))
    error = call.exception()
    assert vars(type(error))["reason"] == reason
    assert isinstance(error, getattr(errors, Reason[reason].code.name.title().replace("_", "") + "Error"))
    assert (str(error), error.metadata, error.retry_after) == ("what to do", {"field": "f"}, 3)


def test_a_reason_from_a_newer_server_is_raised_by_its_code(wire, client):
    call = wire.begin(client.server_info)
    wire.answer("GetServerInfo", status=refusal("GADGET_NOT_FOUND", grpc.StatusCode.NOT_FOUND))
    assert (type(call.exception()), call.exception().reason) == (errors.NotFoundError, "GADGET_NOT_FOUND")


def test_a_server_that_never_answered_is_not_waited_for(wire, client):
    call = wire.begin(client.server_info)
    wire.answer("GetServerInfo", status=LOST)
    assert isinstance(call.exception(), errors.ConnectionFailedError)
    assert "127.0.0.1:1" in str(call.exception())


def test_a_call_that_is_not_safe_to_repeat_is_not_retried(wire, box):
    call = wire.begin(box.files.move, "a", "b")
    wire.answer("MoveFile", status=LOST)
    assert isinstance(call.exception(), errors.ConnectionFailedError)


def test_a_call_that_was_refused_unstarted_is_sent_again_whatever_it_does(wire, box):
    call = wire.begin(box.files.remove, "a")
    wire.answer("RemoveFile", status=refusal("OVERLOADED"))
    wire.answer("RemoveFile", file_service_pb2.RemoveFileResponse())
    assert call.result() is None


def test_retries_end_at_the_deadline(wire, box):
    def refresh():
        with sandkeeper.deadline(0.9):
            box.refresh()

    call = wire.begin(refresh)
    wire.answer("GetSandbox", status=refusal("STORE_UNAVAILABLE", retry_after=30))
    assert isinstance(call.exception(), errors.DeadlineExceededError)


def test_a_retried_exec_repeats_its_id_and_names_its_instance(wire, box):
    call = wire.begin(box.exec, "make", max_output_bytes=100)
    first = wire.answer("Exec", status=LOST)
    second = wire.answer("Exec", sessions.ExecResponse(result=EXITED, stdout={"text": "?", "data": b"\xff"}))
    assert first == second
    assert (bool(first.command_id), first.if_instance_id) == (True, "one")
    assert call.result().stdout_bytes == b"\xff"


def test_a_first_attempt_that_finds_another_instance_goes_to_it(wire, box):
    call = wire.begin(box.exec, "make", max_output_bytes=100)
    wire.answer("Exec", status=refusal("INSTANCE_CHANGED"))
    wire.answer("StartSandbox", sandboxes.StartSandboxResponse(sandbox=running("two")))
    assert wire.answer("Exec", sessions.ExecResponse(result=EXITED)).if_instance_id == "two"
    assert call.result().ok


def test_a_retry_that_finds_another_instance_does_not_run_again(wire, box):
    call = wire.begin(box.exec, "make")
    wire.stream("StreamExec", status=LOST)
    wire.stream("StreamExec", status=refusal("INSTANCE_CHANGED"))
    assert isinstance(call.exception(), errors.InstanceChangedError)


def test_output_resumes_at_its_offset_and_joins_a_split_character(wire, box):
    def output(data, offset):
        return sessions.StreamExecResponse(output={"stream": 1, "data": data, "next_offset": offset})

    started = sessions.StreamExecResponse(started={})
    call = wire.begin(lambda: [piece.text for piece in box.stream("make")])
    wire.stream("StreamExec", started, output(b"caf\xc3", 4), status=LOST)
    resumed = wire.stream(
        "StreamExec", started, output(b"\xa9", 5), sessions.StreamExecResponse(result=EXITED)
    )
    assert resumed.offset == 4
    assert call.result() == ["caf", "é"]


def test_a_watch_resumes_from_the_cursor_of_a_keep_alive(wire, client):
    response = event_pb2.WatchLifecycleEventsResponse
    call = wire.begin(lambda: next(client.watch_events(from_beginning=True)))
    wire.stream("WatchLifecycleEvents", response(keep_alive={}, cursor="c1"), status=LOST)
    resumed = wire.stream("WatchLifecycleEvents", response(event={"event_id": "e"}, cursor="c2"))
    assert (resumed.cursor, resumed.from_beginning) == ("c1", False)
    assert call.result().event_id == "e"


def test_a_log_stream_that_has_shown_nothing_still_resumes_where_it_began(wire, box):
    call = wire.begin(lambda: [entry.line for entry in box.stream_logs(tail=0)])
    wire.answer("GetLogs", sandboxes.GetLogsResponse(entries=[{"line": "old", "cursor": "c1"}]))
    wire.stream("StreamLogs", status=LOST)
    resumed = wire.stream("StreamLogs", sandboxes.StreamLogsResponse(entry={"line": "new", "cursor": "c2"}))
    assert (resumed.cursor, resumed.HasField("tail")) == ("c1", False)
    assert call.result() == ["new"]


def test_lists_follow_their_pages(wire, client):
    call = wire.begin(client.list_snapshots)
    page = sandboxes.ListSnapshotsResponse
    wire.answer("ListSnapshots", page(snapshots=[{"snapshot_id": "a"}], next_page_token="more"))
    assert wire.answer("ListSnapshots", page(snapshots=[{"snapshot_id": "b"}])).page_token == "more"
    assert [snapshot.snapshot_id for snapshot in call.result()] == ["a", "b"]


def test_a_failed_clean_up_does_not_hide_the_exception_of_the_block(wire, client):
    def work():
        with client.sandbox():
            raise KeyError

    call = wire.begin(work)
    wire.answer("CreateSandbox", sandboxes.CreateSandboxResponse(sandbox=running()))
    assert wire.answer("DestroySandbox", status=refusal("INTERNAL")).if_uid == "u"
    assert isinstance(call.exception(), KeyError)
    assert call.exception().__notes__ == ["Cleaning up failed too: what to do"]


@pytest.mark.parametrize(
    ("option", "use"),
    [
        ("mounts", lambda client, _: client.sandbox(mounts=["cache:/cache"]).__enter__()),
        ("sudo", lambda client, _: client.create_sandbox(sudo=True)),
        ("credentials", lambda client, _: client.run_once("ls", credentials=[CREDENTIAL])),
        ("credentials", lambda _, box: box.update(credentials=[CREDENTIAL])),
        ("clean_env", lambda client, _: client.run_once("ls", clean_env=True)),
        ("clean_env", lambda _, box: box.exec("ls", clean_env=True)),
        ("clean_env", lambda _, box: box.exec("ls", clean_env=True, max_output_bytes=1)),
        ("service", lambda _, box: box.spawn("ls", service=True)),
        ("depth", lambda _, box: box.files.list(depth=2)),
    ],
)
def test_an_option_that_the_first_release_would_ignore_is_never_sent_to_it(wire, client, box, option, use):
    call = wire.begin(use, client, box)
    wire.answer("GetServerInfo", server_info_pb2.GetServerInfoResponse(limits={"max_labels": 64}))
    assert isinstance(call.exception(), errors.ServerOutdatedError)
    assert f"would ignore {option};" in str(call.exception())


def test_a_current_server_is_asked_only_once(wire, client):
    call = wire.begin(lambda: [client.create_sandbox(sudo=True) for _ in range(2)])
    wire.answer("GetServerInfo", server_info_pb2.GetServerInfoResponse(limits={"max_mounts": 16}))
    for _ in range(2):
        assert wire.answer("CreateSandbox", sandboxes.CreateSandboxResponse(sandbox=running())).spec.sudo
    assert len(call.result()) == 2


def test_a_call_that_the_server_lacks_says_that_it_is_older(wire, box):
    call = wire.begin(box.fork)
    wire.answer("ForkSandbox", status=((), grpc.StatusCode.UNIMPLEMENTED, "Method not found!"))
    assert isinstance(call.exception(), errors.ServerOutdatedError)
