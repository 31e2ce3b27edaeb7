"""The calls that bring an instance up. Each may be repeated, here or by the server that takes over."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError, printable
from sandkeeper_server.lifecycle.instances.run import Run
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules import decisions, exits
from sandkeeper_server.lifecycle.rules.changes import Change
from sandkeeper_server.lifecycle.waiting import backoff
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.replies import LinkLost
from sandkeeper_server.providers.contract import Instance, InstanceInfo, ProviderError, StartRequest
from sandkeeper_server.store import cleanups, saved_logs
from sandkeeper_server.store.records import Files, State
from sandkeeper_server.tasks import OwnedTasks

T = TypeVar("T")

_WORTH_REPEATING = (Reason.PROVIDER_UNAVAILABLE, Reason.CAPACITY, Reason.LINK_LOST)
_NEVER_BEGAN = ("126", "127")
_PROGRESS_SECONDS = 0.5
_PROGRESS_LINE_BYTES = 1000
_PENDING_MESSAGE_BYTES = 500


class InstanceEnded(SandkeeperError):
    def __init__(self, info: InstanceInfo) -> None:
        super().__init__(Reason.START_FAILED, f"{exits.describe(info)} before it was ready")


class Launch:
    def __init__(self, ledger: Ledger, run: Run) -> None:
        self.requested = False
        """The provider has been asked for the instance, which may exist even if it did not answer."""
        self.info: InstanceInfo | None = None
        self.budget = ledger.settings.image_timeout
        self._ledger = ledger
        self._run = run
        self._progress: deque[str] = deque(maxlen=saved_logs.MAX_ENTRIES)

    async def bring_up(self) -> InstanceInfo:
        run, settings = self._run, self._ledger.settings
        # Kept files and snapshots hold their image, so a wake never depends on a registry.
        if run.record.files is Files.BASE and run.record.base is None:
            await self._prepare()

        self.budget, arm_time = settings.start_timeout, self._ledger.clock.now()
        if run.record.generation > 1:
            await self._watched(arm_time, "terminate", self._end_predecessors)
        info = await self._watched(arm_time, "create", self._create)
        await self._watched(arm_time, "connect", self._await_health)
        return info

    async def _watched(self, arm_time: float, phase: str, step: Callable[[Deadline], Awaitable[T]]) -> T:
        left = decisions.decide_watchdog(arm_time, self._ledger.settings, self._ledger.clock.now())
        return await self._persist(left.seconds if left else 0, phase, step)

    async def _persist(self, seconds: float, phase: str, step: Callable[[Deadline], Awaitable[T]]) -> T:
        run, pauses = self._run, backoff(0.05, 5)
        deadline = run.deadline = Deadline.after(seconds)
        async with deadline.phase(phase, traced=False):
            while True:
                try:
                    result = await step(deadline)
                except SandkeeperError as error:
                    if error.reason not in _WORTH_REPEATING:
                        raise
                    run.setback = error
                    asked = error.retry_after if error.reason is Reason.CAPACITY else None
                    await asyncio.sleep(max(next(pauses), asked or 0))
                else:
                    run.setback = None
                    return result

    async def _prepare(self) -> None:
        run, reporting = self._run, OwnedTasks()

        async def report() -> None:
            while True:
                await asyncio.sleep(_PROGRESS_SECONDS)
                await self._log_progress()

        async def prepare(deadline: Deadline) -> None:
            await run.provider.prepare(run.record.spec, deadline, self._progress.append)

        if run.record.spec.image:
            reporting.spawn(report(), f"progress {run.instance.instance_id}")
        try:
            await self._persist(self.budget, "image", prepare)
        finally:
            await reporting.close()
        await self._log_progress()

    def take_progress(self) -> tuple[str, ...]:
        """What the provider has reported that is not in the log yet."""
        lines = [self._progress.popleft() for _ in range(len(self._progress))]
        return tuple(printable(line, _PROGRESS_LINE_BYTES) for line in lines)

    async def _log_progress(self) -> None:
        if notes := self.take_progress():
            with suppress(SandkeeperError):
                await self._run.commit(lambda record, _: Change(record, notes=notes), State.STARTING)

    async def _end_predecessors(self, deadline: Deadline) -> None:
        """The instance of a failed start may still be there, and two must never share the files."""
        uid, database = self._run.record.uid, self._ledger.database
        for left in await database.read(lambda connection: cleanups.of_sandbox(connection, uid), deadline):
            await self._run.provider.stop(Instance(uid, left.target), deadline)

    async def _create(self, deadline: Deadline) -> InstanceInfo:
        run, record = self._run, self._run.record
        resume = record.files is Files.PROVIDER
        base = None if resume or record.base is None else record.base.reference
        self.requested = True
        request = StartRequest(run.instance, record.spec, resume, base, record.tenant, record.labels)
        info = await run.provider.start(request, deadline)
        while info.pending:
            message = printable(info.message, _PENDING_MESSAGE_BYTES)
            reason = Reason.CAPACITY if info.no_capacity else Reason.PROVIDER_UNAVAILABLE
            run.setback = ProviderError(reason, f"the instance is pending: {message or 'no reason given'}")
            await self._show(message)
            info = await run.provider.wait_while_pending(info, deadline)
        self.info = info
        await self._show("")
        if info.ended:
            raise InstanceEnded(info)
        return info

    async def _show(self, message: str) -> None:
        """Make it the sandbox's `state_message`."""
        if message != self._run.record.message:
            await self._run.commit(lambda record, _: Change(replace(record, message=message)), State.STARTING)

    async def _await_health(self, deadline: Deadline) -> None:
        run = self._run
        try:
            await self._await_workload(await self._reach(deadline), deadline)
        except DeadlineExceeded:
            raise
        except SandkeeperError:
            if run.linked is None and (info := await run.provider.get_info(run.instance, deadline)).ended:
                raise InstanceEnded(info) from None
            raise

    async def _reach(self, deadline: Deadline) -> Guest:
        try:
            return await self._run.reach(deadline)
        except DeadlineExceeded:
            if deadline.remaining() > 1:
                raise LinkLost("the guest did not answer") from None
            raise

    async def _await_workload(self, guest: Guest, deadline: Deadline) -> None:
        self._run.setback = None
        try:
            self._run.observe(await guest.wait_ready(deadline))
        except SandkeeperError as error:
            # With no health check, a main command that began has started, however soon it ends.
            began = error.reason is Reason.START_FAILED and error.metadata["exit_code"] not in _NEVER_BEGAN
            if self._run.record.spec.health_check or not began:
                raise
