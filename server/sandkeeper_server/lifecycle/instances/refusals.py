"""The proxy's refusals, on their way to the journal.

A connection waits for its event, but a refusal is answered even while the store is down. So its event waits
here, in a task that outlasts the connection, the link and the instance.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.concurrency import backoff
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules import contacts
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.lifecycle.rules.contacts import MAX_CONTACTS, Contact
from sandkeeper_server.store.event_model import NewEvent
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.tasks import OwnedTasks


@dataclass(frozen=True)
class _Backlog:
    by_digest: dict[str, Contact]
    task: asyncio.Task[None]


@dataclass
class Refusals:
    _ledger: Ledger
    _tasks: OwnedTasks
    _backlogs: dict[str, _Backlog] = field(default_factory=dict)

    async def journal(self, uid: str, refusal: Contact) -> None:
        """Returns once it is committed. Cancelling this ends only the wait."""
        if uid not in self._backlogs:
            self._backlogs[uid] = _Backlog({}, self._tasks.spawn(self._work_off(uid), f"refusals {uid}"))
        backlog = self._backlogs[uid]
        # Beyond this many, the journal would not take it anyway.
        if len(backlog.by_digest) <= MAX_CONTACTS:
            backlog.by_digest.setdefault(refusal.digest, refusal)
            await asyncio.wait([backlog.task])

    async def flush(self, uid: str) -> None:
        """Commit those that wait, without the pause between attempts."""
        if (backlog := self._backlogs.get(uid)) is not None and (waiting := dict(backlog.by_digest)):
            await self._ledger.change(uid, partial(_journal, list(waiting.values())))
            for digest in waiting:
                backlog.by_digest.pop(digest, None)

    async def _work_off(self, uid: str) -> None:
        pauses = backoff(0.5, 5)
        try:
            while self._backlogs[uid].by_digest:
                with suppress(SandkeeperError):
                    await self.flush(uid)
                    continue
                await asyncio.sleep(next(pauses))
        finally:
            del self._backlogs[uid]


def _journal(refusals: Sequence[Contact], record: SandboxRecord, ctx: ChangeContext) -> Change | None:
    ctx = replace(ctx, traceparent="", actor="")  # A destroy that flushes them did not cause them.
    events: list[NewEvent] = []
    for refusal in refusals:
        if change := contacts.journal(refusal, record, ctx):
            assert change.record is not None
            record = change.record
            events += change.events
    return Change(record, tuple(events)) if events else None
