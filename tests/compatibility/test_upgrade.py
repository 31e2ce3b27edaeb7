"""A real released server is put to work and stopped, and today's takes over its data and its sandboxes.

The tests share each upgraded deployment. Each has sandboxes of its own, and the last one destroys them all.
"""

import http.client
import os
import re
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest

from sandkeeper.v1 import event_pb2, sandbox_pb2
from sandkeeper.v1 import sandbox_service_pb2 as pb
from sandkeeper.v1 import webhook_service_pb2 as webhook_pb
from tests.conftest import scratch_directory
from tests.faults.processes import all_pids, read_proc
from tests.harness import commands
from tests.harness.api_key import use_key
from tests.harness.files import Files
from tests.harness.receiver import Receiver
from tests.harness.release import RELEASES
from tests.harness.server import Box, Server, fails_with
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.local.conftest import USERS, server_run_by

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

RELEASE = RELEASES[1]
PLUGINS = Path(__file__).parent / "plugins" / "1"
DEPLOYMENTS = [
    *(("local", "sqlite", user) for user in USERS),
    *(("local", "postgres", USERS[0]), ("docker", "sqlite", USERS[0]), ("docker", "postgres", USERS[0])),
]
SPEC = {"env": {"PLAIN": "text"}, "secret_env": {"TOKEN": "made-up-secret"}, "labels": {"team": "ml"}}
PREPARE = "mkdir sub; cd sub; echo old >file; v=1; f() { echo f$v; }; echo prepared"
INSPECT, AS_PREPARED = "f; cat file; echo $PLAIN $TOKEN", "f1\nold\ntext made-up-secret\n"
# Perl is in Debian's essential packages, and so in the test image.
SITE = r"""
$listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 5, ReuseAddr => 1) or die;
while ($caller = $listener->accept) {
    while (<$caller>) { last if /^\r$/ }
    print $caller "HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nhi";
    close $caller;
}"""
SERVING = {
    "main_command": ["perl", "-MIO::Socket::INET", "-e", SITE],
    "health_check": {"http_path": "/"},
    "port": 8000,
}


@dataclass
class Upgraded:
    server: Server
    receiver: Receiver
    boxes: dict
    before: dict
    """Each sandbox as the release last described it."""
    events: list
    keys: dict
    webhook_secret: str
    others_docker_objects: set


@pytest.fixture(scope="module", params=DEPLOYMENTS, ids="-".join)
def upgraded(request, backend_of):
    RELEASE.require()
    provider, database, user = request.param
    settings = {"webhook_allowed_networks": "127.0.0.0/8", "webhook_retry_delay": 0.1}
    if database == "postgres":
        settings["database_url"] = request.getfixturevalue("postgres").create_database()
        settings["encryption_key"] = "a made-up key, of more than 32 characters"
    with ExitStack() as stack:
        receiver = stack.enter_context(Receiver(lambda _: 503))
        directory = stack.enter_context(scratch_directory())
        server = stack.enter_context(
            server_run_by(user, directory, backend_of(provider), env={"PYTHONPATH": str(PLUGINS)}, **settings)
        )
        todays, server.command = server.command, released_command(user)
        deployment = put_to_work(server, receiver)
        assert server.stop() == 0
        server.command = todays
        use_key(server.start(), deployment.keys["full"])
        receiver.answer = lambda _: 204
        yield deployment


def released_command(user):
    if user == "root" or os.geteuid() != 0:
        return RELEASE.server_command
    return (RELEASE.python, RELEASE.directory / "tests/harness/ordinary_user.py", *RELEASE.server_command[1:])


def put_to_work(server, receiver):
    others = docker_objects(server)
    server.start()
    keys = {
        role: server.run("keys", "create", "--role", role).stdout.strip() for role in ("full", "read-only")
    }
    use_key(server, keys["full"])
    webhook = webhook_pb.CreateWebhookRequest(webhook_id="hook", url=receiver.url)
    secret = server.webhooks.CreateWebhook(webhook, timeout=PATIENCE).secret

    boxes = {name: server.create(name, **SPEC, **SERVING) for name in ("live", "stopped")}
    boxes["branched"] = server.create("branched", **SPEC)
    boxes["boxed"] = server.create("boxed", **SPEC, provider="boxed")
    for box in boxes.values():
        box.output(PREPARE, command_id="prepare")
    boxes["live"].output("sleep 1000 & job=$!")
    commands.start(boxes["live"], "echo before; cat", command_id="background", open_stdin=True)
    boxes["live"].call("ExposePort", port=8001)
    boxes["stopped"].call("CreateSnapshot", snapshot_id="base")
    boxes["fork"] = server.create("fork", snapshot_id="base")
    boxes["fork"].output("rm sub/file; echo own >sub/added")
    boxes["fork"].call("CreateSnapshot", snapshot_id="layered")
    for name in ("stopped", "boxed"):
        boxes[name].call("StopSandbox")
    wait_for(lambda: receiver.posts)
    before = {name: box.get() for name, box in boxes.items()}
    return Upgraded(server, receiver, boxes, before, all_events(server), keys, secret, others)


