"""HTTP/1 over an `End`, parsed by h11. The egress proxy and the port gateway share it."""

from collections.abc import Iterable
from email.utils import formatdate
from typing import Any

import h11

from sandkeeper_server.gateway.splice import Buffered, End

MAX_HEAD_BYTES = 64 * 1024

Headers = list[tuple[bytes, bytes]]


class HttpConnection:
    """`role` is ours: `h11.SERVER` or `h11.CLIENT`. Malformed input raises `h11.RemoteProtocolError`."""

    def __init__(self, end: End, role: type[Any], max_head_bytes: int = MAX_HEAD_BYTES) -> None:
        self._end = end if isinstance(end, Buffered) else Buffered(end)
        self.state = h11.Connection(role, max_head_bytes)

    async def receive(self) -> object:
        """The next of h11's events."""
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self._end.read())
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.state.send(event):
            await self._end.write(data)

    def detach(self) -> End:
        """Stop parsing. The result reads on from the end of the last event."""
        self._end.unread(self.state.trailing_data[0])
        return self._end


def date_header() -> tuple[bytes, bytes]:
    return b"Date", formatdate(usegmt=True).encode()


def without(names: Iterable[bytes], headers: Headers) -> Headers:
    """`names` are in lower case."""
    dropped = set(names)
    return [(name, value) for name, value in headers if name.lower() not in dropped]
