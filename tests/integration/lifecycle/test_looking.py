"""Calls with `no_wake`."""

from contextlib import suppress
from datetime import timedelta

import grpc
import pytest

import sandkeeper
from sandkeeper import errors
from sandkeeper.v1 import file_service_pb2, session_service_pb2
from tests.harness.commands import call, start
from tests.harness.files import Files
from tests.harness.server import fails_with
from tests.harness.waiting import wait_for

FILE_CALLS = {
    "ReadFile": {"path": "file"},
    "StatFile": {"path": "file"},
    "ListDirectory": {},
    "SearchFiles": {"pattern": "x"},
    "WatchFiles": {},
    "DownloadArchive": {},
}
SESSION_CALLS = {
    "GetSession": {},
    "ListSessions": {},
    "GetCommand": {"command_id": "c"},
    "ListCommands": {},
    "StreamCommand": {"command_id": "c"},
}


def look(box, method):
    """A stream is read up to its first message."""
    if method in FILE_CALLS:
        answer = Files(box).call(method, no_wake=True, **FILE_CALLS[method])
    else:
        answer = call(box, method, no_wake=True, **SESSION_CALLS[method])
    if hasattr(answer, "cancel"):
        next(answer)
        answer.cancel()


def test_every_session_and_file_call_that_only_reads_can_look():
    for proto, listed in ((file_service_pb2, FILE_CALLS), (session_service_pb2, SESSION_CALLS)):
        (service,) = proto.DESCRIPTOR.services_by_name.values()
        reading = {each.name for each in service.methods if each.GetOptions().idempotency_level == 1}
        looking = {each.name for each in service.methods if "no_wake" in each.input_type.fields_by_name}
        assert reading == looking == set(listed)


def test_looking_is_not_activity_and_wakes_nothing(box):
    box.output("echo x > file")
    start(box, "while echo x; do sleep 0.01; done", command_id="c", terminal={}, daemon=True)
    following = call(box, "StreamCommand", command_id="c", no_wake=True)
    next(following)
    for method in FILE_CALLS | SESSION_CALLS:
        look(box, method)

    def stops_while_looked_at():
        for method in FILE_CALLS | SESSION_CALLS:
            with suppress(grpc.RpcError, StopIteration):
                look(box, method)
        return box.get().state_reason == "idle"

    box.call("UpdateSandbox", idle_timeout=timedelta(seconds=1))
    wait_for(stops_while_looked_at)
    stopped = box.get().instance_id
    for method in FILE_CALLS | SESSION_CALLS:
        with fails_with("SANDBOX_STOPPED"):
            look(box, method)
    assert box.get().instance_id == stopped


def test_a_look_waits_for_a_start_that_is_under_way(box):
    box.output("echo x > file")
    box.call("StopSandbox")
    box.call("StartSandbox", no_wait=True)
    assert Files(box).read("file", no_wake=True) == b"x\n"


def test_a_client_that_only_looks_still_wakes_a_sandbox_to_work_in_it(box):
    box.call("StopSandbox")
    with sandkeeper.Client(box.server.address, no_wake=True) as client:
        handle = client.get_sandbox(box.id)
        for read in (lambda: handle.files.read_text("file"), handle.files.list, handle.list_commands):
            with pytest.raises(errors.SandboxStoppedError):
                read()
        handle.files.write("file", "x")
        assert handle.files.read_text("file") == "x"
        assert not client.server_info().read_only
