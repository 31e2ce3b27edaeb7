"""Copies, measures and removes sandboxes' trees, in child processes that end with their caller's deadline.

Only a small tree is removed in the server itself, which takes less time than starting a process.
"""

import asyncio
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandkeeper_guest.runtime import libc
from sandkeeper_server.providers.id_map import IdMap
from sandkeeper_server.providers.local.processes import Process
from sandkeeper_server.providers.local.threads import Threads
from sandkeeper_server.providers.tree_worker.trimming import trim
from sandkeeper_server.tasks import OwnedTasks, outlast_cancellation

_WORKER = (sys.executable, "-P", str(Path(__file__).parents[1] / "tree_worker/__main__.py"))
_AS_OWNER = ("--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL", "--dev-bind", "/", "/", "--")
_AT_ONCE = 8
_LINGER_SECONDS = 5
"""How long a worker waits for another job. A small one takes far less time than starting Python does."""

Command = Sequence[str | Path]


@dataclass(frozen=True)
class TreeCommands:
    """An ordinary user gets past a sandbox's owners and modes only as root of a user namespace."""

    ids: IdMap
    bubblewrap: Path | None
    """Set where only it may make that namespace."""

    def worker(self, *arguments: str | Path) -> Command:
        if os.geteuid() == 0:
            return [*_WORKER, "", *arguments]
        if self.bubblewrap:
            return [self.bubblewrap, *_AS_OWNER, *_WORKER, "", *arguments]
        return [*_WORKER, self.ids.argument, *arguments]

    def remove(self, tree: Path) -> Command:
        if os.geteuid() == 0:
            return [shutil.which("rm") or "/bin/rm", "-rf", "--", tree]
        return self.worker("remove", tree)


class _Worker:
    """A worker that does one job after another, until one fails or it is ended."""

    def __init__(self, command: Command) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._child = _spawn(command, theirs.fileno(), theirs.fileno(), subprocess.DEVNULL)
        self._channel.setblocking(False)

    async def perform(self, *words: str | Path) -> int:
        loop = asyncio.get_running_loop()
        with suppress(ConnectionError):
            await loop.sock_sendall(self._channel, b"\0".join(map(os.fsencode, words)))
            if answer := await loop.sock_recv(self._channel, 64):
                return int(answer)
        raise _failure(await _exit_code(self._child) or errno.EIO)

    async def end(self) -> None:
        self._channel.close()
        await _kill(self._child)


class Trees:
    def __init__(self, commands: TreeCommands, threads: Threads) -> None:
        self._tasks = OwnedTasks()
        self._idle: dict[_Worker, asyncio.Event] = {}
        """Each event says that the worker has been taken again."""
        self._commands = commands
        self._threads = threads
        # Apart, so that long copies never hold up a destroy or the disk limit.
        self._copying, self._measuring, self._removing = (asyncio.Semaphore(_AT_ONCE) for _ in range(3))

    async def copy(self, layers: Sequence[Path], target: Path, *, over_others: bool) -> int:
        """Make one layer of `layers`, topmost first, and give its size. `over_others`: it lies over more."""
        marks = "trusted" if os.geteuid() == 0 else "user"
        verb = "merge" if over_others else "flatten"
        async with self._copying:
            return await self._in_worker(verb, marks, target, *layers)

    async def _in_worker(self, *words: str | Path) -> int:
        workers: list[_Worker] = []
        try:
            if self._idle:
                worker, taken = self._idle.popitem()
                workers.append(worker)
                taken.set()
            else:
                await self._threads.run(lambda: workers.append(_Worker(self._commands.worker("serve"))))
            answer = await workers[0].perform(*words)
            self._linger(workers.pop())
            return answer
        finally:
            if workers:
                await workers[0].end()

    def _linger(self, worker: _Worker) -> None:
        taken = self._idle[worker] = asyncio.Event()

        async def end_unless_taken() -> None:
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(taken.wait(), _LINGER_SECONDS)
            finally:
                if not taken.is_set():
                    del self._idle[worker]
                    await worker.end()

        self._tasks.spawn(end_unless_taken(), "idle tree worker")

    async def flush(self, tree: Path) -> None:
        """One flush of the whole file system takes far less than one for each file."""
        code, output = await self._run([shutil.which("sync") or "/bin/sync", "-f", tree])
        if code:
            raise OSError(errno.EIO, f"cannot write the copy to the disk: {output[:200]!r}")

    async def measure(self, trees: Sequence[Path]) -> list[int | None]:
        """The bytes that each takes, or None for one that is nested too deeply to tell."""
        sizes = await self._sizes(self._commands.worker("measure", *trees))
        return [size if size >= 0 else None for size in sizes]

    async def held_open(self, guests: Sequence[int]) -> list[int]:
        """The bytes of the deleted files that each guest's sandbox still has open."""
        return await self._sizes([*_WORKER, "", "held", *map(str, guests)]) if guests else []

    async def remove(self, tree: Path) -> None:
        """Nothing may be changing the tree."""
        if await self._threads.run(trim, str(tree)):
            return
        async with self._removing:
            # The files of a subordinate id are closed to the server itself.
            if os.geteuid() and self._commands.ids.many and await self._in_worker("trim", tree):
                return
            code, output = await self._run(self._commands.remove(tree))
        if code:
            raise OSError(errno.EIO, f"cannot remove {tree}: {output[:200]!r}")

    async def close(self) -> None:
        await self._tasks.close()
        while self._idle:  # A task that is cancelled before it begins has not ended its worker.
            await self._idle.popitem()[0].end()

    async def _sizes(self, command: Command) -> list[int]:
        async with self._measuring:
            code, output = await self._run(command)
        if code:
            raise _failure(code)
        return list(map(int, output.split()))

    async def _run(self, command: Command) -> tuple[int, bytes]:
        children: list[subprocess.Popen[bytes]] = []
        with os.fdopen(libc.memfd_create("output"), "rb", buffering=0) as output:
            try:
                await self._threads.run(
                    lambda: children.append(
                        _spawn(command, subprocess.DEVNULL, output.fileno(), output.fileno())
                    )
                )
                return await _exit_code(children[0]), os.pread(output.fileno(), 1 << 16, 0)
            finally:
                if children:
                    await _kill(children[0])


def _spawn(command: Command, stdin: int, stdout: int, stderr: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=stdin, stdout=stdout, stderr=stderr, cwd="/", start_new_session=True
    )


async def _kill(child: subprocess.Popen[bytes]) -> None:
    if child.returncode is None:
        # Until it is reaped, no other process can have its id.
        os.killpg(child.pid, signal.SIGKILL)
        await outlast_cancellation(asyncio.ensure_future(_exit_code(child)))


async def _exit_code(child: subprocess.Popen[bytes]) -> int:
    if process := Process.find(child.pid):
        await process.ended()
    return child.wait()


def _failure(code: int) -> OSError:
    if code == errno.EMFILE:
        return OSError(errno.ELOOP, "the sandbox's directories are nested too deeply to copy")
    return OSError(code, os.strerror(code) if code > 0 else "the process that read the files was killed")
