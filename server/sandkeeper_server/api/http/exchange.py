"""One HTTP request and its answer."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from sandkeeper_server.api.http.errors import HttpError
from sandkeeper_server.api.rpc import Receive, Route, RpcRunner, Send
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument

_PIECE_BYTES = 256 << 10
_LAST_WRITE_SECONDS = 300
"""The call is over by then, so no deadline of its own ends the wait for a client that has stopped reading."""
# What a sandbox wrote must never be run or shown as a page of this origin, or be embedded by another.
_ALWAYS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Server": "sandkeeper",
    "X-Content-Type-Options": "nosniff",
}


class Exchange:
    """Its reads and writes raise `CancelledError` once the client has gone, as `RpcRunner` expects."""

    def __init__(self, request: web.BaseRequest, runner: RpcRunner, admit: Callable[[str], None]) -> None:
        """`admit` is given the call's tenant once that is known, and raises to refuse the call."""
        self.request = request
        self.response = web.StreamResponse(headers=_ALWAYS)
        self._runner = runner
        self._admit = admit
        self._invited = False

    async def run(self, route: Route, receive: Receive, send: Send) -> Any:
        headers = {name.lower(): value for name, value in self.request.headers.items()}
        remaining = _time_remaining(headers)

        async def admit_and_receive(tenant: str) -> tuple[Any, int]:
            self._admit(tenant)
            if remaining is not None:
                return await receive(tenant)
            # Even a call that may last for ever must finish its request.
            deadline = Deadline.after(self._runner.settings.default_deadline)
            async with deadline.phase("queueing", traced=False):
                return await receive(tenant)

        return await self._runner.run(route, admit_and_receive, headers, remaining, send)

    async def read(self, most: int) -> bytes:
        """Fewer than `most` bytes only if the body ends."""
        data = bytearray()
        with self._with_client():
            await self._invite_body()
            # A larger read would enlarge aiohttp's buffer to twice its size.
            while piece := await self.request.content.read(min(most - len(data), _PIECE_BYTES)):
                data += piece
        return bytes(data)

    async def pieces(self) -> AsyncGenerator[bytes]:
        """The body as it arrives. It ends normally only if the body is whole."""
        with self._with_client():
            await self._invite_body()
            async for piece in self.request.content.iter_chunked(_PIECE_BYTES):
                yield piece

    async def write(self, content_type: str, data: bytes) -> None:
        """A part of an answer whose length is not known."""
        with self._with_client():
            await self._begin(content_type)
            await self.response.write(data)

    async def finish(self, content_type: str, data: bytes = b"") -> None:
        if not self.response.prepared:
            self.response.content_length = len(data)
        try:
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                with self._with_client():
                    await self._begin(content_type)
                    await self.response.write_eof(b"" if self.request.method == "HEAD" else data)
        except TimeoutError:
            self._break_off()
        except asyncio.CancelledError:
            # aiohttp raises this too after a write that a deadline cut short. It then closes the connection,
            # which waits with no limit for the client to read the rest.
            if transport := self.request.transport:
                asyncio.get_running_loop().call_later(_LAST_WRITE_SECONDS, transport.abort)
            raise

    async def fail(self, error: HttpError) -> None:
        if self.response.prepared:
            self._break_off()
            return
        self.response.set_status(error.status)
        self.response.headers.update(error.headers)
        if not self.request.content.at_eof():
            self.response.force_close()  # The rest of the body may never come.
        await self.finish("application/json", json.dumps(error.json).encode() + b"\n")

    def _break_off(self) -> None:
        """The answer lacks its last chunk, from which the client knows that it is not whole."""
        if self.request.transport:
            self.request.transport.abort()

    async def _begin(self, content_type: str) -> None:
        if not self.response.prepared:
            self.response.content_type = content_type
            await self.response.prepare(self.request)

    async def _invite_body(self) -> None:
        """curl waits for this before a large body, so a refused upload is never sent."""
        if not self._invited and self.request.headers.get("Expect", "").lower() == "100-continue":
            self._invited = True
            await self.request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    @contextmanager
    def _with_client(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            raise asyncio.CancelledError from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise InvalidArgument("request", "its body is cut short, or its chunks are malformed") from None


def check_framing(request: web.BaseRequest) -> None:
    if request.version < HttpVersion11:
        message = "use HTTP/1.1; over HTTP/1.0 a download that broke off would look whole"
        raise HttpError(HTTPStatus.HTTP_VERSION_NOT_SUPPORTED, "unimplemented", message)
    require_uncompressed(request, "Content-Encoding")


def require_uncompressed(request: web.BaseRequest, header: str) -> None:
    if request.headers.get(header, "identity").lower() != "identity":
        message = f"{header} may only be identity; send the body uncompressed"
        raise HttpError(HTTPStatus.NOT_IMPLEMENTED, "unimplemented", message)


def _time_remaining(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := headers.get("connect-timeout-ms")) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,10}", milliseconds):
        raise InvalidArgument("Connect-Timeout-Ms", "must be a whole number of milliseconds, such as 30000")
    return int(milliseconds) / 1000
