"""A sandbox's log across its instances: the saved end of the earlier ones, merged with the guest's own."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from sandkeeper_guest.protocol.limits import GENERATION_SHIFT
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument, Reason, SandkeeperError
from sandkeeper_server.lifecycle.instances.run import Run
from sandkeeper_server.lifecycle.instances.runs import Runs
from sandkeeper_server.lifecycle.ledger import Ledger, not_found
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.link.guest import LOG_GAP, MAX_LOG_TAIL, Guest
from sandkeeper_server.link.replies import LinkLost
from sandkeeper_server.link.reports import LogEntry
from sandkeeper_server.store import saved_logs
from sandkeeper_server.store.database import STORE_SECONDS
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


class Logs:
    def __init__(self, ledger: Ledger, placement: Placement, runs: Runs) -> None:
        self._ledger = ledger
        self._placement = placement
        self._runs = runs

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
            # Even with no tail, the last entry shows where the new ones begin.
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
                now = self._ledger.clock.now()
                async with aclosing(reader.read(saved, live, follow, deadline, now)) as news:
                    async for entry in news:
                        yield _line(record, entry)
                if not follow:
                    return
                with suppress(TimeoutError):
                    async with deadline.phase("guest", traced=False):
                        # A guest can be linked without any change to the record.
                        async with asyncio.timeout(_RELINK_SECONDS if record.state.active else None):
                            await watch.next_after(record)

    async def _find(self, tenant: str, sandbox_id: str, deadline: Deadline) -> SandboxRecord:
        record = await self._ledger.find(tenant, sandbox_id, deadline)
        if record.state.active:
            await self._placement.require(record, deadline)
        return record

    async def _sources(
        self, known: SandboxRecord, deadline: Deadline
    ) -> tuple[SandboxRecord, SavedLog, tuple[Run, Guest] | None]:
        record = await self._ledger.refresh(known.uid, deadline)
        if record is None:
            raise not_found(known.sandbox_id, "has been destroyed")
        run = self._runs.get(record.uid)
        if run is not None and run.record.state.up:
            with suppress(SandkeeperError):
                await run.reach(deadline.within(min(_GUEST_SECONDS, deadline.remaining() / 2)))
        saved = await self._saved(record, deadline)
        guest = run.ready if run is not None else None
        return record, saved, (run, guest) if run is not None and guest is not None else None

    async def _saved(self, record: SandboxRecord, deadline: Deadline) -> SavedLog:
        return await self._ledger.database.read(
            lambda connection: saved_logs.get(connection, record.uid), deadline
        )

    async def _tail(self, record: SandboxRecord, count: int, deadline: Deadline) -> list[LogEntry]:
        count = min(count, MAX_LOG_TAIL)
        record, saved, live = await self._sources(record, deadline)
        entries = list(saved.entries)
        run, guest = live or (self._runs.get(record.uid), None)
        if run is not None and (guest is not None or record.state.up):
            log = await run.provider.get_logs(
                run.instance, count, deadline.within(_GUEST_SECONDS), guest=guest
            )
            if not log.entries and run.linked is None:
                # If it has stopped meanwhile, its end is saved by now.
                entries = list((await self._saved(record, deadline)).entries)
            entries = saved_logs.merge(entries, log.entries)
            # The boot output has no place in the log, so its cursors lead to all that the guest wrote.
            start, now = record.generation << GENERATION_SHIFT, self._ledger.clock.now()
            entries += [service_line(start, now, line) for line in log.boot_lines]
        return entries[-count:] if count else []


class _Reader:
    """Yields each entry once, in order, from whichever sources there are each time it is called."""

    def __init__(self, position: int, *, resumed: bool) -> None:
        self._position = position
        self._resumed = resumed

    async def read(
        self, saved: SavedLog, live: tuple[Run, Guest] | None, follow: bool, deadline: Deadline, now: float
    ) -> AsyncGenerator[LogEntry]:
        earlier = deque(entry for entry in saved.entries if entry.position > self._position)
        if live is None:
            if self._position < saved.dropped_through:
                yield self._gap(now)
            for entry in earlier:
                yield self._passing(entry)
        else:
            try:
                async with aclosing(self._read_guest(*live, False, deadline, now)) as entries:
                    async for entry in entries:
                        while earlier and earlier[0].position <= entry.position:
                            if (before := earlier.popleft()).position < entry.position:
                                yield self._passing(before)
                        yield self._passing(entry)
                for entry in earlier:
                    yield self._passing(entry)
                self._resumed = False
                if follow:
                    async with aclosing(self._read_guest(*live, True, deadline, now)) as entries:
                        async for entry in entries:
                            yield self._passing(entry)
            except SandkeeperError as error:
                if not (follow and error.reason is Reason.LINK_LOST):
                    raise
                return
        self._resumed = False

    async def _read_guest(
        self, run: Run, guest: Guest, follow: bool, deadline: Deadline, now: float
    ) -> AsyncGenerator[LogEntry]:
        after: int | None = self._position
        while True:
            try:
                async with aclosing(
                    run.provider.stream_logs(run.instance, deadline, after=after, follow=follow, guest=guest)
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

    def _passing(self, entry: LogEntry) -> LogEntry:
        self._position = max(self._position, entry.position)
        return entry

    def _gap(self, now: float) -> LogEntry:
        """A caller's own cursor is refused. A reader that has fallen behind is told, and goes on."""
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
