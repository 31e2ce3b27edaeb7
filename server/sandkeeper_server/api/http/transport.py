"""The HTTP port: its socket, and which protocol answers each request."""

import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from aiohttp import web

from sandkeeper_server.api.http import browsers, codecs
from sandkeeper_server.api.http.connect import ConnectCall
from sandkeeper_server.api.http.connections import Connection, Connections
from sandkeeper_server.api.http.errors import HttpError
from sandkeeper_server.api.http.exchange import Exchange, check_framing
from sandkeeper_server.api.http.transfers import Transfer
from sandkeeper_server.api.listener import Listener, ListenerSettings
from sandkeeper_server.api.rpc import Route, RpcRunner
from sandkeeper_server.api.status import as_public_error
from sandkeeper_server.errors import ShuttingDown, StartupError
from sandkeeper_server.gateway.settings import host_and_port
from sandkeeper_server.net import tls

_BACKLOG = 1024
_HEALTH_PATH = "/healthz"


class HttpTransport:
    def __init__(self, listener: Listener, settings: ListenerSettings, has_keys: Callable[[], bool]) -> None:
        """Takes the address at once, and answers from `start` on. Raises `StartupError`."""
        self._listener = listener
        self._guard = browsers.BrowserGuard(settings, listener, has_keys)
        self._socket = _bind(listener)
        self._connections = Connections(settings.http_max_connections)
        self._json_thread = ThreadPoolExecutor(1, "json")
        self._codecs: dict[str, codecs.Codec] = {
            "json": codecs.Json(self._json_thread),
            "proto": codecs.Binary(),
        }

    async def start(self, routes: Sequence[Route], runner: RpcRunner) -> None:
        self._routes, self._runner = {route.name: route for route in routes}, runner
        self._server = web.Server(self._serve, handler_cancellation=True)
        keys = self._listener.tls
        context = keys and tls.server_context(keys.chain, keys.key)
        self._connections.start_accepting(self._socket, self._server, context)

    async def stop(self, grace: float) -> None:
        await self._connections.stop_accepting()
        self._socket.close()
        self._server.pre_shutdown()  # Or each idle connection would be waited for.
        await self._server.shutdown(grace)
        self._json_thread.shutdown(wait=False, cancel_futures=True)

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        assert isinstance(connection, Connection)
        connection.watch_body(request.content)
        exchange = Exchange(request, self._runner, partial(self._connections.begin_call, connection))
        try:
            await self._answer(exchange)
        except HttpError as error:
            await exchange.fail(error)
        except Exception as error:
            await exchange.fail(HttpError.of(as_public_error(error)))
        finally:
            self._connections.end_call(connection)
        return exchange.response

    async def _answer(self, exchange: Exchange) -> None:
        request = exchange.request
        if request.path == _HEALTH_PATH:  # Probes send no key, and may speak HTTP/1.0 with no Host.
            if self._runner.is_closed:
                raise ShuttingDown()
            await exchange.finish("text/plain", b"serving\n")
            return
        exchange.response.headers.update(self._guard.admit(request))
        check_framing(request)
        if request.method == "OPTIONS":
            exchange.response.headers.update(browsers.PREFLIGHT)
            await exchange.finish("text/plain")
        elif route := self._routes.get(request.path.removeprefix("/")):
            await ConnectCall(exchange, route, self._codecs, self._runner.in_flight).answer()
        else:
            await Transfer(exchange, self._routes, self._codecs["json"]).answer()


def _bind(listener: Listener) -> socket.socket:
    try:
        if listener.socket_path:
            if Path(listener.socket_path).is_socket():  # `Listener` has found that nobody answers there.
                Path(listener.socket_path).unlink()
            bound = socket.create_server(listener.socket_path, family=socket.AF_UNIX, backlog=_BACKLOG)
            listener.bound(0)
            return bound
        host, port = host_and_port(listener.address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        bound = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        cause = f"cannot listen on {listener.address}: {os.strerror(error.errno or 0)}"
        raise StartupError(f"{cause}; pick another with --http-listen") from None
    # Connections inherit these. They find a client that vanished, so that its commands are cancelled.
    with suppress(AttributeError):  # macOS has other names for them.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 7)
    listener.bound(bound.getsockname()[1])
    return bound
