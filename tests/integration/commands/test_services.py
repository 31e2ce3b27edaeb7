import http.client
import os
import signal
from urllib.parse import urlsplit

import pytest

from sandkeeper.v1 import sandbox_pb2
from sandkeeper.v1 import sandbox_service_pb2 as pb
from sandkeeper_guest.protocol import limits
from tests.harness.commands import call, command_ids, follow, outcome, record, result_of, start
from tests.harness.needs import needs_users, strongest_user_of
from tests.harness.server import fails_with
from tests.harness.waiting import PATIENCE, wait_for

# Test images have Perl, but not all have Python. The answer is the directory and $WORD.
SITE = r"""
use IO::Socket::INET; use Cwd;
select(undef, undef, undef, 0.2);
$site = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8123", Listen => 9, ReuseAddr => 1) or die "taken\n";
$SIG{PIPE} = "IGNORE";
while ($visitor = $site->accept) {
    $status = <$visitor> =~ m{/missing} ? 404 : 200;
    while (<$visitor>) { last if /^\r$/ }
    print $visitor "HTTP/1.0 $status X\r\n\r\n", getcwd(), " $ENV{WORD}";
    close $visitor;
}
"""


def serve(box, **fields):
    return start(box, 'perl -e "$SITE"', env={"SITE": SITE}, **fields)


def visit(url):
    address = urlsplit(url)
    connection = http.client.HTTPConnection("127.0.0.1", address.port, timeout=PATIENCE)
    try:
        connection.request("GET", "/", headers={"Host": address.netloc})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def test_a_service_answers_the_request_that_wakes_it_with_the_state_of_its_first_start(any_box):
    box = any_box
    box.output("cd /tmp; export WORD=first")
    service = serve(box, service=True)
    box.call("WaitForPort", port=8123, http_path="/", command_id=service)
    url = box.call("ExposePort", port=8123).url
    box.output("cd /; WORD=later")
    for _ in range(2):
        box.call("StopSandbox")
        assert visit(url) == (200, "/tmp first")
    again = record(box, service)
    assert (again.service, again.HasField("result"), again.instance_id) == (
        True,
        False,
        box.get().instance_id,
    )
    assert serve(box, service=True, command_id=service) == service

    assert not call(box, "KillCommand", command_id=service).command.service
    box.call("StopSandbox")
    assert visit(url)[0] == 502


def test_a_dev_server_survives_an_idle_stop(server):
    box = server.create(idle_timeout={"seconds": 1})
    serve(box, service=True)
    url = box.call("ExposePort", port=8123).url
    wait_for(lambda: box.get().state == sandbox_pb2.SANDBOX_STATE_STOPPED)
    assert visit(url)[0] == 200
    box.destroy()


def test_a_request_waits_for_a_server_that_its_service_has_put_in_the_background(box):
    start(box, 'nohup perl -e "$SITE" >/dev/null 2>&1 &', env={"SITE": SITE}, service=True)
    url = box.call("ExposePort", port=8123).url
    box.call("StopSandbox")
    assert visit(url)[0] == 200


@pytest.mark.parametrize("script", ["true", "sleep 99 & exit 1"])
def test_a_request_does_not_wait_for_a_service_that_is_over(box, script):
    start(box, script, service=True)
    url = box.call("ExposePort", port=8123).url
    box.call("StopSandbox")
    assert visit(url)[0] == 502


def test_a_service_comes_back_after_a_crash_with_its_input(box):
    service = start(box, argv=["sh", "-c", "cat; exec sleep 99"], stdin=b"given", service=True)
    before = box.get()
    os.kill(before.pid, signal.SIGKILL)
    wait_for(lambda: box.get().state != before.state or box.get().instance_id != before.instance_id)
    follow(box, service).until(b"given")
    assert record(box, service).instance_id != before.instance_id


def test_what_ends_a_service_and_what_does_not(box):
    call(box, "CreateSession", session_id="s")
    for name in ("exited", "hung-up", "terminated", "deleted"):
        script = f"echo {name} >>/tmp/starts; echo up" + ("" if name == "exited" else "; sleep 99")
        start(box, script, command_id=name, service=True, session_id="s" * (name == "deleted"))
        follow(box, name).until(b"up")
    start(box, argv=["absent"], command_id="absent", service=True)
    call(box, "KillCommand", command_id="hung-up", signal=signal.SIGHUP)
    call(box, "KillCommand", command_id="terminated", signal=signal.SIGTERM)
    call(box, "DeleteSession", session_id="s")
    box.output("rm /tmp/starts")
    box.call("StopSandbox")

    services = [name for name in command_ids(box) if record(box, name).service]
    assert services == ["exited", "hung-up"]
    for name in services:
        follow(box, name).until(b"up")
    assert box.output("sort /tmp/starts").split() == services


