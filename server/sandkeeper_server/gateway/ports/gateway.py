"""The gateway to exposed ports. A request's host name picks the sandbox and the port.

Every request gets a connection of its own into the sandbox, so none outlives its instance or is shared.
"""

import asyncio
import socket
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus

import h11

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Code, Reason, SandkeeperError
from sandkeeper_server.gateway.http import HttpConnection, check_head, date_header
from sandkeeper_server.gateway.ports.forwarding import BROKEN, MAX_HEAD_BYTES, Visit, forward
from sandkeeper_server.gateway.ports.urls import PortUrls
from sandkeeper_server.gateway.settings import GatewaySettings
from sandkeeper_server.gateway.splice import SocketEnd
from sandkeeper_server.lifecycle.manager import LifecycleManager
from sandkeeper_server.lifecycle.requests.views import PortTarget
from sandkeeper_server.link.tunnels import MAX_TUNNELS, connect_to_port
from sandkeeper_server.tasks import OwnedTasks

_KEEP_ALIVE_SECONDS = 75
_LINGER_SECONDS = 10
_SPARE_CONNECTIONS = 128
"""Idle ones that a full gateway still keeps, so that newcomers can be told that it is full."""
# For probes that cannot speak gRPC over TLS, such as a kubelet's. Under a port's host it is the sandbox's.
_HEALTH_PATH = b"/healthz"
_NOT_EXPOSED = "no port is exposed under this host name"


class _OwnPage(Exception):
    """The gateway's own answer, in place of a sandbox's."""

    def __init__(self, status: HTTPStatus, explanation: str, retry_after: float | None = None) -> None:
        self.status, self.body = status, f"Sandkeeper: {explanation}\n".encode()
        self.headers = [
            date_header(),
            (b"Content-Type", b"text/plain; charset=utf-8"),
            (b"Content-Length", b"%d" % len(self.body)),
            (b"Cache-Control", b"no-store"),
            (b"X-Content-Type-Options", b"nosniff"),
            (b"Connection", b"close"),
        ]
        if retry_after is not None:
            self.headers.append((b"Retry-After", b"%d" % max(1, round(retry_after))))


class _VisitorProtocol(asyncio.StreamReaderProtocol):
    """Cancels a connection's task when the visitor leaves, so that its request keeps no sandbox awake."""

    _serving: asyncio.Task[None] | None = None

    def __init__(self, spawn: Callable[[SocketEnd, str], asyncio.Task[None]]) -> None:
        def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            end = SocketEnd(reader, writer)
            self._serving = spawn(end, (writer.get_extra_info("peername") or ["unknown"])[0])
            self._serving.add_done_callback(lambda _: end.close())

        super().__init__(asyncio.StreamReader(), connected)

    def eof_received(self) -> bool:
        return False  # Close the connection: a visitor that has stopped sending has left.

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        if self._serving is not None:
            self._serving.cancel()


