"""The RUNNING and UNHEALTHY stage: heartbeats, health, idleness and the provider's lifetime limit.

Each round asks the guest for its status and acts on that alone, so nothing is missed while no server runs. A
round that changes nothing touches no database.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sandkeeper_guest.protocol.supervision import GuestStatus
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError, printable
from sandkeeper_server.lifecycle.instances.outbox import Outbox
from sandkeeper_server.lifecycle.instances.run import Run
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules import changes, decisions, exits
from sandkeeper_server.lifecycle.rules.changes import Change, Occasion
from sandkeeper_server.lifecycle.rules.decisions import EndIdle, Wait, Warn
from sandkeeper_server.lifecycle.waiting import KeyedLock, backoff
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.spec import IdleAction
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import SandboxRecord, State
from sandkeeper_server.tasks import OwnedTasks

_UP = (State.RUNNING, State.UNHEALTHY)
_SHORTEST_ROUND = 0.02
_TICKS_PER_INTERVAL = 15
_SNAPSHOT_POLL_SECONDS = 1
_DETAIL_BYTES = 500


async def supervise(ledger: Ledger, outbox: Outbox, files: KeyedLock, run: Run) -> None:
    await _Supervisor(ledger, outbox, files, run).keep_watch()


class _Supervisor:
    """A method that returns a number returns how long the next round may wait."""

    def __init__(self, ledger: Ledger, outbox: Outbox, files: KeyedLock, run: Run) -> None:
        self._ledger = ledger
        self._settings = ledger.settings
        self._interval = ledger.settings.heartbeat_interval
        self._now = ledger.clock.now
        self._outbox = outbox
        self._files = files
        self._run = run
        self._heartbeat_time = self._unhealthy_time = self._now()
        self._warned = False
        self._followers = OwnedTasks()
        self._retries = backoff(_SHORTEST_ROUND, self._interval)

    async def keep_watch(self) -> None:
        try:
            while True:
                self._run.attention.clear()
                began = self._now()
                pause = await self._round()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(pause, self._until_heartbeat())):
                        await self._run.attention.wait()
                if self._now() - began < _SHORTEST_ROUND:
                    await asyncio.sleep(_SHORTEST_ROUND)
        finally:
            await self._followers.close()

    async def _round(self) -> float:
        heard = await self._listen()
        pause = await self._on_silence() if heard is None else await self._on_status(*heard)
        record, now = self._run.record, self._now()
        if record.state is State.UNHEALTHY:
            silent = record.reason == EventReason.HEARTBEAT_LOST
            patience = decisions.decide_unhealthy(
                record, self._settings, unhealthy_for=now - self._unhealthy_time, silent=silent
            )
            if patience is None:
                return await self._stop(EventReason(record.reason), record.message)
            pause = min(pause, patience.seconds)
        if (lifetime := decisions.decide_lifetime(record, self._settings, now)) is None:
            return await self._stop(EventReason.LIFETIME_LIMIT, "the provider would soon have ended it")
        return min(pause, lifetime.seconds)

    async def _listen(self) -> tuple[Guest, GuestStatus] | None:
        run = self._run
        # A closed link is a reason to ask the provider, not proof of death.
        if run.linked is None:
            await self._ask_provider()
        # It ends when the heartbeat goes stale, yet never so soon that a slow answer counts as none.
        deadline = Deadline.after(min(self._interval, max(self._until_stale(), self._interval / 3)))
        try:
            guest = await run.reach(deadline)
            status = await guest.status(deadline)
            if status.draining:
                await self._undrain(guest, deadline)
        except SandkeeperError:
            if run.linked is not None:
                await self._ask_provider()
            return None
        self._heartbeat_time = self._now()
        self._retries = backoff(_SHORTEST_ROUND, self._interval)
        run.observe(status)
        if not self._followers:
            self._followers.spawn(self._follow_outbox(guest), f"outbox {guest.instance_id}")
        return guest, status

    async def _undrain(self, guest: Guest, deadline: Deadline) -> None:
        """A stop was given up, or a server died between draining and ordering one.

        Or another replica is stopping the sandbox, and the news is late: then rereading ends this stage.
        """
        if self._ledger.database.shared:
            with suppress(SandkeeperError):
                await self._ledger.refresh(self._run.record.uid, deadline.within(deadline.remaining() / 2))
        await guest.undrain(deadline)

    def _until_heartbeat(self) -> float:
        """Heartbeats fall on shared ticks: waking the process costs more than the heartbeat does."""
        return self._interval - self._now() % (self._interval / _TICKS_PER_INTERVAL)

    def _until_stale(self) -> float:
        return self._heartbeat_time + self._settings.heartbeat_timeout - self._now()

    async def _follow_outbox(self, guest: Guest) -> None:
        """This is also what notices a lost link at once."""
        for pause in backoff(0.5, 5):
            with suppress(SandkeeperError):
                await self._outbox.follow(self._run, guest)
            if guest.closed:
                self._run.attention.set()
                return
            await asyncio.sleep(pause)

    async def _ask_provider(self) -> None:
        run, deadline = self._run, Deadline.after(self._interval)
        try:
            async with deadline.phase("health", traced=False):
                if await run.provider.health_check(run.instance, deadline):
                    return
                info = await run.provider.get_info(run.instance, deadline)
        except SandkeeperError:
            return
        await self._stop(exits.reason(info), exits.describe(info), exits.of_instance(info), gone=True)

    async def _on_silence(self) -> float:
        if self._files.is_held(self._run.record.uid):
            # A provider may pause the instance for the whole of a snapshot.
            self._heartbeat_time = self._now()
        if not decisions.heartbeat_stale(self._heartbeat_time, self._settings, self._now()):
            return min(next(self._retries), self._until_stale())
        # The link may be what is broken, without having closed.
        self._run.disconnect()
        message = f"no heartbeat for more than {self._settings.heartbeat_timeout:g} s"
        await self._sicken(EventReason.HEARTBEAT_LOST, message)
        return next(self._retries)

    async def _on_status(self, guest: Guest, status: GuestStatus) -> float:
        if (ending := status.main_exit) is not None:
            reason = EventReason.CRASHED if ending.exit_code else EventReason.EXITED
            message = printable(ending.detail, _DETAIL_BYTES)
            return await self._stop(reason, message, exits.of_main_command(ending))
        if not status.health.healthy:
            detail = printable(status.health.detail, _DETAIL_BYTES)
            await self._sicken(EventReason.HEALTH_CHECK_FAILED, detail)
        elif self._run.record.state is State.UNHEALTHY:
            await self._run.commit(changes.recover, State.UNHEALTHY)
        return await self._mind_idleness(guest, status)

    async def _mind_idleness(self, guest: Guest, status: GuestStatus) -> float:
        record = self._run.record
        idle_for = min(status.idle_seconds, self._now() - record.start_time)
        self._warned &= idle_for >= decisions.idle_timeout(record, self._settings)
        match decisions.decide_inactivity(
            record, self._settings, idle_for=idle_for, watched=status.followers > 0, warned=self._warned
        ):
            case Wait(seconds):
                return seconds
            case Warn(seconds):
                await self._run.commit(partial(changes.warn_idle, seconds_left=seconds), *_UP)
                self._warned = True
                return seconds
            case EndIdle() if self._files.is_held(record.uid):
                return _SNAPSHOT_POLL_SECONDS
            case EndIdle() as ending:
                return await self._end_idle(guest, ending)

    async def _end_idle(self, guest: Guest, ending: EndIdle) -> float:
        run, deadline, spec = self._run, Deadline.after(self._interval), self._run.record.spec

        def end(record: SandboxRecord, at: Occasion) -> Change | None:
            if record.spec != spec:
                return None  # An update may have lengthened the timeout.
            if ending.action is IdleAction.DESTROY:
                return changes.destroy(record, at, EventReason.IDLE)
            return changes.order_stop(record, at, EventReason.IDLE)

        if (await guest.drain(ending.idle_for, deadline)).draining:
            if ending.action is IdleAction.DESTROY:
                await self._outbox.collect(run, guest, deadline)
            await run.commit(end, *_UP)
        return 0

    async def _sicken(self, reason: EventReason, message: str) -> None:
        record = self._run.record
        if (record.state, record.reason) != (State.UNHEALTHY, reason):
            self._unhealthy_time = self._now()
            await self._run.commit(partial(changes.sicken, reason=reason, message=message), *_UP)

    async def _stop(
        self,
        reason: EventReason,
        message: str,
        result: Mapping[str, Any] | None = None,
        *,
        gone: bool = False,
    ) -> float:
        def order(record: SandboxRecord, at: Occasion) -> Change:
            record = replace(record, last_exit=result or record.last_exit)
            return changes.order_stop(record, at, reason, message, gone=gone)

        await self._run.commit(order, *_UP)
        return 0