def test_a_sandbox_from_a_snapshot_has_no_services(box):
    start(box, "sleep 99", service=True)
    snapshot_id = box.call("CreateSnapshot").snapshot.snapshot_id
    copy = box.server.create(snapshot_id=snapshot_id)
    assert command_ids(copy) == []
    copy.destroy()
    box.server.sandboxes.DeleteSnapshot(pb.DeleteSnapshotRequest(snapshot_id=snapshot_id))


def test_a_service_gets_the_current_secrets_and_stores_none(server):
    box = server.create(secret_env={"TOKEN": "first-secret"})
    box.output("export COPY=$TOKEN")
    service = start(box, 'echo "$TOKEN."; sleep 99', service=True)
    search = ["grep", "-r", "first-secret", "/var/lib/sandkeeper"]
    assert box.exec(argv=search, user=strongest_user_of(server)).stdout.text == ""
    box.call("UpdateSandbox", secret_env={"TOKEN": "second-secret"})
    box.call("StopSandbox")
    follow(box, service).until(b"second-secret.")
    box.destroy()


def test_a_spoiled_service_does_not_keep_the_sandbox_from_waking(one_id_box):
    box = one_id_box
    for name in ("spoiled", "whole"):
        start(box, "echo up; sleep 99", command_id=name, service=True)
    box.output("echo junk >/var/lib/sandkeeper/shells/spoiled.service")
    box.call("StopSandbox")
    assert [record(box, name).service for name in ("spoiled", "whole")] == [False, True]


def test_bad_services_are_refused_and_leave_nothing(box):
    for field, fields in {
        "command.secret_env": {"secret_env": {"A": "b"}},
        "open_stdin": {"open_stdin": True},
        "terminal": {"terminal": {}},
    }.items():
        with fails_with("INVALID_ARGUMENT") as failure:
            start(box, "true", service=True, **fields)
        assert failure.metadata["field"] == field
    with fails_with("LIMIT_EXCEEDED"):
        start(box, "true", service=True, stdin=bytes(limits.MAX_SERVICE_BYTES))
    assert command_ids(box) == []
    services = [start(box, argv=["true"], service=True) for _ in range(limits.MAX_SERVICES)]
    with fails_with("TOO_MANY_SERVICES"):
        start(box, argv=["true"], service=True)
    call(box, "KillCommand", command_id=services[0])
    assert outcome(result_of(box, start(box, argv=["true"], service=True))) == "EXITED"


@needs_users
def test_a_service_of_an_unknown_user_is_refused_and_leaves_nothing(box):
    with fails_with("USER_NOT_FOUND"):
        start(box, "true", service=True, user="nobody-here")
    assert command_ids(box) == []


def test_waiting_for_a_port_ends_with_the_command_and_quotes_the_end_of_its_output(any_box):
    command = start(any_box, "seq 9999; sleep 0.1; echo no $KEY >&2; exit 3", secret_env={"KEY": "hush-hush"})
    for _ in ("while it runs", "after its end"):
        with fails_with("COMMAND_EXITED") as failure:
            any_box.call("WaitForPort", port=8123, command_id=command)
        assert failure.message.endswith(r"9999\nno [redacted]")
        assert failure.metadata["exit_code"] == "3"


@pytest.mark.slow
def test_a_wait_that_runs_out_says_how_the_last_attempt_failed(start_server):
    """The deadline is the server's, because a client's own timer can come before the answer."""
    box = start_server(default_deadline=3).create()

    def overdue(**fields):
        request = pb.WaitForPortRequest(sandbox_id=box.id, port=8123, **fields)
        with fails_with("DEADLINE_EXCEEDED") as failure:
            box.server.sandboxes.WaitForPort(request)
        return failure.message

    box.output("true")
    assert "refused" in overdue()
    serve(box)
    box.call("WaitForPort", port=8123)
    assert "status 404" in overdue(http_path="/missing")
    second = serve(box)
    result_of(box, second)
    with fails_with("COMMAND_EXITED") as failure:
        box.call("WaitForPort", port=8123, command_id=second)
    assert failure.message.endswith("taken")


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ("INVALID_ARGUMENT", {"port": 0}),
        ("INVALID_ARGUMENT", {"port": 80, "http_path": "/ HTTP/1.1\r\nA: b"}),
        ("COMMAND_NOT_FOUND", {"port": 80, "command_id": "none"}),
    ],
)
def test_a_bad_wait_is_refused(box, reason, fields):
    with fails_with(reason):
        box.call("WaitForPort", **fields)
