"""Freezes an instance for a moment, by a small process that ends the pause even if the server dies."""

import asyncio
import errno
import socket
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from sandkeeper_server.providers.local.cgroups import Cgroup
from sandkeeper_server.providers.local.processes import Process
from sandkeeper_server.providers.local.threads import Threads
from sandkeeper_server.tasks import outlast_cancellation

# `cat` ends when the server closes its socket, or dies. An instance that has ended has nothing to freeze.
_PAUSE = """
trap '' HUP INT TERM PIPE
echo "$2" >"$1" || ! [ -e "$1" ] || exit
echo paused
timeout -s KILL "$4" cat
echo "$3" >"$1"
"""


@asynccontextmanager
async def paused(
    cgroup: Cgroup, at_most: float, command_prefix: Sequence[str], threads: Threads
) -> AsyncIterator[None]:
    """Does nothing where the cgroup cannot freeze."""
    if cgroup.freezer is None:
        yield
        return
    command = [*command_prefix, "/bin/sh", "-c", _PAUSE, "sandkeeper-pause", *map(str, cgroup.freezer)]
    children: list[subprocess.Popen[bytes]] = []
    ours, theirs = socket.socketpair()
    try:
        with theirs:
            await threads.run(lambda: children.append(_spawn([*command, str(at_most)], theirs.fileno())))
        ours.setblocking(False)
        if not await asyncio.get_running_loop().sock_recv(ours, 16) and cgroup.freezer[0].exists():
            raise OSError(errno.EIO, "cannot pause the sandbox")
        yield
    finally:
        ours.close()
        if children:
            # Waiting keeps its thaw out of the next pause.
            await outlast_cancellation(asyncio.ensure_future(_finish(children[0], cgroup, threads)))


def _spawn(command: Sequence[str], server: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=server, stdout=server, stderr=subprocess.DEVNULL, cwd="/", start_new_session=True
    )


async def _finish(child: subprocess.Popen[bytes], cgroup: Cgroup, threads: Threads) -> None:
    if process := Process.find(child.pid):
        await process.ended()
    if child.wait():  # Someone may have killed it before the thaw.
        with suppress(OSError):
            await threads.run(cgroup.set_frozen, False)
