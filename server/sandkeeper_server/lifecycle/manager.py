"""The lifecycle's entry point, and the place where its parts are put together.

A request commits a change through the `Ledger`, which publishes the new record to `_on_publication`. There
`Stages` begins the work that the record's state calls for: starting, supervising or stopping. The request
only waits for the outcome, so its deadline and its cancellation end nothing but that wait.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Self

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.background.reconciler import Reconciler
from sandkeeper_server.lifecycle.background.replicas import Replica, identify_server
from sandkeeper_server.lifecycle.background.timers import Timers
from sandkeeper_server.lifecycle.claims import Claims
from sandkeeper_server.lifecycle.cleanup import Cleaner
from sandkeeper_server.lifecycle.concurrency import Alarm, KeyedLock, backoff
from sandkeeper_server.lifecycle.instances.egress import EgressService
from sandkeeper_server.lifecycle.instances.last_notices import LastNotices
from sandkeeper_server.lifecycle.instances.outbox import Outbox
from sandkeeper_server.lifecycle.instances.refusals import Refusals
from sandkeeper_server.lifecycle.instances.registry import ActiveInstances
from sandkeeper_server.lifecycle.instances.snapshotter import Snapshotter
from sandkeeper_server.lifecycle.instances.stages import Stages
from sandkeeper_server.lifecycle.ledger import TOPIC, Ledger, Publication
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.requests.access import Access
from sandkeeper_server.lifecycle.requests.creation import Creator
from sandkeeper_server.lifecycle.requests.forking import Forker, ForkRequest
from sandkeeper_server.lifecycle.requests.inspection import Inspector
from sandkeeper_server.lifecycle.requests.logs import Logs
from sandkeeper_server.lifecycle.requests.ports import Ports
from sandkeeper_server.lifecycle.requests.removal import Remover
from sandkeeper_server.lifecycle.requests.restoring import Restorer
from sandkeeper_server.lifecycle.requests.snapshots import Snapshots
from sandkeeper_server.lifecycle.requests.updating import Updater
from sandkeeper_server.lifecycle.requests.views import NewSandbox, SandboxUpdate, SandboxView
from sandkeeper_server.lifecycle.requests.volumes import Volumes
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.link.actors import ActorStamps
from sandkeeper_server.providers.contract import SandboxProvider
from sandkeeper_server.store import provider_secret
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.vault import Vault
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)

_LONE_DISCARD_INTERVAL = 3600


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
        egress: EgressService,
        actors: ActorStamps,
    ) -> None:
        self.server_id = server_id
        tasks = self._tasks = OwnedTasks()
        # Held by whatever starts, ends, copies or removes a sandbox's files at its provider.
        file_locks = KeyedLock()
        ledger = self._ledger = Ledger(database, settings, clock, server_id, tasks, self._on_publication)
        placement = self.placement = Placement(database, settings, server_id, providers)
        claims = Claims(settings, clock, server_id, ledger, tasks)
        cleaner = self._cleaner = Cleaner(
            database, settings, clock, server_id, providers, ledger, file_locks, tasks, Alarm(clock)
        )

        refusals = Refusals(ledger, tasks)
        instances = self._instances = ActiveInstances(
            server_id, vault, actors, egress, ledger, refusals, placement, tasks
        )
        outbox = Outbox(ledger, actors, refusals)
        last_notices = LastNotices(ledger, placement, instances, outbox, cleaner, file_locks)
        snapshotter = Snapshotter(database, clock, ledger, cleaner)
        self._stages = Stages(
            database, settings, clock, ledger, claims, outbox, snapshotter, file_locks, tasks
        )

        self._timers = Timers(
            database, clock, server_id, providers, ledger, last_notices, tasks, Alarm(clock)
        )
        self._reconciler = Reconciler(database, server_id, providers, ledger, instances, cleaner)
        self._replica = Replica(
            database, settings, clock, server_id, address, providers, ledger, instances, tasks, Alarm(clock)
        )

        access = self.access = Access(ledger, placement, instances, self._stages, claims)
        self._remover = Remover(database, clock, ledger, placement, instances, last_notices, cleaner, tasks)
        self._creator = Creator(database, vault, ledger, placement, claims, access, self._remover)
        self._updater = Updater(vault, ledger, placement, instances)
        self.inspector = Inspector(database, settings, clock, ledger, placement, instances)
        self.logs = Logs(database, clock, ledger, placement, instances)
        self.ports = Ports(database, ledger, instances, access)
        self.snapshots = Snapshots(
            database,
            settings,
            clock,
            ledger,
            placement,
            instances,
            access,
            snapshotter,
            cleaner,
            file_locks,
            tasks,
            Alarm(clock),
        )
        self.volumes = Volumes(database, settings, clock, ledger, placement, cleaner)
        self._forker = Forker(
            database, settings, server_id, ledger, claims, access, self.snapshots, last_notices, tasks
        )
        self._restorer = Restorer(settings, ledger, access, last_notices, tasks)

    def _on_publication(self, publication: Publication) -> None:
        """Make this server's work match a record that has just been committed or reread."""
        uid, record = publication.uid, publication.record
        self._stages.update(uid, self._instances.update(uid, record), new_instance=publication.new_instance)
        for cleanup in publication.cleanups:
            self._cleaner.begin(cleanup)
        if record is None:
            self.snapshots.cancel_snapshots_of(uid)
        else:
            self._timers.alarm.set(record.due_time)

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
        egress: EgressService,
    ) -> AsyncIterator[Self]:
        """Waits for no provider: recovery goes on in the background."""
        server_id = await identify_server(database, data_dir)
        manager = cls(
            settings,
            database,
            vault,
            providers,
            clock,
            server_id,
            address,
            egress,
            ActorStamps(await provider_secret.read(database, vault)),
        )
        try:
            with database.notifications.listening(TOPIC, manager._replica.on_notification):
                await manager._replica.enter()
                manager._begin_routines(settings, providers, clock, shared=database.shared)
                yield manager
        finally:
            await manager.close()

    async def close(self) -> None:
        """Close every link and stop all work. Sandboxes go on, and the next server finishes the work."""
        if self._ledger.closed:
            return
        self._ledger.close()
        self._stages.close()
        await self._instances.close()
        await self._tasks.close()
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

    async def fork(self, request: ForkRequest, deadline: Deadline, *, max_labels: int) -> list[SandboxView]:
        return [self.inspector.view(copy) for copy in await self._forker.fork(request, max_labels, deadline)]

    async def restore(
        self,
        tenant: str,
        sandbox_id: str,
        snapshot_id: str,
        restore_id: str,
        deadline: Deadline,
        *,
        if_uid: str = "",
    ) -> SandboxView:
        record = await self.access.use(tenant, sandbox_id, deadline, if_uid)
        return self.inspector.view(await self._restorer.restore(record, snapshot_id, restore_id, deadline))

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

    async def destroy(
        self,
        tenant: str,
        sandbox_id: str,
        deadline: Deadline,
        *,
        if_uid: str = "",
        reason: EventReason = EventReason.REQUESTED,
    ) -> bool:
        """Returns whether the provider has yet to confirm the removal."""
        return await self._remover.destroy(tenant, sandbox_id, if_uid, reason, deadline)

    def _begin_routines(
        self, settings: LifecycleSettings, providers: Collection[str], clock: Clock, *, shared: bool
    ) -> None:
        # A server without replicas learns of everything from its own commits, so it seldom needs to poll.
        interval = settings.replica_lease / 3 if shared else settings.reconcile_interval
        self._repeat("sweep", self._replica.sweep, interval, self._replica.alarm)
        self._repeat("timers", self._timers.fire_due, interval, self._timers.alarm)
        self._repeat("cleanups", self._cleaner.take_due, interval, self._cleaner.alarm)
        discard_interval = settings.reconcile_interval if shared else _LONE_DISCARD_INTERVAL
        self._repeat("hidden snapshots", self.snapshots.discard_due, discard_interval, self.snapshots.alarm)
        if shared:
            self._repeat("lease", self._replica.renew_lease, interval, Alarm(clock))
        for name in providers:
            reconcile = partial(self._reconciler.remove_orphans, name)
            self._repeat(f"reconcile {name}", reconcile, settings.reconcile_interval, Alarm(clock))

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
