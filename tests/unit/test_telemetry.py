import asyncio
import json
import logging
import os
import subprocess
import sys

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError, StartupError
from sandkeeper_server.observability import metrics
from sandkeeper_server.observability.telemetry import JsonFormatter, Telemetry, TextFormatter
from sandkeeper_server.observability.tracing import (
    current_trace_id,
    current_traceparent,
    leave_trace,
    owned_span,
    rpc_span,
)
from tests.harness.collector import Collector, attributes

TRACE_ID, CALLER_SPAN = "4b" * 16, "7c" * 8
TRACEPARENT = f"00-{TRACE_ID}-{CALLER_SPAN}-01"


@pytest.fixture
def collector(monkeypatch, request):
    with Collector() as collector:
        for name, value in collector.env(getattr(request, "param", "http/protobuf")).items():
            monkeypatch.setenv(name, value)
        yield collector


@pytest.mark.parametrize("collector", ["http/protobuf", "grpc"], indirect=True)
async def test_a_missed_deadline_is_exported_with_its_phase_in_the_callers_trace(collector):
    async def call():
        deadline = Deadline.after(0.2)
        with rpc_span("/Service/Create", TRACEPARENT, 0.2):
            async with deadline.phase("create"), deadline.phase("auth_token"):
                await asyncio.Event().wait()

    telemetry = Telemetry()
    with pytest.raises(DeadlineExceeded):
        await call()
    await telemetry.close()

    token, create, rpc = collector.spans(TRACE_ID)
    assert [span.name for span in (token, create, rpc)] == ["auth_token", "create", "Service/Create"]
    assert (token.parent_span_id, create.parent_span_id) == (create.span_id, rpc.span_id)
    assert rpc.parent_span_id.hex() == CALLER_SPAN
    for span in (token, create, rpc):
        assert attributes(span)["sandkeeper.outcome"] == "DEADLINE_EXCEEDED"
        assert 0 < attributes(span)["sandkeeper.budget_seconds"] <= 0.201
        assert span.status.code == span.status.STATUS_CODE_ERROR
    assert attributes(rpc)["sandkeeper.phase"] == "auth_token"
    assert collector.measured("sandkeeper.deadline.misses", phase="auth_token") == 1
    assert collector.resource()["service.name"] == "sandkeeper"


@pytest.mark.parametrize(
    ("error", "budget", "outcome", "status"),
    [
        (asyncio.CancelledError(), 60, "CANCELLED", "CANCELLED"),
        (asyncio.CancelledError(), 0, "DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED"),
        (SandkeeperError(Reason.FILE_NOT_FOUND, "hunter2"), 60, "FILE_NOT_FOUND", "NOT_FOUND"),
        (KeyError("hunter2"), 60, "INTERNAL", "INTERNAL"),
    ],
)
async def test_a_span_has_the_true_outcome_and_not_the_errors_text(collector, error, budget, outcome, status):
    telemetry = Telemetry()
    with pytest.raises(type(error)), rpc_span("Call", None, budget):
        raise error
    await telemetry.close()

    [span] = map(attributes, collector.spans())
    assert (span["sandkeeper.outcome"], span["rpc.response.status_code"]) == (outcome, status)
    assert b"hunter2" not in collector.everything()


async def test_cleanup_links_to_its_call_through_a_stored_traceparent(collector):
    telemetry = Telemetry()
    with rpc_span("Destroy", TRACEPARENT, 1):
        stored = current_traceparent()
    with owned_span("cleanup", 30, stored):
        assert current_trace_id() == TRACE_ID
    await telemetry.close()

    call, cleanup = collector.spans(TRACE_ID)
    assert [link.span_id for link in cleanup.links] == [call.span_id]


async def test_nothing_is_recorded_for_unsampled_callers_or_outside_a_trace(collector):
    telemetry = Telemetry()
    with rpc_span("Call", f"00-{TRACE_ID}-{CALLER_SPAN}-00", 1):
        assert current_trace_id() == TRACE_ID
        leave_trace()
        async with Deadline.after(60).phase("store"):
            assert current_trace_id() == ""
    await telemetry.close()

    assert collector.spans() == []


