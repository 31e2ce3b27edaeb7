"""What each step of a sandbox's life writes, as pure functions. The ledger applies them to the locked row."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle.rules import decisions
from sandkeeper_server.lifecycle.rules.decisions import Spawn, Wait
from sandkeeper_server.lifecycle.rules.states import TRANSITIONS, Trigger
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.link.reports import LogEntry
from sandkeeper_server.observability.tracing import SpanId
from sandkeeper_server.providers.contract import InstanceInfo
from sandkeeper_server.store.cleanups import Cleanup, Kind
from sandkeeper_server.store.event_model import EventData, EventReason, EventType, NewEvent
from sandkeeper_server.store.records import (
    Breaker,
    Failure,
    Files,
    SandboxRecord,
    SnapshotRecord,
    State,
    StopOrder,
)

_EXITS = {EventReason.EXITED, EventReason.CRASHED, EventReason.OUT_OF_MEMORY, EventReason.OUT_OF_DISK}
_CRASHES = {
    EventReason.CRASHED,
    EventReason.OUT_OF_MEMORY,
    EventReason.HEARTBEAT_LOST,
    EventReason.HEALTH_CHECK_FAILED,
}


@dataclass(frozen=True, slots=True)
class Occasion:
    """When, where and for which call a change is made."""

    settings: LifecycleSettings
    now: float
    server_id: str
    traceparent: str = ""


@dataclass(frozen=True, slots=True)
class Change:
    """All of it is committed together."""

    record: SandboxRecord | None
    """None destroys the sandbox."""
    events: tuple[NewEvent, ...] = ()
    cleanups: tuple[Cleanup, ...] = ()
    log: tuple[LogEntry, ...] = ()
    """The end of the guest's log, to keep."""
    notes: tuple[str, ...] = ()
    """The server's own lines for the log."""


def event(record: SandboxRecord, at: Occasion, kind: EventType, reason: str = "", **data: Any) -> NewEvent:
    cause = SpanId.parse(at.traceparent)
    return NewEvent(
        tenant=record.tenant,
        event_type=kind,
        sandbox_id=record.sandbox_id,
        uid=record.uid,
        time=at.now,
        reason=reason,
        trace_id=cause.trace_id if cause else uuid.uuid4().hex,
        labels=record.labels,
        data=EventData(instance_id=record.instance_id, **data),
    )


def cleanup(record: SandboxRecord, at: Occasion, kind: Kind, *, uncertain: bool = False) -> Cleanup:
    """`uncertain`: a create may still be on its way to the provider."""
    return Cleanup(
        kind=kind,
        tenant=record.tenant,
        provider=record.spec.provider,
        host=record.host,
        sandbox_uid=record.uid,
        target=record.instance_id,
        watch_until=at.now + at.settings.start_timeout if uncertain else 0,
        traceparent=at.traceparent,
    )


def snapshot_cleanup(
    record: SandboxRecord | SnapshotRecord, snapshot_uid: str, reference: str | None, traceparent: str
) -> Cleanup:
    return Cleanup(
        kind=Kind.SNAPSHOT,
        tenant=record.tenant,
        provider=record.provider,
        host=record.host,
        target=snapshot_uid,
        reference=reference,
        traceparent=traceparent,
    )


def move(
    record: SandboxRecord,
    at: Occasion,
    trigger: Trigger,
    reason: str,
    message: str = "",
    result: Mapping[str, Any] | None = None,
) -> Change:
    state, kind = TRANSITIONS[record.state, trigger]
    # The event that completes a start or a stop belongs to the call that began it.
    cause = replace(at, traceparent=record.traceparent) if record.traceparent else at
    moved = replace(
        record,
        state=state,
        reason=reason,
        message=message,
        owner=at.server_id if state.active else "",
        traceparent="" if kind else at.traceparent,
        pid=record.pid if state.active else None,
    )
    moved = restart_idle_timer(moved, at)
    if kind is None:
        return Change(moved)
    return Change(moved, (event(moved, cause, kind, reason, message=message, result=result),))


