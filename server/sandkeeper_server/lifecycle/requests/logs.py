"""A sandbox's log across its instances: the saved end of the earlier ones, merged with the guest's own."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from sandkeeper_guest.protocol.limits import GENERATION_SHIFT
from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument, Reason, SandkeeperError
from sandkeeper_server.lifecycle.instances.active import ActiveInstance
from sandkeeper_server.lifecycle.instances.registry import ActiveInstances
from sandkeeper_server.lifecycle.ledger import Ledger, not_found
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.link.guest import LOG_GAP, MAX_LOG_TAIL, Guest
from sandkeeper_server.link.replies import LinkLost
from sandkeeper_server.link.reports import LogEntry
from sandkeeper_server.store import saved_logs
from sandkeeper_server.store.database import STORE_SECONDS, Database
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.store.saved_logs import SavedLog, service_line

_CURSOR = re.compile(r"([0-9a-f]{8})-([0-9a-f]{1,16})")
_RESPONSE_TEXT_BYTES = 5 << 19
"""With the other fields of `MAX_LOG_TAIL` entries, this stays under gRPC's 4 MiB."""
_GUEST_SECONDS = 10
_RELINK_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class LogLine:
    entry: LogEntry
    cursor: str


@dataclass
class Logs:
    _database: Database
    _clock: Clock
    _ledger: Ledger
    _placement: Placement
    _instances: ActiveInstances

    async def get(
        self, tenant: str, sandbox_id: str, deadline: Deadline, *, tail: int = 100
    ) -> list[LogLine]:
        record = await self._find(tenant, sandbox_id, deadline)
        entries = saved_logs.last_within(await self._tail(record, tail, deadline), _RESPONSE_TEXT_BYTES)
        return [_line(record, entry) for entry in entries]

    async def stream(
        self,
        tenant: str,
        sandbox_id: str,
        deadline: Deadline,
        *,
        cursor: str = "",
        tail: int = 100,
        follow: bool = True,
    ) -> AsyncGenerator[LogLine]:
        """Follows across stops and wakes. When the sandbox is destroyed, it fails with SANDBOX_NOT_FOUND."""
        record = await self._find(tenant, sandbox_id, deadline.within(STORE_SECONDS))
        if cursor:
            reader = _Reader(_position(record, cursor), resumed=True)
        else:
            # With a tail of 0, the last entry is still needed, to know where the new ones begin.
            entries = await self._tail(record, max(tail, 1), deadline.within(STORE_SECONDS))
            for entry in entries if tail else ():
                yield _line(record, entry)
            if not follow:
                return
            reader = _Reader(entries[-1].position if entries else 0, resumed=False)

        with self._ledger.watching(record.uid) as watch:
            while True:
                record, saved, live = await self._sources(record, deadline.within(STORE_SECONDS))
                if live is None and record.state.up and not follow:
                    raise LinkLost("the guest cannot be reached")
                now = self._clock.now()
                async with aclosing(reader.read(saved, live, follow, deadline, now)) as news:
                    async for entry in news:
                        yield _line(record, entry)
                if not follow:
                    return
                with suppress(TimeoutError):
                    async with deadline.phase("guest", traced=False):
                        # A link can come back with no change to the record, so an active one is polled.
                        async with asyncio.timeout(_RELINK_SECONDS if record.state.active else None):
                            await watch.next_after(record)

    async def _find(self, tenant: str, sandbox_id: str, deadline: Deadline) -> SandboxRecord:
        record = await self._ledger.find(tenant, sandbox_id, deadline)
        if record.state.active:
            await self._placement.require(record, deadline)
        return record

    async def _sources(
        self, known: SandboxRecord, deadline: Deadline
    ) -> tuple[SandboxRecord, SavedLog, tuple[ActiveInstance, Guest] | None]:
        record = await self._ledger.refresh(known.uid, deadline)
        if record is None:
            raise not_found(known.sandbox_id, "has been destroyed")
        instance = self._instances.get(record.uid)
        if instance is not None and instance.record.state.up:
            with suppress(SandkeeperError):
                await instance.link.reach(deadline.within(min(_GUEST_SECONDS, deadline.remaining() / 2)))
        saved = await self._saved(record, deadline)
        guest = instance.link.ready if instance is not None else None
        return record, saved, (instance, guest) if instance is not None and guest is not None else None

    async def _saved(self, record: SandboxRecord, deadline: Deadline) -> SavedLog:
        return await self._database.read(lambda connection: saved_logs.get(connection, record.uid), deadline)

    async def _tail(self, record: SandboxRecord, count: int, deadline: Deadline) -> list[LogEntry]:
        count = min(count, MAX_LOG_TAIL)
        record, saved, live = await self._sources(record, deadline)
        entries = list(saved.entries)
        instance, guest = live or (self._instances.get(record.uid), None)
        if instance is not None and (guest is not None or record.state.up):
            log = await instance.provider.get_logs(
                instance.name, count, deadline.within(_GUEST_SECONDS), guest=guest
            )
            if not log.entries and instance.link.connected is None:
                # If it has stopped meanwhile, its end is saved by now.
                entries = list((await self._saved(record, deadline)).entries)
            entries = saved_logs.merge(entries, log.entries)
            # Boot lines have no positions. They get the instance's first, so their cursors skip nothing.
            start, now = record.generation << GENERATION_SHIFT, self._clock.now()
            entries += [service_line(start, now, line) for line in log.boot_lines]
        return entries[-count:] if count else []