async def test_metrics_are_exported_without_spans(collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "None")
    read = asyncio.Event()

    async def readings(_deadline):
        read.set()
        return metrics.Readings(
            sandboxes_by_state={"running": 5, "stopped": 7},
            pending_cleanups=2,
            open_breakers=3,
            webhook_backlog=4,
        )

    telemetry = Telemetry()
    sampling = asyncio.create_task(telemetry.sample(readings))
    await read.wait()
    for work in ("start", "stop"):
        with owned_span(work):
            async with Deadline.after(60).phase("connect"):
                metrics.count_command("EXITED")
    sampling.cancel()
    await telemetry.close()

    assert collector.spans() == []
    assert collector.measured("sandkeeper.start.duration", phase="connect") == 1
    assert collector.measured("sandkeeper.start.duration", phase="total") == 1
    assert collector.measured("sandkeeper.commands", outcome="EXITED") == 2
    assert collector.measured("sandkeeper.sandboxes", state="stopped") == 7
    gauges = ("cleanups.pending", "breakers.open", "webhook.backlog")
    assert [collector.measured(f"sandkeeper.{name}") for name in gauges] == [2, 3, 4]


@pytest.mark.parametrize("name", ["OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_METRICS_EXPORTER"])
def test_an_unknown_exporter_or_protocol_is_refused_by_name(collector, monkeypatch, name):
    monkeypatch.setenv(name, "zipkin")
    with pytest.raises(StartupError, match=f"{name} is 'zipkin'"):
        Telemetry()


def test_without_variables_opentelemetry_is_never_imported():
    program = (
        "import sys; from sandkeeper_server.observability import telemetry, tracing; telemetry.Telemetry()\n"
        "with tracing.rpc_span('Call', None, 1): print(len(tracing.current_trace_id()))\n"
        "print('opentelemetry' in sys.modules)"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    assert subprocess.check_output([sys.executable, "-c", program], env=env).split() == [b"32", b"False"]


@pytest.mark.parametrize(
    "header", ["", "junk", f"00-{'0' * 32}-{CALLER_SPAN}-01", f"00-{'z' * 32}-{CALLER_SPAN}-01"]
)
def test_a_malformed_traceparent_begins_a_new_trace(header):
    with rpc_span("Call", header, 1):
        assert int(current_trace_id(), 16) > 0


def test_a_log_line_has_the_trace_and_an_exceptions_type_but_not_its_text():
    secret = "hunter2"
    with pytest.raises(KeyError) as caught:
        {}[secret]
    record = logging.makeLogRecord(
        {"msg": "failed", "levelname": "ERROR", "sandbox_id": "a", "exc_info": (KeyError, caught.value, None)}
    )
    with rpc_span("Call", TRACEPARENT, 1):
        line = JsonFormatter().format(record)

    fields = json.loads(line)
    assert (fields["trace_id"], fields["sandbox_id"], fields["level"]) == (TRACE_ID, "a", "error")
    assert "KeyError" in fields["exception"]
    assert secret not in line


def test_control_characters_cannot_forge_a_text_log_line():
    record = logging.makeLogRecord({"msg": "é\n\x1b[2J", "levelname": "INFO"})
    assert TextFormatter().format(record).endswith(r"INFO é\n\x1b[2J")


def test_a_dropped_tls_connection_is_no_error_in_the_log():
    program = """
import asyncio, socket, uvloop
from sandkeeper_server.observability import telemetry

async def main():
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(asyncio.Protocol, sock=socket.socketpair()[0])
    transport.abort()
    await asyncio.sleep(0)
    try:
        transport.write(b"late")
    except RuntimeError as error:
        for message in ("Fatal error on SSL protocol", "Exception in callback"):
            loop.call_exception_handler({"message": message, "exception": error})

telemetry.configure_logging(telemetry.TelemetrySettings())
uvloop.run(main())
"""
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr

    assert [json.loads(line)["message"] for line in log.splitlines()] == ["Exception in callback"]
