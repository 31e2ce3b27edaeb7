"""A released replica and today's on one PostgreSQL, as while replicas are replaced one at a time."""

import pytest

from sandkeeper.v1 import event_pb2
from sandkeeper.v1 import sandbox_service_pb2 as pb
from sandkeeper.v1 import webhook_service_pb2 as webhook_pb
from tests.harness.receiver import Receiver
from tests.harness.release import RELEASES
from tests.harness.server import SERVER_COMMAND, Box, fails_with
from tests.harness.waiting import PATIENCE, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def events_at(server):
    request = event_pb2.ListLifecycleEventsRequest(limit=1000)
    events = server.sandboxes.ListLifecycleEvents(request, timeout=PATIENCE).events
    return [(event.event_id, event.event_type, event.cursor) for event in events]


def test_replicas_are_replaced_one_at_a_time(start_server, backend_of, postgres_url):
    shared = {
        "database_url": postgres_url,
        "encryption_key": "a made-up key, of more than 32 characters",
        "webhook_allowed_networks": "127.0.0.0/8",
    }
    # The release takes its workspace's image builder, and the stand-in's is too old for it.
    builder = {"MODAL_IMAGE_BUILDER_VERSION": "2025.06"}
    old = start_server(
        backend_of("modal"), command=RELEASES[1].require().server_command, env=builder, **shared
    )
    with Receiver() as receiver:
        old.webhooks.CreateWebhook(webhook_pb.CreateWebhookRequest(url=receiver.url), timeout=PATIENCE)
        of_old = old.create(secret_env={"TOKEN": "first"})
        of_old.output("v=1")
        bound = old.create(provider="local")

        new = start_server(backend_of("modal"), **shared)

        of_new = new.create(secret_env={"TOKEN": "second"})
        of_new.output("v=2")
        for box, other, expected in ((of_old, new, "1 first\n"), (of_new, old, "2 second\n")):
            across = Box(other, box.created)
            assert across.output("echo $v $TOKEN") == expected
            across.call("StopSandbox")
            assert box.output("echo $v $TOKEN") == expected
        with fails_with("SANDBOX_ELSEWHERE"):
            Box(new, bound.created).exec("true")
        bound.output("v=3")
        seen = events_at(old)
        assert events_at(new)[: len(seen)] == seen

        assert old.stop() == 0
        assert "Traceback" not in old.log()
        assert Box(new, of_old.created).output("echo $v $TOKEN") == "1 first\n"
        refused = old.run()
        assert refused.returncode != 0
        assert "from a newer release" in refused.stderr
        old.command = SERVER_COMMAND
        old.start()

        assert bound.output("echo $v") == "3\n"
        assert len(old.sandboxes.ListSandboxes(pb.ListSandboxesRequest(), timeout=PATIENCE).sandboxes) == 3
        for box in (of_old, of_new, bound):
            box.destroy()
        events = events_at(new)
        assert "sandbox.events_lost" not in {kind for _, kind, _ in events}
        wait_for(lambda: {each[0] for each in events} <= {post.event_id for post in receiver.accepted()})
