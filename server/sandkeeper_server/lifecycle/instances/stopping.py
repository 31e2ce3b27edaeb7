"""The STOPPING stage: end the processes, keep the log and the files, and have the provider confirm it."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from sqlalchemy import Connection

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError, printable
from sandkeeper_server.lifecycle.concurrency import KeyedLock, backoff
from sandkeeper_server.lifecycle.instances.active import ActiveInstance, Progress
from sandkeeper_server.lifecycle.instances.outbox import Outbox
from sandkeeper_server.lifecycle.instances.snapshotter import NewSnapshot, Snapshotter
from sandkeeper_server.lifecycle.ledger import Decide, Ledger
from sandkeeper_server.lifecycle.rules import changes, restores
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.replies import GuestOutdated
from sandkeeper_server.observability.tracing import owned_span
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.logs import InstanceLog
from sandkeeper_server.store import saved_logs
from sandkeeper_server.store.database import is_store_failure
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import Failure, Files, SandboxRecord, State, StopOrder
from sandkeeper_server.tasks import OwnedTasks

_GUEST_SECONDS = 10
"""The time allowed for each request to the guest, which may be hung. A grace period is added to it."""
_SILENT_GUEST_SECONDS = 1
_MESSAGE_BYTES = 600


@dataclass
class Stopper:
    _settings: LifecycleSettings
    _clock: Clock
    _ledger: Ledger
    _outbox: Outbox
    _snapshotter: Snapshotter
    _file_locks: KeyedLock
    _instance: ActiveInstance
    _progress: Progress
    _collected: bool = False
    _history: bytes | None = None

    async def stop(self) -> None:
        instance, order = self._instance, self._instance.record.stop
        assert order is not None
        keeps_files = instance.provider.capabilities.keeps_files
        with owned_span("stop", cause=instance.record.traceparent):
            log = await self._shut_down(order)
            if log.entries or self._history is not None:
                await self._commit(partial(self._keep_records, log))
            unsaved = instance.record.files is Files.PROVIDER and not (keeps_files or order.restore)
            if unsaved and (failure := await self._save_files(order)):
                await self._commit(partial(changes.abandon_stop, failure=failure))
                return
            instance.link.disconnect()
            await self._terminate()
        if order.restore:
            await self._commit(partial(restores.finish_stop, keeps_files=keeps_files))
        else:
            await self._commit(partial(self._finish, log if order.gone else None))

    def _keep_records(self, log: InstanceLog, record: SandboxRecord, _: ChangeContext) -> Change:
        if self._history is not None:
            record = restores.note_collected(record)
        return Change(record, log=tuple(log.entries), history=self._history)

    async def _commit(self, decide: Decide) -> None:
        await self._instance.commit(decide, State.STOPPING)

    async def _shut_down(self, order: StopOrder) -> InstanceLog:
        """Have the guest end its processes. Its errors are ignored: the provider ends whatever is left."""
        instance, guest = self._instance, self._instance.link.connected
        silent = instance.record.reason == EventReason.HEARTBEAT_LOST
        max_wait = _SILENT_GUEST_SECONDS if silent else _GUEST_SECONDS
        deadline = self._progress.begin_step(max_wait)
        if order.collected or (guest is None and order.while_starting):
            return InstanceLog()
        try:
            if not order.gone:
                guest = guest or await instance.link.reach(deadline)
                instance.observe(await guest.drain(None, deadline), self._clock.now())
                await self._end_processes(guest, deadline, max_wait)
                deadline = deadline.renewed(max_wait)
                await self._outbox.collect(instance.record, guest, deadline)
                self._collected = True
                if order.restore:
                    self._history = await self._pack_history(guest, deadline)
            async with deadline.phase("guest", traced=False):
                tail = saved_logs.MAX_ENTRIES + 1
                return await instance.provider.get_logs(instance.name, tail, deadline, guest=guest)
        except SandkeeperError as error:
            if is_store_failure(error):
                raise  # The guest still has its notices, so the instance must last until they can be stored.
        return InstanceLog()

    async def _pack_history(self, guest: Guest, deadline: Deadline) -> bytes | None:
        """An older guest cannot. If its files are kept, a newer one is started to read them."""
        try:
            return await guest.pack_history(deadline)
        except GuestOutdated:
            return None if self._instance.provider.capabilities.keeps_files else b""

    async def _end_processes(self, guest: Guest, deadline: Deadline, max_wait: float) -> None:
        """The guest is asked again whenever a later stop shortens the grace period."""
        instance, tasks, grace = self._instance, OwnedTasks(), math.inf
        try:
            while True:
                instance.recheck.clear()
                assert instance.record.stop is not None
                if instance.record.stop.grace < grace:
                    grace = instance.record.stop.grace
                    ending = tasks.spawn(
                        guest.shutdown(grace, deadline.renewed(grace + max_wait)), "shutdown"
                    )
                changed = tasks.spawn(instance.recheck.wait(), "recheck")
                await asyncio.wait([ending, changed], return_when=asyncio.FIRST_COMPLETED)
                if ending.done():
                    ending.result()
                    return
        finally:
            await tasks.close()

    async def _save_files(self, order: StopOrder) -> Failure | None:
        """For a provider whose files end with the instance. Returns why the instance must stay up, if so."""
        instance = self._instance
        if not order.gone:
            deadline = self._progress.begin_step(self._settings.snapshot_timeout)
            try:
                async with self._snapshotter.take(instance.record, instance.provider, deadline) as taken:
                    await self._ledger.transact(instance.record.uid, partial(self._keep, taken))
                return None
            except SandkeeperError as error:
                if is_store_failure(error):
                    raise
                if not await self._has_ended():
                    return _save_failure(error)
        await self._commit(lambda record, _: Change(replace(record, files=Files.LOST)))
        return None

    def _keep(
        self, taken: NewSnapshot, connection: Connection, record: SandboxRecord | None, _: ChangeContext
    ) -> Change | None:
        if record is None or not self._instance.is_current(record, State.STOPPING):
            return None
        taken.keep(connection)
        return Change(replace(record, files=Files.BASE, base=taken.files))

    async def _has_ended(self) -> bool:
        deadline = Deadline.after(_GUEST_SECONDS)
        with suppress(SandkeeperError):
            async with deadline.phase("health", traced=False):
                return not await self._instance.provider.health_check(self._instance.name, deadline)
        return False

    async def _terminate(self) -> None:
        for pause in backoff(0.2, 15):
            deadline = self._progress.begin_step(self._settings.terminate_timeout)
            try:
                async with (
                    self._file_locks.holding(self._instance.record.uid, deadline),
                    deadline.phase("terminate", traced=False),
                ):
                    await self._instance.provider.stop(self._instance.name, deadline)
                    return
            except SandkeeperError as error:
                self._progress.last_error = error
            await asyncio.sleep(pause)

    def _finish(self, crash_log: InstanceLog | None, record: SandboxRecord, ctx: ChangeContext) -> Change:
        notes: tuple[str, ...] = ()
        if crash_log is not None:
            notes = (*crash_log.boot_lines, record.message)
            if crash_log.boot_lines:
                said = printable(crash_log.boot_lines[-1], _MESSAGE_BYTES)
                record = replace(record, message=f"{record.message}; its last output was: {said}")
        record = replace(record, last_activity_time=self._instance.last_activity_time)
        record = replace(record, last_health_check_time=self._instance.last_health_check_time)
        return replace(changes.finish_stop(record, ctx, collected=self._collected), notes=notes)


def _save_failure(error: SandkeeperError) -> Failure:
    message = f"the files could not be saved, so the sandbox stays up: {error.message}"
    reason = error.reason if isinstance(error, ProviderError) else Reason.PROVIDER_UNAVAILABLE
    transient = not isinstance(error, ProviderError) or error.transient
    return Failure(reason.name, printable(message, _MESSAGE_BYTES), transient)
