"""A provider written against the first release, from its docs and contract alone. Never change it.

It runs each guest under bubblewrap, with the host's system directories, and forgets them when it exits.
"""

import asyncio
import os
import shutil
import socket
import sys

from sandkeeper_server.errors import Reason
from sandkeeper_server.link.stream import SocketStream
from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.providers.contract import (
    Capabilities,
    InstanceInfo,
    ProviderError,
    ProviderPlugin,
    ProviderSnapshot,
    SandboxProvider,
    Usage,
)
from sandkeeper_server.units import Bytes, SettingsGroup


class BoxedSettings(SettingsGroup):
    boxed_tmp_size: Bytes = Bytes(1 << 20)
    """The size of /tmp."""


class BoxedProvider(SandboxProvider):
    capabilities = Capabilities(memory_limit=True)

    def __init__(self, settings, context):
        self._settings = settings
        self._directory = context.directory
        self._bundle = guest_bundle.build(context.directory)
        self._processes = {}

    def check(self, spec):
        if spec.image:
            raise ProviderError(Reason.SPEC_UNSUPPORTED, "spec.image: boxes have no images")

    async def start(self, request, deadline):
        instance = request.instance
        files = self._directory / instance.sandbox_uid
        async with deadline.phase("create"):
            if instance not in self._processes:
                if request.snapshot:
                    shutil.copytree(self._directory / request.snapshot, files, symlinks=True)
                elif not request.resume:
                    (files / "workspace").mkdir(parents=True)
                self._processes[instance] = await self._launch(instance, files)
        return await self.get_info(instance, deadline)

    async def _launch(self, instance, files):
        argv = ["bwrap", "--unshare-all", "--as-pid-1", "--die-with-parent", "--bind", files, "/"]
        for path in ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix):
            argv += ["--ro-bind-try", path, path]
        argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", guest_bundle.RUN_DIRECTORY]
        argv += ["--size", str(int(self._settings.boxed_tmp_size)), "--tmpfs", "/tmp"]
        argv += ["--dir", guest_bundle.STATE_DIRECTORY, "--ro-bind", self._bundle, "/guest"]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._socket(instance))
            listener.listen()
            fd = listener.fileno()
            argv += guest_bundle.guest_argv(os.path.realpath(sys.executable), "/guest", listen=fd)
            # Bubblewrap's output ends only when the guest has ended too, so `stop` can wait for that.
            return await asyncio.create_subprocess_exec(
                *argv, pass_fds=[fd], stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE
            )

    def _socket(self, instance):
        return str(self._directory / f"{instance.instance_id}.sock")

    async def connect(self, instance, deadline):
        async with deadline.phase("connect"):
            try:
                return await SocketStream.connect(self._socket(instance))
            except OSError as error:
                raise ProviderError(Reason.PROVIDER_UNAVAILABLE, str(error)) from error

    async def get_info(self, instance, deadline):
        process = self._processes.get(instance)
        return InstanceInfo(instance, process is not None and process.returncode is None)

    async def stop(self, instance, deadline):
        if await self.health_check(instance, deadline):
            self._processes[instance].kill()
            async with deadline.phase("terminate"):
                await self._processes[instance].communicate()

    async def destroy(self, sandbox_uid, deadline):
        for instance in [each for each in self._processes if each.sandbox_uid == sandbox_uid]:
            await self.stop(instance, deadline)
        shutil.rmtree(self._directory / sandbox_uid, ignore_errors=True)

    async def list(self, deadline):
        return [
            InstanceInfo(each, True)
            for each, process in self._processes.items()
            if process.returncode is None
        ]

    async def snapshot(self, instance, snapshot_uid, deadline):
        shutil.copytree(self._directory / instance.sandbox_uid, self._directory / snapshot_uid, symlinks=True)
        return ProviderSnapshot(snapshot_uid)

    async def delete_snapshot(self, snapshot_uid, reference, deadline):
        shutil.rmtree(self._directory / snapshot_uid, ignore_errors=True)

    async def usage(self, instance, deadline):
        return Usage(processes=1)

    async def boot_output(self, instance, deadline):
        return b""


plugin = ProviderPlugin(BoxedSettings, BoxedProvider)
