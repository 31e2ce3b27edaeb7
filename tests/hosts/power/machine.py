"""A virtual machine that runs only the server, and whose power can be cut.

An emulated processor takes long to boot Linux and import the server. So that is done once, and the memory is
saved before the data disk is mounted. Each boot goes on from there, and knows nothing of the last.

Its network reaches nothing but the run's registry, and only the server's port leads in, from loopback.
"""

import queue
import secrets
import shlex
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc

from tests.harness.server import READY, Server
from tests.hosts import disks

REGISTRY = "10.0.2.100:5000"
SLOW = 300
"""The seconds that an emulated processor is given."""


@dataclass(frozen=True)
class Hardware:
    kernel: Path
    root: Path
    initramfs: Path
    project: Path
    data: Path
    """The only disk that the machine can write."""
    memory: Path
    console: Path
    registry: str
    """The address on loopback that `REGISTRY` leads to."""


class Machine:
    def __init__(self, qemu, address):
        self.server = Server("/")
        self.address = address
        self._qemu = qemu
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for line in self._qemu.stdout:
            self._lines.put(line.strip())
        self._lines.put(None)

    def read_line(self):
        line = self._lines.get(timeout=SLOW)
        assert line is not None, "the machine has ended"
        return line

    def write_line(self, *words):
        print(*words, file=self._qemu.stdin, flush=True)

    def leftovers(self):
        self.write_line()
        return tuple(self.read_line().split())

    def wait(self):
        self._qemu.wait(SLOW)

    def cut_power(self):
        self._qemu.kill()
        self.wait()


def save_memory(hardware):
    monitor, theirs = socket.socketpair()
    options = ("-chardev", f"socket,id=monitor,fd={theirs.fileno()}", "-mon", "chardev=monitor")
    with monitor, theirs, _running(hardware, *options, pass_fds=[theirs.fileno()]) as machine:
        machine.read_line()
        monitor.sendall(f'migrate "exec:cat >{shlex.quote(str(hardware.memory))}"\nquit\n'.encode())
        theirs.close()
        monitor.settimeout(SLOW)
        while monitor.recv(4096):  # QEMU echoes each character, and stalls if nobody reads them.
            pass
        machine.wait()


@contextmanager
def booted(hardware):
    """Yields once the server listens. The power is cut at the end of the block, if not before."""
    with _running(hardware, "-incoming", f"exec:cat {shlex.quote(str(hardware.memory))}") as machine:
        machine.read_line()
        machine.write_line(time.time(), secrets.token_hex(32))
        *_, greeting = iter(machine.read_line, "end")
        assert greeting.startswith(READY), "the server did not start"
        with grpc.insecure_channel(machine.address, [("grpc.enable_http_proxy", 0)]) as channel:
            machine.server.connect(channel)
            yield machine


@contextmanager
def _running(hardware, *options, pass_fds=()):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # The machine ends with this process, however that ends.
    command = ["setpriv", "--pdeathsig", "KILL", *_command(hardware, address), *options]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, pass_fds=pass_fds, **pipes) as qemu:
        machine = Machine(qemu, address)
        try:
            yield machine
        finally:
            machine.cut_power()


def _command(hardware, address):
    command = [*disks.QEMU, "-kernel", hardware.kernel, "-initrd", hardware.initramfs]
    command += ["-append", " ".join(disks.KERNEL_OPTIONS)]
    for drive in (f"{hardware.root},readonly=on", f"{hardware.project},readonly=on", hardware.data):
        command += ["-drive", f"file={drive},format=raw,if=virtio"]
    relay = f"busybox nc {hardware.registry.replace(':', ' ')}"
    network = f"user,id=net,restrict=on,hostfwd=tcp:{address}-:50051,guestfwd=tcp:{REGISTRY}-cmd:{relay}"
    command += ["-netdev", network, "-device", "virtio-net-pci,netdev=net,romfile="]
    command += ["-chardev", f"file,id=console,path={hardware.console},append=on"]
    return [*command, "-serial", "chardev:console", "-serial", "stdio"]