def all_events(server, **fields):
    request = event_pb2.ListLifecycleEventsRequest(limit=1000, **fields)
    return list(server.sandboxes.ListLifecycleEvents(request, timeout=PATIENCE).events)


def fetch(url):
    address = urlsplit(url)
    with closing(http.client.HTTPConnection("127.0.0.1", address.port, timeout=PATIENCE)) as connection:
        connection.request("GET", "/", headers={"Host": address.netloc})
        return connection.getresponse().read()


def lasting_parts(sandbox):
    names = ("uid", "instance_id", "state", "labels", "base_url", "ports", "pid", "create_time")
    return {name: getattr(sandbox, name) for name in names} | {"env": sandbox.spec.env}


def assert_has_new_features(box):
    assert Files(box).stat("/workspace", no_wake=True).path == "/workspace"
    assert box.output("echo ${v-unset}", clean_env=True) == "unset\n"
    if box.created.spec.provider == "local":  # The Docker image has no Python.
        assert commands.call(box, "RunCode", code="print(6 * 7)").result.exit_code == 0


def test_a_running_sandbox_goes_on_and_gets_new_features_at_its_next_wake(upgraded):
    box, before = upgraded.boxes["live"], upgraded.before["live"]
    assert lasting_parts(box.get()) == lasting_parts(before)
    assert box.output(f"kill -0 $job && {INSPECT}") == AS_PREPARED
    assert fetch(before.base_url) == b"hi"
    commands.call(box, "WriteStdin", command_id="background", data=b"after\n", close=True)
    pieces = commands.call(box, "StreamCommand", command_id="background")
    assert b"".join(piece.output.data for piece in pieces) == b"before\nafter\n"
    assert commands.call(box, "GetCommand", command_id="prepare", no_wake=True).command.result.exit_code == 0
    for attempt in (
        lambda: Files(box).stat("/workspace", no_wake=True),
        lambda: box.exec("true", clean_env=True),
        lambda: commands.call(box, "RunCode", code="1"),
    ):
        with fails_with("GUEST_OUTDATED"):
            attempt()
    assert box.get().instance_id == before.instance_id

    box.call("StopSandbox")

    assert fetch(before.base_url) == b"hi"
    assert box.output(INSPECT) == AS_PREPARED
    assert box.get().ports == before.ports
    assert box.output(PREPARE, command_id="prepare") == "prepared\n"
    assert_has_new_features(box)


@pytest.mark.parametrize("name", ["stopped", "boxed"], ids=["built_in", "plugin"])
def test_a_stopped_sandbox_wakes_whole(upgraded, name):
    box = upgraded.boxes[name]
    assert lasting_parts(box.get()) == lasting_parts(upgraded.before[name])
    assert "prepared" in [entry.line for entry in box.call("GetLogs").entries]
    with fails_with("SANDBOX_STOPPED"):
        Files(box).stat("/workspace", no_wake=True)
    assert box.get().state == sandbox_pb2.SANDBOX_STATE_STOPPED

    assert box.output(INSPECT) == AS_PREPARED
    assert_has_new_features(box)


def test_snapshots_and_their_forks_keep_their_files(upgraded):
    server, fork = upgraded.server, upgraded.boxes["fork"]
    listing = "ls sub; cat sub/*"
    assert server.create(snapshot_id="layered").output(listing) == fork.output(listing) == "added\nown\n"
    assert server.create(snapshot_id="base").output(listing) == "file\nold\n"

    server.sandboxes.DeleteSnapshot(pb.DeleteSnapshotRequest(snapshot_id="layered"), timeout=PATIENCE)
    fork.call("StopSandbox")
    assert fork.output(listing) == "added\nown\n"


