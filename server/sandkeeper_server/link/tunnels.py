"""TCP connections on a sandbox's loopback, carried over its link to `sandkeeper_guest.tunnels`."""

import math

from sandkeeper_guest.protocol.tunnels import Accept, Connect
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.link.link import Link, Stream

MAX_TUNNELS = 256
"""For a sandbox, in each direction. It leaves most of a link's streams to commands and files."""


class Tunnel:
    """A lost link is a `SandkeeperError`, and a connection that the sandbox has closed an `OSError`."""

    def __init__(self, stream: Stream[None]) -> None:
        self._stream = stream
        self._sending = self._receiving = True

    async def read(self) -> bytes:
        message = await self._stream.receive() if self._receiving else None
        data = message.body if message else b""
        self._receiving = bool(data)
        return data

    async def write(self, data: bytes) -> None:
        if self._stream.ended:
            raise ConnectionResetError("the sandbox has closed the connection")
        if data:
            await self._stream.send(body=data)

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
        await stream.accepted()
    return Tunnel(stream)


async def accept_connection(link: Link) -> Tunnel:
    """Wait, for as long as it takes, until a program in the sandbox connects to the proxy's port."""
    stream = link.open(Accept(), Deadline.after(math.inf))
    await stream.accepted()
    return Tunnel(stream)
