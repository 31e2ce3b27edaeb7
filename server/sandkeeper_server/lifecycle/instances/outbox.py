"""Moves a guest's notices into the journal, each exactly once.

A notice is acknowledged only after its commit, and the record holds the position of the last one committed.
"""

from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.instances.active import ActiveInstance
from sandkeeper_server.lifecycle.instances.registry import ActiveInstances
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.replies import LinkLost, Reply, parse
from sandkeeper_server.link.reports import Name, Notice, NoticeKind
from sandkeeper_server.store.database import STORE_SECONDS
from sandkeeper_server.store.event_model import EventData, EventReason, EventType, NewEvent
from sandkeeper_server.store.records import SandboxRecord, State

_EVENT_TYPES = {
    NoticeKind.SESSION_CREATED: EventType.SESSION_CREATED,
    NoticeKind.SESSION_DELETED: EventType.SESSION_DELETED,
    NoticeKind.COMMAND_FINISHED: EventType.COMMAND_FINISHED,
}
_PER_COMMIT = 100
_BEFORE_REMOVAL_SECONDS = 5


class _Subject(Reply):
    session_id: Name = ""
    command_id: Name = ""
    result: dict[Name, Annotated[str, Field(max_length=1024)] | bool | int | float | None] | None = None


@dataclass
class Outbox:
    _ledger: Ledger
    _instances: ActiveInstances

    async def follow(self, instance: ActiveInstance, guest: Guest) -> None:
        """Runs until the link is lost. Notices of health or of the main command wake the supervisor."""
        async with aclosing(guest.follow_outbox(instance.record.outbox_position)) as batches:
            async for batch in batches:
                await self._commit(instance, batch)
                if any(notice.kind not in _EVENT_TYPES for notice in batch):
                    instance.recheck.set()
                await guest.acknowledge(batch[-1].position, Deadline.after(STORE_SECONDS))

    async def collect(self, instance: ActiveInstance, guest: Guest, deadline: Deadline) -> None:
        await self._commit(instance, await guest.read_outbox(instance.record.outbox_position, deadline))

    async def collect_before_removal(self, uid: str, max_wait: float = _BEFORE_REMOVAL_SECONDS) -> None:
        """Journal the guest's last notices, if it answers, so that they precede `sandbox.destroyed`."""
        deadline = Deadline.after(min(max_wait, _BEFORE_REMOVAL_SECONDS))
        with suppress(SandkeeperError):
            if self._instances.get(uid) is None:
                await self._ledger.refresh(uid, deadline)
            if (instance := self._instances.get(uid)) is not None and _may_answer(instance.record):
                await self.collect(instance, await instance.link.reach(deadline), deadline)

    async def _commit(self, instance: ActiveInstance, notices: Sequence[Notice]) -> None:
        public = [notice for notice in notices if notice.kind in _EVENT_TYPES]
        for start in range(0, len(public), _PER_COMMIT):
            await self._ledger.change(
                instance.record.uid, partial(_journal, public[start : start + _PER_COMMIT])
            )


def _may_answer(record: SandboxRecord) -> bool:
    """Whether its guest got as far as accepting work, and is not known to be dead or silent."""
    if record.stop is not None and (record.stop.gone or record.stop.while_starting):
        return False
    return record.state is not State.STARTING and record.reason != EventReason.HEARTBEAT_LOST


def _journal(notices: Sequence[Notice], record: SandboxRecord, ctx: ChangeContext) -> Change | None:
    fresh = [notice for notice in notices if notice.position > record.outbox_position]
    if not fresh:
        return None
    events = tuple(event for notice in fresh if (event := _to_event(notice, record, ctx)))
    return Change(replace(record, outbox_position=fresh[-1].position), events)


def _to_event(notice: Notice, record: SandboxRecord, ctx: ChangeContext) -> NewEvent | None:
    try:
        subject: dict[str, Any] = parse(_Subject, notice.data).model_dump()
    except LinkLost:
        return None
    event = changes.event(record, ctx, _EVENT_TYPES[notice.kind])
    return replace(
        event,
        time=min(ctx.now, max(notice.time, record.create_time)),
        trace_id=notice.trace_id or event.trace_id,
        data=EventData(instance_id=notice.instance_id, **subject),
    )