def restart_idle_timer(record: SandboxRecord, at: Occasion) -> SandboxRecord:
    return replace(record, idle_destroy_time=decisions.idle_destroy_time(record, at.settings, at.now))


def request_start(
    record: SandboxRecord, at: Occasion, reason: EventReason, *, allow_rollback: bool = False
) -> Change | None:
    """Raises if the sandbox may not start."""
    asked = reason is EventReason.REQUESTED
    match decisions.decide_spawn(
        record, at.settings, at.now, allow_rollback=allow_rollback, look_again=asked
    ):
        case Spawn.USE | Spawn.JOIN:
            return None
        case Spawn.AFTER_STOP:
            assert record.stop is not None
            if not asked or record.stop.wake:
                return None
            return Change(replace(record, stop=replace(record.stop, wake=True)))
        case Spawn.FILES_LOST:
            raise files_lost(record, at.now)
        case Wait(seconds):
            raise SandkeeperError(
                Reason.CIRCUIT_OPEN,
                f"sandbox '{record.sandbox_id}' has failed {record.breaker.failures} times, so it will not "
                f"be started for another {seconds:.0f} s; GetLogs shows why it failed",
                retry_after=seconds,
            )
        case Spawn.ROLL_BACK:
            base = decisions.older_files(record, at.now)
            record, reason = replace(record, files=Files.BASE, base=base), EventReason.FILES_LOST
    record = replace(_next_instance(record), failure=None, restart_time=None)
    return move(record, at, Trigger.START, reason)


def files_lost(record: SandboxRecord, now: float) -> SandkeeperError:
    older = "its last saved files" if decisions.older_files(record, now) else "no files"
    return SandkeeperError(
        Reason.FILES_LOST,
        f"the latest files of sandbox '{record.sandbox_id}' are lost; StartSandbox with allow_rollback "
        f"starts it with {older}",
    )


def replace_instance(record: SandboxRecord, at: Occasion) -> Change:
    """The instance of an interrupted start has died, and its name cannot be used again."""
    return Change(_next_instance(record), cleanups=(cleanup(record, at, Kind.INSTANCE, uncertain=True),))


def _next_instance(record: SandboxRecord) -> SandboxRecord:
    return replace(record, instance_id=uuid.uuid4().hex, generation=record.generation + 1, lifetime_end=None)


def finish_start(record: SandboxRecord, at: Occasion, info: InstanceInfo, *, keeps_files: bool) -> Change:
    record = replace(
        record,
        pid=info.pid,
        lifetime_end=info.lifetime_end,
        start_time=at.now,
        last_activity_time=at.now,
        last_health_check_time=at.now,
        files=Files.PROVIDER,
        base=None if keeps_files else record.base,
    )
    return move(record, at, Trigger.READY, record.reason)


def fail_start(
    record: SandboxRecord,
    at: Occasion,
    reason: EventReason,
    summary: str,
    failure: Failure,
    result: Mapping[str, Any] | None = None,
) -> Change:
    """A failed restart is tried again. A start that a caller asked for stays FAILED."""
    again = record.reason == EventReason.RESTARTED
    record = replace(record, failure=failure, last_exit=result or record.last_exit)
    if not failure.transient and reason is not EventReason.FILES_LOST:
        record = replace(record, breaker=decisions.count_failure(record.breaker, at.settings, at.now))
    return move(_plan_restart(record, at) if again else record, at, Trigger.FAIL, reason, summary, result)


def sicken(record: SandboxRecord, at: Occasion, reason: EventReason, message: str) -> Change:
    if record.state is State.UNHEALTHY:
        return Change(replace(record, reason=reason, message=message))
    return move(record, at, Trigger.SICKEN, reason, message)


def recover(record: SandboxRecord, at: Occasion) -> Change:
    return move(record, at, Trigger.RECOVER, "")


