"""The stored timers: expiry, claims, idleness and restarts. The first replica to lock the row acts."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle import quotas
from sandkeeper_server.lifecycle.concurrency import Alarm
from sandkeeper_server.lifecycle.instances.last_notices import LastNotices
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.lifecycle.rules.decisions import Timer, decide_timer
from sandkeeper_server.providers.contract import SandboxProvider
from sandkeeper_server.store import sandboxes
from sandkeeper_server.store.database import STORE_SECONDS, Database
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.tasks import OwnedTasks

_AT_ONCE = 128
_PAUSE_AFTER_FAILURE = 1
_BATCH_SECONDS = 0.05
"""Timers that finish within this long of each other share the next query."""
_REASONS_TO_DESTROY: Mapping[Timer | None, EventReason] = {
    Timer.EXPIRE: EventReason.EXPIRED,
    Timer.ABANDON: EventReason.DEADLINE_EXCEEDED,
    Timer.IDLE: EventReason.IDLE,
}


@dataclass
class Timers:
    _database: Database
    _clock: Clock
    _server_id: str
    _providers: Mapping[str, SandboxProvider]
    _ledger: Ledger
    _last_notices: LastNotices
    _tasks: OwnedTasks
    alarm: Alarm
    _firing: set[str] = field(default_factory=set)

    async def fire_due(self) -> None:
        """Begin what is due, and set the alarm for what comes next. Each fires in a task of its own."""
        upcoming = await self._database.read(
            lambda connection: sandboxes.next_due(connection, self._server_id, self._providers, _AT_ONCE),
            Deadline.after(STORE_SECONDS),
        )
        for uid, time in upcoming:
            if time > self._clock.now():
                self.alarm.set(time)
                return
            if uid not in self._firing and len(self._firing) < _AT_ONCE:
                self._firing.add(uid)
                self._tasks.spawn(self._fire(uid), f"timer {uid}")

    async def _fire(self, uid: str) -> None:
        try:
            record = await self._ledger.refresh(uid)
            if record is not None and _reason_to_destroy(record, self._clock.now()):
                await self._last_notices.destroy(uid, _reason_to_destroy, math.inf)
            else:
                await self._restart(uid)
        except Exception:
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            raise
        finally:
            self._firing.remove(uid)
            self.alarm.set(self._clock.now() + _BATCH_SECONDS)

    async def _restart(self, uid: str) -> None:
        try:
            await self._ledger.change(uid, _restart_if_due)
        except SandkeeperError as error:
            if error.reason not in (Reason.CAPACITY, Reason.QUOTA_EXCEEDED):
                raise
            await self._ledger.change(uid, _postpone_restart)


def _reason_to_destroy(record: SandboxRecord, now: float) -> EventReason | None:
    return _REASONS_TO_DESTROY.get(decide_timer(record, now))


def _restart_if_due(record: SandboxRecord, ctx: ChangeContext) -> Change | None:
    return changes.restart(record, ctx) if decide_timer(record, ctx.now) is Timer.RESTART else None


def _postpone_restart(record: SandboxRecord, ctx: ChangeContext) -> Change | None:
    if record.restart_time is None:
        return None
    return Change(replace(record, restart_time=ctx.now + quotas.RETRY_SECONDS))
