"""A provider written against the second release, with what that added to the contract. Never change it.

It runs each guest under bubblewrap, with the host's system directories, and forgets them when it exits.
A sandbox with the label `room=none` stays pending, and SIGUSR1 to the server evicts those that run.
It limits neither memory nor the size of a volume.
"""

import asyncio
import hmac
import os
import shutil
import signal
import socket
import sys
from dataclasses import dataclass, replace

from sandkeeper_server.errors import Reason
from sandkeeper_server.link.stream import SocketStream
from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.providers.contract import (
    Capabilities,
    Finding,
    InstanceInfo,
    KeptFiles,
    LeastResources,
    ProviderError,
    ProviderPlugin,
    ProviderSnapshot,
    SandboxProvider,
    Usage,
)
from sandkeeper_server.units import Bytes, SettingsGroup


class CratedSettings(SettingsGroup):
    crated_memory: Bytes = Bytes(256 << 20)
    """The memory that a guest is told it has."""

    crated_host_directory: str = ""
    """The one directory of the host's that the tenant `default` may mount."""


@dataclass
class _Crate:
    info: InstanceInfo
    ending: asyncio.Event
    process: asyncio.subprocess.Process | None = None


class CratedProvider(SandboxProvider):
    capabilities = Capabilities(
        memory_limit=True,
        volumes=True,
        host_mounts=True,
        replaces_files=True,
        announces_ends=True,
        least=LeastResources(memory_bytes=64 << 20),
        architecture=os.uname().machine,
    )

    def __init__(self, settings, context, key):
        self._settings, self._context, self._key = settings, context, key
        self._sandboxes, self._snapshots, self._volumes = (
            context.directory / name for name in ("sandboxes", "snapshots", "volumes")
        )
        for directory in (self._sandboxes, self._snapshots, self._volumes):
            directory.mkdir(parents=True, exist_ok=True)
        self._bundle = guest_bundle.build(context.directory)
        self._crates = {}

    def why_unsupported(self, field):
        return "crates have the host's tools" if field == "image" else None

    def memory_limit(self, spec):
        return spec.resources.memory_bytes or int(self._settings.crated_memory)

    async def check_host_paths(self, spec, tenant, deadline):
        for mount in spec.mounts:
            if mount.host_path and (tenant, mount.host_path) != (
                "default",
                self._settings.crated_host_directory,
            ):
                raise ProviderError(Reason.SPEC_UNSUPPORTED, "spec.mounts: that is not crated_host_directory")

    async def diagnose(self, deadline):
        return [Finding("crates", True, "shared" if self._context.may_have_replicas else "not shared")]

    async def start(self, request, deadline):
        instance = request.instance
        async with deadline.phase("create"):
            await self.check_host_paths(request.spec, request.tenant, deadline)
            if instance not in self._crates:
                waiting = InstanceInfo(instance, False, pending=True, message="no room", no_capacity=True)
                crate = self._crates[instance] = _Crate(waiting, asyncio.Event())
                if request.labels.get("room") != "none":
                    crate.process = await self._launch(request, self._files_for(request))
                    crate.info = InstanceInfo(instance, True)
        return await self.get_info(instance, deadline)

    def _files_for(self, request):
        files = self._sandboxes / request.instance.sandbox_uid
        if not request.resume:
            shutil.rmtree(files, ignore_errors=True)
            if request.snapshot:
                shutil.copytree(self._snapshots / request.snapshot, files, symlinks=True)
            (files / "workspace").mkdir(parents=True, exist_ok=True)
        return files

    async def _launch(self, request, files):
        argv = ["bwrap", "--unshare-all", "--as-pid-1", "--die-with-parent", "--bind", files, "/"]
        for path in ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix):
            argv += ["--ro-bind-try", path, path]
        argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", guest_bundle.RUN_DIRECTORY, "--tmpfs", "/tmp"]
        argv += ["--dir", guest_bundle.STATE_DIRECTORY, "--ro-bind", self._bundle, "/guest"]
        for mount in () if request.only_collects else request.spec.mounts:
            source = mount.host_path or self._volumes / request.volumes[mount.volume_id].uid
            argv += ["--ro-bind" if mount.read_only else "--bind", source, mount.path]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._socket(request.instance))
            listener.listen()
            fd = listener.fileno()
            argv += guest_bundle.guest_argv(os.path.realpath(sys.executable), "/guest", listen=fd)
            # Bubblewrap's output ends only when the guest has ended too, so `stop` can wait for that.
            return await asyncio.create_subprocess_exec(
                *argv, pass_fds=[fd], stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE
            )

    def _socket(self, instance):
        name = hmac.digest(self._key, instance.instance_id.encode(), "sha256").hex()[:32]
        return str(self._context.directory / f"{name}.sock")

    def evict_all(self):
        for crate in self._crates.values():
            if crate.info.running:
                end = self._context.clock.now() + 60
                crate.info = replace(
                    crate.info, evicted=True, lifetime_end=end, message="the host is leaving"
                )
                crate.ending.set()

    async def wait_while_pending(self, known, deadline):
        async with deadline.phase("create"):
            await self._crates[known.instance].ending.wait()
        return await self.get_info(known.instance, deadline)

    async def wait_until_ending(self, instance):
        if not (crate := self._crates.get(instance)):
            return InstanceInfo(instance, False)
        await crate.ending.wait()
        return crate.info

    async def connect(self, instance, deadline):
        async with deadline.phase("connect"):
            try:
                return await SocketStream.connect(self._socket(instance))
            except OSError as error:
                raise ProviderError(Reason.PROVIDER_UNAVAILABLE, str(error)) from error

    async def get_info(self, instance, deadline):
        crate = self._crates.get(instance)
        if crate is None or (crate.process and crate.process.returncode is not None):
            return InstanceInfo(instance, False)
        return crate.info

    async def stop(self, instance, deadline):
        if crate := self._crates.get(instance):
            if crate.process and crate.process.returncode is None:
                crate.process.kill()
                async with deadline.phase("terminate"):
                    await crate.process.communicate()
            crate.info = InstanceInfo(instance, False)
            crate.ending.set()

    async def destroy(self, sandbox_uid, deadline):
        for instance in [each for each in self._crates if each.sandbox_uid == sandbox_uid]:
            await self.stop(instance, deadline)
        shutil.rmtree(self._sandboxes / sandbox_uid, ignore_errors=True)

    async def list(self, deadline):
        found = [await self.get_info(instance, deadline) for instance in self._crates]
        return [info for info in found if not info.ended]

    async def list_kept_files(self, deadline):
        return KeptFiles(
            sandbox_uids=os.listdir(self._sandboxes),
            snapshots={uid: uid for uid in os.listdir(self._snapshots)},
            volume_uids=os.listdir(self._volumes),
        )

    async def snapshot(self, instance, snapshot_uid, deadline):
        copy = self._snapshots / snapshot_uid
        shutil.copytree(self._sandboxes / instance.sandbox_uid, copy, symlinks=True)
        return ProviderSnapshot(
            snapshot_uid, size_bytes=sum(each.lstat().st_size for each in copy.rglob("*"))
        )

    async def delete_snapshot(self, snapshot_uid, reference, deadline):
        shutil.rmtree(self._snapshots / snapshot_uid, ignore_errors=True)

    async def create_volume(self, volume, tenant, deadline):
        (self._volumes / volume.uid).mkdir(exist_ok=True)

    async def delete_volume(self, volume_uid, deadline):
        shutil.rmtree(self._volumes / volume_uid, ignore_errors=True)

    async def usage(self, instance, deadline):
        return Usage(processes=1)

    async def boot_output(self, instance, deadline):
        return b""


async def open_crated(settings, context):
    provider = await asyncio.to_thread(CratedProvider, settings, context, await context.read_secret())
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, provider.evict_all)
    return provider


plugin = ProviderPlugin(CratedSettings, open_crated)
