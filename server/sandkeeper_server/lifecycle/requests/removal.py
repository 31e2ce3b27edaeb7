"""Destroys sandboxes. The record is deleted at once, and a cleanup removes what the provider holds."""

import math
from dataclasses import dataclass

from sqlalchemy import Connection

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import ShuttingDown
from sandkeeper_server.lifecycle.cleanup import Cleaner
from sandkeeper_server.lifecycle.concurrency import join
from sandkeeper_server.lifecycle.instances.last_notices import LastNotices
from sandkeeper_server.lifecycle.instances.registry import ActiveInstances
from sandkeeper_server.lifecycle.ledger import Ledger, require_uid
from sandkeeper_server.lifecycle.placement import Placement, elsewhere
from sandkeeper_server.store import journal, sandboxes
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.tasks import OwnedTasks

_CONFIRMATION_SECONDS = 10
"""The longest that a destroy waits for its provider, however far off the caller's deadline is."""


@dataclass
class Remover:
    _database: Database
    _clock: Clock
    _ledger: Ledger
    _placement: Placement
    _instances: ActiveInstances
    _last_notices: LastNotices
    _cleaner: Cleaner
    _tasks: OwnedTasks

    async def destroy(
        self, tenant: str, sandbox_id: str, if_uid: str, reason: EventReason, deadline: Deadline
    ) -> bool:
        def find(connection: Connection) -> tuple[SandboxRecord | None, str]:
            if (record := sandboxes.find(connection, tenant, sandbox_id)) is not None:
                return record, record.uid
            last = journal.last_event(connection, tenant, sandbox_id)
            return None, last.uid if last else ""

        # Only a replica could have given the id to another sandbox without this server knowing.
        known = None if self._database.shared else self._instances.find(tenant, sandbox_id)
        record, uid = (known.record, known.record.uid) if known else await self._database.read(find, deadline)
        if record is not None:
            require_uid(record, if_uid)
            # Any server may destroy a sandbox whose host is down; that host cleans up when it returns.
            host = await self._placement.other_host(record, deadline)
            if host is not None and host.lease_end > self._clock.now():
                raise elsewhere(f"sandbox '{sandbox_id}'", host)
            async with deadline.phase("store", traced=False):
                work = self._destroy(uid, reason, deadline.remaining() / 2)
                task = self._tasks.spawn(work, f"destroy {uid}")
                await join(task, deadline, Deadline.after(math.inf), ShuttingDown())
        return bool(uid) and await self._cleaner.pending(uid, _CONFIRMATION_SECONDS, deadline)

    def destroy_later(self, uid: str, reason: EventReason) -> None:
        if not self._ledger.closed:
            self._tasks.spawn(self._destroy(uid, reason, math.inf), f"destroy {uid}")

    async def _destroy(self, uid: str, reason: EventReason, max_wait: float) -> None:
        await self._last_notices.destroy(uid, lambda *_: reason, max_wait)
