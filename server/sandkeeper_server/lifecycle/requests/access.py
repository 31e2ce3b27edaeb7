"""Starts, wakes and stops a sandbox for a caller, waits for the outcome, and reaches its guest."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError
from sandkeeper_server.lifecycle import quotas
from sandkeeper_server.lifecycle.claims import Claims, must_clear
from sandkeeper_server.lifecycle.concurrency import backoff
from sandkeeper_server.lifecycle.instances.registry import ActiveInstances
from sandkeeper_server.lifecycle.instances.stages import Stages
from sandkeeper_server.lifecycle.ledger import Decide, Ledger, Watch, not_found
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.replies import GuestDraining
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import Failure, SandboxRecord, State

T = TypeVar("T")

_ROOM_SECONDS = 5


@dataclass
class Access:
    _ledger: Ledger
    _placement: Placement
    _instances: ActiveInstances
    _stages: Stages
    _claims: Claims

    async def use(self, tenant: str, sandbox_id: str, deadline: Deadline, if_uid: str = "") -> SandboxRecord:
        """Find a sandbox that this server can act on. This counts as a use, which clears its claim."""
        record = await self._find(tenant, sandbox_id, deadline, if_uid)
        await self._claims.use(record, deadline)
        return record

    async def _find(self, tenant: str, sandbox_id: str, deadline: Deadline, if_uid: str) -> SandboxRecord:
        record = await self._ledger.find(tenant, sandbox_id, deadline, if_uid)
        await self._placement.require(record, deadline)
        return record

    async def with_guest(
        self,
        tenant: str,
        sandbox_id: str,
        deadline: Deadline,
        work: Callable[[Guest], Awaitable[T]],
        *,
        if_instance_id: str = "",
        if_uid: str = "",
        no_wake: bool = False,
    ) -> T:
        """Wakes the sandbox if need be. `work` is called again if it raises `GuestDraining` or OVERLOADED.

        For a running sandbox that this server has a link to, this touches no database. With `no_wake` the
        caller only looks: it waits for a start that is under way, and neither begins one nor clears a claim.
        """
        instance = self._instances.find(tenant, sandbox_id)
        if (
            instance is not None
            and instance.record.state.up
            and (guest := instance.link.ready) is not None
            and if_instance_id in ("", guest.instance_id)
            and if_uid in ("", instance.record.uid)
            and (no_wake or not must_clear(instance.record))
        ):
            if not no_wake:
                self._claims.mark_wanted(instance.record.uid)
            with suppress(GuestDraining):
                return await _when_guest_has_room(work, guest, deadline)

        record = await (self._find if no_wake else self.use)(tenant, sandbox_id, deadline, if_uid)
        pauses, last_error = backoff(0.01, 1), None
        while True:
            if no_wake:
                record = await self._running(record, deadline)
            else:
                record = await self._wake_for_work(record, if_instance_id, deadline)
            if (instance := self._instances.get(record.uid)) is not None and instance.record.state.up:
                _require_instance(instance.record, if_instance_id)
                try:
                    guest = await instance.link.reach(deadline)
                except SandkeeperError as error:
                    if not deadline.remaining():
                        raise
                    last_error = error
                else:
                    with suppress(GuestDraining):
                        return await _when_guest_has_room(work, guest, deadline)
                # It is unreachable, dead or stopping, and its record does not say so yet.
                instance.recheck.set()
            await asyncio.sleep(min(next(pauses), deadline.remaining()))
            if not deadline.remaining():
                raise _deadline_exceeded("connect", last_error)

    async def _running(self, record: SandboxRecord, deadline: Deadline) -> SandboxRecord:
        with self._ledger.watching(record.uid) as watch:
            if (latest := await self._ledger.refresh(record.uid, deadline)) is None:
                raise not_found(record.sandbox_id, "has just been destroyed")
            record = latest
            if record.state is State.STARTING:
                record = await self.outcome(record, watch, deadline)
        if not record.state.up:
            message = f"sandbox '{record.sandbox_id}' is {record.state}; start it, or leave out no_wake"
            raise SandkeeperError(Reason.SANDBOX_STOPPED, message)
        return record

    async def _wake_for_work(
        self, record: SandboxRecord, if_instance_id: str, deadline: Deadline
    ) -> SandboxRecord:
        def wake(record: SandboxRecord, ctx: ChangeContext) -> Change | None:
            _require_instance(record, if_instance_id)
            return changes.request_start(record, ctx, EventReason.WOKEN)

        try:
            async with deadline.phase("waking"):
                return await self._start(record, wake, Deadline.after(math.inf))
        except DeadlineExceeded as error:
            raise self._overdue(record.uid, error.phase) from None

    async def start(
        self, record: SandboxRecord, deadline: Deadline, *, no_wait: bool, allow_rollback: bool, wake: bool
    ) -> SandboxRecord:
        reason = EventReason.WOKEN if wake and not no_wait else EventReason.REQUESTED
        request = partial(
            changes.request_start, reason=reason, allow_rollback=allow_rollback, look_again=True
        )
        if no_wait:
            return await self._ledger.revise(record, request, deadline)
        try:
            return await self._start(record, request, deadline)
        except SandkeeperError as error:
            if not (allow_rollback and error.reason is Reason.FILES_LOST):
                raise
        # That start found the files missing, and recorded it. This one rolls back.
        return await self._start(record, request, deadline)

    async def _start(self, record: SandboxRecord, request: Decide, deadline: Deadline) -> SandboxRecord:
        with self._ledger.watching(record.uid) as watch:
            while (record := await self._ledger.revise(record, request, deadline)).state is State.STOPPING:
                record = await self.outcome(record, watch, deadline)
            return require_started(await self.outcome(record, watch, deadline))

    async def stop(self, record: SandboxRecord, grace: float | None, deadline: Deadline) -> SandboxRecord:
        with self._ledger.watching(record.uid) as watch:
            record = await self._ledger.revise(record, partial(changes.request_stop, grace=grace), deadline)
            record = await self.outcome(record, watch, deadline)
        if record.state.up and record.failure is not None:
            raise _to_error(record.failure)
        return record

    async def outcome(self, record: SandboxRecord, watch: Watch, deadline: Deadline) -> SandboxRecord:
        """The record that ends the start or stop under way, if there is one."""
        if record.state not in (State.STARTING, State.STOPPING):
            return record
        with suppress(TimeoutError):
            async with asyncio.timeout_at(None if deadline.remaining() == math.inf else deadline.expires_at):
                return await watch.until_not(record, record.state)
        raise self._overdue(record.uid, "create" if record.state is State.STARTING else "terminate")

    def _overdue(self, uid: str, phase: str) -> SandkeeperError:
        """The error for a caller whose time ran out. `phase` is used unless a stage here knows the cause."""
        if (progress := self._stages.progress(uid)) is None:
            return DeadlineExceeded(phase)
        if progress.last_error is not None and progress.last_error.reason is Reason.CAPACITY:
            return _to_error(Failure(Reason.CAPACITY.name, progress.last_error.message, transient=True))
        return _deadline_exceeded(progress.deadline.current_phase, progress.last_error)


def _deadline_exceeded(phase: str, last_error: SandkeeperError | None) -> SandkeeperError:
    overdue = DeadlineExceeded(phase)
    if last_error is not None:
        overdue.message += f" (the last attempt failed: {last_error.message})"
    return overdue


def require_started(record: SandboxRecord) -> SandboxRecord:
    if record.state is State.FAILED and record.failure is not None:
        raise _to_error(record.failure)
    if not record.state.up:
        raise SandkeeperError(
            Reason.INTERRUPTED, f"sandbox '{record.sandbox_id}' was stopped while it was starting"
        )
    return record


def _to_error(failure: Failure) -> SandkeeperError:
    return SandkeeperError(
        Reason.__members__.get(failure.reason, Reason.START_FAILED),
        failure.message,
        retry_after=quotas.RETRY_SECONDS if failure.transient else None,
        metadata=failure.metadata,
    )


def _require_instance(record: SandboxRecord, if_instance_id: str) -> None:
    alive = record.state.up or record.state is State.STARTING
    if if_instance_id and not (alive and record.instance_id == if_instance_id):
        now = f"its instance is now {record.instance_id}" if alive else f"it is {record.state}"
        raise SandkeeperError(
            Reason.INSTANCE_CHANGED,
            f"that instance of sandbox '{record.sandbox_id}' has ended; {now}",
            metadata={"instance_id": record.instance_id},
        )


async def _when_guest_has_room(work: Callable[[Guest], Awaitable[T]], guest: Guest, deadline: Deadline) -> T:
    """A burst that is too much for a small sandbox waits here, since not every client sends it again."""
    patience = None
    for pause in backoff(0.02, 0.5):
        try:
            return await work(guest)
        except SandkeeperError as error:
            if error.reason is not Reason.OVERLOADED:
                raise
            patience = patience or deadline.within(_ROOM_SECONDS)
            if patience.remaining() <= pause:
                raise
        await asyncio.sleep(pause)
    raise AssertionError("the pauses never end")
