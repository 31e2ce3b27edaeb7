"""The provider's calls: what each holds while it runs, and what its failures mean."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import TypeVar
from weakref import WeakValueDictionary

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.link.stream import ByteStream
from sandkeeper_server.providers.contract import (
    Capabilities,
    Instance,
    InstanceInfo,
    KeptFiles,
    ProviderError,
    ProviderSnapshot,
    ProviderVolume,
    SandboxProvider,
    StartRequest,
    Usage,
)
from sandkeeper_server.providers.local.bubblewrap import Bubblewrap
from sandkeeper_server.providers.local.disk import DiskGuard
from sandkeeper_server.providers.local.host import Host
from sandkeeper_server.providers.local.image_stores import ImageStores
from sandkeeper_server.providers.local.instances import Instances
from sandkeeper_server.providers.local.launch import counts_processes_by_namespace
from sandkeeper_server.providers.local.launches import Launches
from sandkeeper_server.providers.local.limits import Limits
from sandkeeper_server.providers.local.settings import LEAST, LocalSettings
from sandkeeper_server.providers.local.shares import Shares
from sandkeeper_server.providers.local.shortages import SHORTAGES
from sandkeeper_server.providers.local.threads import Threads
from sandkeeper_server.providers.local.trees import Trees
from sandkeeper_server.providers.local.volumes import VolumeFiles, VolumeGuard
from sandkeeper_server.providers.volume_gate import VolumeGate
from sandkeeper_server.spec import SandboxSpec
from sandkeeper_server.tasks import OwnedTasks

T = TypeVar("T")

# A snapshot pauses its source, so that it is of one instant, but not so long that the source seems dead.
_LONGEST_PAUSE_SECONDS = 5
_CONTROLLERS = {
    "resources.cpus": "cpu",
    "resources.memory_bytes": "memory",
    "resources.max_processes": "pids",
}
_NO_CGROUP = (
    "this limit needs cgroups, and the server cannot use the {} controller: {}; or leave the limit out"
)


class LocalProvider(SandboxProvider):
    """A sandbox has one lock for its instance and one for its files, so a stop never waits for a snapshot."""

    def __init__(self, settings: LocalSettings, host: Host, clock: Clock) -> None:
        controllers = host.cgroups.group.directories
        self.capabilities = Capabilities(
            images=not host.why_no_images,
            users=host.ids.current.many,
            sudo=host.ids.current.many,
            sudo_by_default=host.ids.current.many,
            cpu_limit="cpu" in controllers,
            memory_limit="memory" in controllers,
            process_limit="pids" in controllers or counts_processes_by_namespace(),
            disk_limit=True,
            copy_on_write_forks=host.overlays,
            replaces_files=True,
            volumes=True,
            host_mounts=not isinstance(host.launcher, Bubblewrap) or host.launcher.mounts_descriptors(),
            least=LEAST,
        )
        self._settings = settings
        self.host = host
        self._storage = host.storage
        self._threads = Threads()
        self._tasks = OwnedTasks()
        self._trees = Trees(host.tree_commands, self._threads)
        self._instances = Instances(host, self._threads)
        self._volumes = VolumeFiles(host.storage, host.deployment, host.ids.one)
        self._volume_guard = VolumeGuard(self._volumes, self._instances, self._trees, self._threads)
        self._volume_gate = VolumeGate(self._volume_guard.measure, self._tasks)
        self._shares = Shares(settings, host, self._volumes)
        self._disk = DiskGuard(
            self._instances,
            host.storage,
            self._trees,
            self._threads,
            settings.local_disk_reserve,
            clock,
            self._volume_guard,
        )
        self._images = ImageStores(settings, host, self._threads, clock)
        self._launches = Launches(
            settings,
            host,
            self._instances,
            self._images,
            self._shares,
            self._disk,
            self._trees,
            self._threads,
            clock,
        )
        self._pool = self._launches.pool
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._is_tended = False

    def check(self, spec: SandboxSpec) -> None:
        super().check(spec)
        self._shares.check(spec)

    async def check_host_paths(self, spec: SandboxSpec, tenant: str, deadline: Deadline) -> None:
        await self._perform(
            deadline, "create", lambda: self._threads.run(self._shares.check_host_paths, spec, tenant)
        )

    def has_users(self, spec: SandboxSpec) -> bool:
        return self.capabilities.users and not self._shares.take_away_users(spec)

    def why_unsupported(self, field: str) -> str | None:
        if field == "mounts.host_path":
            return "this server runs sandboxes under a bubblewrap that lacks --bind-fd; install 0.10 or later"
        if field in _CONTROLLERS:
            return _NO_CGROUP.format(_CONTROLLERS[field], self.host.cgroups.why_missing)
        one_id = f"local sandboxes have only one user here, because {self.host.ids.why_one}"
        return {"image": self.host.why_no_images, "user": one_id, "sudo": one_id}.get(field)

    def memory_limit(self, spec: SandboxSpec) -> int:
        return Limits.of(spec.resources, self._settings).memory_bytes

    async def prepare(self, spec: SandboxSpec, deadline: Deadline, report: Callable[[str], None]) -> None:
        if spec.image:
            await (await self._launches.images_for(spec)).pull(spec.image, deadline, report)

    async def image_id(self, spec: SandboxSpec, deadline: Deadline, report: Callable[[str], None]) -> str:
        return (await self._images.usual.pull(spec.image, deadline, report)).digest

    async def start(self, request: StartRequest, deadline: Deadline) -> InstanceInfo:
        uid = request.instance.sandbox_uid
        with self._pool.standing_back():
            try:
                return await self._perform(
                    deadline, "create", lambda: self._start(request, deadline), files=uid, instance=uid
                )
            except ProviderError as error:
                if error.reason in SHORTAGES.values():
                    self._pool.give_way()
                raise

    async def _start(self, request: StartRequest, deadline: Deadline) -> InstanceInfo:
        instance, uid = request.instance, request.instance.sandbox_uid
        has_files, is_repeat = await self._threads.run(
            lambda: (self._storage.sandbox(uid).exists(), self._instances.is_latest(instance))
        )
        if is_repeat:
            return await self._instances.describe(instance)
        self._volume_guard.admit_writer(await self._volume_gate.admit(request))
        await self._instances.end(uid)
        if has_files and not request.resume:
            # A restore should not take longer for all that it throws away.
            await self._threads.run(self._discard, self._storage.discard_sandbox, uid)
            self._empty_trash_later(uid)
        try:
            return await self._launches.launch(request, deadline)
        finally:
            if self._launches.is_copy(request):
                self._empty_trash_later(uid)

    def _discard(self, discard: Callable[[str], None], uid: str) -> None:
        discard(uid)
        self._images.release(uid)

    async def connect(self, instance: Instance, deadline: Deadline) -> ByteStream:
        async with deadline.phase("connect"):
            try:
                return await self._instances.connect(instance)
            except OSError as error:
                raise ProviderError(
                    Reason.PROVIDER_UNAVAILABLE, f"cannot reach the guest: {error}"
                ) from error

    async def get_info(self, instance: Instance, deadline: Deadline) -> InstanceInfo:
        return await self._perform(deadline, "health", lambda: self._instances.describe(instance))

    async def stop(self, instance: Instance, deadline: Deadline) -> None:
        async def stop() -> None:
            if self._instances.record_of(instance):
                await self._instances.end(instance.sandbox_uid)

        await self._perform(deadline, "terminate", stop, instance=instance.sandbox_uid)

    async def destroy(self, sandbox_uid: str, deadline: Deadline) -> None:
        async def destroy() -> None:
            await self._instances.end(sandbox_uid)
            await self._remove_files(sandbox_uid)

        await self._perform(deadline, "terminate", destroy, files=sandbox_uid, instance=sandbox_uid)

    async def _remove_files(self, uid: str) -> None:
        await self._threads.run(self._discard, self._storage.discard_sandbox, uid)
        await self._trees.remove(self._storage.trash(uid))

    async def list(self, deadline: Deadline) -> Sequence[InstanceInfo]:
        return await self._perform(deadline, "health", lambda: self._threads.run(self._instances.running))

    async def snapshot(self, instance: Instance, snapshot_uid: str, deadline: Deadline) -> ProviderSnapshot:
        async def snapshot() -> int:
            async with self._lock(f"files/{snapshot_uid}"):
                try:
                    is_repeat = await self._threads.run(self._storage.has_snapshot, snapshot_uid)
                    size = 0 if is_repeat else await self._snapshot(instance.sandbox_uid, snapshot_uid)
                    # A power cut before this may tear it, but then nobody has recorded it, and it is deleted.
                    await self._trees.flush(self._storage.directory)
                    return size
                finally:
                    self._empty_trash_later(snapshot_uid)

        size = await self._perform(deadline, "snapshot", snapshot, files=instance.sandbox_uid)
        return ProviderSnapshot(snapshot_uid, size_bytes=size)

    async def _snapshot(self, uid: str, snapshot_uid: str) -> int:
        root = await self._threads.run(self._storage.root, uid)
        is_layered = root.origin.is_layered
        async with self._instances.paused(uid, _LONGEST_PAUSE_SECONDS):
            copy, size = await self._disk.copy(
                [root.top], snapshot_uid, over_others=is_layered or bool(root.layers)
            )
        over = root.layers[0] if root.layers else None
        if len(root.layers) >= self._storage.max_layers:
            copy, size = await self._disk.copy([copy, *root.layers], snapshot_uid, over_others=is_layered)
            over = None
        await self._threads.run(self._images.hold, snapshot_uid, root.origin)
        await self._threads.run(self._storage.add_snapshot, snapshot_uid, copy, over, root.origin)
        return size

    async def delete_snapshot(self, snapshot_uid: str, reference: str | None, deadline: Deadline) -> None:
        async def delete() -> None:
            await self._threads.run(self._discard, self._storage.discard_snapshot, snapshot_uid)
            await self._pool.forget_snapshot(snapshot_uid)
            await self._trees.remove(self._storage.trash(snapshot_uid))

        await self._perform(deadline, "snapshot", delete, files=snapshot_uid)

    async def create_volume(self, volume: ProviderVolume, tenant: str, deadline: Deadline) -> None:
        async def create() -> None:
            await self._threads.run(self._disk.require_room)
            if await self._threads.run(self._volumes.create, volume.uid):
                self._volume_guard.began_empty(volume.uid)

        await self._perform(deadline, "create", create, files=volume.uid)

    async def delete_volume(self, volume_uid: str, deadline: Deadline) -> None:
        async def delete() -> None:
            if self._volume_guard.has_writers(volume_uid):
                raise ProviderError(
                    Reason.PROVIDER_UNAVAILABLE, "a destroyed sandbox can still write the volume"
                )
            self._volume_guard.forget(volume_uid)
            self._volume_gate.forget(volume_uid)
            await self._threads.run(self._volumes.discard, volume_uid)
            await self._trees.remove(self._storage.trash(volume_uid))

        await self._perform(deadline, "terminate", delete, files=volume_uid)

    async def list_kept_files(self, deadline: Deadline) -> KeptFiles:
        uids = await self._perform(deadline, "health", lambda: self._threads.run(self._volumes.uids))
        return KeptFiles(volume_uids=uids)

    async def usage(self, instance: Instance, deadline: Deadline) -> Usage:
        def of_processes() -> Usage:
            record = self._instances.record_of(instance)
            if not (record and record.guest and record.guest.is_running()):
                return Usage()
            seen = record.guest.namespace_usage()
            return Usage(
                cpu_seconds=record.cgroup.cpu_seconds() or seen.cpu_seconds,
                memory_bytes=record.cgroup.memory_bytes() or seen.memory_bytes,
                processes=seen.processes,
            )

        async def usage() -> Usage:
            [disk_bytes] = await self._disk.measure([instance.sandbox_uid])
            return replace(await self._threads.run(of_processes), disk_bytes=disk_bytes)

        return await self._perform(deadline, "health", usage)

    async def boot_output(self, instance: Instance, deadline: Deadline) -> bytes:
        return await self._perform(
            deadline, "health", lambda: self._threads.run(self._instances.boot_output, instance)
        )

    async def close(self) -> None:
        await self._tasks.close()
        await self._pool.close()
        await self._trees.close()
        await self._images.close()
        await self._threads.run(self.host.launcher.close)
        self._instances.unmounts.close()
        await self._threads.run(self.host.cgroups.close)
        self._threads.close()

    async def _perform(
        self,
        deadline: Deadline,
        phase: str,
        work: Callable[[], Awaitable[T]],
        *,
        files: str | None = None,
        instance: str | None = None,
    ) -> T:
        """The caller leaves at its deadline. The work is cancelled then, and unlocks once it has unwound."""

        async def locked() -> T:
            async with AsyncExitStack() as locks:
                for kind, name in (("files", files), ("instance", instance)):
                    if name:
                        await locks.enter_async_context(self._lock(f"{kind}/{name}"))
                try:
                    return await work()
                except OSError as error:
                    reason = SHORTAGES.get(error.errno or 0, Reason.PROVIDER_FAILED)
                    problem = f"the host refused a step of '{phase}': {error.strerror or error}"
                    raise ProviderError(reason, problem) from error

        self._tend()
        async with deadline.phase(phase):
            task = self._tasks.spawn(locked(), f"local {phase}")
            try:
                return await asyncio.shield(task)
            finally:
                task.cancel()

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _tend(self) -> None:
        """Begin the background work. The provider is opened in a thread, where it cannot."""
        if not self._is_tended:
            self._is_tended = True
            self._tasks.spawn(self._disk.run(), "local disk guard")
            self._tasks.spawn(self._sweep(), "local sweep")
            self._images.keep_tidy()
            self._pool.begin()

    async def _sweep(self) -> None:
        for name in await self._threads.run(self._storage.sweep):
            self._empty_trash_later(name)

    def _empty_trash_later(self, name: str) -> None:
        async def empty() -> None:
            async with self._lock(f"files/{name}"):
                with suppress(OSError):  # The next server's sweep tries again.
                    await self._trees.remove(self._storage.trash(name))

        self._tasks.spawn(empty(), "local trash")
