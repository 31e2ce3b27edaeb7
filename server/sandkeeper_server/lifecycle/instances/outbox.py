"""Moves a guest's notices into the journal, each exactly once.

A notice is acknowledged only after its commit, and the record holds the position of the last one committed.
An instance numbers its notices from 1, so a gap shows that some are lost, and becomes an event.
"""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from sandkeeper_guest.protocol.limits import GENERATION_SHIFT
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.lifecycle.instances.active import ActiveInstance
from sandkeeper_server.lifecycle.instances.refusals import Refusals
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.link.actors import ActorStamps
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.replies import LinkLost, Reply, parse
from sandkeeper_server.link.reports import Name, Notice, NoticeKind
from sandkeeper_server.store.database import STORE_SECONDS
from sandkeeper_server.store.event_model import EventData, EventReason, EventType, NewEvent
from sandkeeper_server.store.records import SandboxRecord

_EVENT_TYPES = {
    NoticeKind.SESSION_CREATED: EventType.SESSION_CREATED,
    NoticeKind.SESSION_DELETED: EventType.SESSION_DELETED,
    NoticeKind.COMMAND_FINISHED: EventType.COMMAND_FINISHED,
}
_PER_COMMIT = 500
_GATHERING_SECONDS = 0.05
"""After a commit. A busy sandbox's notices then share the next one, which costs far more than a notice."""
PROMPT_COMMIT_SECONDS = 1
"""A store that commits within this is not to blame when a collection runs out of time."""


class _Subject(Reply):
    session_id: Name = ""
    command_id: Name = ""
    result: dict[Name, Annotated[str, Field(max_length=1024)] | bool | int | float | None] | None = None


@dataclass
class Outbox:
    _ledger: Ledger
    _actors: ActorStamps
    _refusals: Refusals

    async def follow(self, instance: ActiveInstance, guest: Guest) -> None:
        """Runs until the link is lost. Notices of health or of the main command wake the supervisor."""
        async with aclosing(guest.follow_outbox(instance.record.outbox_position)) as batches:
            async for batch in batches:
                await self._commit(instance.record.uid, batch)
                if any(notice.kind not in _EVENT_TYPES for notice in batch):
                    instance.recheck.set()
                await guest.acknowledge(batch[-1].position, Deadline.after(STORE_SECONDS))
                await asyncio.sleep(_GATHERING_SECONDS)

    async def collect(self, record: SandboxRecord, guest: Guest, deadline: Deadline) -> None:
        """Until none is left, since work that is under way can end during a commit.

        A commit may outlast the deadline a little. Otherwise a guest could time its answers so that the store
        always got the blame, and its stop would be tried again for ever.
        """
        await self._refusals.flush(record.uid)
        after = record.outbox_position
        while notices := await guest.read_outbox(after, deadline):
            await self._commit(record.uid, notices, deadline)
            after = notices[-1].position

    async def _commit(self, uid: str, notices: Sequence[Notice], deadline: Deadline | None = None) -> None:
        for start in range(0, len(notices), _PER_COMMIT):
            await self._ledger.change(
                uid,
                partial(_journal, self._actors, notices[start : start + _PER_COMMIT]),
                deadline and deadline.renewed(max(deadline.remaining(), PROMPT_COMMIT_SECONDS)),
            )


def _journal(
    actors: ActorStamps, notices: Sequence[Notice], record: SandboxRecord, ctx: ChangeContext
) -> Change | None:
    events, last, gapless = [], record.outbox_position, record.outbox_is_gapless
    for notice in notices:
        if notice.position <= last:
            continue
        is_first_of_instance = notice.position % (1 << GENERATION_SHIFT) == 1
        if gapless and notice.position != last + 1 and not is_first_of_instance:
            events.append(changes.events_lost(record, ctx, EventReason.DROPPED))
        if notice.kind in _EVENT_TYPES and (event := _to_event(actors, notice, record, ctx)):
            events.append(event)
        last, gapless = notice.position, True
    if last == record.outbox_position:
        return None
    return Change(replace(record, outbox_position=last, outbox_is_gapless=True), tuple(events))


def _to_event(
    actors: ActorStamps, notice: Notice, record: SandboxRecord, ctx: ChangeContext
) -> NewEvent | None:
    try:
        subject: dict[str, Any] = parse(_Subject, notice.data).model_dump()
    except LinkLost:
        return None
    event = changes.event(record, ctx, _EVENT_TYPES[notice.kind])
    trace_id, actor = actors.read(record.uid, notice)
    return replace(
        event,
        time=min(ctx.now, max(notice.time, record.create_time)),
        trace_id=trace_id or event.trace_id,
        actor=actor,
        data=EventData(instance_id=notice.instance_id, **subject),
    )
