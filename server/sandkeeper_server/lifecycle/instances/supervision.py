"""The RUNNING and UNHEALTHY stage: heartbeats, health, idleness and the provider's lifetime limit.

Each round asks the guest for its status and acts on that alone, so nothing is missed while no server runs. A
round that changes nothing touches no database.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sandkeeper_guest.protocol.supervision import GuestStatus
from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError, printable
from sandkeeper_server.lifecycle.concurrency import KeyedLock, backoff
from sandkeeper_server.lifecycle.instances.active import ActiveInstance
from sandkeeper_server.lifecycle.instances.outbox import Outbox
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules import changes, decisions, exits
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.lifecycle.rules.decisions import EndIdle, Wait, Warn
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.providers.contract import InstanceInfo
from sandkeeper_server.spec import IdleAction
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.records import SandboxRecord, State
from sandkeeper_server.tasks import OwnedTasks

_UP = (State.RUNNING, State.UNHEALTHY)
_SHORTEST_ROUND = 0.02
_TICKS_PER_INTERVAL = 15
_SNAPSHOT_POLL_SECONDS = 1
_SAVE_RETRY_SECONDS = 5
_DETAIL_BYTES = 500


@dataclass
class Supervisor:
    """A method that returns a number returns how long the next round may wait."""

    _settings: LifecycleSettings
    _clock: Clock
    _ledger: Ledger
    _outbox: Outbox
    _file_locks: KeyedLock
    _instance: ActiveInstance
    _has_replicas: bool

    def __post_init__(self) -> None:
        self._interval = self._settings.heartbeat_interval
        self._heartbeat_time = self._unhealthy_time = self._clock.now()
        self._warned = False
        self._followers = OwnedTasks()
        self._retries = backoff(_SHORTEST_ROUND, self._interval)
        self._ending: InstanceInfo | None = None

    async def supervise(self) -> None:
        listening = OwnedTasks()
        if self._instance.provider.capabilities.announces_ends:
            listening.spawn(self._await_ending(), f"end of {self._instance.name.instance_id}")
        try:
            while True:
                self._instance.recheck.clear()
                began = self._clock.now()
                pause = await self._round()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(pause, self._until_heartbeat())):
                        await self._instance.recheck.wait()
                if self._clock.now() - began < _SHORTEST_ROUND:
                    await asyncio.sleep(_SHORTEST_ROUND)
        finally:
            await listening.close()
            await self._followers.close()

    async def _await_ending(self) -> None:
        instance = self._instance
        if instance.record.reason == EventReason.SAVE_FAILED:
            await asyncio.sleep(_SAVE_RETRY_SECONDS)  # The same notice would order the same save at once.
        for pause in backoff(0.5, self._interval):
            with suppress(SandkeeperError):
                self._ending = await instance.provider.wait_until_ending(instance.name)
                instance.recheck.set()
                return
            await asyncio.sleep(pause)

    async def _round(self) -> float:
        if self._ending is not None:
            return await self._on_ending(self._ending)
        heard = await self._heartbeat()
        pause = await self._on_silence() if heard is None else await self._on_status(*heard)
        record, now = self._instance.record, self._clock.now()
        if record.state is State.UNHEALTHY:
            silent = record.reason == EventReason.HEARTBEAT_LOST
            wait = decisions.decide_unhealthy(
                record, self._settings, unhealthy_for=now - self._unhealthy_time, silent=silent
            )
            if wait is None:
                return await self._stop(EventReason(record.reason), record.message)
            pause = min(pause, wait.seconds)
        if (lifetime := decisions.decide_lifetime(record, self._settings, now)) is None:
            return await self._stop(EventReason.LIFETIME_LIMIT, "the provider would soon have ended it")
        return min(pause, lifetime.seconds)

    async def _heartbeat(self) -> tuple[Guest, GuestStatus] | None:
        instance = self._instance
        # A closed link does not prove that the instance is dead. Only the provider knows.
        if instance.link.connected is None:
            await self._ask_provider()
        # Wait until the heartbeat would go stale, but always long enough for a slow guest to answer.
        deadline = Deadline.after(min(self._interval, max(self._until_stale(), self._interval / 3)))
        try:
            guest = await instance.link.reach(deadline)
            status = await guest.status(deadline)
            if status.draining:
                await self._undrain(guest, status, deadline)
        except SandkeeperError:
            if instance.link.connected is not None:
                await self._ask_provider()
            return None
        self._heartbeat_time = self._clock.now()
        self._retries = backoff(_SHORTEST_ROUND, self._interval)
        instance.observe(status, self._clock.now())
        if not self._followers:
            self._followers.spawn(self._follow_outbox(guest), f"outbox {guest.instance_id}")
        return guest, status

    async def _undrain(self, guest: Guest, seen: GuestStatus, deadline: Deadline) -> None:
        """Have the guest take work again, after a stop that was abandoned or never committed.

        Another replica may be stopping or destroying it unknown to this one. Rereading the record then
        cancels this stage, or shows how long to leave the guest alone. If it cannot be read, the guest stays
        drained: work that came after a stop had saved the files would be lost.
        """
        if self._has_replicas:
            try:
                await self._ledger.refresh(
                    self._instance.record.uid, deadline.within(deadline.remaining() / 2)
                )
            except SandkeeperError:
                return
        if not self._instance.removals and self._instance.record.drained_until <= self._clock.now():
            await guest.undrain(deadline, seen=seen)

    def _until_heartbeat(self) -> float:
        """Sandboxes' heartbeats are aligned to common ticks, so that the server wakes less often."""
        return self._interval - self._clock.now() % (self._interval / _TICKS_PER_INTERVAL)

    def _until_stale(self) -> float:
        return self._heartbeat_time + self._settings.heartbeat_timeout - self._clock.now()

    async def _follow_outbox(self, guest: Guest) -> None:
        """It always waits on the link, so it also notices at once when the link is lost."""
        for pause in backoff(0.5, 5):
            with suppress(SandkeeperError):
                await self._outbox.follow(self._instance, guest)
            if guest.closed:
                self._instance.recheck.set()
                return
            await asyncio.sleep(pause)

    async def _ask_provider(self) -> None:
        instance, deadline = self._instance, Deadline.after(self._interval)
        try:
            async with deadline.phase("health", traced=False):
                if await instance.provider.health_check(instance.name, deadline):
                    return
                info = await instance.provider.get_info(instance.name, deadline)
        except SandkeeperError:
            return
        await self._on_ending(info)

    async def _on_ending(self, info: InstanceInfo) -> float:
        reason, message = exits.reason(info), exits.describe(info)
        if not info.running:
            return await self._stop(reason, message, exits.of_instance(info), gone=True)
        grace = decisions.grace_before_eviction(info.lifetime_end, self._settings, self._clock.now())
        return await self._stop(reason, message, grace=grace)

    async def _on_silence(self) -> float:
        if self._file_locks.is_held(self._instance.record.uid):
            # A provider may pause the instance for the whole of a snapshot.
            self._heartbeat_time = self._clock.now()
        if not decisions.heartbeat_stale(self._heartbeat_time, self._settings, self._clock.now()):
            return min(next(self._retries), self._until_stale())
        # The link may be broken although it is open, so try a new one.
        self._instance.link.disconnect()
        message = f"no heartbeat for more than {self._settings.heartbeat_timeout:g} s"
        await self._mark_unhealthy(EventReason.HEARTBEAT_LOST, message)
        return next(self._retries)

    async def _on_status(self, guest: Guest, status: GuestStatus) -> float:
        if (ending := status.main_exit) is not None:
            reason = EventReason.CRASHED if ending.exit_code else EventReason.EXITED
            message = printable(ending.detail, _DETAIL_BYTES)
            return await self._stop(reason, message, exits.of_main_command(ending))
        if not status.health.healthy:
            detail = printable(status.health.detail, _DETAIL_BYTES)
            await self._mark_unhealthy(EventReason.HEALTH_CHECK_FAILED, detail)
        elif self._instance.record.state is State.UNHEALTHY:
            await self._instance.commit(changes.recover, State.UNHEALTHY)
        return await self._check_idleness(guest, status)

    async def _check_idleness(self, guest: Guest, status: GuestStatus) -> float:
        record = self._instance.record
        idle_for = min(status.idle_seconds, self._clock.now() - record.start_time)
        self._warned &= idle_for >= decisions.idle_timeout(record, self._settings)
        match decisions.decide_inactivity(
            record, self._settings, idle_for=idle_for, watched=status.followers > 0, warned=self._warned
        ):
            case Wait(seconds):
                return seconds
            case Warn(seconds):
                await self._instance.commit(partial(changes.warn_idle, seconds_left=seconds), *_UP)
                self._warned = True
                return seconds
            case EndIdle() if self._file_locks.is_held(record.uid):
                return _SNAPSHOT_POLL_SECONDS
            case EndIdle() as ending:
                return await self._end_idle(guest, ending)

    async def _end_idle(self, guest: Guest, ending: EndIdle) -> float:
        instance, deadline, spec = self._instance, Deadline.after(self._interval), self._instance.record.spec

        def end(record: SandboxRecord, ctx: ChangeContext) -> Change | None:
            if record.spec != spec:
                return None  # An update may have lengthened the timeout.
            if ending.action is IdleAction.DESTROY:
                return changes.destroy(record, ctx, EventReason.IDLE, collected=True)
            return changes.order_stop(record, ctx, EventReason.IDLE)

        # While the store is down a drain could not become a stop, and would only turn work away.
        await self._ledger.refresh(instance.record.uid, deadline)
        if (await guest.drain(ending.idle_for, deadline)).draining:
            if ending.action is IdleAction.DESTROY:
                await self._outbox.collect(instance.record, guest, deadline)
            await instance.commit(end, *_UP)
        return 0

    async def _mark_unhealthy(self, reason: EventReason, message: str) -> None:
        record = self._instance.record
        if (record.state, record.reason) != (State.UNHEALTHY, reason):
            self._unhealthy_time = self._clock.now()
            await self._instance.commit(partial(changes.mark_unhealthy, reason=reason, message=message), *_UP)

    async def _stop(
        self,
        reason: EventReason,
        message: str,
        result: Mapping[str, Any] | None = None,
        *,
        gone: bool = False,
        grace: float | None = None,
    ) -> float:
        def order(record: SandboxRecord, ctx: ChangeContext) -> Change:
            record = replace(record, last_exit=result or record.last_exit)
            return changes.order_stop(record, ctx, reason, message, grace=grace, gone=gone)

        await self._instance.commit(order, *_UP)
        return 0
