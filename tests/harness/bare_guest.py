"""A real guest under plain bubblewrap, with no server and no provider.

    async with BareGuest(tmp_path) as bare:
        status = await bare.guest.status(Deadline.after(30))

The guest has its own PID and network namespaces. `directory` keeps its files, so a second `start` is a wake.
"""

import asyncio
import contextlib
import functools
import json
import os
import signal
import socket
import sys
import tempfile
import uuid
from pathlib import Path

from sandkeeper_guest.runtime import libc
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.link.guest import Guest, GuestConfig
from sandkeeper_server.link.stream import SocketStream
from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.spec import SandboxSpec
from tests.harness.released_guest import shipping_released_guest

PYTHON = os.path.realpath(sys.executable)
BUNDLE = "/opt/sandkeeper"
PATIENCE = 60

_PASSWD = """root:x:0:0::/root:/bin/bash
sandbox:x:1000:1000::/home/sandbox:/bin/bash
other:x:1001:1001::/home/other:/bin/bash
"""
_GROUP = "root:x:0:\nsandbox:x:1000:\nother:x:1001:\nshared:x:2000:sandbox,other\n"
_ROOT_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")


@functools.cache
def _bundle(release):
    parent = tempfile.TemporaryDirectory(prefix="sandkeeper-bundle-")
    with shipping_released_guest(release) if release else contextlib.nullcontext():
        return parent, guest_bundle.build(Path(parent.name))


class BareGuest:
    """With `users`, which needs root, the guest is root and the sandbox has `sandbox` and `other` too.

    With `release`, the guest is that release's. Set it to None, and the next `start` is an upgrade.
    """

    def __init__(
        self,
        directory,
        *,
        users=False,
        bwrap=("--as-pid-1",),
        secret_env=None,
        proxy=False,
        release=None,
        **spec,
    ):
        self.directory = Path(directory)
        self.workspace = self.directory / "workspace"
        self.state = self.directory / "state"
        self.sandbox_uid = uuid.uuid4().hex
        self.generation = 0
        self.release = release
        self.spec = SandboxSpec(**spec)
        self._options = {"users": users, "secret_env": secret_env or {}, "proxy": proxy}
        self._bwrap = bwrap
        self._process = None
        self._guests = []

    async def __aenter__(self):
        try:
            await self.start()
        except BaseException:
            await self.kill()
            raise
        return self

    async def __aexit__(self, *_):
        await self.kill()

    async def start(self, configure=True):
        self.generation += 1
        self.instance_id = uuid.uuid4().hex
        info, info_sink = os.pipe()
        with socket.socket(socket.AF_UNIX) as listener, open(info) as info_file:
            self._address = f"\0sandkeeper-test-{self.instance_id}"
            listener.bind(self._address)
            listener.listen()
            self._process = await asyncio.create_subprocess_exec(
                *self._sandbox_argv(),
                *("--info-fd", str(info_sink)),
                *guest_bundle.guest_argv(PYTHON, BUNDLE, listen=listener.fileno()),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[listener.fileno(), info_sink],
            )
            os.close(info_sink)
            self.pid = json.loads(await asyncio.to_thread(info_file.read))["child-pid"]
            self._pidfd = libc.pidfd_open(self.pid)
        self.guest = await self.connect()
        if configure:
            await self.configure()
        return self.guest

    async def open_stream(self):
        return await SocketStream.connect(self._address)

    async def connect(self):
        """One more link."""
        guest = await Guest.connect(await self.open_stream(), self.instance_id, Deadline.after(PATIENCE))
        self._guests.append(guest)
        return guest

    async def configure(self, **changes):
        """`changes` are to `secret_env` and `proxy`."""
        self._options |= changes
        config = GuestConfig(
            sandbox_uid=self.sandbox_uid,
            instance_id=self.instance_id,
            generation=self.generation,
            spec=self.spec,
            **self._options,
        )
        return await self.guest.configure(config, Deadline.after(PATIENCE))

    async def stop(self, grace=1):
        await self.guest.shutdown(grace, Deadline.after(PATIENCE))
        await self.kill()

    async def kill(self):
        """As a crash."""
        process, self._process = self._process, None
        if process is not None and process.returncode is None:
            libc.pidfd_send_signal(self._pidfd, signal.SIGKILL)
            os.close(self._pidfd)
            await process.wait()
        while self._guests:
            await self._guests.pop().close()

    def _sandbox_argv(self):
        argv = ["bwrap", "--die-with-parent", "--new-session", "--clearenv"]
        argv += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL"]
        if self._options["users"]:
            argv += [word for name in _ROOT_CAPABILITIES for word in ("--cap-add", f"CAP_{name}")]
        else:
            argv += ["--unshare-user", "--uid", "1000", "--gid", "1000"]
        for path in ("/etc", "/home", "/var", "/var/lib", "/opt", "/run"):
            argv += ["--dir", path]
        argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", guest_bundle.RUN_DIRECTORY]
        kept = {"workspace": "/workspace", "home": "/home/sandbox", "tmp": "/tmp"}
        for name, target in (kept | {"state": guest_bundle.STATE_DIRECTORY}).items():
            (self.directory / name).mkdir(parents=True, exist_ok=True)
            if name in kept:
                (self.directory / name).chmod(0o1777 if name == "tmp" else 0o777)
            argv += ["--bind", str(self.directory / name), target]
        for name, text in (("passwd", _PASSWD), ("group", _GROUP)):
            (self.directory / name).write_text(text)
            argv += ["--ro-bind", str(self.directory / name), f"/etc/{name}"]
        for path in ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", sys.base_prefix):
            argv += ["--ro-bind-try", path, path]
        return [*argv, "--ro-bind", str(_bundle(self.release)[1]), BUNDLE, *self._bwrap]
