"""What a run has learned from the server, in order. It is kept outside the machine, so no cut touches it."""

from dataclasses import dataclass, field

MAKES = ("create", "snapshot", "fork", "volume")


@dataclass
class Call:
    """It enters the history before it is sent. The calls about one name never overlap."""

    verb: str
    """One of `MAKES`, or write, sync, stop, restore or remove."""
    names: tuple[str, ...]
    """The sandboxes, the snapshot or the volume that it makes or changes. No name is used twice."""
    source: str = ""
    """The sandbox or snapshot whose files they get."""
    files: dict[str, str] = field(default_factory=dict)
    """Digests by path: of what is written, or of what a new sandbox's image holds."""
    answered: bool = False


@dataclass(frozen=True)
class Event:
    cursor: str
    type: str
    subject: str
    """The name of the snapshot or volume that it tells of, or else of the sandbox."""
    digest: str
    """Of the whole message."""


@dataclass(frozen=True)
class Survey:
    """All that the server has after a cut, before any new work."""

    files: dict[str, dict[str, str]]
    """Digests by path, for each name that is listed and can be opened."""
    unusable: dict[str, str]
    """What went wrong with each of the others."""
    journal: tuple[Event, ...]


@dataclass(frozen=True)
class Leftovers:
    """What the machine still holds, once everything has been removed."""

    found: tuple[str, ...]
