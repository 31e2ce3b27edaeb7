"""The only writer of sandbox records.

A change is decided on the locked row, and committed with its events, cleanups and log lines. Then the
record is published to the listeners, which make this server's work match it. Reading, committing and
publishing one sandbox happen under one lock, in a task that no caller can cancel: so listeners see every
local commit, in order, and never an older record after a newer one.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from sqlalchemy import Connection

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError, ShuttingDown
from sandkeeper_server.lifecycle import quotas
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, Occasion
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.lifecycle.waiting import KeyedLock, join
from sandkeeper_server.observability.tracing import current_traceparent
from sandkeeper_server.store import cleanups, journal, sandboxes, saved_logs
from sandkeeper_server.store.cleanups import Cleanup
from sandkeeper_server.store.database import STORE_SECONDS, Database
from sandkeeper_server.store.event_model import EventType
from sandkeeper_server.store.notifications import notify
from sandkeeper_server.store.records import SandboxRecord, State
from sandkeeper_server.tasks import OwnedTasks

Decide = Callable[[SandboxRecord, Occasion], Change | None]
"""Runs in a store thread, perhaps twice. None changes nothing."""

TOPIC = "sandboxes"
"""Notified, between replicas, with the writer's id and the uid."""

_WATCH_DEPTH = 64


def not_found(sandbox_id: str, history: str = "does not exist") -> SandkeeperError:
    return SandkeeperError(Reason.SANDBOX_NOT_FOUND, f"sandbox '{sandbox_id}' {history}")


def require_uid(record: SandboxRecord, if_uid: str) -> None:
    if if_uid and if_uid != record.uid:
        raise SandkeeperError(
            Reason.UID_CHANGED,
            f"the id '{record.sandbox_id}' now names another sandbox, with uid {record.uid}",
        )


@dataclass(frozen=True, slots=True)
class Publication:
    uid: str
    record: SandboxRecord | None
    new_instance: bool = False
    """This commit named the instance, so no provider has heard of it."""
    cleanups: tuple[Cleanup, ...] = ()
    """Committed with it, and leased to this server."""


class Watch:
    """The records of one sandbox as they are published. None is its destruction."""

    def __init__(self) -> None:
        self._records: deque[SandboxRecord | None] = deque(maxlen=_WATCH_DEPTH)
        self._arrived = asyncio.Event()
        self._closed = False

    async def next_after(self, known: SandboxRecord) -> SandboxRecord | None:
        while not self._closed:
            while self._records:
                record = self._records.popleft()
                if record is None or record.version > known.version:
                    return record
            self._arrived.clear()
            await self._arrived.wait()
        raise ShuttingDown()

    async def leaving(self, record: SandboxRecord, state: State) -> SandboxRecord:
        """The first record, from this one on, that is not in `state`."""
        while record.state is state:
            following = await self.next_after(record)
            if following is None:
                raise SandkeeperError(
                    Reason.INTERRUPTED, f"sandbox '{record.sandbox_id}' was destroyed while it was {state}"
                )
            record = following
        return record

    def push(self, record: SandboxRecord | None) -> None:
        self._records.append(record)
        self._arrived.set()

    def close(self) -> None:
        self._closed = True
        self._arrived.set()


