"""What the server measures, as OpenTelemetry instruments.

Attribute values come from small fixed sets: never an id, a label, or anything that a sandbox wrote.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Importing OpenTelemetry would slow the start of every server that does not export.
    from opentelemetry.metrics import Meter

_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600)


class Instruments:
    def __init__(self, meter: "Meter") -> None:
        counter = meter.create_counter
        histogram = partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_SECONDS_BUCKETS
        )
        self.commands = counter("sandkeeper.commands", "{command}", "Commands that ended, by outcome.")
        self.deadline_misses = counter(
            "sandkeeper.deadline.misses",
            "{miss}",
            "Calls and background work that ran out of time, by phase.",
        )
        self.pool_requests = counter(
            "sandkeeper.pool.requests",
            "{request}",
            "Local starts that asked the pool for a guest, by outcome.",
        )
        self.call_duration = histogram(
            "sandkeeper.call.duration", description="The length of calls, by method and outcome."
        )
        self.start_duration = histogram(
            "sandkeeper.start.duration", description="The time that starts take, by phase."
        )


instruments: Instruments | None = None
"""Set by `otlp` while metrics are exported."""


def count_command(outcome: str) -> None:
    """`outcome` is a `CommandOutcome` without its prefix, such as `EXITED`."""
    if instruments is not None:
        instruments.commands.add(1, {"outcome": outcome.upper()})


def count_pool_request(*, is_hit: bool) -> None:
    if instruments is not None:
        instruments.pool_requests.add(1, {"outcome": "HIT" if is_hit else "MISS"})


@dataclass(frozen=True, kw_only=True)
class Readings:
    """The gauges. They are read from the store, so replicas that share one report the same numbers."""

    sandboxes_by_state: Mapping[str, int]
    pending_cleanups: int
    open_breakers: int
    webhook_backlog: int