class _Reader:
    """Yields each entry once, in order, from whichever sources there are each time it is called."""

    def __init__(self, position: int, *, resumed: bool) -> None:
        self._position = position
        self._resumed = resumed

    async def read(
        self,
        saved: SavedLog,
        live: tuple[ActiveInstance, Guest] | None,
        follow: bool,
        deadline: Deadline,
        now: float,
    ) -> AsyncGenerator[LogEntry]:
        earlier = deque(entry for entry in saved.entries if entry.position > self._position)
        if live is None:
            if self._position < saved.dropped_through:
                yield self._gap(now)
            for entry in earlier:
                yield self._advance(entry)
        else:
            try:
                async with aclosing(self._read_guest(*live, False, deadline, now)) as entries:
                    async for entry in entries:
                        while earlier and earlier[0].position <= entry.position:
                            if (before := earlier.popleft()).position < entry.position:
                                yield self._advance(before)
                        yield self._advance(entry)
                for entry in earlier:
                    yield self._advance(entry)
                self._resumed = False
                if follow:
                    async with aclosing(self._read_guest(*live, True, deadline, now)) as entries:
                        async for entry in entries:
                            yield self._advance(entry)
            except SandkeeperError as error:
                if not (follow and error.reason is Reason.LINK_LOST):
                    raise
                return
        self._resumed = False

    async def _read_guest(
        self, instance: ActiveInstance, guest: Guest, follow: bool, deadline: Deadline, now: float
    ) -> AsyncGenerator[LogEntry]:
        after: int | None = self._position
        while True:
            try:
                async with aclosing(
                    instance.provider.stream_logs(
                        instance.name, deadline, after=after, follow=follow, guest=guest
                    )
                ) as batches:
                    async for batch in batches:
                        for entry in batch:
                            yield entry
                return
            except SandkeeperError as error:
                if error.reason is not Reason.CURSOR_EXPIRED or after is None:
                    raise
            yield self._gap(now)
            after = None

    def _advance(self, entry: LogEntry) -> LogEntry:
        self._position = max(self._position, entry.position)
        return entry

    def _gap(self, now: float) -> LogEntry:
        """Entries were dropped. That fails a call that gave a cursor; a slow follower gets a notice."""
        if self._resumed:
            raise SandkeeperError(
                Reason.CURSOR_EXPIRED, "cursor: the log has dropped what follows it; ask for a tail"
            )
        return service_line(self._position, now, LOG_GAP)


def _line(record: SandboxRecord, entry: LogEntry) -> LogLine:
    return LogLine(entry, f"{record.uid[:8]}-{entry.position:x}")


def _position(record: SandboxRecord, cursor: str) -> int:
    match = _CURSOR.fullmatch(cursor.strip())
    if match is not None and match[1] != record.uid[:8]:
        raise InvalidArgument(
            "cursor", "it is from another sandbox's log, or from an earlier one with this id"
        )
    if match is None or int(match[2], 16) >> GENERATION_SHIFT > record.generation:
        raise InvalidArgument("cursor", "not the cursor of a log entry")
    return int(match[2], 16)
