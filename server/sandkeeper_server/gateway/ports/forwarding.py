"""Passing one HTTP request on to a server in a sandbox, and its answer back."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from http import HTTPStatus
from typing import Any

import aiohttp
from aiohttp import hdrs, web
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from sandkeeper_server.gateway.splice import End, SocketEnd, splice

MAX_HEADER_BYTES = 64 * 1024
_HOP_HEADERS = frozenset(
    (
        "connection",
        "expect",
        "keep-alive",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    )
)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class _OneConnection(aiohttp.BaseConnector):
    """Hands out the one socket that it has, so nothing that a sandbox answers makes the server dial."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(force_close=True)
        self._connection: socket.socket | None = connection

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> ResponseHandler:
        connection, self._connection = self._connection, None
        if connection is None:
            raise aiohttp.ServerDisconnectedError
        _, protocol = await self._loop.create_connection(self._factory, sock=connection)
        return protocol


@asynccontextmanager
async def _session_over(tunnel: End, idle_timeout: float) -> AsyncIterator[aiohttp.ClientSession]:
    """A session for one request, which leaves bodies and headers as they are."""
    ours, theirs = socket.socketpair()
    with ours, theirs, closing(SocketEnd(*await asyncio.open_connection(sock=ours))) as end:
        carrying = asyncio.create_task(splice(tunnel, end))
        carrying.add_done_callback(lambda _: end.close())
        try:
            async with aiohttp.ClientSession(
                connector=_OneConnection(theirs),
                timeout=aiohttp.ClientTimeout(sock_read=idle_timeout),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=(hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.USER_AGENT, hdrs.CONTENT_TYPE),
                auto_decompress=False,
                max_field_size=MAX_HEADER_BYTES,
            ) as session:
                yield session
        finally:
            carrying.cancel()
            await asyncio.wait([carrying])


async def forward(
    request: web.BaseRequest, tunnel: End, scheme: str, idle_timeout: float
) -> web.StreamResponse:
    """Raises `TimeoutError` or `aiohttp.ClientError` if the sandbox gives no answer."""
    path, _, query = request.rel_url.raw_path_qs.partition("?")
    url = URL.build(scheme="http", host="sandbox", path=path, query_string=query, encoded=True)
    headers = forwarded_headers(request, scheme)
    if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    answer = None

    async def body() -> AsyncIterator[bytes]:
        async for data in request.content.iter_any():
            if answer is None and not silence.expired():
                silence.reschedule(asyncio.get_running_loop().time() + idle_timeout)
            yield data

    async with _session_over(tunnel, idle_timeout) as session:
        # The session's own timeout begins only once the whole request is sent.
        async with asyncio.timeout(idle_timeout) as silence:
            data = body() if request.body_exists else None
            answer = await session.request(
                request.method, url, headers=headers, data=data, allow_redirects=False
            )
        async with answer:
            return await _relay(answer, request, idle_timeout)


def forwarded_headers(request: web.BaseRequest, scheme: str) -> CIMultiDict[str]:
    headers = _end_to_end(request.headers)
    headers[hdrs.X_FORWARDED_HOST], headers[hdrs.X_FORWARDED_PROTO] = request.headers[hdrs.HOST], scheme
    earlier_hops = headers.popall(hdrs.X_FORWARDED_FOR, [])
    headers[hdrs.X_FORWARDED_FOR] = ", ".join((*earlier_hops, request.remote or "unknown"))
    return headers


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    named = {name.strip().lower() for name in ",".join(headers.getall(hdrs.CONNECTION, ())).split(",")}
    dropped = _HOP_HEADERS | named
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


async def _relay(
    answer: aiohttp.ClientResponse, request: web.BaseRequest, idle_timeout: float
) -> web.StreamResponse:
    head = "".join((answer.reason or "", *answer.headers.values()))
    if answer.status < HTTPStatus.OK or _CONTROL.search(head):
        raise aiohttp.ClientError("the answer's head cannot be passed on")
    response = web.StreamResponse(
        status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers)
    )
    if request.version < aiohttp.HttpVersion11:
        response.force_close()  # There are no chunks to say where a body of unknown length ends.
    try:
        await response.prepare(request)
        async for data in answer.content.iter_any():
            async with asyncio.timeout(idle_timeout):
                await response.write(data)
        await response.write_eof()
    except (aiohttp.ClientError, OSError):
        # Too late for a status. A broken connection is what tells the client that the body is not whole.
        if request.transport:
            request.transport.abort()
    return response
