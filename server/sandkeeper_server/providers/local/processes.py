"""The host's processes, named so that a reused pid is never mistaken for one of them."""

import asyncio
import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from sandkeeper_guest.runtime import libc
from sandkeeper_server.providers.contract import Usage

# Positions in /proc/PID/stat, counted from the field after the name.
_STATE, _PARENT, _FLAGS, _START_TIME, _RESIDENT_PAGES = 0, 1, 6, 19, 21
_CPU_TICKS = slice(11, 15)
_PF_EXITING = 0x4
_GONE = (FileNotFoundError, ProcessLookupError)


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _status(directory: str) -> list[bytes] | None:
    try:
        with open(f"{directory}/stat", "rb", buffering=0) as file:
            # The name is the process's to choose, and may hold anything.
            return file.read().rpartition(b")")[2].split() or None
    except (*_GONE, PermissionError):
        return None


@dataclass(frozen=True)
class Process:
    pid: int
    start_time: int
    boot_id: str

    @classmethod
    def find(cls, pid: int, *, parent: int | None = None) -> Self | None:
        status = _status(f"/proc/{pid}")
        if status is None or parent not in (None, int(status[_PARENT])):
            return None
        return cls(pid, int(status[_START_TIME]), boot_id())

    def is_running(self, *, parent: int | None = None) -> bool:
        """False from the moment it begins to exit, which is before its sockets close."""
        status = self._status()
        if status is None or parent not in (None, int(status[_PARENT])):
            return False
        return status[_STATE] != b"Z" and not int(status[_FLAGS]) & _PF_EXITING

    def exists(self) -> bool:
        """True until its parent has reaped it."""
        return self._status() is not None

    def kill(self) -> None:
        with self._handle() as handle, suppress(ProcessLookupError):
            if handle is not None:
                libc.pidfd_send_signal(handle, signal.SIGKILL)

    async def ended(self) -> None:
        """The first process of a PID namespace ends only after all the others."""
        with self._handle() as handle:
            if handle is None:
                return
            loop, done = asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(handle, done.set)
            try:
                await done.wait()
            finally:
                loop.remove_reader(handle)

    def wait(self, seconds: float) -> None:
        """As `ended`, for a worker thread."""
        with self._handle() as handle:
            if handle is not None:
                poll = select.poll()
                poll.register(handle)
                poll.poll(seconds * 1000)

    def _namespace_members(self) -> list[str]:
        """The /proc directories of the sandbox whose first process this is, by way of the sandbox's /proc."""
        proc = f"/proc/{self.pid}/root/proc"
        try:
            names = os.listdir(proc) if self.is_running() else []
        except (*_GONE, PermissionError):
            return []
        return [f"{proc}/{name}" for name in names if name.isdigit()]

    def namespace_usage(self) -> Usage:
        """Shared memory counts once for each process that maps it."""
        members = [status for member in self._namespace_members() if (status := _status(member))]
        ticks = sum(int(field) for status in members for field in status[_CPU_TICKS])
        return Usage(
            cpu_seconds=ticks / os.sysconf("SC_CLK_TCK"),
            memory_bytes=sum(int(status[_RESIDENT_PAGES]) for status in members) * os.sysconf("SC_PAGESIZE"),
            processes=len(members),
        )

    def _status(self) -> list[bytes] | None:
        status = _status(f"/proc/{self.pid}") if self.boot_id == boot_id() else None
        return status if status and int(status[_START_TIME]) == self.start_time else None

    @contextmanager
    def _handle(self) -> Iterator[int | None]:
        try:
            handle = libc.pidfd_open(self.pid)
        except OSError:
            if self._status():
                raise
            yield None
            return
        try:
            # Checked after the opening, so the handle is of the process that was checked.
            yield handle if self._status() else None
        finally:
            os.close(handle)


def end_all_with_argument(argument: str, patience: float) -> None:
    """It blocks, for at most `patience` seconds for each."""
    # A process has no arguments in the midst of an exec, so one scan that finds none proves little.
    empty_scans = 0
    while empty_scans < 2:
        found = with_argument(argument)
        empty_scans = 0 if found else empty_scans + 1
        for process in found:
            process.kill()
            process.wait(patience)


def with_argument(argument: str) -> list[Process]:
    """Scans every process of the host."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        process = Process.find(int(name))
        with suppress(*_GONE, PermissionError):
            if process and argument.encode() in Path(f"/proc/{name}/cmdline").read_bytes().split(b"\0"):
                found.append(process)
    return found