class Ledger:
    def __init__(
        self, database: Database, settings: LifecycleSettings, clock: Clock, server_id: str, tasks: OwnedTasks
    ) -> None:
        self.database = database
        self.settings = settings
        self.clock = clock
        self.server_id = server_id
        self.listeners: list[Callable[[Publication], None]] = []
        self.closed = False
        self._tasks = tasks
        self._locks = KeyedLock()
        self._watches: defaultdict[str, set[Watch]] = defaultdict(set)

    def close(self) -> None:
        self.closed = True
        for watches in self._watches.values():
            for watch in watches:
                watch.close()

    @property
    def watched(self) -> set[str]:
        return set(self._watches)

    def is_watched(self, uid: str) -> bool:
        return uid in self._watches

    @contextmanager
    def watching(self, uid: str) -> Iterator[Watch]:
        """Enter this before the read or the change whose sequel matters."""
        watch = Watch()
        self._watches[uid].add(watch)
        try:
            yield watch
        finally:
            self._watches[uid].remove(watch)
            if not self._watches[uid]:
                del self._watches[uid]

    async def find(self, tenant: str, sandbox_id: str, deadline: Deadline, if_uid: str = "") -> SandboxRecord:
        def read(connection: Connection) -> SandboxRecord:
            if (record := sandboxes.find(connection, tenant, sandbox_id)) is not None:
                require_uid(record, if_uid)
                return record
            last = journal.last_event(connection, tenant, sandbox_id)
            if last is None or last.event_type != EventType.SANDBOX_DESTROYED:
                raise not_found(sandbox_id)
            when = datetime.fromtimestamp(last.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            raise not_found(sandbox_id, f"was destroyed at {when} (reason: {last.reason})")

        return await self.database.read(read, deadline)

    async def refresh(self, uid: str, deadline: Deadline | None = None) -> SandboxRecord | None:
        """Publish the record as it is stored now."""
        return await self._publishing(
            uid, lambda connection: Publication(uid, sandboxes.get(connection, uid)), deadline, write=False
        )

    async def change(
        self, uid: str, decide: Decide, deadline: Deadline | None = None
    ) -> SandboxRecord | None:
        """Returns the record that results, if there is one. It goes on after `deadline`."""
        return await self.transact(
            uid, lambda _, record, at: decide(record, at) if record else None, deadline
        )

    async def revise(self, record: SandboxRecord, decide: Decide, deadline: Deadline) -> SandboxRecord:
        """As `change`, for a caller who needs the sandbox to exist."""
        revised = await self.change(record.uid, decide, deadline)
        if revised is None:
            raise not_found(record.sandbox_id, "has just been destroyed")
        return revised

    async def transact(
        self,
        uid: str,
        decide: Callable[[Connection, SandboxRecord | None, Occasion], Change | None],
        deadline: Deadline | None = None,
    ) -> SandboxRecord | None:
        """As `change`, for a decision that needs other tables or makes the record."""
        traceparent = current_traceparent()

        def write(connection: Connection) -> Publication:
            old = sandboxes.get(connection, uid, lock=True)
            at = Occasion(self.settings, self.clock.now(), self.server_id, traceparent)
            change = decide(connection, old, at)
            return Publication(uid, old) if change is None else self._apply(connection, uid, old, change, at)

        return await self._publishing(uid, write, deadline, write=True)

    def add_cleanup(self, connection: Connection, cleanup: Cleanup, lease: float = 0) -> Cleanup:
        """Store it, leased to this server for one attempt and `lease` seconds more."""
        due_time = self.clock.now() + lease + self.settings.terminate_timeout + STORE_SECONDS
        cleanup = replace(cleanup, worker=self.server_id, due_time=due_time)
        cleanups.add(connection, cleanup)
        return cleanup

    async def _publishing(
        self, uid: str, work: Callable[[Connection], Publication], deadline: Deadline | None, *, write: bool
    ) -> SandboxRecord | None:
        if self.closed:
            raise ShuttingDown()
        own = Deadline.after(STORE_SECONDS)

        async def perform() -> Publication | SandkeeperError:
            try:
                async with self._locks.holding(uid, own):
                    publication = await (self.database.write if write else self.database.read)(work, own)
                    self._publish(publication)
                    return publication
            except SandkeeperError as refusal:
                return refusal

        until_done = Deadline.after(math.inf)
        async with (deadline or until_done).phase("store", traced=False):
            task = self._tasks.spawn(perform(), f"ledger {uid}")
            outcome = await join(task, own, until_done, ShuttingDown())
        if isinstance(outcome, SandkeeperError):
            raise outcome
        return outcome.record

    def _publish(self, publication: Publication) -> None:
        if self.closed:
            return
        for listener in self.listeners:
            listener(publication)
        for watch in self._watches.get(publication.uid, ()):
            watch.push(publication.record)

    def _apply(
        self, connection: Connection, uid: str, old: SandboxRecord | None, change: Change, at: Occasion
    ) -> Publication:
        new = change.record and replace(change.record, version=change.record.version + 1)
        if new is not None and new.state.active and not (old and old.state.active):
            quotas.admit_start(connection, self.settings, new)
        sandboxes.write(connection, old, new)

        if new is None:
            saved_logs.delete(connection, uid)
        elif change.log or change.notes:
            # While an instance starts, the server's lines come before all that its guest writes.
            generation = new.generation - (new.state is State.STARTING)
            saved_logs.add(connection, uid, change.log, change.notes, generation, at.now)

        orphans = change.cleanups
        if old is not None and old.base is not None and old.base != (new and new.base):
            orphans += (
                changes.snapshot_cleanup(old, old.base.snapshot_uid, old.base.reference, at.traceparent),
            )
        orphans = tuple(self.add_cleanup(connection, cleanup) for cleanup in orphans)

        if self.database.shared:
            notify(connection, TOPIC, f"{self.server_id} {uid}")
        for event in change.events:
            journal.append(connection, event)
        renamed = new is not None and new.instance_id != (old and old.instance_id)
        return Publication(uid, new, renamed, orphans)
