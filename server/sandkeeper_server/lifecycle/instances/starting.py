"""The STARTING stage: from a named instance to a healthy guest, or to a failure that says why."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sandkeeper_guest.protocol.supervision import GuestStatus
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError, printable
from sandkeeper_server.lifecycle.instances.launch import InstanceEnded, Launch
from sandkeeper_server.lifecycle.instances.run import Run
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.requests.claims import Claims
from sandkeeper_server.lifecycle.rules import changes, exits
from sandkeeper_server.lifecycle.rules.changes import Change, Occasion
from sandkeeper_server.lifecycle.waiting import KeyedLock
from sandkeeper_server.observability.tracing import owned_span
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.logs import InstanceLog
from sandkeeper_server.store import saved_logs
from sandkeeper_server.store.cleanups import Kind
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import Failure, SandboxRecord, State

logger = logging.getLogger(__name__)

_INQUEST_SECONDS = 3
"""For each question put to an instance that has failed to start."""
_SUMMARY_BYTES = 600
_DETAIL_BYTES = 300


class Starter:
    def __init__(self, ledger: Ledger, claims: Claims, files: KeyedLock) -> None:
        self._ledger = ledger
        self._claims = claims
        self._files = files

    async def start(self, run: Run) -> None:
        settings, launch = self._ledger.settings, Launch(self._ledger, run)
        run.deadline = Deadline.after(settings.snapshot_timeout)
        async with self._files.holding(run.record.uid, run.deadline):
            try:
                with owned_span("start", settings.start_timeout, cause=run.record.traceparent):
                    info = await launch.bring_up()
            except SandkeeperError as error:
                if error.reason in (Reason.STORE_UNAVAILABLE, Reason.SHUTTING_DOWN):
                    raise
                if isinstance(error, InstanceEnded) and run.adopted:
                    await run.commit(changes.replace_instance, State.STARTING)
                else:
                    await self._fail(run, launch, error)
            except Exception:
                logger.exception("a start failed", extra={"uid": run.record.uid})
                fault = SandkeeperError(Reason.INTERNAL, "a fault in the server; its log has the details")
                await self._fail(run, launch, fault)
            else:
                keeps_files = run.provider.capabilities.keeps_files
                await self._conclude(run, partial(changes.finish_start, info=info, keeps_files=keeps_files))

    async def _conclude(self, run: Run, decide: Callable[[SandboxRecord, Occasion], Change]) -> None:
        answering = self._claims.answering(run.record)
        await run.commit(
            lambda record, at: decide(replace(record, claims={}) if answering else record, at), State.STARTING
        )

    async def _fail(self, run: Run, launch: Launch, error: SandkeeperError) -> None:
        """The answer does not wait for the instance to end: that is a cleanup."""
        reason, error = _diagnose(run, launch, error, self._ledger.clock.now())
        status = await _last_status(run)
        summary = printable(error.message, _SUMMARY_BYTES)
        if status is not None and reason is EventReason.START_TIMEOUT:
            summary += f"; the last health check said: {printable(status.health.detail, _DETAIL_BYTES)}"
        result = exits.of_main_command(status.main_exit) if status and status.main_exit else None
        booted = launch.info is not None or (launch.requested and error.reason is Reason.PROVIDER_FAILED)
        log = await _last_words(run) if booted else InstanceLog()
        progress = launch.take_progress()

        quote = exits.quote_log([*(entry.line for entry in log.entries), *log.boot_lines])
        failure = Failure(
            error.reason.name,
            f"sandbox '{run.record.sandbox_id}' did not start: {summary}{quote}",
            transient=isinstance(error, ProviderError) and error.transient,
            metadata=error.metadata,
        )

        def fail(record: SandboxRecord, at: Occasion) -> Change:
            leftover = changes.cleanup(record, at, Kind.INSTANCE, uncertain=launch.info is None)
            return replace(
                changes.fail_start(record, at, reason, summary, failure, result),
                cleanups=(leftover,) if launch.requested or run.adopted else (),
                log=tuple(log.entries),
                notes=(*progress, *log.boot_lines, f"the start failed: {summary}"),
            )

        await self._conclude(run, fail)


def _diagnose(
    run: Run, launch: Launch, error: SandkeeperError, now: float
) -> tuple[EventReason, SandkeeperError]:
    """The event's reason, and the error for callers."""
    if error.reason is Reason.FILES_LOST:
        return EventReason.FILES_LOST, changes.files_lost(replace(run.record, base=None), now)
    if not isinstance(error, DeadlineExceeded):
        return EventReason.START_FAILED, error
    if isinstance(run.setback, ProviderError):
        return EventReason.START_TIMEOUT, run.setback
    message = f"it was not ready within {launch.budget:g} s, in phase '{error.phase}'"
    return EventReason.START_TIMEOUT, SandkeeperError(Reason.START_FAILED, message, metadata=error.metadata)


async def _last_status(run: Run) -> GuestStatus | None:
    """Also ends the guest's processes, which puts their unfinished lines in its log."""
    status, deadline = None, Deadline.after(_INQUEST_SECONDS)
    if (guest := run.ready) is not None:
        with suppress(SandkeeperError):
            status = await guest.status(deadline)
            await guest.shutdown(0, deadline)
    return status


async def _last_words(run: Run) -> InstanceLog:
    deadline = Deadline.after(_INQUEST_SECONDS)
    with suppress(SandkeeperError):
        async with deadline.phase("guest", traced=False):
            return await run.provider.get_logs(
                run.instance, saved_logs.MAX_ENTRIES + 1, deadline, guest=run.linked
            )
    return InstanceLog()
