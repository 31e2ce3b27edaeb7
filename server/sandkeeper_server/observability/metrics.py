"""What the server measures, for every layer. Until an exporter is attached, recording does nothing.

Attribute values come from small fixed sets: never an id, a label, or anything that a sandbox wrote.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass
class Instrument:
    name: str
    unit: str
    description: str
    sink: Callable[[float, Mapping[str, str]], None] | None = None

    def record(self, amount: float, **attributes: str) -> None:
        if self.sink is not None:
            self.sink(amount, attributes)


COMMANDS = Instrument("sandkeeper.commands", "{command}", "Commands that ended, by outcome.")
DEADLINE_MISSES = Instrument(
    "sandkeeper.deadline.misses", "{miss}", "Calls and background work that ran out of time, by phase."
)
CALL_DURATION = Instrument("sandkeeper.call.duration", "s", "The length of calls, by method and outcome.")
START_DURATION = Instrument("sandkeeper.start.duration", "s", "The time that starts take, by phase.")

COUNTERS = (COMMANDS, DEADLINE_MISSES)
HISTOGRAMS = (CALL_DURATION, START_DURATION)


def count_command(outcome: str) -> None:
    """`outcome` is a `CommandOutcome` without its prefix, such as `EXITED`."""
    COMMANDS.record(1, outcome=outcome.upper())


@dataclass(frozen=True, kw_only=True)
class Readings:
    """The gauges. They are read from the store, so replicas that share one report the same numbers."""

    sandboxes_by_state: Mapping[str, int]
    pending_cleanups: int
    open_breakers: int
    webhook_backlog: int
