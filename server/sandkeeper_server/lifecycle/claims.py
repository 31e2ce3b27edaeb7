"""Destroys a new sandbox whose creator gave up before it got an answer.

A claim is a time in the sandbox's record. When it passes, the timers destroy the sandbox.

1. A create that waits stores a claim for its deadline plus a grace period (`lapse_time`). So the sandbox goes
   even if this server dies. A retry of the create extends the claim (`extend`).
2. If the last waiting create leaves with no answer, the claim is cut down to the grace period (`hold`).
3. The claim is cleared before a create is answered (`confirm`), so that no crash can destroy a sandbox that
   its creator knows of. If the creator leaves during that commit, step 2 puts the claim back.
   Another replica may answer a retry in between, so it first stores that the sandbox is `wanted`.
4. Any other call that uses the sandbox shows that it is wanted, and clears the claim for good (`use`).

The copies of one fork each have a claim, and those are cleared in one commit (`confirm_all`).
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from sqlalchemy import Connection

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle.ledger import Decide, Ledger
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.tasks import OwnedTasks

_LONGEST_CLAIM = 7 * 86400


@dataclass
class _Creates:
    """This server's creates of one sandbox. It is kept while any of them waits or is being released."""

    waiting: int = 0
    releasing: int = 0
    claim_cleared: bool = False
    """The stored claim was cleared in order to answer them, so it must come back if they all leave."""
    alone: bool = True
    """Otherwise it is one of a fork's copies, and its own start must not clear its claim."""
    wanted: bool = False
    """One of them was answered, or another call used the sandbox."""


