"""One container for each sandbox: its writable layer is the sandbox's files, and each run is an instance."""

import asyncio
import contextvars
import json
import platform
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from aiodocker import DockerError

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.link.stream import ByteStream
from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.providers.contract import (
    Capabilities,
    Instance,
    InstanceInfo,
    KeptFiles,
    ProviderContext,
    ProviderError,
    ProviderSnapshot,
    ProviderVolume,
    SandboxProvider,
    StartRequest,
    Usage,
)
from sandkeeper_server.providers.docker import containers, relay, sockets
from sandkeeper_server.providers.docker.disk_guard import DiskGuard
from sandkeeper_server.providers.docker.engine import (
    CONFLICT,
    FAILED,
    NOT_FOUND,
    Engine,
    classified,
    tolerating,
)
from sandkeeper_server.providers.docker.guest_volume import GuestVolume
from sandkeeper_server.providers.docker.images import Images
from sandkeeper_server.providers.docker.names import (
    DEFAULTS_LABEL,
    DEPLOYMENT_LABEL,
    DISK_LABEL,
    LINK_LABEL,
    SANDBOX_LABEL,
    WRITES_LABEL,
    Names,
)
from sandkeeper_server.providers.docker.settings import DockerSettings
from sandkeeper_server.providers.docker.snapshots import Snapshots
from sandkeeper_server.providers.docker.volumes import Volumes
from sandkeeper_server.providers.images import references
from sandkeeper_server.providers.runtime import packed
from sandkeeper_server.providers.volume_gate import VolumeGate
from sandkeeper_server.spec import SandboxSpec
from sandkeeper_server.tasks import OwnedTasks

T = TypeVar("T")

# How long a change may go on after its caller has left.
_OVERTIME = 600.0
_BOOT_LINES = 100