class PortGateway:
    def __init__(self, settings: GatewaySettings, listener: socket.socket, manager: LifecycleManager) -> None:
        self.urls = PortUrls.of(settings, listener.getsockname()[1])
        self._settings = settings
        self._listener = listener
        self._manager = manager
        self._open: Counter[str] = Counter()
        self._connections = OwnedTasks()
        self._idle: OrderedDict[asyncio.Task[None], None] = OrderedDict()
        """The tasks of the connections that have no request at a sandbox, beginning with the longest idle."""

    async def start(self) -> None:
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # Connections inherit it.
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _VisitorProtocol(self._admit), sock=self._listener, backlog=socket.SOMAXCONN
        )

    async def close(self) -> None:
        self._server.close()
        await self._connections.close()

    def _admit(self, end: SocketEnd, client_address: str) -> asyncio.Task[None]:
        """Anyone may connect, so the connections that have been idle for longest make room."""
        room = self._settings.gateway_max_connections - self._open.total()
        while len(self._idle) >= max(room, _SPARE_CONNECTIONS):
            self._idle.popitem(last=False)[0].cancel()
        task = self._connections.spawn(self._serve(end, client_address), "gateway connection")
        self._idle[task] = None
        task.add_done_callback(lambda _: self._idle.pop(task, None))
        return task

    async def _serve(self, end: SocketEnd, client_address: str) -> None:
        visitor = HttpConnection(end, h11.SERVER, MAX_HEAD_BYTES)
        with suppress(*BROKEN):
            await self._answer_requests(visitor, client_address)
            # Closing with a body unread would reset the connection, and the visitor could lose the answer.
            await end.write_eof()
            async with asyncio.timeout(_LINGER_SECONDS):
                while await end.read():
                    pass

    async def _answer_requests(self, visitor: HttpConnection, client_address: str) -> None:
        try:
            while True:
                request = None
                request = await _next_request(visitor)
                await self._answer(Visit(visitor, request, client_address, self.urls.scheme))
                if not (visitor.state.our_state is visitor.state.their_state is h11.DONE):
                    return
                visitor.state.start_next_cycle()
        except _OwnPage as page:
            # Once an answer has begun, only the end of the connection can tell that it is not whole.
            if visitor.state.our_state in (h11.IDLE, h11.SEND_RESPONSE):
                head = h11.Response(status_code=page.status, reason=page.status.phrase, headers=page.headers)
                async with asyncio.timeout(_LINGER_SECONDS):
                    await visitor.send(head)
                    if request is None or request.method != b"HEAD":
                        await visitor.send(h11.Data(page.body))

    async def _answer(self, visit: Visit) -> None:
        if visit.request.method == b"CONNECT":
            raise _OwnPage(HTTPStatus.METHOD_NOT_ALLOWED, "the gateway is not a proxy")
        deadline = Deadline.after(self._settings.gateway_connect_timeout)
        token = self.urls.token(visit.host.decode(errors="replace"))
        if token is None and visit.request.target == _HEALTH_PATH:
            raise _OwnPage(HTTPStatus.OK, "serving")
        try:
            target = await self._manager.ports.resolve(token, deadline) if token else None
            if target is None:
                raise _OwnPage(HTTPStatus.NOT_FOUND, _NOT_EXPOSED)
            with self._counted(target.uid):
                await self._forward(visit, target, deadline)
        except SandkeeperError as error:
            raise _page_for(error) from None

    async def _forward(self, visit: Visit, target: PortTarget, deadline: Deadline) -> None:
        # A WebSocket keeps a sandbox awake only while it carries data, since browser tabs get forgotten.
        keep_awake = not visit.wants_websocket
        tunnel = await self._manager.access.with_guest(
            target.tenant,
            target.sandbox_id,
            deadline,
            lambda guest: connect_to_port(guest.link, target.port, deadline, keep_awake=keep_awake),
            if_uid=target.uid,
        )
        with closing(tunnel):
            try:
                await forward(visit, tunnel, self._settings.gateway_idle_timeout)
            except TimeoutError:
                raise _OwnPage(
                    HTTPStatus.GATEWAY_TIMEOUT, f"port {target.port} did not answer in time"
                ) from None
            except BROKEN:
                raise _OwnPage(
                    HTTPStatus.BAD_GATEWAY, f"port {target.port} gave no valid HTTP answer"
                ) from None

    @contextmanager
    def _counted(self, uid: str) -> Iterator[None]:
        if self._open[uid] >= MAX_TUNNELS or self._open.total() >= self._settings.gateway_max_connections:
            raise SandkeeperError(Reason.SANDBOX_BUSY, "too many requests are open", retry_after=1)
        task = asyncio.current_task()
        assert task is not None
        self._idle.pop(task, None)
        self._open[uid] += 1
        try:
            yield
        finally:
            self._idle[task] = None
            self._open[uid] -= 1
            if not self._open[uid]:
                del self._open[uid]


async def _next_request(visitor: HttpConnection) -> h11.Request:
    try:
        async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
            request = await visitor.receive()
        if not isinstance(request, h11.Request):
            raise ConnectionResetError
        check_head(request)
    except h11.RemoteProtocolError:
        raise _OwnPage(HTTPStatus.BAD_REQUEST, "the request is malformed, or its head too long") from None
    return request


def _page_for(error: SandkeeperError) -> _OwnPage:
    """A visitor is not the sandbox's owner, so messages, which can quote its log, stay private."""
    if error.reason in (Reason.SANDBOX_NOT_FOUND, Reason.UID_CHANGED):
        return _OwnPage(HTTPStatus.NOT_FOUND, _NOT_EXPOSED)
    if error.reason is Reason.PORT_NOT_LISTENING:
        return _OwnPage(HTTPStatus.BAD_GATEWAY, error.message)
    late = error.reason.code is Code.DEADLINE_EXCEEDED
    status = HTTPStatus.GATEWAY_TIMEOUT if late else HTTPStatus.SERVICE_UNAVAILABLE
    return _OwnPage(status, f"the sandbox cannot take the request ({error.reason.name})", error.retry_after)
