"""Passing a WebSocket on to a server in a sandbox.

After the handshake only bytes are carried. Gathering them into messages would let whoever has the URL, or
the sandbox itself, hold a message's worth of the server's memory with every connection.
"""

import asyncio
import re
from contextlib import suppress

import aiohttp
from aiohttp import hdrs, web

from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.gateway.egress.handshakes import Buffered, Refused, closing_head
from sandkeeper_server.gateway.ports.forwarding import forwarded_headers
from sandkeeper_server.gateway.splice import CHUNK_BYTES, End, splice

_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (101|[2-5]\d\d)( .*)?")


def wants_websocket(request: web.BaseRequest) -> bool:
    return request.headers.get(hdrs.UPGRADE, "").strip().lower() == "websocket" and not request.body_exists


async def forward_websocket(
    request: web.BaseRequest, tunnel: End, scheme: str, idle_timeout: float
) -> web.StreamResponse:
    """Raises `TimeoutError` or `aiohttp.ClientError` if the sandbox gives no answer."""
    sandbox = Buffered(tunnel)
    async with asyncio.timeout(idle_timeout):
        try:
            await sandbox.write(_request_head(request, scheme))
            status, *headers = await sandbox.read_head()
        except (OSError, Refused):
            raise aiohttp.ServerDisconnectedError from None
    if not (answer := _STATUS_LINE.fullmatch(status)) or request.transport is None:
        raise aiohttp.ClientError("the answer cannot be passed on")
    transport = request.transport
    visitor = _Visitor(request, transport)
    if answer[1] == b"101":
        sandbox.unread(b"\r\n".join((status, *headers, b"", b"")))
        await splice(visitor, sandbox)
    else:
        # Nothing more goes in: a reverse proxy's next request on this connection may be for another sandbox.
        sandbox.unread(closing_head(status, headers))
        await _carry_refusal(sandbox, visitor, idle_timeout)
    transport.close()
    return web.Response()  # For aiohttp, which finds the connection closed and sends none of it.


def _request_head(request: web.BaseRequest, scheme: str) -> bytes:
    headers = forwarded_headers(request, scheme)
    headers[hdrs.CONNECTION], headers[hdrs.UPGRADE] = "Upgrade", "websocket"
    first = f"{request.method} {request.rel_url.raw_path_qs} HTTP/1.1"
    lines = (first, *(f"{name}: {value}" for name, value in headers.items()), "", "")
    return "\r\n".join(lines).encode(errors="surrogateescape")


async def _carry_refusal(sandbox: End, visitor: End, idle_timeout: float) -> None:
    with suppress(OSError, SandkeeperError):
        while True:
            async with asyncio.timeout(idle_timeout):
                if not (data := await sandbox.read()):
                    return
                await visitor.write(data)


class _Visitor:
    """The request's connection as an `End`. It takes the place of aiohttp's WebSocket parser."""

    def __init__(self, request: web.BaseRequest, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._writer = request.writer
        self._reader = asyncio.StreamReader(CHUNK_BYTES)
        self._reader.set_transport(transport)
        request.protocol.set_parser(self)  # type: ignore[arg-type]

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self._reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self._reader.feed_eof()

    async def read(self) -> bytes:
        return await self._reader.read(CHUNK_BYTES)

    async def write(self, data: bytes) -> None:
        await self._writer.write(data)

    async def write_eof(self) -> None:
        self._transport.close()
