"""Removes things at providers, again and again until they confirm it."""

import asyncio
import logging
from collections import Counter
from dataclasses import replace

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.ledger import Ledger, Publication
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.waiting import Alarm, KeyedLock
from sandkeeper_server.observability.tracing import leave_trace, owned_span
from sandkeeper_server.providers.contract import Instance, SandboxProvider, SnapshotInUse
from sandkeeper_server.store import cleanups, snapshots
from sandkeeper_server.store.cleanups import Cleanup, Kind
from sandkeeper_server.store.database import STORE_SECONDS
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)

# Both are for each provider, so that one which stalls holds up no other. The rest wait in the store.
_AT_ONCE = 64
_IN_HAND = 2048
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 15
# A snapshot may be in use for hours, and costs little meanwhile.
_LONGEST_SNAPSHOT_PAUSE = 300


class Cleaner:
    def __init__(self, ledger: Ledger, placement: Placement, files: KeyedLock, tasks: OwnedTasks) -> None:
        self._ledger = ledger
        self._database = ledger.database
        self._providers = placement.providers
        self._files = files
        self._tasks = tasks
        self.alarm = Alarm(ledger.clock)
        self._attempts: set[str] = set()
        self._destroying: dict[str, asyncio.Task[bool]] = {}
        self._load: Counter[str] = Counter()
        self._turns = {name: asyncio.Semaphore(_AT_ONCE) for name in self._providers}
        ledger.listeners.append(self._on_publication)

    def _on_publication(self, publication: Publication) -> None:
        for cleanup in publication.cleanups:
            self.begin(cleanup)

    def begin(self, cleanup: Cleanup) -> None:
        """Make an attempt now, at a cleanup that is leased to this server; or leave it until it is due."""
        here = cleanup.provider in self._providers and cleanup.host in ("", self._ledger.server_id)
        if not here or cleanup.cleanup_id in self._attempts or self._ledger.closed:
            return
        if self._load[cleanup.provider] >= _IN_HAND:
            self.alarm.set(cleanup.due_time)
            return
        self._load[cleanup.provider] += 1
        task = self._tasks.spawn(self._attempt(cleanup), f"cleanup {cleanup.kind} {cleanup.target}")
        self._attempts.add(cleanup.cleanup_id)
        if cleanup.kind is Kind.SANDBOX and not cleanup.confirmed:
            self._destroying[cleanup.sandbox_uid] = task

    def hasten(self, cleanup: Cleanup) -> None:
        """Make it due now, if it is still stored. The store orders this after a commit that removes it."""

        async def make_due() -> None:
            due = replace(cleanup, due_time=self._ledger.clock.now())
            if await self._database.write(
                lambda connection: cleanups.reschedule(connection, due), Deadline.after(STORE_SECONDS)
            ):
                self.alarm.ring()

        if not self._ledger.closed:
            self._tasks.spawn(make_due(), f"hasten {cleanup.target}")

    async def pending(self, sandbox_uid: str, patience: float, deadline: Deadline) -> bool:
        """Whether a destroyed sandbox is still unconfirmed, after a wait for the attempt under way."""
        if (attempt := self._destroying.get(sandbox_uid)) is not None:
            await asyncio.wait([attempt], timeout=min(patience, deadline.remaining()))
            return not attempt.done() or attempt.cancelled() or not attempt.result()
        left = await self._database.read(
            lambda connection: cleanups.of_sandbox(connection, sandbox_uid), deadline
        )
        return any(cleanup.kind is Kind.SANDBOX and not cleanup.confirmed for cleanup in left)

    async def take_due(self) -> None:
        """Begin what is due, and set the alarm for what comes next."""
        deadline = Deadline.after(STORE_SECONDS)
        server = self._ledger.server_id
        for provider in self._providers:
            if (room := _AT_ONCE - self._load[provider]) > 0:
                self.alarm.set(await self._take_due(server, provider, room, deadline))

    async def _take_due(self, server: str, provider: str, room: int, deadline: Deadline) -> float | None:
        now = self._ledger.clock.now()
        due_time = await self._database.read(
            lambda connection: cleanups.next_due_time(connection, server, provider), deadline
        )
        if due_time is None or due_time > now:
            return due_time
        lease_end = now + self._ledger.settings.terminate_timeout + STORE_SECONDS
        for cleanup in await self._database.write(
            lambda connection: cleanups.take_due(connection, server, provider, now, lease_end, room), deadline
        ):
            self.begin(replace(cleanup, due_time=lease_end))
        return now

    async def _attempt(self, cleanup: Cleanup) -> bool:
        leave_trace()
        try:
            async with self._turns[cleanup.provider]:
                confirmed = await self._remove(cleanup)
            try:
                await self._record(cleanup, confirmed)
            except SandkeeperError:
                self.alarm.set(cleanup.due_time)
            return confirmed
        finally:
            self._attempts.remove(cleanup.cleanup_id)
            if cleanup.kind is Kind.SANDBOX:
                self._destroying.pop(cleanup.sandbox_uid, None)
            if self._load[cleanup.provider] == _AT_ONCE:
                self.alarm.ring()
            self._load[cleanup.provider] -= 1

    async def _remove(self, cleanup: Cleanup) -> bool:
        provider = self._providers[cleanup.provider]
        budget = self._ledger.settings.terminate_timeout
        deadline = Deadline.after(budget)
        try:
            with owned_span("cleanup", budget, cause=cleanup.traceparent):
                async with deadline.phase("terminate", traced=False):
                    match cleanup.kind:
                        case Kind.SANDBOX:
                            async with self._files.holding(cleanup.sandbox_uid, deadline):
                                await provider.destroy(cleanup.sandbox_uid, deadline)
                        case Kind.INSTANCE:
                            await provider.stop(Instance(cleanup.sandbox_uid, cleanup.target), deadline)
                        case Kind.SNAPSHOT:
                            # Whoever lets go of it last writes another cleanup.
                            if not await self._database.read(
                                lambda connection: snapshots.in_use(connection, cleanup.target), deadline
                            ):
                                return await _delete_snapshot(provider, cleanup, deadline)
        except Exception as error:
            logger.warning(
                "%s did not confirm the removal of %s %s, which will be tried again: %s",
                *(cleanup.provider, cleanup.kind, cleanup.target, error),
                exc_info=not isinstance(error, SandkeeperError),
                extra={"uid": cleanup.sandbox_uid},
            )
            return False
        return True

    async def _record(self, cleanup: Cleanup, confirmed: bool) -> None:
        now, deadline = self._ledger.clock.now(), Deadline.after(STORE_SECONDS)
        if confirmed and now >= cleanup.watch_until:
            await self._database.write(
                lambda connection: cleanups.remove(connection, cleanup.cleanup_id), deadline
            )
            return
        finished_snapshot = cleanup.kind is Kind.SNAPSHOT and cleanup.reference is not None
        longest = _LONGEST_SNAPSHOT_PAUSE if finished_snapshot else _LONGEST_PAUSE
        pause = min(longest, _FIRST_PAUSE * 2 ** min(cleanup.attempts, 16))
        again = replace(cleanup, confirmed=confirmed, attempts=cleanup.attempts + 1, due_time=now + pause)
        await self._database.write(lambda connection: cleanups.reschedule(connection, again), deadline)
        self.alarm.set(again.due_time)


async def _delete_snapshot(provider: SandboxProvider, cleanup: Cleanup, deadline: Deadline) -> bool:
    try:
        await provider.delete_snapshot(cleanup.target, cleanup.reference, deadline)
    except SnapshotInUse:
        return False
    return True
