"""TCP connections on a sandbox's loopback, carried over its link to `sandkeeper_guest.tunnels`."""

import math
from typing import Self

from sandkeeper_guest import frames
from sandkeeper_guest.protocol.limits import MAX_TUNNELS as MAX_TUNNELS
from sandkeeper_guest.protocol.tunnels import Accept, Connect, Connected
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.link.link import Link, Stream
from sandkeeper_server.link.replies import LinkLost


class Tunnel:
    """A lost link is a `SandkeeperError`, and a connection that the sandbox has closed an `OSError`."""

    def __init__(self, stream: Stream[None], window: int) -> None:
        self._stream = stream
        self._window = window
        self._sending = self._receiving = True

    @classmethod
    async def accepted(cls, stream: Stream[None]) -> Self:
        message = await stream.accepted()
        try:
            window = min(message.parse(Connected).window or frames.WINDOW, frames.WINDOW)
        except LinkLost:
            stream.close()
            raise
        stream.narrow_send_window(window)
        return cls(stream, window)

    async def read(self) -> bytes:
        message = await self._stream.receive() if self._receiving else None
        data = message.body if message else b""
        self._receiving = bool(data)
        return data

    async def write(self, data: bytes) -> None:
        if self._stream.ended:
            raise ConnectionResetError("the sandbox has closed the connection")
        for start in range(0, len(data), self._window):
            await self._stream.send(body=data[start : start + self._window])

    async def write_eof(self) -> None:
        if self._sending:
            self._sending = False
            await self._stream.send()

    async def finish(self, deadline: Deadline) -> None:
        """Wait until the sandbox has all that was written; `close` would drop what is still on its way."""
        self._stream.deadline = deadline
        await self.write_eof()
        await self._stream.result()

    def close(self) -> None:
        self._stream.close()


async def connect_to_port(link: Link, port: int, deadline: Deadline, *, keep_awake: bool) -> Tunnel:
    """`deadline` is for connecting. The tunnel lasts until it is closed."""
    async with deadline.phase("connect"):
        stream = link.open(Connect(port=port, keep_awake=keep_awake), Deadline.after(math.inf))
        return await Tunnel.accepted(stream)


async def accept_connection(link: Link) -> Tunnel:
    """Wait, for as long as it takes, until a program in the sandbox connects to the proxy's port."""
    return await Tunnel.accepted(link.open(Accept(), Deadline.after(math.inf)))
