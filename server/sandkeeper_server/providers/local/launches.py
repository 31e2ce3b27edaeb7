"""Gives a new instance its files and its guest: from the pool where that has one, and otherwise cold."""

import time
from dataclasses import replace
from pathlib import Path

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.observability import metrics
from sandkeeper_server.providers.contract import InstanceInfo, ProviderError, StartRequest
from sandkeeper_server.providers.images.store import ImageStore
from sandkeeper_server.providers.local.bubblewrap import Bubblewrap
from sandkeeper_server.providers.local.disk import DiskGuard
from sandkeeper_server.providers.local.host import Host
from sandkeeper_server.providers.local.image_stores import ImageStores
from sandkeeper_server.providers.local.instances import Instances
from sandkeeper_server.providers.local.limits import Limits
from sandkeeper_server.providers.local.pool import Pool
from sandkeeper_server.providers.local.pooled_guests import Kind, PooledGuest, PooledGuests
from sandkeeper_server.providers.local.settings import LocalSettings
from sandkeeper_server.providers.local.shares import Shares
from sandkeeper_server.providers.local.storage import Origin, RootFiles
from sandkeeper_server.providers.local.threads import Threads
from sandkeeper_server.providers.local.trees import Trees
from sandkeeper_server.spec import Resources, SandboxSpec


class Launches:
    def __init__(
        self,
        settings: LocalSettings,
        host: Host,
        instances: Instances,
        images: ImageStores,
        shares: Shares,
        disk: DiskGuard,
        trees: Trees,
        threads: Threads,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._host = host
        self._storage = host.storage
        self._instances = instances
        self._images = images
        self._shares = shares
        self._disk = disk
        self._trees = trees
        self._threads = threads
        default_limits = Limits.of(Resources(), settings, host.launcher.supervisors)
        self._pooled_guests = PooledGuests(
            host,
            self._images,
            self._instances.packed_python,
            default_limits,
            self._disk.require_room,
            self._threads,
            self._trees,
            self._instances.unmounts,
        )
        self.pool = Pool(
            0 if isinstance(host.launcher, Bubblewrap) else settings.local_pool,
            self._kind_with(default_limits),
            self._pooled_guests,
            clock,
        )

    async def launch(self, request: StartRequest, deadline: Deadline) -> InstanceInfo:
        """The caller holds the sandbox's locks, and has ended any earlier instance."""
        limits = Limits.of(request.spec.resources, self._settings, self._host.launcher.supervisors)
        try:
            info = await (self._wake if request.resume else self._start_afresh)(request, limits, deadline)
            if not request.resume:
                # The start's commit will say that it has these files. The guest boots meanwhile.
                await self._threads.run(self._storage.flush_sandbox, request.instance.sandbox_uid)
        except OSError:
            await self._instances.undo_launch(request.instance.sandbox_uid)
            raise
        if not request.resume and not self.is_copy(request):
            self._disk.began_empty(request.instance)
        return info

    def is_copy(self, request: StartRequest) -> bool:
        """Whether it begins with a full copy of a snapshot, which may leave a draft in its trash."""
        return bool(request.snapshot) and not (request.resume or self._host.overlays)

    async def images_for(self, spec: SandboxSpec) -> ImageStore:
        return await self._images.for_new_sandbox(loses_users=self._shares.take_away_users(spec))

    async def _wake(self, request: StartRequest, limits: Limits, deadline: Deadline) -> InstanceInfo:
        uid = request.instance.sandbox_uid
        await self._instances.unmounts.done(uid)
        until = _on_monotonic_clock(deadline)
        return await self._threads.run(lambda: self._launch(request, self._storage.root(uid), limits, until))

    async def _start_afresh(self, request: StartRequest, limits: Limits, deadline: Deadline) -> InstanceInfo:
        origin = Origin(
            many_ids=self._host.ids.current.many and not self._shares.take_away_users(request.spec)
        )
        if request.spec.image and not request.snapshot:
            image = await (await self.images_for(request.spec)).pull(request.spec.image, deadline)
            origin = replace(origin, image=image.digest)
        until = _on_monotonic_clock(deadline)

        def launch_in_place(pooled: PooledGuest | None) -> InstanceInfo:
            self._begin_files(request, origin, pooled)
            uid = request.instance.sandbox_uid
            root = self._storage.root(uid) if pooled else self._storage.finish_in_place(uid)
            return self._launch(request, root, limits, until, pooled)

        if self.is_copy(request):
            root = await self._copy_snapshot(request, origin)
            return await self._threads.run(self._launch, request, root, limits, until)
        if request.spec.mounts or not self.pool.size:
            return await self._threads.run(launch_in_place, None)
        kind = self._kind_with(limits)
        if origin.image or request.snapshot:
            kind = Kind(
                request.tenant, origin.image, request.snapshot, bool(request.spec.sudo), kind.processes
            )
        with self.pool.offer(kind) as offered:
            info = await self._threads.run(
                lambda: launch_in_place(
                    offered if offered and self._pooled_guests.is_fresh(offered) else None
                )
            )
        metrics.count_pool_request(is_hit=offered is not None and offered.is_handed_over)
        return info

    def _kind_with(self, limits: Limits) -> Kind:
        """Of a sandbox that has only the host's tools."""
        return Kind(processes=None if "pids" in self._host.cgroups.group.directories else limits.processes)

    def _launch(
        self,
        request: StartRequest,
        root: RootFiles,
        limits: Limits,
        until: float,
        pooled: PooledGuest | None = None,
    ) -> InstanceInfo:
        instance, origin, image = request.instance, root.origin, None
        ids = self._shares.ids_for(request.spec, origin)
        if origin.image:
            if self._host.why_no_images:
                raise ProviderError(Reason.SPEC_UNSUPPORTED, f"spec.image: {self._host.why_no_images}")
            image = self._images.of(ids).get(origin.image)
        sharing = self._shares.plan(request, image, until)
        info = self._instances.launch(
            instance, root, image, limits, ids, sharing, sudo=bool(request.spec.sudo), pooled=pooled
        )
        if ids.many and not origin.many_ids:
            self._storage.set_origin(instance.sandbox_uid, replace(origin, many_ids=True))
        return info

    def _begin_files(
        self, request: StartRequest, origin: Origin, pooled: PooledGuest | None = None
    ) -> tuple[Path, ...]:
        """It blocks. Returns the snapshot's layers."""
        uid = request.instance.sandbox_uid
        self._disk.require_room()
        layers = self._storage.begin(uid, request.snapshot, origin, pooled.directory if pooled else None)
        self._images.hold(uid, self._storage.origin(uid))
        return layers

    async def _copy_snapshot(self, request: StartRequest, origin: Origin) -> RootFiles:
        uid = request.instance.sandbox_uid
        layers = await self._threads.run(self._begin_files, request, origin)
        is_layered = (await self._threads.run(self._storage.origin, uid)).is_layered
        copy, _ = await self._disk.copy(layers, uid, over_others=is_layered)
        await self._trees.flush(copy)
        return await self._threads.run(self._storage.finish_with_copy, uid, copy)


def _on_monotonic_clock(deadline: Deadline) -> float:
    """For a thread, which cannot ask the event loop for the time."""
    return time.monotonic() + deadline.remaining()
