"""What users stored with a release opens, whole, in every later one."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from sandkeeper.v1 import event_pb2, sandbox_pb2, sandbox_service_pb2, volume_service_pb2, webhook_service_pb2
from tests.compatibility import saved_data, saved_postgres
from tests.compatibility.saved_data import KEPT, SCRIPT, SETTINGS, TAR, WEBHOOK_PORT, sandbox
from tests.conftest import scratch_directory
from tests.harness import commands
from tests.harness.api_key import use_key
from tests.harness.files import Files
from tests.harness.internet import ADDRESS, TOKEN, Internet
from tests.harness.receiver import Receiver
from tests.harness.server import Box
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.local.conftest import USERS, server_run_by

FIXTURES = Path(__file__).parent / "fixtures"


def saved_since(first, users=("root", "ordinary")):
    """The newest come first, and root's before others, since pytest groups tests by place in the list."""
    return [
        pytest.param(
            (directory, user, database),
            id=f"{directory.name}.{user}.{database}",
            marks=() if directory.name == "1" else pytest.mark.slow,
        )
        for directory in sorted(FIXTURES.iterdir(), reverse=True)
        for user, database in (("root", "sqlite"), ("root", "postgres"), ("ordinary", "sqlite"))
        if int(directory.name) >= first and user in users
        if database == "sqlite" or (directory / saved_postgres.DUMP).exists()
    ]


of_every_release = pytest.mark.parametrize("restored", saved_since(1), indirect=True, scope="module")
since_the_second_release = pytest.mark.parametrize("restored", saved_since(2), indirect=True, scope="module")


@pytest.fixture(scope="module")
def internet():
    with scratch_directory() as directory, Internet(directory, port=saved_data.CREDENTIALED_PORT) as internet:
        yield internet


@pytest.fixture(scope="module")
def restored(request, internet):
    """One runs at a time, since copies of one data directory would remove each other's sandboxes."""
    saved, user, database = request.param
    if user not in USERS:
        pytest.skip("what root's server saved needs root")
    facts = json.loads((saved / f"{user}.json").read_text())
    if "image" in facts and os.geteuid() != 0:
        pytest.skip("its images belong to the user who saved them, whom only root can become")
    with (
        scratch_directory() as directory,
        server_run_by(user, directory, **SETTINGS, egress_ca_file=internet.ca_file) as server,
    ):
        server.data_dir.mkdir()
        owners = "--same-owner" if os.geteuid() == 0 else "--no-same-owner"
        subprocess.check_call([*TAR, "-xpzf", saved / f"{user}.tar.gz", owners, "-C", server.data_dir])
        if database == "postgres":
            saved_postgres.load(server, request.getfixturevalue("postgres"), saved)
        yield use_key(server.start(), facts["api_key"]), facts


@of_every_release
def test_events_and_their_cursors_are_as_they_were(restored):
    server, facts = restored
    (_, _, cursor), *later = facts["events"]
    request = event_pb2.ListLifecycleEventsRequest(cursor=cursor, limit=len(later))
    events = server.sandboxes.ListLifecycleEvents(request).events
    assert [[event.event_id, event.event_type, event.cursor] for event in events] == later


@of_every_release
def test_a_stopped_sandbox_wakes_with_its_files_shell_commands_and_secrets(restored):
    server, facts = restored
    box = server.create(**KEPT)
    assert (box.created.uid, box.created.state) == (facts["uid"], sandbox_pb2.SANDBOX_STATE_STOPPED)
    assert box.created.spec.sudo == facts.get("sudo", False)
    assert facts["port_token"] in box.created.base_url
    assert "logged" in [entry.line for entry in box.call("GetLogs").entries]
    assert box.output(SCRIPT, command_id="once") == "logged\n"
    assert box.output("g; cat kept; ls ..; echo $PLAIN $TOKEN") == "f1\n1\nlink\nnew\ntext made-up-secret\n"
    assert box.output("pwd", session_id="work") == "/workspace\n"


