"""A caller that gives up on a create leaves nothing behind.

A waiting create stores a claim that lapses soon after its deadline, and a lapsed claim destroys the sandbox.
The claim is cleared before the answer is sent, so that no crash can destroy a sandbox that its creator has
been told about. If the creator leaves during that commit, the claim is put back.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules.changes import Change, Occasion
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.tasks import OwnedTasks

_LONGEST_CLAIM = 7 * 86400


@dataclass
class _Creators:
    """The calls at this server that wait for one sandbox."""

    count: int = 0
    releasing: int = 0
    cleared_for_them: bool = False
    wanted: bool = False


class Claims:
    def __init__(self, ledger: Ledger, tasks: OwnedTasks) -> None:
        self._ledger = ledger
        self._tasks = tasks
        self._waiting: dict[str, _Creators] = {}

    def lapse_time(self, deadline: Deadline) -> float:
        waiting = min(deadline.remaining(), _LONGEST_CLAIM)
        return self._ledger.clock.now() + waiting + self._ledger.settings.claim_grace_period

    @contextmanager
    def waiting(self, uid: str) -> Iterator[None]:
        """Count a creator. When the last one leaves unanswered, the grace period begins."""
        creators = self._waiting.setdefault(uid, _Creators())
        creators.count += 1
        try:
            yield
        finally:
            creators.count -= 1
            if not (creators.count or creators.wanted or self._ledger.closed):
                creators.releasing += 1
                self._tasks.spawn(self._release(uid, creators), f"release claim {uid}")
            self._forget(uid, creators)

    async def _release(self, uid: str, creators: _Creators) -> None:
        try:
            await self._ledger.change(uid, partial(_begin_grace, creators))
            # Somebody who came during that commit saw no claim to clear.
            if creators.wanted:
                await self._ledger.change(uid, _clear)
        finally:
            creators.releasing -= 1
            self._forget(uid, creators)

    def _forget(self, uid: str, creators: _Creators) -> None:
        if not (creators.count or creators.releasing):
            del self._waiting[uid]

    def unsettled(self, record: SandboxRecord) -> bool:
        return bool(record.claims) or record.uid in self._waiting

    def answering(self, record: SandboxRecord) -> bool:
        """Whether the commit that ends a start may clear the claim, because a creator here awaits it."""
        creators = self._waiting.get(record.uid)
        if creators is None or not creators.count or record.claims.keys() != {self._ledger.server_id}:
            return False
        creators.cleared_for_them = True
        return True

    async def settle(self, record: SandboxRecord, deadline: Deadline) -> None:
        """A creator's last wait before it answers."""
        if record.claims:
            self.answering(record)
            await self._ledger.change(record.uid, _clear, deadline)
        self.note_use(record)

    def note_use(self, record: SandboxRecord) -> bool:
        """Returns whether a stored claim is left to clear."""
        if (creators := self._waiting.get(record.uid)) is not None:
            creators.wanted = True
        return bool(record.claims) and not record.throwaway

    async def use(self, record: SandboxRecord, deadline: Deadline) -> None:
        if self.note_use(record):
            await self._ledger.change(record.uid, _clear, deadline)


def _begin_grace(creators: _Creators, record: SandboxRecord, at: Occasion) -> Change | None:
    if creators.count or creators.wanted or not (record.claims or creators.cleared_for_them):
        return None
    lapse_time = at.now + at.settings.claim_grace_period
    return Change(replace(record, claims={**record.claims, at.server_id: lapse_time}))


def extend(record: SandboxRecord, at: Occasion, lapse_time: float) -> SandboxRecord:
    lapse_time = max(lapse_time, record.claims.get(at.server_id, 0))
    return replace(record, claims={**record.claims, at.server_id: lapse_time})


def _clear(record: SandboxRecord, _: Occasion) -> Change | None:
    return Change(replace(record, claims={})) if record.claims else None
