"""Sets up the server's log, and OTLP export where the standard `OTEL_*` variables ask for it."""

import asyncio
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError, StartupError, printable
from sandkeeper_server.observability import tracing
from sandkeeper_server.observability.metrics import Readings
from sandkeeper_server.units import SettingsGroup

if TYPE_CHECKING:
    from sandkeeper_server.observability.otlp import Exporters

logger = logging.getLogger(__name__)

_ANY_CASE = BeforeValidator(lambda value: str(value).strip().lower())
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_LONGEST_SAMPLE_INTERVAL = 15.0
_FLUSH_SECONDS = 5.0


class TelemetrySettings(SettingsGroup):
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _ANY_CASE] = "info"
    """The least severe messages to log: debug, info, warning or error."""
    log_format: Annotated[Literal["auto", "json", "text"], _ANY_CASE] = "auto"
    """json for one object a line, text for people, or auto for text on a terminal and json elsewhere."""


def configure_logging(settings: TelemetrySettings) -> None:
    as_text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter() if as_text else JsonFormatter())
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Libraries log request headers and query parameters at their lower levels.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("sandkeeper_server").setLevel(level)
    logging.getLogger("asyncio").addFilter(_is_worth_logging)
    logging.captureWarnings(True)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """uvloop calls it fatal when we drop a TLS connection that still has bytes to send."""
    error = record.exc_info[1] if record.exc_info else None
    return not (str(record.msg).startswith("Fatal error on SSL") and "the handler is closed" in str(error))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_fields(record), default=str)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = _fields(record)
        del fields["logger"]
        exception = fields.pop("exception", None)
        words = [fields.pop("time"), fields.pop("level").upper(), fields.pop("message")]
        line = " ".join(words + [f"{name}={value}" for name, value in fields.items()])
        line = printable(line)
        return line if exception is None else f"{line}\n{exception}"


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "logger": record.name,
        "message": record.getMessage(),
    }
    if span := tracing.current_span():
        fields |= {"trace_id": span.trace_id, "span_id": span.span_id}
    fields |= {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
    if record.exc_info and record.exc_info[1]:
        fields["exception"] = _describe(record.exc_info[1])
    return fields


def _describe(error: BaseException) -> str:
    """Types and places, causes first. An exception's text is left out: it may quote a script or a secret."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    parts = []
    for link in reversed(chain):
        parts += traceback.format_tb(link.__traceback__)
        detail = ""
        if isinstance(link, SandkeeperError):
            detail = f": {link.reason.name}"
        elif isinstance(link, OSError) and link.errno:
            detail = f": {os.strerror(link.errno)}"
        parts.append(f"{type(link).__module__}.{type(link).__qualname__}{detail}\n")
        if isinstance(link, BaseExceptionGroup):
            parts += [_describe(member) + "\n" for member in link.exceptions]
    return "".join(parts).rstrip()


class Telemetry:
    """Export, from construction until `close`. With no `OTEL_*` variable set, it imports and runs nothing."""

    def __init__(self) -> None:
        self._exporters: Exporters | None = None
        self._measures = _is_exported("METRICS")
        if (spans := _is_exported("TRACES")) or self._measures:
            from sandkeeper_server.observability import otlp

            self._exporters = otlp.Exporters(spans=spans, measurements=self._measures)

    async def sample(self, read: Callable[[Deadline], Awaitable[Readings]]) -> None:
        """Keep the gauges fresh until cancelled. Returns at once when metrics are not exported."""
        if self._exporters is None or not self._measures:
            return
        export_milliseconds = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "").strip()
        interval = _LONGEST_SAMPLE_INTERVAL
        if export_milliseconds.isdecimal():
            interval = min(interval, int(export_milliseconds) / 1000)
        while True:
            try:
                self._exporters.readings = await read(Deadline.after(_LONGEST_SAMPLE_INTERVAL))
            except SandkeeperError as error:
                # Report nothing: repeating the last numbers would pass them off as current.
                self._exporters.readings = None
                logger.warning("could not read the gauges: %s", error.reason.name)
            await asyncio.sleep(interval)

    async def close(self) -> None:
        """Send what is buffered. A silent collector delays the exit by a few seconds at most."""
        if self._exporters is not None:
            flush = threading.Thread(target=self._exporters.close, name="telemetry flush", daemon=True)
            flush.start()
            await asyncio.to_thread(flush.join, _FLUSH_SECONDS)


def _is_exported(signal: str) -> bool:
    def variable(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    if variable("SDK_DISABLED") == "true":
        return False
    exporter = variable(f"{signal}_EXPORTER")
    if exporter not in ("", "otlp", "none"):
        raise StartupError(f"OTEL_{signal}_EXPORTER is {exporter!r}; set it to otlp or none")
    if exporter:
        return exporter == "otlp"
    return bool(variable("EXPORTER_OTLP_ENDPOINT") or variable(f"EXPORTER_OTLP_{signal}_ENDPOINT"))