def warn_idle(record: SandboxRecord, at: Occasion, seconds_left: float) -> Change:
    message = f"the sandbox is idle, and has {seconds_left:.0f} s left unless it is used"
    return Change(
        record, (event(record, at, EventType.SANDBOX_IDLE_WARNING, EventReason.IDLE, message=message),)
    )


def order_stop(
    record: SandboxRecord,
    at: Occasion,
    reason: EventReason,
    message: str = "",
    *,
    grace: float | None = None,
    gone: bool = False,
) -> Change:
    crashed = reason in _CRASHES
    while_starting = record.state is State.STARTING
    wanted = reason in (EventReason.REQUESTED, EventReason.IDLE)
    if not while_starting and (wanted or at.now - record.start_time >= at.settings.healthy_run_time):
        record = replace(record, breaker=Breaker(), restart_streak=0)
    elif crashed:
        record = replace(record, breaker=decisions.count_failure(record.breaker, at.settings, at.now))
    order = StopOrder(
        grace=at.settings.stop_grace_period if grace is None else grace,
        gone=gone,
        while_starting=while_starting,
        # Each restart would write some more before it too was killed.
        restart=not (wanted or reason is EventReason.OUT_OF_DISK)
        and decisions.restarts(record.spec.restart_policy, failed=reason is not EventReason.EXITED),
    )
    return move(replace(record, stop=order, failure=None), at, Trigger.STOP, reason, message)


def request_stop(record: SandboxRecord, at: Occasion, grace: float | None) -> Change | None:
    """A sandbox that is already down, or going down, is only hurried and kept from coming back by itself."""
    if record.stop is not None:
        shortest = record.stop.grace if grace is None else min(grace, record.stop.grace)
        staying_down = replace(record, stop=replace(record.stop, grace=shortest, restart=False, wake=False))
    elif not record.state.active:
        staying_down = replace(record, restart_time=None)
    else:
        return order_stop(record, at, EventReason.REQUESTED, grace=grace)
    return None if staying_down == record else Change(staying_down)


def finish_stop(record: SandboxRecord, at: Occasion) -> Change:
    order = record.stop
    assert order is not None
    record = replace(record, stop=None)
    if order.wake:
        record = replace(record, restart_time=at.now, restart_streak=0)
    elif order.restart:
        record = _plan_restart(record, at)
    result = record.last_exit if record.reason in _EXITS else None
    change = move(record, at, Trigger.STOPPED, record.reason, record.message, result)
    if order.while_starting:
        return replace(change, cleanups=(cleanup(record, at, Kind.INSTANCE, uncertain=True),))
    return change


def abandon_stop(record: SandboxRecord, at: Occasion, failure: Failure) -> Change:
    """The files could not be saved. Timers count from now, so that the next attempt does not come at once."""
    record = replace(record, stop=None, failure=failure, start_time=at.now)
    return move(record, at, Trigger.SAVE_FAILED, EventReason.SAVE_FAILED, failure.message)


def _plan_restart(record: SandboxRecord, at: Occasion) -> SandboxRecord:
    delay = decisions.restart_delay(record.restart_streak, at.settings)
    return replace(record, restart_time=at.now + delay, restart_streak=record.restart_streak + 1)


def destroy(record: SandboxRecord, at: Occasion, reason: EventReason) -> Change:
    uncertain = record.state is State.STARTING or (record.stop is not None and record.stop.while_starting)
    return Change(
        None,
        (event(record, at, EventType.SANDBOX_DESTROYED, reason),),
        (cleanup(record, at, Kind.SANDBOX, uncertain=uncertain),),
    )


def restart(record: SandboxRecord, at: Occasion) -> Change | None:
    match decisions.decide_spawn(record, at.settings, at.now):
        case Wait(seconds):
            return Change(replace(record, restart_time=at.now + seconds))
        case Spawn.START if record.restart_streak:
            counted = replace(record, restart_count=record.restart_count + 1)
            return request_start(counted, at, EventReason.RESTARTED)
        case Spawn.START:
            return request_start(record, at, EventReason.REQUESTED)
        case _:
            return Change(replace(record, restart_time=None))
