"""Runs one task for each instance that this server owns: it starts, supervises or stops the instance.

That task is a stage, and the record's state alone says which. Nothing else begins or ends one, so a request
only has to commit a state, and recovery only has to reread it. A stage ends by committing the next state,
whose publication cancels it. It may be cancelled, or run again from its beginning, at any point.
"""

import asyncio
import logging
from dataclasses import dataclass, field

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.claims import Claims
from sandkeeper_server.lifecycle.concurrency import KeyedLock, backoff
from sandkeeper_server.lifecycle.instances.active import ActiveInstance, Progress
from sandkeeper_server.lifecycle.instances.launch import Launch
from sandkeeper_server.lifecycle.instances.outbox import Outbox
from sandkeeper_server.lifecycle.instances.snapshotter import Snapshotter
from sandkeeper_server.lifecycle.instances.starting import Starter
from sandkeeper_server.lifecycle.instances.stopping import Stopper
from sandkeeper_server.lifecycle.instances.supervision import Supervisor
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.observability.tracing import leave_trace
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.records import State
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stage:
    instance: ActiveInstance
    state: State
    progress: Progress
    task: asyncio.Task[None]


@dataclass
class Stages:
    _database: Database
    _settings: LifecycleSettings
    _clock: Clock
    _ledger: Ledger
    _claims: Claims
    _outbox: Outbox
    _snapshotter: Snapshotter
    _file_locks: KeyedLock
    _tasks: OwnedTasks
    _by_uid: dict[str, _Stage] = field(default_factory=dict)

    def update(self, uid: str, instance: ActiveInstance | None, *, new_instance: bool) -> None:
        """Cancel the sandbox's stage and begin another, if its record calls for that."""
        state = None
        if instance is not None and instance.owned_here:
            state = State.RUNNING if instance.record.state.up else instance.record.state
        if (previous := self._by_uid.get(uid)) is not None:
            if previous.instance is instance and previous.state is state:
                return
            self._by_uid.pop(uid).task.cancel()
        if instance is not None and state is not None:
            progress = Progress(Deadline.after(0))
            work = self._repeat(
                instance, progress, previous.task if previous else None, resumed=not new_instance
            )
            task = self._tasks.spawn(work, f"{state} {instance.name.instance_id}")
            self._by_uid[uid] = _Stage(instance, state, progress, task)

    def progress(self, uid: str) -> Progress | None:
        """Of the start or stop that is under way at this server, if there is one."""
        stage = self._by_uid.get(uid)
        return None if stage is None or stage.state.up else stage.progress

    def close(self) -> None:
        while self._by_uid:
            self._by_uid.popitem()[1].task.cancel()

    async def _run(self, instance: ActiveInstance, progress: Progress, resumed: bool) -> None:
        settings, clock, locks = self._settings, self._clock, self._file_locks
        if instance.record.state is State.STARTING:
            launch = Launch(self._database, settings, clock, instance, progress)
            await Starter(settings, clock, self._claims, locks, instance, progress, launch, resumed).start()
        elif instance.record.state is State.STOPPING:
            await Stopper(
                settings, clock, self._ledger, self._outbox, self._snapshotter, locks, instance, progress
            ).stop()
        else:
            shared = self._database.shared
            await Supervisor(settings, clock, self._ledger, self._outbox, locks, instance, shared).supervise()

    async def _repeat(
        self, instance: ActiveInstance, progress: Progress, previous: asyncio.Task[None] | None, resumed: bool
    ) -> None:
        leave_trace()
        if previous is not None:
            await asyncio.wait([previous])
        for pause in backoff(0.2, 10):
            progress.last_error = None
            try:
                await self._run(instance, progress, resumed)
                await self._ledger.refresh(instance.record.uid)
            except Exception as error:
                logger.warning(
                    "work on a %s sandbox failed, and will be tried again: %s",
                    instance.record.state,
                    error.reason.name if isinstance(error, SandkeeperError) else type(error).__name__,
                    exc_info=not isinstance(error, SandkeeperError),
                    extra={"sandbox_id": instance.record.sandbox_id, "uid": instance.record.uid},
                )
            resumed = True
            await asyncio.sleep(pause)
