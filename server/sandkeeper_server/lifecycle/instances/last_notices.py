"""Journals a sandbox's last notices before it is destroyed, or else records that some may be lost.

A guest that is up is asked for them. One that crashed left them in the sandbox's files, which only a guest
can read. So a collecting instance is started: it runs nothing, callers cannot reach it, and the sandbox stays
stopped. Its cleanup is stored before it starts, so it cannot leak.
"""

import logging
import math
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from sqlalchemy import Connection

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle.cleanup import Cleaner
from sandkeeper_server.lifecycle.concurrency import KeyedLock
from sandkeeper_server.lifecycle.instances.active import ActiveInstance
from sandkeeper_server.lifecycle.instances.launch import start_request
from sandkeeper_server.lifecycle.instances.outbox import PROMPT_COMMIT_SECONDS, Outbox
from sandkeeper_server.lifecycle.instances.registry import ActiveInstances
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.link.guest import Guest, GuestConfig
from sandkeeper_server.link.replies import LinkLost
from sandkeeper_server.providers.contract import SandboxProvider
from sandkeeper_server.spec import SandboxSpec
from sandkeeper_server.store.cleanups import Cleanup, Kind
from sandkeeper_server.store.database import STORE_SECONDS, is_store_failure
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import SandboxRecord, State

logger = logging.getLogger(__name__)

_GUEST_SECONDS = 5
_COLLECTING_SECONDS = 30
_LEAST_WAIT_SECONDS = 1
"""However short a caller's deadline is, it must not cost a healthy sandbox its last events."""
_PASSING = (Reason.PROVIDER_UNAVAILABLE, Reason.CAPACITY, Reason.SHUTTING_DOWN)


