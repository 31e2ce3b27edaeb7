"""Makes a data directory with one of everything in it, and packs it as docs/operations.md describes."""

import json
import re
import subprocess

import sandkeeper
from sandkeeper.v1 import (
    event_pb2,
    sandbox_service_pb2,
    session_service_pb2,
    volume_service_pb2,
    webhook_service_pb2,
)
from tests.conftest import scratch_directory
from tests.harness import commands, layers
from tests.harness.builds import write_context
from tests.harness.files import Files
from tests.harness.internet import ADDRESS, AUTHORIZATION
from tests.harness.receiver import Receiver
from tests.harness.server import Box, fails_with
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.local.conftest import capabilities_of

# URLs are stored, so their ports cannot be picked afresh. They lie below the range that Linux hands out.
WEBHOOK_PORT = 18473
CREDENTIALED_PORT = 18474
SETTINGS = {
    "webhook_allowed_networks": "127.0.0.0/8",
    "event_retention": 0,
    "webhook_retry_period": "36500d",
    "build_cache_retention": "36500d",
    "egress_allowed_networks": ADDRESS,
}
KEPT = {
    "sandbox_id": "kept",
    "snapshot_id": "base",
    "labels": {"team": "ml"},
    "env": {"PLAIN": "text"},
    "secret_env": {"TOKEN": "made-up-secret"},
    "port": 8000,
}
SCRIPT = "rm deleted; mv old new; cd new; v=1; f() { echo f$v; }; alias g=f; echo logged"
TAR = ("tar", "--xattrs", "--xattrs-include=*", "--numeric-owner")
# These are made anew at each start, from the host and the release.
_DERIVED = ("./local/etc*", "./local/guest-*", "./disk-reserve", "./gateway-port", "./server.lock")
# A guest's socket, and its edited copies of the host's settings for Java.
_OF_THE_HOST = tuple(
    f"./local/sandboxes/*/{path}" for path in ("socket", "files/etc/java-*", "files/usr/lib/jvm")
)

CREDENTIALED = {
    "sandbox_id": "credentialed",
    "network": {"mode": "NETWORK_MODE_ALLOWLIST", "allowed_hosts": [f"{ADDRESS}:{CREDENTIALED_PORT}"]},
    "credentials": [
        {"host": f"{ADDRESS}:{CREDENTIALED_PORT}", "header": "Authorization", "value": AUTHORIZATION}
    ],
}
MOUNTS = [{"volume_id": "data", "path": "/data"}]
_UNLESS_REFUSED = ["test", "!", "-e", "/data/refuse"]
HALF_RESTORED = {
    "sandbox_id": "half-restored",
    "mounts": MOUNTS,
    "main_command": ["sh", "-c", '"$@" && exec sleep infinity', "sh", *_UNLESS_REFUSED],
    "health_check": {"command": _UNLESS_REFUSED},
}
"""The file `refuse` keeps it from starting. The store holds a restore's history only until a start."""


