"""Spans and metrics over OTLP. Only `telemetry` imports this, and only when export is configured."""

import os
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.metadata import version
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Meter, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from sandkeeper_server.errors import Reason, StartupError
from sandkeeper_server.observability import metrics, tracing
from sandkeeper_server.observability.tracing import Attributes, EndSpan, SpanId, SpanKind

_TRANSPORTS = {"http/protobuf": "http", "grpc": "grpc"}


class Exporters:
    """The exporters read the other `OTEL_*` variables themselves, and send from threads of their own."""

    def __init__(self, *, spans: bool, measurements: bool) -> None:
        self.readings: metrics.Readings | None = None
        resource = Resource.create({"service.name": "sandkeeper", "service.version": version("sandkeeper")})
        resource = resource.merge(OTELResourceDetector().detect())
        processors = [BatchSpanProcessor(_exporters("traces", "trace").OTLPSpanExporter())] if spans else []
        readers = []
        if measurements:
            readers.append(
                PeriodicExportingMetricReader(_exporters("metrics", "metric").OTLPMetricExporter())
            )

        self._tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
        for processor in processors:
            self._tracers.add_span_processor(processor)
        self._tracer = self._tracers.get_tracer("sandkeeper")
        self._meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        if measurements:
            self._attach_instruments(self._meters.get_meter("sandkeeper"))
        tracing.enable(self)

    def start(self, name: str, kind: SpanKind, parent: SpanId | None) -> tuple[SpanId, EndSpan]:
        context, links = Context(), []
        if parent is not None:
            cause = trace.SpanContext(
                int(parent.trace_id, 16),
                int(parent.span_id, 16),
                is_remote=kind == "rpc",
                trace_flags=trace.TraceFlags(parent.sampled),
            )
            context = trace.set_span_in_context(trace.NonRecordingSpan(cause), context)
            links = [trace.Link(cause)] if kind == "owned" else []
        span_kind = trace.SpanKind.SERVER if kind == "rpc" else trace.SpanKind.INTERNAL
        span = self._tracer.start_span(name, context, span_kind, links=links)

        def end(outcome: str, attributes: Attributes) -> None:
            span.set_attributes({**attributes, "sandkeeper.outcome": outcome})
            if kind == "rpc":
                status = Reason[outcome].code.name if outcome in Reason.__members__ else outcome
                span.set_attributes(
                    {"rpc.system.name": "grpc", "rpc.method": name, "rpc.response.status_code": status}
                )
            span.set_status(trace.StatusCode.OK if outcome == "OK" else trace.StatusCode.ERROR)
            span.end()

        own = span.get_span_context()
        return SpanId(f"{own.trace_id:032x}", f"{own.span_id:016x}", own.trace_flags.sampled), end

    def close(self) -> None:
        """Sends what is buffered, and blocks meanwhile."""
        tracing.enable(None)
        metrics.instruments = None
        self._tracers.shutdown()
        self._meters.shutdown()

    def _attach_instruments(self, meter: Meter) -> None:
        metrics.instruments = metrics.Instruments(meter)

        def gauge(
            name: str, unit: str, description: str, read: Callable[[metrics.Readings], Iterable[Observation]]
        ) -> None:
            def observe(_: CallbackOptions) -> Iterable[Observation]:
                readings = self.readings
                return () if readings is None else read(readings)

            meter.create_observable_gauge(f"sandkeeper.{name}", [observe], unit, description)

        gauge(
            "sandboxes",
            "{sandbox}",
            "Sandboxes, by state.",
            lambda now: [Observation(n, {"state": state}) for state, n in now.sandboxes_by_state.items()],
        )
        gauge(
            "cleanups.pending",
            "{cleanup}",
            "Removals that a provider has not yet confirmed.",
            lambda now: [Observation(now.pending_cleanups)],
        )
        gauge(
            "breakers.open",
            "{sandbox}",
            "Sandboxes whose starts are refused after repeated failures.",
            lambda now: [Observation(now.open_breakers)],
        )
        gauge(
            "webhook.backlog",
            "{delivery}",
            "Webhook deliveries that wait for an attempt.",
            lambda now: [Observation(now.webhook_backlog)],
        )


def _exporters(signal: str, module: str) -> Any:
    """The module with the signal's exporter for the protocol that the environment asks for."""
    names = (f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    name = next((name for name in names if os.environ.get(name, "").strip()), names[-1])
    protocol = os.environ.get(name, "").strip().lower() or "http/protobuf"
    if protocol not in _TRANSPORTS:
        raise StartupError(f"{name} is {protocol!r}; set it to http/protobuf or grpc")
    return import_module(f"opentelemetry.exporter.otlp.proto.{_TRANSPORTS[protocol]}.{module}_exporter")
