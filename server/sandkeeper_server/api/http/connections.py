"""The HTTP port's connections, and the limit on them.

A connection is busy while it carries a call whose key has been accepted. At all other times it is idle, also
during its TLS handshake, and may be closed to make room. So those who have no key cannot fill the port.
"""

import asyncio
import logging
import socket
import ssl
from collections import Counter, OrderedDict
from collections.abc import Callable

from aiohttp import StreamReader, web

from sandkeeper_server.api.in_flight import ASSURED_SHARE, RETRY_SECONDS
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.tasks import OwnedTasks

_SPARE = 128
"""Idle connections that a full port still keeps, so that newcomers can be told that it is full."""
_IDLE_SECONDS = 650
"""Longer than load balancers keep a connection, so that none sends a request on one that is closing."""
_MAX_LINE_BYTES = 16 << 10
"""Room for the longest path, percent-encoded."""
_ACCEPT_AGAIN_SECONDS = 0.1

# aiohttp logs each malformed request with a traceback and the request's text, which may hold a key.
_protocol_logger = logging.getLogger(f"{__name__}.protocol")
_protocol_logger.disabled = True


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, on_end: Callable[["Connection"], None]) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            logger=_protocol_logger,
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=_MAX_LINE_BYTES,
        )
        self._on_end = on_end
        self._body: StreamReader | None = None
        self._drop: Callable[[], object] = lambda: None

    async def open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._drop = task.cancel
        try:
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self, accepted, ssl=tls
            )
        except OSError:  # The handshake failed, or took too long.
            self._on_end(self)
        else:
            self._drop = transport.abort

    def drop(self) -> None:
        self._drop()

    def watch_body(self, body: StreamReader) -> None:
        """Have reads of the current request's body fail if it turns out to be malformed."""
        self._body = body
        self._check_body()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._check_body()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._on_end(self)

    def _check_body(self) -> None:
        """aiohttp queues its parser's error as the next request, and leaves the body's reader waiting."""
        if self._messages and self._body is not None and not self._body.is_eof():
            self._body.set_exception(web.RequestPayloadError())


class Connections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: OrderedDict[Connection, None] = OrderedDict()
        """Beginning with the one that has been idle for longest."""
        self._busy: dict[Connection, str] = {}
        """With the tenant of each one's call."""
        self._calls: Counter[str] = Counter()
        self._tasks = OwnedTasks()

    def start_accepting(
        self, listening: socket.socket, server: web.Server, tls: ssl.SSLContext | None
    ) -> None:
        listening.setblocking(False)
        self._tasks.spawn(self._accept(listening, server, tls), "accept HTTP connections")

    async def stop_accepting(self) -> None:
        await self._tasks.close()

    def begin_call(self, connection: Connection, tenant: str) -> None:
        """Raises OVERLOADED. A tenant that has few calls is served even when others have filled the port."""
        if len(self._busy) >= self._limit and self._calls[tenant] >= self._limit // ASSURED_SHARE:
            message = (
                "the HTTP port has as many open calls as http_max_connections allows; "
                "nothing was started, so send the request again shortly"
            )
            raise SandkeeperError(
                Reason.OVERLOADED, message, retry_after=RETRY_SECONDS, metadata={"scope": "server"}
            )
        if connection not in self._idle:
            raise asyncio.CancelledError  # It was closed while its key was checked.
        del self._idle[connection]
        self._busy[connection] = tenant
        self._calls[tenant] += 1

    def end_call(self, connection: Connection) -> None:
        if connection in self._busy:
            self._calls[self._busy.pop(connection)] -= 1
            self._idle[connection] = None

    async def _accept(self, listening: socket.socket, server: web.Server, tls: ssl.SSLContext | None) -> None:
        """The event loop's own server would tell of a connection only after its TLS handshake."""
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listening)
            except OSError:  # The process has run out of descriptors, or the client has already gone.
                await asyncio.sleep(_ACCEPT_AGAIN_SECONDS)
                continue
            while len(self._idle) >= max(self._limit - len(self._busy), _SPARE):
                self._idle.popitem(last=False)[0].drop()
            connection = Connection(server, self._forget)
            self._idle[connection] = None
            self._tasks.spawn(connection.open(accepted, tls), "open an HTTP connection")
            await asyncio.sleep(0)  # Only a connection whose opening has begun can be dropped.

    def _forget(self, connection: Connection) -> None:
        self.end_call(connection)
        self._idle.pop(connection, None)
