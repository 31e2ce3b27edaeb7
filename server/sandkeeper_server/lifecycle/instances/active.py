"""An instance that is starting, up or stopping, as this server sees it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

from sandkeeper_guest.protocol.supervision import GuestStatus
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.instances.guest_link import GuestLink
from sandkeeper_server.lifecycle.ledger import Decide, Ledger
from sandkeeper_server.providers.contract import Instance, SandboxProvider
from sandkeeper_server.store.records import SandboxRecord, State


class ActiveInstance:
    """Others only read its fields. `update` writes the record, and `observe` writes the two times."""

    def __init__(
        self,
        record: SandboxRecord,
        provider: SandboxProvider,
        link: GuestLink,
        ledger: Ledger,
        server_id: str,
    ) -> None:
        self.name: Final = Instance(record.uid, record.instance_id)
        self.provider: Final = provider
        self.link: Final = link
        self.recheck: Final = asyncio.Event()
        """Anyone may set it, to have the stage look at the record and the guest now. The stage clears it."""
        self.record = record
        self.last_activity_time = record.last_activity_time
        self.last_health_check_time = record.last_health_check_time
        self.removals = 0
        """How many destroys are collecting its last notices. Its guest stays drained meanwhile."""
        self._ledger = ledger
        self._server_id = server_id

    @property
    def owned_here(self) -> bool:
        return self.record.owner == self._server_id

    def is_current(self, record: SandboxRecord, *states: State) -> bool:
        """Whether the record still has this instance, this server as its owner, and one of these states."""
        same = record.instance_id == self.name.instance_id and record.owner == self._server_id
        return same and record.state in states

    async def commit(self, decide: Decide, *states: State) -> None:
        """Change the record, if it `is_current`. A change of state cancels the calling stage in this call."""
        await self._ledger.change(
            self.record.uid,
            lambda record, ctx: decide(record, ctx) if self.is_current(record, *states) else None,
        )

    @contextmanager
    def draining_for_removal(self) -> Iterator[None]:
        self.removals += 1
        try:
            yield
        finally:
            self.removals -= 1
            self.recheck.set()

    def update(self, record: SandboxRecord) -> None:
        if _what_stages_act_on(record) != _what_stages_act_on(self.record):
            self.recheck.set()
        self.record = record
        self.link.configure_from(record if self.owned_here else None)

    def observe(self, status: GuestStatus, now: float) -> None:
        self.last_activity_time = max(self.record.create_time, now - status.idle_seconds)
        self.last_health_check_time = min(now, status.health.time) if self.record.spec.health_check else now


def _what_stages_act_on(record: SandboxRecord) -> tuple[object, ...]:
    return record.state, record.spec, record.sealed_secrets, record.stop


@dataclass
class Progress:
    """How far a start or a stop has come. Its stage writes it, and callers that run out of time read it."""

    deadline: Deadline
    """That of the current step, which knows its phase."""
    last_error: SandkeeperError | None = None
    """The transient error that the step is trying to get past."""

    def begin_step(self, seconds: float) -> Deadline:
        self.deadline = Deadline.after(seconds)
        return self.deadline
