"""A process that a run's servers started, held so that a signal reaches it or nothing."""

import ctypes
import os
import re
import signal
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

from sandkeeper_guest.runtime import libc

_MOST_DESCRIPTORS = 128
_SYS_PIDFD_GETFD = 438
_syscall = ctypes.CDLL(None).syscall


def read_proc(pid, name):
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
    except OSError:
        return ""


def all_pids():
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


class Held:
    def __init__(self, pid):
        self.pid, self._handle = pid, libc.pidfd_open(pid)

    @classmethod
    def find(cls, pids, is_wanted):
        """The first that is wanted, or None."""
        for pid in filter(is_wanted, pids):
            with suppress(ProcessLookupError):
                held = cls(pid)
                # Asked again, since the pid may have passed to another process before it was held.
                if is_wanted(pid):
                    return held
                held.close()
        return None

    @classmethod
    def guest_in(cls, container_id):
        def is_guest(pid):
            is_inside = container_id in read_proc(pid, "cgroup")
            return (
                is_inside
                and "sandkeeper_guest.boot" in read_proc(pid, "cmdline")
                and inner_pids(pid)[-1:] == ["1"]
            )

        return cls.find(all_pids(), is_guest)

    def close(self):
        os.close(self._handle)

    def signal(self, number):
        with suppress(ProcessLookupError):
            libc.pidfd_send_signal(self._handle, number)

    @contextmanager
    def stopped(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def break_links(self):
        """Borrows a guest's ends of its connections, which have the name of its listening socket."""
        broken = 0
        # Only root can list the guest's descriptors.
        for number in range(_MOST_DESCRIPTORS):
            if (borrowed := _syscall(_SYS_PIDFD_GETFD, self._handle, number, 0)) < 0:
                continue
            try:
                connection = socket.socket(fileno=borrowed)
            except OSError:
                os.close(borrowed)
                continue
            with connection:
                listens = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if not listens and str(connection.getsockname()).endswith("/socket"):
                    connection.shutdown(socket.SHUT_RDWR)
                    broken += 1
        return broken

    def writable_memory(self):
        """Yields its regions. It raises OSError if the process ends, or may not be read."""
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            for line in read_proc(self.pid, "maps").splitlines():
                addresses, permissions, *_ = line.split()
                if permissions.startswith("rw"):
                    start, end = (int(address, 16) for address in addresses.split("-"))
                    yield os.pread(memory.fileno(), end - start, start)


def inner_pids(pid):
    """Its pid in each PID namespace below this machine's. A guest's last is 1."""
    found = re.search(r"^NSpid:\t\d+(.*)", read_proc(pid, "status"), re.MULTILINE)
    return found[1].split() if found else []
