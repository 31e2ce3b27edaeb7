"""The STOPPING stage: end the processes, keep the log and the files, and have the provider confirm it."""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError, printable
from sandkeeper_server.lifecycle.instances.outbox import Outbox
from sandkeeper_server.lifecycle.instances.run import Run
from sandkeeper_server.lifecycle.instances.saving import Saver, Saving
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, Occasion
from sandkeeper_server.lifecycle.waiting import KeyedLock, backoff
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.observability.tracing import owned_span
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.logs import InstanceLog
from sandkeeper_server.store import saved_logs
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import Failure, Files, SandboxRecord, State, StopOrder
from sandkeeper_server.tasks import OwnedTasks

_GUEST_SECONDS = 10
"""For each thing asked of a guest that may be hung, beyond the grace period."""
_SILENT_GUEST_SECONDS = 1
_MESSAGE_BYTES = 600


class Stopper:
    def __init__(self, ledger: Ledger, outbox: Outbox, saver: Saver, files: KeyedLock) -> None:
        self._ledger = ledger
        self._outbox = outbox
        self._saver = saver
        self._files = files

    async def stop(self, run: Run) -> None:
        order = run.record.stop
        assert order is not None
        with owned_span("stop", cause=run.record.traceparent):
            log = await self._shut_down(run, order)
            if log.entries:
                await run.commit(lambda record, _: Change(record, log=tuple(log.entries)), State.STOPPING)
            unsaved = run.record.files is Files.PROVIDER and not run.provider.capabilities.keeps_files
            if unsaved and (failure := await self._save_files(run, order)):
                await run.commit(partial(changes.abandon_stop, failure=failure), State.STOPPING)
                return
            run.disconnect()
            await self._terminate(run)
        await run.commit(partial(_finish, run, log if order.gone else None), State.STOPPING)

    async def _shut_down(self, run: Run, order: StopOrder) -> InstanceLog:
        """Whatever a dead or hung guest fails to do here, the provider's stop makes moot."""
        silent = run.record.reason == EventReason.HEARTBEAT_LOST
        patience = _SILENT_GUEST_SECONDS if silent else _GUEST_SECONDS
        deadline = run.deadline = Deadline.after(patience)
        guest = run.linked
        if guest is None and order.while_starting:
            return InstanceLog()
        with suppress(SandkeeperError):
            if not order.gone:
                guest = guest or await run.reach(deadline)
                run.observe(await guest.drain(None, deadline))
                await _end_processes(run, guest, deadline, patience)
                deadline = deadline.renewed(patience)
                await self._outbox.collect(run, guest, deadline)
            async with deadline.phase("guest", traced=False):
                return await run.provider.get_logs(
                    run.instance, saved_logs.MAX_ENTRIES + 1, deadline, guest=guest
                )
        return InstanceLog()

    async def _save_files(self, run: Run, order: StopOrder) -> Failure | None:
        """For a provider whose files end with the instance. Returns why the instance must stay up, if so."""
        if not order.gone:
            run.deadline = Deadline.after(self._ledger.settings.snapshot_timeout)
            try:
                async with self._saver.saving(run.record, run.provider, run.deadline) as saving:
                    await self._ledger.transact(run.record.uid, partial(_keep, run, saving))
                return None
            except SandkeeperError as error:
                if not await _ended(run):
                    return _save_failure(error)
        await run.commit(lambda record, _: Change(replace(record, files=Files.LOST)), State.STOPPING)
        return None

    async def _terminate(self, run: Run) -> None:
        for pause in backoff(0.2, 15):
            deadline = run.deadline = Deadline.after(self._ledger.settings.terminate_timeout)
            try:
                async with (
                    self._files.holding(run.record.uid, deadline),
                    deadline.phase("terminate", traced=False),
                ):
                    await run.provider.stop(run.instance, deadline)
                    return
            except SandkeeperError as error:
                run.setback = error
            await asyncio.sleep(pause)


async def _end_processes(run: Run, guest: Guest, deadline: Deadline, patience: float) -> None:
    """The guest is asked again whenever a later stop shortens the grace period."""
    tasks, grace = OwnedTasks(), math.inf
    try:
        while True:
            run.attention.clear()
            assert run.record.stop is not None
            if run.record.stop.grace < grace:
                grace = run.record.stop.grace
                ending = tasks.spawn(guest.shutdown(grace, deadline.renewed(grace + patience)), "shutdown")
            news = tasks.spawn(run.attention.wait(), "news of a stop")
            await asyncio.wait([ending, news], return_when=asyncio.FIRST_COMPLETED)
            if ending.done():
                ending.result()
                return
    finally:
        await tasks.close()


def _keep(
    run: Run, saving: Saving, connection: Connection, record: SandboxRecord | None, _: Occasion
) -> Change | None:
    if record is None or not run.holds(record, State.STOPPING):
        return None
    saving.keep(connection)
    return Change(replace(record, files=Files.BASE, base=saving.files))


def _save_failure(error: SandkeeperError) -> Failure:
    message = f"the files could not be saved, so the sandbox stays up: {error.message}"
    reason = error.reason if isinstance(error, ProviderError) else Reason.PROVIDER_UNAVAILABLE
    transient = not isinstance(error, ProviderError) or error.transient
    return Failure(reason.name, printable(message, _MESSAGE_BYTES), transient)


async def _ended(run: Run) -> bool:
    deadline = Deadline.after(_GUEST_SECONDS)
    with suppress(SandkeeperError):
        async with deadline.phase("health", traced=False):
            return not await run.provider.health_check(run.instance, deadline)
    return False


def _finish(run: Run, last_words: InstanceLog | None, record: SandboxRecord, at: Occasion) -> Change:
    """`last_words` are those of an instance that died."""
    notes: tuple[str, ...] = ()
    if last_words is not None:
        notes = (*last_words.boot_lines, record.message)
        if last_words.boot_lines:
            said = printable(last_words.boot_lines[-1], _MESSAGE_BYTES)
            record = replace(record, message=f"{record.message}; its last output was: {said}")
    record = replace(
        record, last_activity_time=run.last_activity_time, last_health_check_time=run.last_health_check_time
    )
    return replace(changes.finish_stop(record, at), notes=notes)
