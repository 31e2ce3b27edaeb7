"""Links to guests on this host. Each guest is handed a listening socket that has no name in its container.

Sandboxed code can therefore neither replace that socket nor delete it. The only part of the host that a
container sees is an empty, read-only directory, where the hand-over took place.
"""

import asyncio
import os
import shutil
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sandkeeper_server.link.stream import SocketStream
from sandkeeper_server.providers.contract import Instance
from sandkeeper_server.providers.guest_bundle import HandedOver

_MOUNT_POINT = "/dev/.sandkeeper"
_HAND_OVER = "hand-over"
_BACKLOG = 64
_LIFE_CHECK_INTERVAL = 0.5

LISTEN = HandedOver(f"{_MOUNT_POINT}/{_HAND_OVER}")


class GuestSockets:
    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()

    def mount(self, sandbox_uid: str) -> dict[str, Any]:
        shared = self._shared(sandbox_uid)
        return {"Type": "bind", "Source": str(shared), "Target": _MOUNT_POINT, "ReadOnly": True}

    def has(self, sandbox_uid: str) -> bool:
        return (self._directory / sandbox_uid).is_dir()

    async def hand_over(
        self, instance: Instance, start: Callable[[], Awaitable[object]], lives: Callable[[], Awaitable[bool]]
    ) -> None:
        """Call `start`, and give the guest its socket, unless it dies before it asks."""
        shared = self._shared(instance.sandbox_uid)
        for stale in (*shared.parent.glob("*.sock"), shared / _HAND_OVER):
            stale.unlink(missing_ok=True)
        with _listening(self._path(instance)) as listener, _listening(shared / _HAND_OVER) as meeting:
            try:
                await start()
                while not await _give(meeting, listener) and await lives():
                    pass
            finally:
                (shared / _HAND_OVER).unlink()

    async def connect(self, instance: Instance) -> SocketStream:
        with _short(self._path(instance)) as path:
            return await SocketStream.connect(path)

    def remove(self, sandbox_uid: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._directory / sandbox_uid)

    def _path(self, instance: Instance) -> Path:
        return self._directory / instance.sandbox_uid / f"{instance.instance_id}.sock"

    def _shared(self, sandbox_uid: str) -> Path:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        shared = self._directory / sandbox_uid / "shared"
        shared.mkdir(parents=True, exist_ok=True)
        return shared


async def _give(meeting: socket.socket, listener: socket.socket) -> bool:
    loop, asked = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(meeting.fileno(), asked.set)
    try:
        async with asyncio.timeout(_LIFE_CHECK_INTERVAL):
            await asked.wait()
    except TimeoutError:
        return False
    finally:
        loop.remove_reader(meeting.fileno())
    with meeting.accept()[0] as guest:
        socket.send_fds(guest, [b"\0"], [listener.fileno()])
    return True


@contextmanager
def _listening(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        with _short(path) as address:
            listener.bind(address)
        listener.listen(_BACKLOG)
        yield listener


@contextmanager
def _short(path: Path) -> Iterator[str]:
    """A name for `path` that fits the 108 bytes of a socket address."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)