def test_a_running_sandbox_is_forked_and_restored(upgraded):
    box = upgraded.boxes["branched"]
    box.output("echo new >file; v=2", command_id="later")
    [copy] = box.call("ForkSandbox").sandboxes
    assert Box(upgraded.server, copy).output(INSPECT) == "f2\nnew\ntext made-up-secret\n"
    assert box.get().instance_id == upgraded.before["branched"].instance_id

    box.call("RestoreSandbox", snapshot_id="base")

    assert box.output("cat /workspace/sub/file; echo $TOKEN") == "old\nmade-up-secret\n"
    assert {"prepare", "later"} <= set(commands.command_ids(box))
    assert_has_new_features(box)


def test_keys_keep_their_roles(upgraded):
    def call(method, request, key):
        with grpc.insecure_channel(upgraded.server.address) as channel:
            send = channel.unary_unary(f"/sandkeeper.v1.SandboxService/{method}")
            metadata = [("authorization", f"Bearer {key}")]
            return send(request.SerializeToString(), metadata=metadata, timeout=PATIENCE)

    reader = upgraded.keys["read-only"]
    assert b"branched" in call("ListSandboxes", pb.ListSandboxesRequest(), reader)
    for key, code in ((reader, "PERMISSION_DENIED"), ("unknown", "UNAUTHENTICATED")):
        with pytest.raises(grpc.RpcError) as refusal:
            call("StopSandbox", pb.StopSandboxRequest(sandbox_id="live"), key)
        assert refusal.value.code().name == code


def test_a_saved_cursor_resumes_and_pending_deliveries_arrive(upgraded):
    server, earlier = upgraded.server, upgraded.events
    events = all_events(server)
    assert events[: len(earlier)] == earlier
    assert "sandbox.events_lost" not in {event.event_type for event in events}

    request = event_pb2.WatchLifecycleEventsRequest(cursor=earlier[-3].cursor)
    watch = server.sandboxes.WatchLifecycleEvents(request, timeout=PATIENCE)
    watched = (message.event for message in watch if message.HasField("event"))
    expected = events[len(earlier) - 2 :]
    assert [next(watched) for _ in expected] == expected
    watch.cancel()

    ids = {event.event_id for event in events}
    wait_for(lambda: ids <= {post.event_id for post in upgraded.receiver.accepted()}, 3 * PATIENCE)
    assert all(post.verifies(upgraded.webhook_secret) for post in upgraded.receiver.posts)


def test_destroying_it_all_leaves_nothing(upgraded):
    server = upgraded.server
    sandboxes = server.sandboxes.ListSandboxes(pb.ListSandboxesRequest(), timeout=PATIENCE).sandboxes
    marks = {
        mark for each in (*sandboxes, *upgraded.before.values()) for mark in (each.uid, each.instance_id)
    }
    marks.discard("")
    assert leftovers(upgraded, marks)

    for sandbox in sandboxes:
        Box(server, sandbox).destroy()
    for snapshot in server.sandboxes.ListSnapshots(pb.ListSnapshotsRequest(), timeout=PATIENCE).snapshots:
        request = pb.DeleteSnapshotRequest(snapshot_id=snapshot.snapshot_id)
        server.sandboxes.DeleteSnapshot(request, timeout=PATIENCE)

    try:
        wait_for(lambda: not leftovers(upgraded, marks))
    except AssertionError:
        pytest.fail(f"these are left: {leftovers(upgraded, marks)}")
    assert "Traceback" not in server.log()


def leftovers(upgraded, marks):
    """What names one of these sandboxes or instances, and the files of any sandbox or snapshot."""
    server = upgraded.server
    seen = [read_proc(pid, "cmdline") for pid in all_pids()]
    seen += [path for path, _, _ in os.walk("/sys/fs/cgroup")]
    seen += read_proc(server.process.pid, "mountinfo").splitlines()
    seen += map(str, server.data_dir.glob("docker/sockets/*"))
    stored = [
        str(path)
        for name in ("sandboxes", "running", "snapshots", "layers", "trash")
        for path in server.data_dir.glob(f"local/{name}/*")
    ]
    stored += docker_objects(server) - upgraded.others_docker_objects
    return stored + [text for text in seen if not marks.isdisjoint(re.findall("[0-9a-f]{32}", text))]


def docker_objects(server):
    """Without the guest's volume and the empty image, which a deployment keeps for good."""
    if not (engine := getattr(server.backend, "engine", None)):
        return set()
    listings = (
        engine.docker("ps", "--all", "--format=container {{.ID}}"),
        engine.docker("images", "--all", "--format=image {{.ID}} {{.Repository}}:{{.Tag}}"),
        engine.docker("volume", "ls", "--format=volume {{.Name}}"),
    )
    lines = (line for listing in listings for line in listing.splitlines())
    return {line for line in lines if not re.search("-guest-|-flat:scratch", line)}
