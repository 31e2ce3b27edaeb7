"""Joins standard input and output to the guest's socket, for providers that can only run a program."""

import _socket
import os
import time

from sandkeeper_guest import frames
from sandkeeper_guest.runtime import loop

_CONNECT_PATIENCE = 30.0
_CONNECT_INTERVAL = 0.01


def relay(path: str, silence: float | None) -> None:
    """Ends when either side does, or when the server has sent nothing for `silence` seconds."""
    guest = _connect(path)
    for fd in (0, 1, guest):
        os.set_blocking(fd, False)
    loop.run(_both_ways(guest, silence))


def _connect(path: str) -> int:
    """The guest may still be starting."""
    give_up = time.monotonic() + _CONNECT_PATIENCE
    while True:
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.connect(path)
            return connection.detach()
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            if time.monotonic() > give_up:
                raise SystemExit(f"no guest listens on {path}") from None
            time.sleep(_CONNECT_INTERVAL)


async def _both_ways(guest: int, silence: float | None) -> None:
    ended: loop.Future[None] = loop.Future()
    for copy in (_copy(0, guest, silence), _copy(guest, 1, None)):
        loop.spawn(copy).when_done(lambda: ended.resolve(None))
    await ended


async def _copy(source: int, target: int, silence: float | None) -> None:
    while True:
        with loop.timeout(silence):
            data = await loop.read(source, frames.CHUNK_BYTES)
        if not data:
            return
        await loop.write(target, data)
