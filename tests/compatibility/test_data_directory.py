"""What users stored with a release opens, whole, in every later one."""

import json
import os
import subprocess
from pathlib import Path

import grpc
import pytest

from sandkeeper.v1 import event_pb2, sandbox_pb2, sandbox_service_pb2, webhook_service_pb2
from tests.compatibility.saved_data import KEPT, SCRIPT, SETTINGS, TAR, WEBHOOK_PORT
from tests.conftest import scratch_directory
from tests.harness.receiver import Receiver
from tests.harness.waiting import wait_for
from tests.integration.local.conftest import USERS, server_run_by

ARCHIVES = sorted(path for user in USERS for path in Path(__file__).parent.glob(f"fixtures/*/{user}.tar.gz"))


class _WithKey(grpc.UnaryUnaryClientInterceptor):
    def __init__(self, key):
        self._metadata = [("authorization", f"Bearer {key}")]

    def intercept_unary_unary(self, proceed, details, request):
        return proceed(details._replace(metadata=self._metadata), request)


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: f"{path.parent.name}-{path.name}")
def restored(request):
    user = request.param.name.partition(".")[0]
    facts = json.loads(request.param.with_name(f"{user}.json").read_text())
    with scratch_directory() as directory, server_run_by(user, directory, **SETTINGS) as server:
        server.data_dir.mkdir()
        owners = "--same-owner" if os.geteuid() == 0 else "--no-same-owner"
        subprocess.check_call([*TAR, "-xpzf", request.param, owners, "-C", server.data_dir])
        server.connect(grpc.intercept_channel(server.start().channel, _WithKey(facts["api_key"])))
        yield server, facts


def test_events_and_their_cursors_are_as_they_were(restored):
    server, facts = restored
    (_, _, cursor), *later = facts["events"]
    request = event_pb2.ListLifecycleEventsRequest(cursor=cursor, limit=len(later))
    events = server.sandboxes.ListLifecycleEvents(request).events
    assert [[event.event_id, event.event_type, event.cursor] for event in events] == later


def test_a_stopped_sandbox_wakes_with_its_files_shell_commands_and_secrets(restored):
    server, facts = restored
    box = server.create(**KEPT)
    assert (box.created.uid, box.created.state) == (facts["uid"], sandbox_pb2.SANDBOX_STATE_STOPPED)
    assert not box.created.spec.sudo
    assert facts["port_token"] in box.created.base_url
    assert "logged" in [entry.line for entry in box.call("GetLogs").entries]
    assert box.output(SCRIPT, command_id="once") == "logged\n"
    assert box.output("g; cat kept; ls ..; echo $PLAIN $TOKEN") == "f1\n1\nlink\nnew\ntext made-up-secret\n"
    assert box.output("pwd", session_id="work") == "/workspace\n"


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
