"""What a real server tells a collector and its log."""

import json
import uuid
from contextlib import closing

import pytest

from sandkeeper.v1 import sandbox_service_pb2 as sandboxes
from sandkeeper.v1 import session_service_pb2 as sessions
from tests.conftest import scratch_directory
from tests.harness import modal_backend
from tests.harness.collector import Collector, attributes
from tests.harness.modal_stand_in import TOKEN_SECRET
from tests.harness.server import Server, fails_with
from tests.harness.waiting import PATIENCE, wait_for

SPEC = modal_backend.SPEC


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def modal():
    with scratch_directory() as directory, modal_backend.stand_in(directory) as modal:
        yield modal


@pytest.fixture(scope="module")
def server(collector, modal):
    with scratch_directory() as directory:
        server = Server(directory, modal_backend.backend_for(modal), env=collector.env(), log_level="debug")
        with closing(server):
            yield server.start()


def traced():
    trace_id = uuid.uuid4().hex
    return trace_id, {"metadata": [("traceparent", f"00-{trace_id}-{'1' * 16}-01")], "timeout": PATIENCE}


def named(collector, trace_id, name):
    return wait_for(
        lambda: next((span for span in collector.spans(trace_id) if span.name.endswith(name)), None)
    )


def test_one_trace_has_the_call_its_phases_and_its_cleanup(collector, server):
    trace_id, options = traced()
    server.sandboxes.RunOnce(sandboxes.RunOnceRequest(spec=SPEC, command={"script": "true"}), **options)

    call, cleanup = named(collector, trace_id, "/RunOnce"), named(collector, trace_id, "cleanup")
    assert [link.span_id for link in cleanup.links] == [call.span_id]
    for name in ("start", "image", "auth_token", "create", "router_token", "connect", "exec", "terminate"):
        span = attributes(named(collector, trace_id, name))
        assert span["sandkeeper.outcome"] == "OK"
        assert span["sandkeeper.budget_seconds"] > 0
    wait_for(lambda: collector.measured("sandkeeper.start.duration", phase="create"))
    wait_for(lambda: collector.measured("sandkeeper.commands", outcome="EXITED"))


def test_a_missed_deadline_is_an_error_span_and_is_counted_by_phase(collector, server, box):
    trace_id, options = traced()
    request = sessions.ExecRequest(sandbox_id=box.id, command={"script": "sleep 600"})
    with fails_with("DEADLINE_EXCEEDED"):
        server.sessions.Exec(request, **options | {"timeout": 2.5})

    span = attributes(named(collector, trace_id, "/Exec"))
    assert (span["rpc.response.status_code"], span["sandkeeper.phase"]) == ("DEADLINE_EXCEEDED", "exec")
    wait_for(lambda: collector.measured("sandkeeper.deadline.misses", phase="exec") == 1)


def test_gauges_follow_sandboxes_and_unconfirmed_cleanups(collector, modal, server, box):
    wait_for(lambda: collector.measured("sandkeeper.sandboxes", state="running") == 1)
    wait_for(lambda: collector.measured("sandkeeper.cleanups.pending") == 0)
    with modal.hold("SandboxTerminateV2"):
        request = sandboxes.DestroySandboxRequest(sandbox_id=box.id)
        destroying = server.sandboxes.DestroySandbox.future(request, timeout=PATIENCE)
        wait_for(lambda: collector.measured("sandkeeper.cleanups.pending") == 1)
        wait_for(lambda: collector.measured("sandkeeper.sandboxes", state="running") == 0)
    destroying.result()
    wait_for(lambda: collector.measured("sandkeeper.cleanups.pending") == 0)
    assert collector.measured("sandkeeper.breakers.open") == 0
    assert collector.measured("sandkeeper.webhook.backlog") == 0


def test_logs_carry_the_trace_and_nothing_carries_a_secret_script_or_output(collector, server):
    box = server.create(secret_env={"KEY": "private-secret"})
    script = "echo $KEY private-script; printf private-%s output"
    assert "private-output" in box.output(script, secret_env={"MORE": "private-too"}, stdin=b"private-stdin")
    box.destroy()
    trace_id, options = traced()
    spec = SPEC | {"main_command": ["sh", "-c", f"{script}; exit 3"], "health_check": {"tcp_port": 1}}
    with fails_with("START_FAILED") as failure:
        server.sandboxes.CreateSandbox(sandboxes.CreateSandboxRequest(spec=spec), **options)
    assert "private-output" in failure.message
    named(collector, trace_id, "/CreateSandbox")

    assert any(json.loads(line).get("trace_id") == trace_id for line in server.log().splitlines())
    for told in (server.log().encode(), collector.everything()):
        assert b"private-" not in told
        assert TOKEN_SECRET.encode() not in told
