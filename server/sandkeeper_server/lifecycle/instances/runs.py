"""Makes this server's work match each published record.

An active sandbox that this server owns has exactly one task, for the stage that its state names: starting,
supervising or stopping. Nothing else begins or ends such a task. So a request only has to commit a state, and
recovery only has to reread one. A stage ends with a commit, whose publication cancels it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator

from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.instances.run import Run, Surroundings
from sandkeeper_server.lifecycle.ledger import Ledger, Publication
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.waiting import backoff
from sandkeeper_server.observability.tracing import leave_trace
from sandkeeper_server.store.records import SandboxRecord, State

logger = logging.getLogger(__name__)

Stage = Callable[[Run], Awaitable[None]]
"""It may be cut short, or run again, at any point."""


class Runs:
    def __init__(self, ledger: Ledger, placement: Placement, around: Surroundings) -> None:
        self.stages: dict[State, Stage] = {}
        self._ledger = ledger
        self._placement = placement
        self._around = around
        self._by_uid: dict[str, Run] = {}
        self._by_id: dict[tuple[str, str], Run] = {}
        self._by_token: dict[str, Run] = {}
        self._performing: dict[str, tuple[Stage, asyncio.Task[None]]] = {}
        ledger.listeners.append(self._on_publication)

    def __iter__(self) -> Iterator[Run]:
        return iter(self._by_uid.values())

    def get(self, uid: str) -> Run | None:
        return self._by_uid.get(uid)

    def find(self, tenant: str, sandbox_id: str) -> Run | None:
        return self._by_id.get((tenant, sandbox_id))

    def find_by_port(self, token: str) -> Run | None:
        return self._by_token.get(token)

    async def close(self) -> None:
        """Let go of every instance, and leave it running."""
        guests = [guest for run in self if (guest := run.linked) is not None]
        for run in list(self):
            self._retire(run)
        for guest in guests:
            await guest.wait_closed()

    def _on_publication(self, publication: Publication) -> None:
        record, run = publication.record, self.get(publication.uid)
        provider = self._placement.reachable(record) if record and record.state.active else None
        interrupted = None
        if run is not None and not (provider and record and record.instance_id == run.record.instance_id):
            interrupted, run = self._retire(run), None
        if record is None or provider is None:
            return
        if run is None:
            run = Run(record, provider, self._around, adopted=not publication.new_instance)
            self._by_uid[record.uid] = self._by_id[record.tenant, record.sandbox_id] = run
        self._index_ports(run, record)
        run.update(record)

        stage = self.stages[record.state] if run.mine else None
        if record.uid in self._performing and self._performing[record.uid][0] == stage:
            return
        interrupted = self._interrupt(record.uid) or interrupted
        if stage is not None:
            name = f"{record.state} {record.instance_id}"
            self._performing[record.uid] = (
                stage,
                self._around.tasks.spawn(self._perform(stage, run, interrupted), name),
            )

    def _index_ports(self, run: Run, record: SandboxRecord | None) -> None:
        for token in run.record.ports.values():
            self._by_token.pop(token, None)
        if record is not None:
            self._by_token.update(dict.fromkeys(record.ports.values(), run))

    def _retire(self, run: Run) -> asyncio.Task[None] | None:
        record = run.record
        del self._by_uid[record.uid]
        if self.find(record.tenant, record.sandbox_id) is run:
            del self._by_id[record.tenant, record.sandbox_id]
        self._index_ports(run, None)
        run.retire()
        return self._interrupt(record.uid)

    def _interrupt(self, uid: str) -> asyncio.Task[None] | None:
        if uid not in self._performing:
            return None
        _, task = self._performing.pop(uid)
        task.cancel()
        return task

    async def _perform(self, stage: Stage, run: Run, interrupted: asyncio.Task[None] | None) -> None:
        leave_trace()
        if interrupted is not None:
            await asyncio.wait([interrupted])
        for pause in backoff(0.2, 10):
            run.setback = None
            try:
                await stage(run)
                await self._ledger.refresh(run.record.uid)
            except Exception as error:
                logger.warning(
                    "work on a %s sandbox failed, and will be tried again: %s",
                    run.record.state,
                    error.reason.name if isinstance(error, SandkeeperError) else type(error).__name__,
                    exc_info=not isinstance(error, SandkeeperError),
                    extra={"sandbox_id": run.record.sandbox_id, "uid": run.record.uid},
                )
            # Whatever this was, it may have reached the provider.
            run.adopted = True
            await asyncio.sleep(pause)