@dataclass
class Claims:
    _settings: LifecycleSettings
    _clock: Clock
    _server_id: str
    _ledger: Ledger
    _tasks: OwnedTasks
    _creates: dict[str, _Creates] = field(default_factory=dict)

    def lapse_time(self, deadline: Deadline) -> float:
        waiting = min(deadline.remaining(), _LONGEST_CLAIM)
        return self._clock.now() + waiting + self._settings.claim_grace_period

    def new(self, deadline: Deadline) -> dict[str, float]:
        return {self._server_id: self.lapse_time(deadline)}

    def is_held(self, uid: str) -> bool:
        """Whether a create at this server has yet to be answered, or may put the claim back."""
        return uid in self._creates and not self._creates[uid].wanted

    def lease(self) -> Deadline:
        """What to claim for a sandbox whose claim is kept alive by `renewing`."""
        return Deadline.after(self._settings.replica_lease)

    @contextmanager
    def renewing(self, uid: str) -> Iterator[None]:
        """Keep a claim one lease ahead during the block. If this server dies, it lapses soon."""

        async def renew() -> None:
            while True:
                await asyncio.sleep(self._settings.replica_lease / 3)
                with suppress(SandkeeperError):
                    await self._ledger.change(uid, partial(_renew, self.lapse_time(self.lease())))

        renewal = self._tasks.spawn(renew(), f"renew claim {uid}")
        try:
            yield
        finally:
            renewal.cancel()

    @contextmanager
    def hold(self, record: SandboxRecord, *, alone: bool = True) -> Iterator[None]:
        """Wraps a create's wait for the sandbox."""
        if not record.claims and record.uid not in self._creates:
            yield  # It is known to be wanted, and is never claimed again.
            return
        creates = self._creates.setdefault(record.uid, _Creates(alone=alone))
        creates.waiting += 1
        try:
            yield
        finally:
            creates.waiting -= 1
            if not (creates.waiting or creates.wanted or self._ledger.closed):
                creates.releasing += 1
                self._tasks.spawn(self._release(record.uid, creates), f"release claim {record.uid}")
            self._forget_if_done(record.uid, creates)

    def prepare_to_clear(self, record: SandboxRecord) -> bool:
        """Whether the next commit may clear the claim: only if every create that waits is at this server.

        The commit that ends a start uses this, which saves `confirm` a commit of its own.
        """
        creates = self._creates.get(record.uid)
        return creates is not None and creates.alone and self._note_clearing(record)

    def _note_clearing(self, record: SandboxRecord) -> bool:
        creates = self._creates.get(record.uid)
        if creates is None or not creates.waiting or record.claims.keys() != {self._server_id}:
            return False
        creates.claim_cleared = True
        return True

    async def confirm(self, record: SandboxRecord, deadline: Deadline) -> None:
        """A create's last step. Nothing may be awaited between this and its answer."""
        if record.claims:
            self.prepare_to_clear(record)
        if record.claims or not (record.wanted or self._was_cleared_here(record.uid)):
            await self._ledger.change(record.uid, self._confirmation(record.uid), deadline)
        self.mark_wanted(record.uid)

    def _confirmation(self, uid: str) -> Decide:
        """Only the server that cleared a claim knows, without the store, whether it may put it back."""
        return _clear if self._was_cleared_here(uid) else _keep

    def _was_cleared_here(self, uid: str) -> bool:
        return uid in self._creates and self._creates[uid].claim_cleared

    async def confirm_all(self, records: Sequence[SandboxRecord], deadline: Deadline) -> None:
        """As `confirm`. It clears nothing unless all of them still exist."""

        def clear(_: Connection, found: Sequence[SandboxRecord], ctx: ChangeContext) -> list[Change]:
            if len(found) < len(records):
                raise SandkeeperError(Reason.INTERRUPTED, "a copy was destroyed before all had started")
            return [change for record in found if (change := decide[record.uid](record, ctx))]

        for record in records:
            self._note_clearing(record)
        decide = {record.uid: self._confirmation(record.uid) for record in records}
        await self._ledger.transact_all([record.uid for record in records], clear, deadline)
        for record in records:
            self.mark_wanted(record.uid)

    async def keep_all(self, records: Sequence[SandboxRecord], deadline: Deadline) -> list[SandboxRecord]:
        """For a retry that does not wait, since they have no claims. Returns those that still exist."""

        def keep(_: Connection, found: Sequence[SandboxRecord], ctx: ChangeContext) -> list[Change]:
            return [change for record in found if (change := _keep(record, ctx))]

        return await self._ledger.transact_all([record.uid for record in records], keep, deadline)

    async def use(self, record: SandboxRecord, deadline: Deadline) -> None:
        self.mark_wanted(record.uid)
        if must_clear(record):
            await self._ledger.change(record.uid, _keep, deadline)

    def mark_wanted(self, uid: str) -> None:
        """The half of `use` that needs no database."""
        if uid in self._creates:
            self._creates[uid].wanted = True

    async def _release(self, uid: str, creates: _Creates) -> None:
        try:
            # It is not tried again: after an outage, the sandbox may be in use at another replica.
            await self._ledger.change(uid, partial(_begin_grace_period, creates))
            # A call that used the sandbox during that commit may have seen no claim, and so cleared none.
            if creates.wanted:
                await self._ledger.change(uid, _clear)
        finally:
            creates.releasing -= 1
            self._forget_if_done(uid, creates)

    def _forget_if_done(self, uid: str, creates: _Creates) -> None:
        if not (creates.waiting or creates.releasing):
            del self._creates[uid]


def must_clear(record: SandboxRecord) -> bool:
    """Whether a call that uses the sandbox has a stored claim to clear first."""
    return bool(record.claims) and not record.throwaway


def extend(record: SandboxRecord, ctx: ChangeContext, lapse_time: float) -> SandboxRecord:
    lapse_time = max(lapse_time, record.claims.get(ctx.server_id, 0))
    return replace(record, claims={**record.claims, ctx.server_id: lapse_time})


def _renew(lapse_time: float, record: SandboxRecord, ctx: ChangeContext) -> Change:
    return Change(extend(record, ctx, lapse_time))


def _begin_grace_period(creates: _Creates, record: SandboxRecord, ctx: ChangeContext) -> Change | None:
    if creates.waiting or creates.wanted or record.wanted or not (record.claims or creates.claim_cleared):
        return None
    lapse_time = ctx.now + ctx.settings.claim_grace_period
    return Change(replace(record, claims={**record.claims, ctx.server_id: lapse_time}))


def _clear(record: SandboxRecord, _: ChangeContext) -> Change | None:
    return Change(replace(record, claims={})) if record.claims else None


def _keep(record: SandboxRecord, _: ChangeContext) -> Change | None:
    return Change(replace(record, claims={}, wanted=True)) if record.claims or not record.wanted else None
