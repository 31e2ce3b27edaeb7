"""The stored timers: expiry, claims, idleness and restarts. The first replica to lock the row acts."""

import asyncio
from dataclasses import replace

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle import quotas
from sandkeeper_server.lifecycle.instances.outbox import Outbox
from sandkeeper_server.lifecycle.ledger import Ledger, Publication
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, Occasion
from sandkeeper_server.lifecycle.rules.decisions import Timer, decide_timer
from sandkeeper_server.lifecycle.waiting import Alarm
from sandkeeper_server.store import sandboxes
from sandkeeper_server.store.database import STORE_SECONDS
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.tasks import OwnedTasks

_AT_ONCE = 128
_PAUSE_AFTER_FAILURE = 1
_GATHERING_SECONDS = 0.05
"""Timers that finish within this long of each other share the next look at the store."""


class Timers:
    def __init__(self, ledger: Ledger, placement: Placement, outbox: Outbox, tasks: OwnedTasks) -> None:
        self._ledger = ledger
        self._providers = placement.providers
        self._outbox = outbox
        self._tasks = tasks
        self._firing: set[str] = set()
        self.alarm = Alarm(ledger.clock)
        ledger.listeners.append(self._on_publication)

    def _on_publication(self, publication: Publication) -> None:
        if publication.record is not None:
            self.alarm.set(publication.record.due_time)

    async def fire_due(self) -> None:
        """Begin what is due, and set the alarm for what comes next. One that is slow holds up no other."""
        ledger = self._ledger
        upcoming = await ledger.database.read(
            lambda connection: sandboxes.next_due(connection, ledger.server_id, self._providers, _AT_ONCE),
            Deadline.after(STORE_SECONDS),
        )
        for uid, time in upcoming:
            if time > ledger.clock.now():
                self.alarm.set(time)
                return
            if uid not in self._firing and len(self._firing) < _AT_ONCE:
                self._firing.add(uid)
                self._tasks.spawn(self._fire(uid), f"timer {uid}")

    async def _fire(self, uid: str) -> None:
        try:
            await self._outbox.collect_before_removal(uid)
            await self._act(uid)
        except Exception:
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            raise
        finally:
            self._firing.remove(uid)
            self.alarm.set(self._ledger.clock.now() + _GATHERING_SECONDS)

    async def _act(self, uid: str) -> None:
        try:
            await self._ledger.change(uid, _fire)
        except SandkeeperError as error:
            if error.reason not in (Reason.CAPACITY, Reason.QUOTA_EXCEEDED):
                raise
            await self._ledger.change(uid, _postpone_restart)


def _fire(record: SandboxRecord, at: Occasion) -> Change | None:
    match decide_timer(record, at.now):
        case Timer.EXPIRE:
            return changes.destroy(record, at, EventReason.EXPIRED)
        case Timer.ABANDON:
            return changes.destroy(record, at, EventReason.DEADLINE_EXCEEDED)
        case Timer.IDLE:
            return changes.destroy(record, at, EventReason.IDLE)
        case Timer.RESTART:
            return changes.restart(record, at)
        case None:
            return None


def _postpone_restart(record: SandboxRecord, at: Occasion) -> Change | None:
    if record.restart_time is None:
        return None
    return Change(replace(record, restart_time=at.now + quotas.RETRY_SECONDS))
