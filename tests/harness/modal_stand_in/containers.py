"""A sandbox: an entrypoint under an init, as root, in namespaces of its own, with execs beside it."""

import asyncio
import json
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress

from modal_proto.api_pb2 import GenericResult

from sandkeeper_guest.runtime import libc
from tests.harness.modal_stand_in.images import copy_tree

# Those that root is reported to have on Modal, less MKNOD, which would reach this host's devices.
CAPABILITIES = (
    "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP NET_BIND_SERVICE SYS_CHROOT SYS_PTRACE "
    "AUDIT_WRITE SETFCAP"
)
_MARKER = "dev/stand-in"


class Output:
    """Kept whole, so that a reader can resume at any offset."""

    def __init__(self, pipe):
        self.data = bytearray()
        self._changed = asyncio.Event()
        self._reading = asyncio.create_task(self._read(pipe))

    async def _read(self, pipe):
        while chunk := await pipe.read(1 << 18):
            self.data += chunk
            self._changed.set()
        self._changed.set()

    async def follow(self, offset):
        while True:
            if chunk := bytes(self.data[offset : offset + (1 << 18)]):
                offset += len(chunk)
                yield chunk
            elif self._reading.done():
                return
            else:
                self._changed.clear()
                await self._changed.wait()


class Exec:
    def __init__(self, process, argv):
        self.process = process
        self.argv = argv
        self.stdout = Output(process.stdout)
        self.stdin_offset = 0


class Container:
    def __init__(self, sandbox_id, request, image, root, write_mount):
        self.id = sandbox_id
        self.app_id = request.app_id
        self.definition = request.definition
        self.tags = {tag.tag_name: tag.tag_value for tag in request.tags}
        self.image = image
        self.root = root
        self._write_mount = write_mount
        self.result = None
        self.execs = {}
        self.started = asyncio.Event()
        self.ended = asyncio.Event()
        self._killed = asyncio.Event()
        self._life = asyncio.create_task(self._live())

    async def terminate(self):
        self._killed.set()
        await self.ended.wait()

    async def exec(self, exec_id, argv):
        namespaces = ["--mount", "--pid", "--net", "--ipc", "--uts", "--root", "--wd"]
        if os.geteuid() != 0:
            namespaces += ["--user", "--preserve-credentials"]
        process = await asyncio.create_subprocess_exec(
            *("nsenter", f"--target={self._pid}", *namespaces, "--", *argv),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=self.image.env,
            start_new_session=True,
        )
        self.execs[exec_id] = Exec(process, list(argv))

    def _arguments(self, info_fd):
        arguments = ["bwrap", "--die-with-parent", "--new-session", "--info-fd", str(info_fd)]
        arguments += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]
        if os.geteuid() != 0:
            arguments += ["--unshare-user", "--uid", "0", "--gid", "0"]
        arguments += ["--cap-drop", "ALL"]
        for name in CAPABILITIES.split():
            arguments += ["--cap-add", f"CAP_{name}"]
        arguments += ["--bind", self.root, "/", "--proc", "/proc", "--dev", "/dev", "--dir", f"/{_MARKER}"]
        arguments += ["--chmod", "1777", "/dev/shm", "--chdir", self.image.workdir]
        for target, source in self.image.host_directories.items():
            arguments += ["--ro-bind", source, target]
        entrypoint = [*self.image.entrypoint, *self.definition.entrypoint_args]
        if os.geteuid() == 0:
            # Linux, unlike gVisor, mounts a /proc in a user namespace only if one is wholly visible, and
            # bubblewrap covers parts of root's. The capability goes again before the entrypoint runs.
            arguments += ["--cap-add", "CAP_SYS_ADMIN"]
            drop = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin", "--"]
            entrypoint = ["unshare", f"--mount-proc=/{_MARKER}", *drop, *entrypoint]
        return [*arguments, "--", *entrypoint]

    async def _live(self):
        await copy_tree(self.image.root, self.root)
        for mount_id in self.definition.mount_ids:
            self._write_mount(mount_id, self.root)
        info, info_fd = os.pipe()
        process = await asyncio.create_subprocess_exec(
            *self._arguments(info_fd),
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=PIPE,
            env=self.image.env,
            pass_fds=[info_fd],
        )
        os.close(info_fd)
        self.stderr = Output(process.stderr)
        with open(info) as file:
            self._pid = json.loads(await asyncio.to_thread(file.read))["child-pid"]
        exited, killed = asyncio.create_task(process.wait()), asyncio.create_task(self._killed.wait())
        with suppress(ProcessLookupError):
            init = libc.pidfd_open(self._pid)
            try:
                # An exec that joined before the last pivot_root would see the host's files.
                while not exited.done() and not os.path.exists(f"/proc/{self._pid}/root/{_MARKER}"):  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
                self.started.set()
                lifetime = self.definition.timeout_secs
                await asyncio.wait([exited, killed], timeout=lifetime, return_when=asyncio.FIRST_COMPLETED)
                libc.pidfd_send_signal(init, signal.SIGKILL)
            finally:
                os.close(init)
        if exited.done():
            status = GenericResult.GENERIC_STATUS_FAILURE
        else:
            status = (
                GenericResult.GENERIC_STATUS_TERMINATED
                if killed.done()
                else GenericResult.GENERIC_STATUS_TIMEOUT
            )
        killed.cancel()
        code = await exited
        for ended in list(self.execs.values()):  # An exec may still arrive meanwhile.
            ended.process.stdin.close()
            await ended.process.wait()
        self.execs.clear()
        self.result = GenericResult(status=status, exitcode=code)
        self.started.set()
        self.ended.set()
