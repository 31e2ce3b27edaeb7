"""The gateway to exposed ports. A request's host name picks the sandbox and the port.

Every request gets a connection of its own into the sandbox, so none outlives its instance or is shared.
"""

import logging
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Code, Reason, SandkeeperError
from sandkeeper_server.gateway.ports.forwarding import MAX_HEADER_BYTES, forward
from sandkeeper_server.gateway.ports.urls import PortUrls
from sandkeeper_server.gateway.ports.websockets import forward_websocket, wants_websocket
from sandkeeper_server.gateway.settings import GatewaySettings
from sandkeeper_server.lifecycle.manager import LifecycleManager
from sandkeeper_server.lifecycle.requests.views import PortTarget
from sandkeeper_server.link.tunnels import MAX_TUNNELS, connect_to_port

_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 0.5

logger = logging.getLogger(__name__)
# Anybody can send a malformed request. It gets its 400, and is no fault of the server's to report.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class PortGateway:
    def __init__(self, settings: GatewaySettings, listener: socket.socket, manager: LifecycleManager) -> None:
        self.urls = PortUrls.of(settings, listener.getsockname()[1])
        self._settings = settings
        self._listener = listener
        self._manager = manager
        self._open: Counter[str] = Counter()
        server = web.Server(
            self._answer,
            handler_cancellation=True,
            auto_decompress=False,
            logger=logger,
            access_log=None,  # A URL is a credential.
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_SECONDS)

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=socket.SOMAXCONN).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method == "CONNECT":
            return _page(HTTPStatus.METHOD_NOT_ALLOWED, "the gateway is not a proxy")
        deadline = Deadline.after(self._settings.gateway_connect_timeout)
        token = self.urls.token(request.headers.get("Host", ""))
        try:
            target = await self._manager.ports.resolve(token, deadline) if token else None
            if target is None:
                return _not_found()
            with self._counted(target.uid):
                return await self._forward(request, target, deadline)
        except SandkeeperError as error:
            return _explain(error)

    async def _forward(
        self, request: web.BaseRequest, target: PortTarget, deadline: Deadline
    ) -> web.StreamResponse:
        # A forgotten browser tab must not keep a sandbox up: of a WebSocket, only the traffic counts.
        keep_awake, carry = (False, forward_websocket) if wants_websocket(request) else (True, forward)
        tunnel = await self._manager.with_guest(
            target.tenant,
            target.sandbox_id,
            deadline,
            lambda guest: connect_to_port(guest.link, target.port, deadline, keep_awake=keep_awake),
            if_uid=target.uid,
        )
        with closing(tunnel):
            try:
                return await carry(request, tunnel, self.urls.scheme, self._settings.gateway_idle_timeout)
            except TimeoutError:
                return _page(HTTPStatus.GATEWAY_TIMEOUT, f"port {target.port} did not answer in time")
            except aiohttp.ClientError:
                return _page(HTTPStatus.BAD_GATEWAY, f"port {target.port} gave no valid HTTP answer")

    @contextmanager
    def _counted(self, uid: str) -> Iterator[None]:
        if self._open[uid] >= MAX_TUNNELS or self._open.total() >= self._settings.gateway_max_connections:
            raise SandkeeperError(Reason.SANDBOX_BUSY, "too many requests are open", retry_after=1)
        self._open[uid] += 1
        try:
            yield
        finally:
            self._open[uid] -= 1
            if not self._open[uid]:
                del self._open[uid]


def _explain(error: SandkeeperError) -> web.Response:
    """A visitor is not the sandbox's owner, so messages, which can quote its log, stay private."""
    if error.reason in (Reason.SANDBOX_NOT_FOUND, Reason.UID_CHANGED):
        return _not_found()
    if error.reason is Reason.PORT_NOT_LISTENING:
        return _page(HTTPStatus.BAD_GATEWAY, error.message)
    late = error.reason.code is Code.DEADLINE_EXCEEDED
    page = _page(
        HTTPStatus.GATEWAY_TIMEOUT if late else HTTPStatus.SERVICE_UNAVAILABLE,
        f"the sandbox cannot take the request ({error.reason.name})",
    )
    if error.retry_after is not None:
        page.headers["Retry-After"] = str(max(1, round(error.retry_after)))
    return page


def _not_found() -> web.Response:
    return _page(HTTPStatus.NOT_FOUND, "no port is exposed under this host name")


def _page(status: HTTPStatus, explanation: str) -> web.Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return web.Response(status=status, text=f"Sandkeeper: {explanation}\n", headers=headers)
