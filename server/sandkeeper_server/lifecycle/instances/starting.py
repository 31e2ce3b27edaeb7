"""The STARTING stage: launches the instance, and records that it is running or why it failed."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from sandkeeper_guest.protocol.supervision import GuestStatus
from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError, printable
from sandkeeper_server.lifecycle.claims import Claims
from sandkeeper_server.lifecycle.concurrency import KeyedLock
from sandkeeper_server.lifecycle.instances.active import ActiveInstance, Progress
from sandkeeper_server.lifecycle.instances.launch import InstanceEnded, Launch
from sandkeeper_server.lifecycle.rules import changes, exits
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.observability.tracing import owned_span
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.logs import InstanceLog
from sandkeeper_server.store import saved_logs
from sandkeeper_server.store.cleanups import Kind
from sandkeeper_server.store.database import is_store_failure
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import Failure, SandboxRecord, State

logger = logging.getLogger(__name__)

_DIAGNOSIS_SECONDS = 3
"""The time allowed for each request to an instance that failed to start."""
_SUMMARY_BYTES = 600
_DETAIL_BYTES = 300


@dataclass
class Starter:
    _settings: LifecycleSettings
    _clock: Clock
    _claims: Claims
    _file_locks: KeyedLock
    _instance: ActiveInstance
    _progress: Progress
    _launch: Launch
    _resumed: bool
    """An earlier attempt, here or at another server, may have asked the provider for this instance."""

    async def start(self) -> None:
        settings, instance = self._settings, self._instance
        # A snapshot may hold the lock.
        deadline = self._progress.begin_step(settings.snapshot_timeout)
        async with self._file_locks.holding(instance.record.uid, deadline):
            try:
                with owned_span("start", settings.start_timeout, cause=instance.record.traceparent):
                    info = await self._launch.bring_up()
            except SandkeeperError as error:
                if is_store_failure(error) or error.reason is Reason.SHUTTING_DOWN:
                    raise
                if isinstance(error, InstanceEnded) and self._resumed:
                    await instance.commit(changes.replace_instance, State.STARTING)
                else:
                    await self._fail(error)
            except Exception:
                logger.exception("a start failed", extra={"uid": instance.record.uid})
                fault = SandkeeperError(Reason.INTERNAL, "a fault in the server; its log has the details")
                await self._fail(fault)
            else:
                keeps_files = instance.provider.capabilities.keeps_files
                await self._commit_outcome(partial(changes.finish_start, info=info, keeps_files=keeps_files))

    async def _commit_outcome(self, decide: Callable[[SandboxRecord, ChangeContext], Change]) -> None:
        clear = self._claims.prepare_to_clear(self._instance.record)
        await self._instance.commit(
            lambda record, ctx: decide(replace(record, claims={}) if clear else record, ctx), State.STARTING
        )

    async def _fail(self, error: SandkeeperError) -> None:
        """Record the failure. A cleanup ends the instance afterwards, so callers do not wait for that."""
        instance, launch = self._instance, self._launch
        reason, error = self._diagnose(error)
        status = await _last_status(instance)
        summary = printable(error.message, _SUMMARY_BYTES)
        if status is not None and reason is EventReason.START_TIMEOUT:
            summary += f"; the last health check said: {printable(status.health.detail, _DETAIL_BYTES)}"
        result = exits.of_main_command(status.main_exit) if status and status.main_exit else None
        booted = launch.info is not None or (launch.requested and error.reason is Reason.PROVIDER_FAILED)
        log = await _final_log(instance) if booted else InstanceLog()
        image_log = launch.take_image_log()

        quote = exits.quote_log([*(entry.line for entry in log.entries), *log.boot_lines])
        failure = Failure(
            error.reason.name,
            f"sandbox '{instance.record.sandbox_id}' did not start: {summary}{quote}",
            transient=isinstance(error, ProviderError) and error.transient,
            metadata=error.metadata,
        )

        def fail(record: SandboxRecord, ctx: ChangeContext) -> Change:
            leftover = changes.cleanup(record, ctx, Kind.INSTANCE, uncertain=launch.info is None)
            return replace(
                changes.fail_start(record, ctx, reason, summary, failure, result),
                cleanups=(leftover,) if launch.requested or self._resumed else (),
                log=tuple(log.entries),
                notes=(*image_log, *log.boot_lines, f"the start failed: {summary}"),
            )

        await self._commit_outcome(fail)

    def _diagnose(self, error: SandkeeperError) -> tuple[EventReason, SandkeeperError]:
        """The event's reason, and the error for callers."""
        if error.reason is Reason.FILES_LOST:
            record = replace(self._instance.record, base=None)
            return EventReason.FILES_LOST, changes.files_lost(record, self._clock.now())
        if not isinstance(error, DeadlineExceeded):
            return EventReason.START_FAILED, error
        if isinstance(self._progress.last_error, ProviderError):
            return EventReason.START_TIMEOUT, self._progress.last_error
        message = f"it was not ready within {self._launch.budget:g} s, in phase '{error.phase}'"
        timeout = SandkeeperError(Reason.START_FAILED, message, metadata=error.metadata)
        return EventReason.START_TIMEOUT, timeout


async def _last_status(instance: ActiveInstance) -> GuestStatus | None:
    """Also ends the guest's processes, which puts their unfinished lines in its log."""
    status, deadline = None, Deadline.after(_DIAGNOSIS_SECONDS)
    if (guest := instance.link.ready) is not None:
        with suppress(SandkeeperError):
            status = await guest.status(deadline)
            await guest.shutdown(0, deadline)
    return status


async def _final_log(instance: ActiveInstance) -> InstanceLog:
    deadline = Deadline.after(_DIAGNOSIS_SECONDS)
    with suppress(SandkeeperError):
        async with deadline.phase("guest", traced=False):
            return await instance.provider.get_logs(
                instance.name, saved_logs.MAX_ENTRIES + 1, deadline, guest=instance.link.connected
            )
    return InstanceLog()