class DockerProvider(SandboxProvider):
    capabilities = Capabilities(
        images=True,
        users=True,
        sudo=True,
        cpu_limit=True,
        memory_limit=True,
        process_limit=True,
        disk_limit=True,
        copy_on_write_forks=True,
        replaces_files=True,
        volumes=True,
    )

    def __init__(self, host: str, settings: DockerSettings, context: ProviderContext) -> None:
        self._settings = settings
        self._names = Names(context.deployment, server=f"{platform.node()}:{context.directory}")
        self._engine = Engine(host)
        self._tasks = OwnedTasks()
        self._images = Images(self._engine, self._names, self._tasks)
        self._snapshots = Snapshots(self._engine, self._names)
        self._volumes = Volumes(self._engine, self._names)
        self._guest_volume = GuestVolume(self._engine, self._names, self._images)
        self._sockets = sockets.GuestSockets(context.directory / "sockets")
        self._disk = DiskGuard(self._engine, self._names, context.clock, settings.docker_disk_interval)
        self._volume_gate = VolumeGate(self._disk.measure_volume, self._tasks)
        self._guarding: asyncio.Task[None] | None = None
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def check(self, spec: SandboxSpec) -> None:
        super().check(spec)
        references.check(spec.image)

    def memory_limit(self, spec: SandboxSpec) -> int:
        return spec.resources.memory_bytes or int(self._settings.docker_default_memory)

    async def prepare(self, spec: SandboxSpec, deadline: Deadline, report: Callable[[str], None]) -> None:
        await self._images.get(spec.image or self._settings.docker_default_image, deadline, report)

    async def image_id(self, spec: SandboxSpec, deadline: Deadline, report: Callable[[str], None]) -> str:
        return (await self._images.get(spec.image, deadline, report)).id

    async def start(self, request: StartRequest, deadline: Deadline) -> InstanceInfo:
        self._guard_disks()
        uid = request.instance.sandbox_uid
        return await self._change(uid, "create", deadline, lambda: self._start(request, deadline))

    async def connect(self, instance: Instance, deadline: Deadline) -> ByteStream:
        async with _calling("connect", deadline):
            with tolerating(NOT_FOUND, CONFLICT):
                if not self._sockets.has(instance.sandbox_uid):
                    return await relay.RelayStream.open(self._engine, self._names.container(instance))
                try:
                    return await self._sockets.connect(instance)
                except OSError:
                    pass
        raise ProviderError(Reason.PROVIDER_UNAVAILABLE, "the sandbox's container does not answer")

    async def get_info(self, instance: Instance, deadline: Deadline) -> InstanceInfo:
        async with _calling("health", deadline):
            return await self._info(instance)

    async def stop(self, instance: Instance, deadline: Deadline) -> None:
        await self._change(instance.sandbox_uid, "terminate", deadline, lambda: self._kill(instance))

    async def destroy(self, sandbox_uid: str, deadline: Deadline) -> None:
        await self._change(sandbox_uid, "terminate", deadline, lambda: self._destroy(sandbox_uid))

    async def list(self, deadline: Deadline) -> Sequence[InstanceInfo]:
        async with _calling("health", deadline):
            running = await self._list()
        if running:
            self._guard_disks()
        return [InstanceInfo(instance, running=True) for instance in running]

    async def snapshot(self, instance: Instance, snapshot_uid: str, deadline: Deadline) -> ProviderSnapshot:
        async def commit() -> ProviderSnapshot:
            holder = await self._holder_of_files(instance.sandbox_uid)
            reference = await self._snapshots.commit(self._names.container(holder), snapshot_uid)
            return ProviderSnapshot(reference, size_bytes=await self._snapshots.size(reference))

        return await self._change(instance.sandbox_uid, "snapshot", deadline, commit)

    async def delete_snapshot(self, snapshot_uid: str, reference: str | None, deadline: Deadline) -> None:
        async with _calling("snapshot", deadline):
            await self._snapshots.delete(snapshot_uid)

    async def create_volume(self, volume: ProviderVolume, tenant: str, deadline: Deadline) -> None:
        async def create() -> None:
            await self._volumes.create(volume, (await self._images.get(references.SCRATCH, deadline)).id)
            self._disk.volume_began_empty(self._names.volume(volume.uid))

        await self._change(volume.uid, "create", deadline, create)

    async def delete_volume(self, volume_uid: str, deadline: Deadline) -> None:
        await self._change(volume_uid, "terminate", deadline, lambda: self._volumes.delete(volume_uid))
        self._disk.forget_volume(self._names.volume(volume_uid))
        self._volume_gate.forget(volume_uid)

    async def list_kept_files(self, deadline: Deadline) -> KeptFiles:
        async with _calling("health", deadline):
            return KeptFiles(
                volume_uids=await self._volumes.uids(),
                snapshots=await self._snapshots.references(),
                sandbox_uids={each.sandbox_uid for each in await self._list(status=["created", "exited"])},
            )

    async def usage(self, instance: Instance, deadline: Deadline) -> Usage:
        async with _calling("health", deadline):
            for holder in await self._find(instance.sandbox_uid):
                name = self._names.container(holder)
                if found := await self._engine.inspect(name, size=True):
                    running = holder == instance and found["State"]["Running"]
                    return _usage(await self._engine.stats(name) if running else {}, found.get("SizeRw") or 0)
        return Usage()

    async def boot_output(self, instance: Instance, deadline: Deadline) -> bytes:
        name, lines = self._names.container(instance), []
        async with _calling("health", deadline):
            with tolerating(NOT_FOUND, CONFLICT):
                lines = await self._engine.container(name).log(stdout=True, stderr=True, tail=_BOOT_LINES)
        return "".join([*lines, self._disk.verdict(name)]).encode()

    async def close(self) -> None:
        await self._tasks.close()
        await self._engine.close()

    def _guard_disks(self) -> None:
        if self._guarding is None:
            context = contextvars.Context()
            self._guarding = context.run(self._tasks.spawn, self._disk.run(), "Docker disk guard")

    async def _change(
        self, sandbox_uid: str, phase: str, deadline: Deadline, work: Callable[[], Awaitable[T]]
    ) -> T:
        """Run one change to a sandbox at a time, and finish it even if the caller leaves.

        The engine finishes a request whose client has disconnected. If we stopped waiting, a destroy could
        overtake a slow create, and the container would appear afterwards with no owner.
        """
        turn = self._turns.setdefault(sandbox_uid, asyncio.Lock())

        async def finish() -> T:
            async with _calling(phase, Deadline.after(deadline.remaining() + _OVERTIME), traced=False):
                return await work()

        async with deadline.phase(phase):
            await turn.acquire()
            task = self._tasks.spawn(finish(), f"Docker {phase} of {sandbox_uid}")
            task.add_done_callback(lambda _: turn.release())
            return await asyncio.shield(task)

    async def _start(self, request: StartRequest, deadline: Deadline) -> InstanceInfo:
        instance = request.instance
        name = self._names.container(instance)
        existing = await self._find(instance.sandbox_uid)
        if instance not in existing:
            self._disk.admit_writer(await self._volume_gate.admit(request))
        if instance in existing:
            found = await self._engine.inspect(name)
            if found is None or found["State"]["Status"] != "created":
                return await self._info(instance)
            await self._guest_volume.upgrade(name, deadline)
        elif request.resume:
            previous = await self._holder_of_files(instance.sandbox_uid)
            await self._kill(previous)
            await self._guest_volume.upgrade(self._names.container(previous), deadline)
            await self._engine.container(self._names.container(previous)).rename(name)
        else:
            if existing:
                await self._destroy(instance.sandbox_uid)
            await self._create(request, deadline)
        await self._volumes.require_no_links(name, request)
        container = self._engine.container(name)
        if (await container.show())["Config"]["Labels"][LINK_LABEL] == "socket":
            await self._sockets.hand_over(instance, container.start, lambda: self._is_running(instance))
        else:
            await container.start()
        if not request.resume:
            self._disk.began_empty(name)
        return await self._info(instance)

    async def _create(self, request: StartRequest, deadline: Deadline) -> None:
        settings, uid = self._settings, request.instance.sandbox_uid
        facts = await self._engine.facts()
        limits = containers.limits(request.spec.resources, settings, facts)
        if request.snapshot:
            image = await self._images.of_snapshot(request.snapshot)
        else:
            image = await self._images.get(request.spec.image or settings.docker_default_image, deadline)
        link = settings.docker_link
        if link == "auto":
            is_plain = (settings.docker_runtime or facts.default_runtime) in ("runc", "crun")
            link = "socket" if facts.on_this_host and is_plain and not facts.remaps_users else "exec"
        mounts = [await self._guest_volume.mount(image.id), *await self._volumes.mounts(request)]
        if link == "socket":
            mounts.append(self._sockets.mount(uid))
        argv = guest_bundle.guest_argv(
            packed.PYTHON,
            packed.BUNDLE,
            listen=sockets.LISTEN if link == "socket" else relay.LISTEN,
            env=image.defaults.env,
            user=image.defaults.user,
            workdir=image.defaults.workdir,
        )
        labels = {
            DEPLOYMENT_LABEL: self._names.deployment,
            SANDBOX_LABEL: uid,
            DEFAULTS_LABEL: image.defaults.to_label(),
            LINK_LABEL: link,
            WRITES_LABEL: json.dumps(self._writes(request)),
            DISK_LABEL: str(request.spec.resources.disk_bytes or int(settings.docker_default_disk)),
        }
        config = containers.sandbox_config(
            image.id, [*packed.loader_argv(), *argv], labels, mounts, limits, settings.docker_runtime
        )
        await self._engine.client.containers.create(config, name=self._names.container(request.instance))

    def _writes(self, request: StartRequest) -> dict[str, tuple[str, int]]:
        written = request.written_volumes.items()
        return {self._names.volume(volume.uid): (name, volume.size_bytes) for name, volume in written}

    async def _kill(self, instance: Instance) -> None:
        with tolerating(NOT_FOUND, CONFLICT):
            container = self._engine.container(self._names.container(instance))
            try:
                await container.kill()
            except DockerError as error:
                # For a container that has ended, Docker answers with a conflict, and Podman with a failure.
                if error.status != FAILED or await self._is_running(instance):
                    raise
                return
            await container.wait()

    async def _destroy(self, sandbox_uid: str) -> None:
        for instance in await self._find(sandbox_uid):
            await containers.remove(self._engine, self._names.container(instance))
        self._sockets.remove(sandbox_uid)
        await self._snapshots.reclaim()

    async def _find(self, sandbox_uid: str) -> Sequence[Instance]:
        """The sandbox's latest instance, running or not."""
        return await self._list(label=[f"{SANDBOX_LABEL}={sandbox_uid}"])

    async def _list(self, **filters: Sequence[str]) -> Sequence[Instance]:
        """This deployment's containers that pass the engine's filters. With none, those that run."""
        labels = [self._names.label_filter, *filters.get("label", ())]
        found = await self._engine.client.containers.list(
            all=bool(filters), filters=json.dumps(filters | {"label": labels})
        )
        return [
            instance for each in found for name in each["Names"] if (instance := self._names.instance(name))
        ]

    async def _holder_of_files(self, sandbox_uid: str) -> Instance:
        for instance in await self._find(sandbox_uid):
            return instance
        message = "the sandbox's container, and its files with it, have been removed from the Docker engine"
        raise ProviderError(Reason.FILES_LOST, message)

    async def _is_running(self, instance: Instance) -> bool:
        return (await self._info(instance)).running

    async def _info(self, instance: Instance) -> InstanceInfo:
        found = await self._engine.inspect(self._names.container(instance))
        if found is None:
            return InstanceInfo(instance, running=False)
        state = found["State"]
        if state["Running"]:
            on_this_host = (await self._engine.facts()).on_this_host
            return InstanceInfo(instance, running=True, pid=state["Pid"] if on_this_host else None)
        if self._disk.verdict(self._names.container(instance)):
            return InstanceInfo(instance, False, exit_code=state["ExitCode"], out_of_disk=True)
        return InstanceInfo(instance, False, exit_code=state["ExitCode"], out_of_memory=state["OOMKilled"])


@asynccontextmanager
async def _calling(phase: str, deadline: Deadline, *, traced: bool = True) -> AsyncIterator[None]:
    with classified():
        async with deadline.phase(phase, traced=traced):
            yield


def _usage(stats: dict[str, Any], disk_bytes: int) -> Usage:
    memory = stats.get("memory_stats") or {}
    detail = memory.get("stats") or {}
    # As `docker stats` counts it: without file pages that the kernel can simply drop.
    droppable = detail.get("total_inactive_file", detail.get("inactive_file", 0))
    return Usage(
        cpu_seconds=(stats.get("cpu_stats") or {}).get("cpu_usage", {}).get("total_usage", 0) / 1e9,
        memory_bytes=max(0, memory.get("usage", 0) - droppable),
        disk_bytes=max(0, disk_bytes),
        processes=(stats.get("pids_stats") or {}).get("current", 0),
    )
