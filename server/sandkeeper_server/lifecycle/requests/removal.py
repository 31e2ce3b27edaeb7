"""Destroying sandboxes. The record goes at once; what the provider holds is a cleanup."""

import math
from functools import partial

from sqlalchemy import Connection

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import ShuttingDown
from sandkeeper_server.lifecycle.background.cleanup import Cleaner
from sandkeeper_server.lifecycle.instances.outbox import Outbox
from sandkeeper_server.lifecycle.ledger import Ledger, require_uid
from sandkeeper_server.lifecycle.placement import Placement, elsewhere
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.waiting import join
from sandkeeper_server.store import journal, sandboxes
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.tasks import OwnedTasks

_CONFIRMATION_SECONDS = 10
"""The longest that a destroy waits for its provider, however far off the caller's deadline is."""


class Remover:
    def __init__(
        self, ledger: Ledger, placement: Placement, outbox: Outbox, cleaner: Cleaner, tasks: OwnedTasks
    ) -> None:
        self._ledger = ledger
        self._placement = placement
        self._outbox = outbox
        self._cleaner = cleaner
        self._tasks = tasks

    async def destroy(self, tenant: str, sandbox_id: str, if_uid: str, deadline: Deadline) -> bool:
        def find(connection: Connection) -> tuple[SandboxRecord | None, str]:
            if (record := sandboxes.find(connection, tenant, sandbox_id)) is not None:
                return record, record.uid
            last = journal.last_event(connection, tenant, sandbox_id)
            return None, last.uid if last else ""

        record, uid = await self._ledger.database.read(find, deadline)
        if record is not None:
            require_uid(record, if_uid)
            # Any server may destroy a sandbox whose host is down; that host cleans up when it returns.
            host = await self._placement.other_host(record, deadline)
            if host is not None and host.lease_end > self._ledger.clock.now():
                raise elsewhere(f"sandbox '{sandbox_id}'", host)
            async with deadline.phase("store", traced=False):
                work = self._destroy(uid, EventReason.REQUESTED, deadline.remaining() / 2)
                await join(
                    self._tasks.spawn(work, f"destroy {uid}"),
                    deadline,
                    Deadline.after(math.inf),
                    ShuttingDown(),
                )
        return bool(uid) and await self._cleaner.pending(uid, _CONFIRMATION_SECONDS, deadline)

    def destroy_later(self, uid: str, reason: EventReason) -> None:
        if not self._ledger.closed:
            self._tasks.spawn(self._destroy(uid, reason, math.inf), f"destroy {uid}")

    async def _destroy(self, uid: str, reason: EventReason, patience: float) -> None:
        await self._outbox.collect_before_removal(uid, patience)
        await self._ledger.change(uid, partial(changes.destroy, reason=reason))
