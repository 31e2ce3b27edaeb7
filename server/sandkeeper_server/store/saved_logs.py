"""The end of each sandbox's log, for when it has no guest to ask.

It also holds the server's own lines. Each instance has a range of positions, by its generation. The guest
uses the lower half of it and the server the upper half, so the two kinds of line sort together.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter
from sqlalchemy import Column, Connection, LargeBinary, Table, Text, bindparam, select

from sandkeeper_guest.protocol.limits import GENERATION_SHIFT
from sandkeeper_server.link.reports import LogEntry, LogSource
from sandkeeper_server.store import unknown_fields
from sandkeeper_server.store.schema import metadata, upsert

MAX_ENTRIES = 2000
MAX_BYTES = 1 << 20

saved_logs = Table(
    "saved_logs",
    metadata,
    Column("uid", Text, primary_key=True),
    Column("entries", LargeBinary, nullable=False),
)


@dataclass(frozen=True, slots=True)
class SavedLog:
    entries: Sequence[LogEntry] = ()
    dropped_through: int = 0
    """The position of the newest entry that was dropped for lack of room."""


_JSON = TypeAdapter(SavedLog)
_GET = select(saved_logs.c.entries).where(saved_logs.c.uid == bindparam("uid"))
_DELETE = saved_logs.delete().where(saved_logs.c.uid == bindparam("uid"))


def get(connection: Connection, uid: str) -> SavedLog:
    return _JSON.validate_json(_read(connection, uid))


def _read(connection: Connection, uid: str) -> bytes:
    packed = connection.scalar(_GET, {"uid": uid})
    return b"{}" if packed is None else zlib.decompress(packed)


def add(
    connection: Connection,
    uid: str,
    from_guest: Iterable[LogEntry],
    notes: Iterable[str],
    generation: int,
    now: float,
) -> None:
    """`notes` follow all that the instance of this generation wrote. The caller has locked the sandbox."""
    stored = _read(connection, uid)
    saved = _JSON.validate_json(stored)
    entries = merge(saved.entries, from_guest)
    last = max((2 * generation + 1) << (GENERATION_SHIFT - 1), entries[-1].position if entries else 0)
    entries += [service_line(position, now, line) for position, line in enumerate(notes, last + 1)]
    kept = last_within(entries[-MAX_ENTRIES:], MAX_BYTES)
    dropped_through = entries[-len(kept) - 1].position if len(kept) < len(entries) else 0
    new = SavedLog(kept, max(saved.dropped_through, dropped_through))
    row = {"uid": uid, "entries": zlib.compress(unknown_fields.rewrite(_JSON, stored, saved, new), 1)}
    insert = upsert(connection, saved_logs).values(row)
    connection.execute(insert.on_conflict_do_update(index_elements=[saved_logs.c.uid], set_=row))


def delete(connection: Connection, uid: str) -> None:
    connection.execute(_DELETE, {"uid": uid})


def service_line(position: int, time: float, line: str) -> LogEntry:
    return LogEntry(position, time, LogSource.SERVICE, "stderr", "", line)


def merge(*logs: Iterable[LogEntry]) -> list[LogEntry]:
    by_position = {entry.position: entry for log in logs for entry in log}
    return [by_position[position] for position in sorted(by_position)]


def last_within(entries: list[LogEntry], room: int) -> list[LogEntry]:
    """As many of the last entries as have `room` bytes of text between them."""
    first = len(entries)
    while first and (room := room - len(entries[first - 1].line.encode())) >= 0:
        first -= 1
    return entries[first:]