@of_every_release
def test_a_snapshot_forks_and_a_webhook_signs_with_its_secret(restored):
    server, facts = restored
    (snapshot,) = server.sandboxes.ListSnapshots(
        sandbox_service_pb2.ListSnapshotsRequest(labels={"a": "b"})
    ).snapshots
    (webhook,) = server.webhooks.ListWebhooks(webhook_service_pb2.ListWebhooksRequest()).webhooks
    with Receiver(port=WEBHOOK_PORT) as receiver:
        assert webhook.url == receiver.url
        fork = server.create("fork", snapshot_id=snapshot.snapshot_id)
        assert fork.output("cat link deleted; stat -c %a old") == "1\n2\n700\n"
        posted = wait_for(lambda: [post for post in receiver.posts if post.event["sandboxId"] == "fork"])
    assert posted[0].verifies(facts["webhook_secret"])


@since_the_second_release
def test_a_fork_has_its_layers_shell_service_and_volume(restored):
    server, _ = restored
    (volume,) = server.volumes.ListVolumes(volume_service_pb2.ListVolumesRequest(), timeout=PATIENCE).volumes
    assert (volume.volume_id, volume.size_bytes, volume.labels) == ("data", 64 << 20, {"c": "d"})
    request = sandbox_service_pb2.ListSandboxesRequest(labels={"fork": "yes"})
    (copy,) = server.sandboxes.ListSandboxes(request, timeout=PATIENCE).sandboxes
    repeated = sandbox(server, "trunk").call("ForkSandbox", fork_id="once", labels={"fork": "yes"})
    assert [each.uid for each in repeated.sandboxes] == [copy.uid]

    box = Box(server, copy)
    assert box.output("echo $v $TOKEN * $(cat * /data/note)") == "1 made-up-secret second third 2 3 shared\n"
    assert commands.record(box, "site").service
    wait_for(lambda: box.output("wc -l < /tmp/starts") == "3\n")


@since_the_second_release
def test_a_finished_restore_is_not_repeated_and_an_unfinished_one_keeps_its_history(restored):
    server, _ = restored
    trunk, half_restored = sandbox(server, "trunk"), sandbox(server, "half-restored")
    trunk.call("RestoreSandbox", snapshot_id="layered", restore_id="once")
    assert trunk.output("echo *; rm /data/refuse") == "fourth second third\n"

    assert half_restored.output("echo *") == "second third\n"
    assert commands.record(half_restored, "before").result.exit_code == 0
    assert "before the restore" in [entry.line for entry in half_restored.call("GetLogs").entries]


@since_the_second_release
def test_a_credential_is_still_added_and_still_hidden(restored, internet):
    box = sandbox(restored[0], "credentialed")
    assert box.output(f"curl -fsS https://{ADDRESS}:{internet.port}/hello") == "hello\n"
    assert TOKEN not in str(box.get()) + box.output("env")


@since_the_second_release
def test_a_pulled_image_is_used_without_its_registry(restored):
    server, facts = restored
    woken, new = Files(sandbox(server, "imaged")), Files(server.create(image=facts["image"]))
    assert woken.read("/tmp/own") == b"3\n"
    for files in (woken, new):
        assert files.read("/etc/lower") + files.read("/etc/upper") == b"1\n2\n"
        assert "hidden" not in files.names("/etc")


@pytest.mark.parametrize("restored", saved_since(2, ["root"]), indirect=True, scope="module")
def test_what_needs_root_is_kept_too(restored):
    server, facts = restored
    rooted = sandbox(server, "rooted")
    assert rooted.output("stat -c %u:%g /etc/note; sudo cat /etc/note") == "12:34\nnote\n"

    assert Files(server.create(snapshot_id="built")).read("note") == b"copied\n"
    (built,) = (
        snapshot
        for snapshot in server.sandboxes.ListSnapshots(sandbox_service_pb2.ListSnapshotsRequest()).snapshots
        if snapshot.snapshot_id == "built"
    )
    assert (built.env["BUILT"], built.workdir) == ("yes", "/app")
    assert "COPY note . (cached)" in saved_data.build(server, facts["image"], facts["api_key"])
