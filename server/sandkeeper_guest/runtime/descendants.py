"""Finds and ends the processes that a command started, and no others.

Each command has a tag, which its processes carry as their soft RLIMIT_LOCKS. Linux does not use that limit,
and it is inherited through setsid, double forks and cleared environments. gVisor lacks the limit, so there
the tag is a variable. Where a process has no command's tag, its parent and its process session decide.
"""

from __future__ import annotations

import _signal as signal
import os
from time import CLOCK_BOOTTIME, clock_gettime, monotonic

from sandkeeper_guest.protocol.limits import KILL_GRACE_SECONDS, MIB
from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

RLIMIT_LOCKS = 10
TAG_VARIABLE = "" if os.path.exists("/proc/self/limits") else "__sandkeeper_tag"
_SESSION_SHIFT = 36
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_KILL_PATIENCE = 5.0
_FIRST_CHECK, _SLOWEST_CHECK = 0.002, 0.05


def make_tag(session_serial: int, command_number: int) -> int:
    """Serials begin at 1, which keeps tags above any limit that a person would set.

    Number 0 is the session's shell. Under gVisor its subshells have that tag too, because /proc shows only
    the environment that a process started with.
    """
    return session_serial << _SESSION_SHIFT | command_number


def tag_environment(tag: int) -> dict[str, str]:
    return {TAG_VARIABLE: str(tag)} if TAG_VARIABLE else {}


def session_of(tag: int) -> int:
    return tag >> _SESSION_SHIFT


class Descendants:
    __slots__ = ("_leader", "_owns", "_since", "spared")

    def __init__(self, owns: Callable[[int], bool], leader: int = 0, spared: int = 0) -> None:
        """`leader` is the process that is about to run the command. `spared` is a shell that must live on."""
        self.spared = spared
        self._owns = owns
        self._leader = leader
        self._since = int(clock_gettime(CLOCK_BOOTTIME) * _TICKS_PER_SECOND)

    def send(self, *numbers: int) -> bool:
        """Returns whether there was any process. Parents come first, so none reacts to a child's death."""
        found = self._find()
        for number in numbers:
            for pid in found:
                try:
                    os.kill(pid, number)
                except (ProcessLookupError, PermissionError):
                    pass
        return bool(found)

    async def end(self, still_running: Callable[[], bool] = lambda: False) -> bool:
        """SIGTERM, then SIGKILL after the grace period. True if it came to that.

        It also waits for as long as `still_running` returns true, and calls that at each check.
        """
        self.send(signal.SIGTERM, signal.SIGCONT)
        if await _until_not(lambda: still_running() or self.send(), KILL_GRACE_SECONDS):
            return False
        await self.kill(still_running)
        return True

    async def kill(self, still_running: Callable[[], bool] = lambda: False) -> None:
        def found_any() -> bool:
            still_running()
            return self.send(signal.SIGKILL)

        await _until_not(found_any, _KILL_PATIENCE)

    def _find(self) -> list[int]:
        children: dict[int, list[tuple[int, int, int]]] = {}
        for name in os.listdir("/proc"):
            if name.isdigit() and (fields := _status(name)):
                state, parent, session, threads, start = (
                    fields[0],
                    *map(int, (fields[i] for i in (1, 3, 17, 19))),
                )
                if state != b"Z" or threads > 1:
                    children.setdefault(parent, []).append((int(name), session, start))
        found = []
        alive = {pid for family in children.values() for pid, _, _ in family}
        pending = [(parent, False) for parent in children if parent not in alive]
        for parent, parent_belongs in pending:
            for pid, session, start in children.pop(parent, ()):
                if pid == self.spared:
                    belongs = False
                elif (tag := _tag(pid)) and self._owns(tag):
                    belongs = True
                else:
                    is_anothers = tag != make_tag(session_of(tag), 0)
                    belongs = not is_anothers and (
                        parent_belongs or self._is_leaders(pid, parent, session, start)
                    )
                if belongs:
                    found.append(pid)
                pending.append((pid, belongs))
        return found

    def _is_leaders(self, pid: int, parent: int, session: int, start: int) -> bool:
        if not self._leader:
            return False
        is_new = session == self._leader and start >= self._since and parent in (self._leader, os.getpid())
        return is_new or (pid == self._leader and parent == os.getpid())


def is_stopped(pid: int) -> bool:
    return _status(str(pid))[:1] == [b"T"]


async def _until_not(condition: Callable[[], bool], patience: float) -> bool:
    """It polls, because the guest gets no SIGCHLD for processes that are not its own children."""
    give_up, pause = monotonic() + patience, _FIRST_CHECK
    while condition():
        if monotonic() >= give_up:
            return False
        await loop.sleep(pause)
        pause = min(2 * pause, _SLOWEST_CHECK)
    return True


def _status(pid: str) -> list[bytes]:
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _tag(pid: int) -> int:
    """0 if it has none."""
    if TAG_VARIABLE:
        environment = _read(f"/proc/{pid}/environ", MIB)
        value = environment.partition(f"{TAG_VARIABLE}=".encode())[2].partition(b"\0")[0]
    else:
        value = _read(f"/proc/{pid}/limits").partition(b"Max file locks")[2].lstrip().partition(b" ")[0]
    return int(value) if value.isdigit() and len(value) <= 20 and session_of(int(value)) else 0


def _read(path: str, size: int = 4096) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(size)
    except OSError:
        return b""