@dataclass
class LastNotices:
    _ledger: Ledger
    _placement: Placement
    _instances: ActiveInstances
    _outbox: Outbox
    _cleaner: Cleaner
    _file_locks: KeyedLock
    _removals: KeyedLock = field(default_factory=KeyedLock)

    async def destroy(
        self, uid: str, why: Callable[[SandboxRecord, float], EventReason | None], max_wait: float
    ) -> None:
        """Give the sandbox `max_wait` to hand over its notices, then destroy it.

        `why` is asked last, and None spares the sandbox.
        """
        collected_from: str | None = None

        def destroy(record: SandboxRecord, ctx: ChangeContext) -> Change | None:
            if reason := why(record, ctx.now):
                # A caller may have started another instance since the collection.
                return changes.destroy(record, ctx, reason, collected=record.instance_id == collected_from)
            if record.drained_until and record.owner != ctx.server_id:
                return Change(replace(record, drained_until=0))
            return None

        def destroy_if_no_notices(record: SandboxRecord, ctx: ChangeContext) -> Change | None:
            return None if changes.may_have_notices(record) else destroy(record, ctx)

        # This is decided on the locked row, since a start may be just finishing.
        instance = self._instances.get(uid)
        if instance is None or not changes.may_have_notices(instance.record):
            record = await self._ledger.change(uid, destroy_if_no_notices)
            if record is None or not changes.may_have_notices(record):
                return
        async with AsyncExitStack() as stack:
            # A retry must not cut short the collection that an earlier attempt has begun.
            await stack.enter_async_context(self._removals.holding(uid, Deadline.after(math.inf)))
            collected_from = await self._collect_within(max_wait, uid, stack)
            await self._ledger.change(uid, destroy)

    async def _collect_within(self, max_wait: float, uid: str, stack: AsyncExitStack) -> str | None:
        """A slow store is no reason to give the notices up, since the destroy would wait for it too."""
        patience = Deadline.after(_COLLECTING_SECONDS)
        while True:
            deadline = Deadline.after(min(max(max_wait, _LEAST_WAIT_SECONDS), _COLLECTING_SECONDS))
            try:
                async with deadline.phase("guest", traced=False):
                    return await self._collect(uid, deadline, stack)
            except (SandkeeperError, OSError) as error:
                if isinstance(error, SandkeeperError) and is_store_failure(error):
                    if error.reason is not Reason.DEADLINE_EXCEEDED:
                        raise  # The notices are still there for the next attempt.
                    if patience.remaining():
                        continue
                    await self._require_prompt_store(uid)
                logger.warning("a sandbox's last events cannot be collected: %s", error, extra={"uid": uid})
            except Exception:
                logger.exception("collecting a sandbox's last events failed", extra={"uid": uid})
            return None

    async def _require_prompt_store(self, uid: str) -> None:
        """Time also runs out during a commit if a guest's notices never end, which must not keep it alive."""
        await self._ledger.change(uid, lambda *_: None, Deadline.after(PROMPT_COMMIT_SECONDS))

    async def save_history(self, record: SandboxRecord, deadline: Deadline) -> None:
        """Before a restore of a sandbox that is down. Files too damaged to be read must not prevent it."""
        provider = await self._placement.require(record, deadline)
        try:
            await self._read_files(record, provider, deadline.within(_COLLECTING_SECONDS), with_history=True)
        except (SandkeeperError, OSError) as error:
            if isinstance(error, SandkeeperError) and (is_store_failure(error) or error.reason in _PASSING):
                raise
            logger.warning("a sandbox's history cannot be read: %s", error, extra={"uid": record.uid})

    async def _collect(self, uid: str, deadline: Deadline, stack: AsyncExitStack) -> str | None:
        """Returns the id of the instance that gave the last notices, if one did."""
        with self._ledger.watching(uid) as watch:
            instance = self._instances.get(uid)
            record = instance.record if instance else await self._ledger.refresh(uid, deadline)
            while record is not None and record.state.active:
                instance = self._instances.get(uid)
                if instance is None or not changes.may_have_notices(record):
                    return None
                stack.enter_context(instance.draining_for_removal())
                if not instance.owned_here:
                    await self._ledger.change(uid, partial(_keep_drained, deadline.remaining()), deadline)
                if _may_answer(record) and await self._ask_guest(instance, deadline):
                    return instance.name.instance_id
                if record.state.up and await instance.provider.health_check(instance.name, deadline):
                    # A snapshot, which holds the lock, may have paused it, and would hold up a stop too.
                    if not instance.provider.capabilities.keeps_files or self._file_locks.is_held(uid):
                        return None
                    await self._ledger.change(uid, _kill_silent_guest, deadline)
                # It is starting, stopping or dead. Once that is settled, a guest or the files can be asked.
                instance.recheck.set()
                record = await watch.next_after(record)
        if record is None or not changes.may_have_notices(record):
            return None
        provider = self._placement.reachable(record)
        return await self._read_files(record, provider, deadline) if provider else None

    async def _ask_guest(self, instance: ActiveInstance, deadline: Deadline) -> bool:
        try:
            guest = await instance.link.reach(deadline.within(_GUEST_SECONDS))
            await guest.drain(None, deadline.within(_GUEST_SECONDS))
        except SandkeeperError as error:
            if is_store_failure(error):
                raise
            return False
        # From here the store may be what is slow, which is no reason to kill the guest.
        with suppress(LinkLost):
            await self._outbox.collect(instance.record, guest, deadline)
            return True
        return False

    async def _read_files(
        self,
        known: SandboxRecord,
        provider: SandboxProvider,
        deadline: Deadline,
        *,
        with_history: bool = False,
    ) -> str | None:
        planned: list[Cleanup] = []

        def plan(connection: Connection, record: SandboxRecord | None, ctx: ChangeContext) -> Change | None:
            planned.clear()
            if record is None or record.state.active:
                return None
            record = changes.next_instance(record)
            cleanup = changes.cleanup(record, ctx, Kind.INSTANCE, uncertain=True)
            planned.append(self._ledger.add_cleanup(connection, cleanup, lease=_COLLECTING_SECONDS))
            return Change(record)

        # A start takes this lock too, and then ends every instance that has a cleanup.
        async with self._file_locks.holding(known.uid, deadline):
            record = await self._ledger.transact(known.uid, plan, deadline)
            if record is None or not planned:
                return None
            try:
                request = replace(start_request(record), only_collects=True)
                info = await provider.start(request, deadline)
                while info.pending:
                    info = await provider.wait_while_pending(info, deadline)
                planned[0] = replace(planned[0], watch_until=0)
                stream = await provider.connect(request.instance, deadline)
                guest = await Guest.connect(stream, record.instance_id, deadline)
                try:
                    await guest.configure(_idle_config(record, provider), deadline)
                    history = await guest.pack_history(deadline) if with_history else None
                    await self._outbox.collect(record, guest, deadline)
                    if history is not None:
                        await self._ledger.change(
                            record.uid, partial(_keep_history, record, history), deadline
                        )
                finally:
                    await guest.close()
            finally:
                self._cleaner.begin(planned[0])
        return record.instance_id


def _may_answer(record: SandboxRecord) -> bool:
    """Whether its guest got as far as accepting work, and is not known to be dead or silent."""
    if record.stop is not None and (record.stop.gone or record.stop.while_starting):
        return False
    return record.state is not State.STARTING and record.reason != EventReason.HEARTBEAT_LOST


def _keep_drained(seconds: float, record: SandboxRecord, ctx: ChangeContext) -> Change:
    """Or else the owner would take the drain for an abandoned stop, and let in work that nobody collects."""
    return Change(replace(record, drained_until=ctx.now + seconds + STORE_SECONDS))


def _keep_history(
    read: SandboxRecord, history: bytes, record: SandboxRecord, _: ChangeContext
) -> Change | None:
    if record.instance_id != read.instance_id:
        return None
    return Change(replace(record, notices_left=False), history=history)


def _kill_silent_guest(record: SandboxRecord, ctx: ChangeContext) -> Change | None:
    if not record.state.up:
        return None
    message = "the guest did not answer when the sandbox was to be destroyed"
    return changes.order_stop(record, ctx, EventReason.HEARTBEAT_LOST, message, gone=True)


def _idle_config(record: SandboxRecord, provider: SandboxProvider) -> GuestConfig:
    """With no main command, services, health check, secrets or network."""
    return GuestConfig(
        sandbox_uid=record.uid,
        instance_id=record.instance_id,
        generation=record.generation,
        spec=SandboxSpec(workdir="/"),
        collecting=True,
        users=provider.capabilities.users,
        memory_bytes=provider.memory_limit(record.spec),
    )