def save(server, registry, path):
    """The server is stopped afterwards."""
    _add_forks_and_restores(server)
    server.create(**CREDENTIALED).call("StopSandbox")
    image = _add_image(server, registry)
    if has_root := capabilities_of(server).users:
        build(server, image, snapshot_id="built")
        server.create("rooted").output("echo note | sudo tee /etc/note; sudo chown 12:34 /etc/note")
        sandbox(server, "rooted").call("StopSandbox")
    with Receiver(port=WEBHOOK_PORT) as receiver:
        request = webhook_service_pb2.CreateWebhookRequest(
            webhook_id="hook", url=receiver.url, event_types=["sandbox.created"]
        )
        secret = server.webhooks.CreateWebhook(request).secret
        source = server.create("source")
        source.output("mkdir old; echo 1 > old/kept; echo 2 > deleted; ln -s old/kept link; chmod 700 old")
        source.call("CreateSnapshot", snapshot_id="base", labels={"a": "b"})
        source.destroy()
        box = server.create(**KEPT)
        wait_for(lambda: len(receiver.accepted()) == 2)
    server.sessions.CreateSession(
        session_service_pb2.CreateSessionRequest(sandbox_id="kept", session_id="work")
    )
    box.output(SCRIPT, command_id="once")
    box.call("StopSandbox")
    events = server.sandboxes.ListLifecycleEvents(event_pb2.ListLifecycleEventsRequest(limit=1000)).events
    facts = {
        "uid": box.created.uid,
        "sudo": has_root,
        "image": image,
        "port_token": box.created.base_url.split("//")[1].split(".")[0],
        "webhook_secret": secret,
        "events": [[event.event_id, event.event_type, event.cursor] for event in events],
        "api_key": server.run("keys", "create").stdout.strip(),
    }
    server.stop()
    for instance in server.data_dir.glob("local/sandboxes/*/instance"):
        # Where the server's own cgroup lay is a fact about the machine that saved this.
        instance.write_text(
            re.sub(r"(/sys/fs/cgroup/[^/]+)[^\"]*(/sandkeeper-)", r"\1\2", instance.read_text())
        )
    excluded = (f"--exclude={pattern}" for pattern in (*_DERIVED, *_OF_THE_HOST))
    subprocess.check_call([*TAR, "-czf", path.with_suffix(".tar.gz"), *excluded, "-C", server.data_dir, "."])
    path.with_suffix(".json").write_text(json.dumps(facts, indent=1) + "\n")


def sandbox(server, sandbox_id):
    request = sandbox_service_pb2.GetSandboxRequest(sandbox_id=sandbox_id)
    return Box(server, server.sandboxes.GetSandbox(request, timeout=PATIENCE).sandbox)


def build(server, image, api_key=None, **options):
    """Returns what the build said."""
    said = []
    with scratch_directory() as directory, sandkeeper.Client(server.address, api_key=api_key) as client:
        dockerfile = f"FROM {image}\nENV BUILT=yes\nWORKDIR /app\nCOPY note .\n"
        write_context(directory, dockerfile, {"note": ("copied\n", 0o644)})
        client.build(directory, on_output=said.append, **options)
    return "".join(said)


def _add_forks_and_restores(server):
    request = volume_service_pb2.CreateVolumeRequest(volume_id="data", size_bytes=64 << 20, labels={"c": "d"})
    server.volumes.CreateVolume(request, timeout=PATIENCE)
    trunk = server.create("trunk", mounts=MOUNTS, secret_env={"TOKEN": "made-up-secret"})
    trunk.output("echo shared > /data/note; echo 1 > first; echo 2 > second; v=1")
    commands.start(trunk, "echo started >> /tmp/starts; exec sleep infinity", command_id="site", service=True)
    commands.wait_for_file(trunk, "/tmp/starts")
    [copy] = trunk.call("ForkSandbox", fork_id="once", labels={"fork": "yes"}).sandboxes
    copy = Box(server, copy)
    copy.output("rm first; echo 3 > third")
    copy.call("CreateSnapshot", snapshot_id="layered")
    copy.call("StopSandbox")

    half_restored = server.create(**HALF_RESTORED)
    half_restored.output("echo before the restore; touch /data/refuse", command_id="before")
    with fails_with("START_FAILED"):
        half_restored.call("RestoreSandbox", snapshot_id="layered")

    trunk.call("RestoreSandbox", snapshot_id="layered", restore_id="once")
    trunk.output("echo 4 > fourth")
    trunk.call("StopSandbox")


def _add_image(server, registry):
    """It has no programs, which keeps it small. File calls need none."""
    image = registry.publish(
        layers.layer(layers.directory("etc"), layers.file("etc/lower", b"1\n"), layers.file("etc/hidden")),
        layers.layer(layers.file("etc/.wh.hidden"), layers.file("etc/upper", b"2\n")),
        name="tiny",
    )
    box = server.create("imaged", image=image)
    Files(box).write("/tmp/own", b"3\n")
    box.call("StopSandbox")
    return image
