"""The control plane's front door, and the place where its parts are put together.

A request commits a change through the `Ledger`. `Runs` sees the published record and runs the stage that its
state names: starting, supervising or stopping. The request only waits for the outcome, so its deadline and
its cancellation end nothing but the waiting.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.background.cleanup import Cleaner
from sandkeeper_server.lifecycle.background.reconciler import Reconciler
from sandkeeper_server.lifecycle.background.replicas import Replica, identify_server
from sandkeeper_server.lifecycle.background.timers import Timers
from sandkeeper_server.lifecycle.instances.outbox import Outbox
from sandkeeper_server.lifecycle.instances.run import Attendant, Surroundings
from sandkeeper_server.lifecycle.instances.runs import Runs
from sandkeeper_server.lifecycle.instances.saving import Saver
from sandkeeper_server.lifecycle.instances.starting import Starter
from sandkeeper_server.lifecycle.instances.stopping import Stopper
from sandkeeper_server.lifecycle.instances.supervision import supervise
from sandkeeper_server.lifecycle.ledger import TOPIC, Ledger
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.requests.access import Access
from sandkeeper_server.lifecycle.requests.claims import Claims
from sandkeeper_server.lifecycle.requests.creation import Creator
from sandkeeper_server.lifecycle.requests.inspection import Inspector
from sandkeeper_server.lifecycle.requests.logs import Logs
from sandkeeper_server.lifecycle.requests.ports import Ports
from sandkeeper_server.lifecycle.requests.removal import Remover
from sandkeeper_server.lifecycle.requests.snapshots import Snapshots
from sandkeeper_server.lifecycle.requests.updating import Updater
from sandkeeper_server.lifecycle.requests.views import NewSandbox, SandboxUpdate, SandboxView
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.lifecycle.waiting import Alarm, KeyedLock, backoff
from sandkeeper_server.providers.contract import SandboxProvider
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.records import State
from sandkeeper_server.store.vault import Vault
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)


class LifecycleManager:
    def __init__(
        self,
        settings: LifecycleSettings,
        database: Database,
        vault: Vault,
        providers: Mapping[str, SandboxProvider],
        clock: Clock,
        server_id: str,
        address: str,
        serve_egress: Attendant,
    ) -> None:
        tasks = self._tasks = OwnedTasks()
        # Held by whatever starts, ends, copies or removes a sandbox's files at its provider.
        files = KeyedLock()
        ledger = self._ledger = Ledger(database, settings, clock, server_id, tasks)
        placement = self._placement = Placement(ledger, providers)
        runs = self._runs = Runs(ledger, placement, Surroundings(ledger, vault, tasks, [serve_egress]))
        claims = Claims(ledger, tasks)
        outbox = Outbox(ledger, runs)
        cleaner = self._cleaner = Cleaner(ledger, placement, files, tasks)
        saver = Saver(ledger, cleaner)
        supervising = partial(supervise, ledger, outbox, files)
        runs.stages = {
            State.STARTING: Starter(ledger, claims, files).start,
            State.RUNNING: supervising,
            State.UNHEALTHY: supervising,
            State.STOPPING: Stopper(ledger, outbox, saver, files).stop,
        }
        self._timers = Timers(ledger, placement, outbox, tasks)
        self._reconciler = Reconciler(ledger, placement, runs, cleaner)
        self._replica = Replica(ledger, placement, runs, tasks, address)
        access = self.access = Access(ledger, placement, runs, claims)
        self._remover = Remover(ledger, placement, outbox, cleaner, tasks)
        self._creator = Creator(ledger, placement, claims, access, self._remover, vault)
        self._updater = Updater(ledger, placement, runs, vault)
        self.inspector = Inspector(ledger, placement, runs)

        self.logs = Logs(ledger, placement, runs)
        self.ports = Ports(ledger, runs, access)
        self.snapshots = Snapshots(ledger, placement, access, saver, cleaner, files, tasks)

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        *,
        settings: LifecycleSettings,
        database: Database,
        vault: Vault,
        providers: Mapping[str, SandboxProvider],
        clock: Clock,
        data_dir: Path,
        address: str,
        serve_egress: Attendant,
    ) -> AsyncIterator[Self]:
        """Waits for no provider: recovery goes on in the background."""
        server_id = await identify_server(database, data_dir)
        manager = cls(settings, database, vault, providers, clock, server_id, address, serve_egress)
        try:
            with database.notifications.listening(TOPIC, manager._replica.on_notification):
                await manager._replica.enter()
                manager._begin_routines()
                yield manager
        finally:
            await manager.close()

    async def close(self) -> None:
        """Close every link and stop all work. Sandboxes go on, and the next server finishes the work."""
        if self._ledger.closed:
            return
        self._ledger.close()
        await self._runs.close()
        await self._tasks.close()
        if self._ledger.database.shared:
            with suppress(SandkeeperError):
                await self._replica.leave()

    async def create(
        self, tenant: str, new: NewSandbox, deadline: Deadline, *, no_wait: bool = False
    ) -> SandboxView:
        """A waiting call that is cancelled or runs out of time, and is not repeated, leaves nothing."""
        return self.inspector.view(await self._creator.create(tenant, new, deadline, wait=not no_wait))

    @asynccontextmanager
    async def throwaway(self, tenant: str, new: NewSandbox, deadline: Deadline) -> AsyncIterator[SandboxView]:
        """A sandbox for the block, removed afterwards in the background. `deadline` must cover the block."""
        async with self._creator.throwaway(tenant, new, deadline) as record:
            yield self.inspector.view(record)

    async def update(
        self, tenant: str, sandbox_id: str, update: SandboxUpdate, deadline: Deadline, *, if_uid: str = ""
    ) -> SandboxView:
        record = await self.access.use(tenant, sandbox_id, deadline, if_uid)
        return self.inspector.view(await self._updater.update(record, update, deadline))

    async def start(
        self,
        tenant: str,
        sandbox_id: str,
        deadline: Deadline,
        *,
        no_wait: bool = False,
        allow_rollback: bool = False,
        wake: bool = False,
    ) -> SandboxView:
        record = await self.access.use(tenant, sandbox_id, deadline)
        return self.inspector.view(
            await self.access.start(
                record, deadline, no_wait=no_wait, allow_rollback=allow_rollback, wake=wake
            )
        )

    async def stop(
        self,
        tenant: str,
        sandbox_id: str,
        deadline: Deadline,
        *,
        grace: float | None = None,
        if_uid: str = "",
    ) -> SandboxView:
        record = await self.access.use(tenant, sandbox_id, deadline, if_uid)
        return self.inspector.view(await self.access.stop(record, grace, deadline))

    async def destroy(self, tenant: str, sandbox_id: str, deadline: Deadline, *, if_uid: str = "") -> bool:
        """Returns whether the provider has yet to confirm the removal."""
        return await self._remover.destroy(tenant, sandbox_id, if_uid, deadline)

    def _begin_routines(self) -> None:
        ledger, settings = self._ledger, self._ledger.settings
        # Alone, a server learns of everything from its own commits, and looks again only to be safe.
        interval = settings.replica_lease / 3 if ledger.database.shared else settings.reconcile_interval
        self._repeat("sweep", self._replica.sweep, interval, self._replica.alarm)
        self._repeat("timers", self._timers.fire_due, interval, self._timers.alarm)
        self._repeat("cleanups", self._cleaner.take_due, interval, self._cleaner.alarm)
        if ledger.database.shared:
            self._repeat("lease", self._replica.renew_lease, interval, Alarm(ledger.clock))
        for name in self._placement.providers:
            reconcile = partial(self._reconciler.remove_orphans, name)
            self._repeat(f"reconcile {name}", reconcile, settings.reconcile_interval, Alarm(ledger.clock))

    def _repeat(
        self, name: str, routine: Callable[[], Awaitable[None]], interval: float, alarm: Alarm
    ) -> None:
        async def repeat() -> None:
            pauses = backoff(1, interval)
            while True:
                try:
                    await routine()
                except Exception as error:
                    logger.warning("%s: %s", name, error, exc_info=not isinstance(error, SandkeeperError))
                    await asyncio.sleep(next(pauses))
                else:
                    pauses = backoff(1, interval)
                    await alarm.wait(interval)

        self._tasks.spawn(repeat(), name)
