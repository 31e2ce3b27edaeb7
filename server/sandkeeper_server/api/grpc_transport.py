"""Carries RPCs over gRPC. No other module of the server imports gRPC.

Handlers are wrapped here and not by gRPC's interceptors, which would cost several tasks for each call.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status

from sandkeeper_server.api.fields import MAX_REQUEST_BYTES
from sandkeeper_server.api.in_flight import ReadingTurns
from sandkeeper_server.api.listener import Listener
from sandkeeper_server.api.rpc import Route, RpcRunner
from sandkeeper_server.api.status import status_of
from sandkeeper_server.errors import InvalidArgument, SandkeeperError, StartupError

_MAX_WAITING_CALLS = 20_000
_MAX_WAITING_SECONDS = 300
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Probing would let clients send far more than `request_window`. It is also what enlarges the frames.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_frame_size", 1 << 20),
    # Otherwise a second server on the port would silently get half of the connections.
    ("grpc.so_reuseport", 0),
    # By default gRPC cancels calls, with no reason, once a thousand wait to be taken or one has waited 30 s.
    ("grpc.server.max_pending_requests", _MAX_WAITING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_WAITING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", _MAX_WAITING_SECONDS),
    # Pings find a client that vanished, so that its commands are cancelled; clients may ping too.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_COME_IN_BURSTS = {"CreateSandbox", "RunOnce", "Exec", "StreamExec"}
_END_WORK = {"KillCommand", "StopSandbox", "DestroySandbox"}
_QUEUED_APART = _COME_IN_BURSTS | _END_WORK
"""Each has a queue of its own, so it waits behind no other RPC to be taken, and no other waits behind it.

The rest share one, because grpc.aio goes through every queue, in Python, for each call that it takes.
"""


class GrpcTransport:
    def __init__(self, listener: Listener) -> None:
        """Takes the address at once, and answers from `start` on. Raises `StartupError`."""
        window = ("grpc.http2.lookahead_bytes", listener.request_window)
        self._server = grpc.aio.server(options=(*_OPTIONS, window))
        self._health = health.aio.HealthServicer()
        try:
            if listener.tls is None:
                port = self._server.add_insecure_port(listener.address)
            else:
                credentials = grpc.ssl_server_credentials([(listener.tls.key_pem, listener.tls.chain)])
                port = self._server.add_secure_port(listener.address, credentials)
        except RuntimeError:
            raise StartupError(
                f"cannot listen on {listener.address}: it is in use, or not this machine's; "
                "pick another with --listen"
            ) from None
        listener.bound(port)

    async def start(self, routes: Sequence[Route], runner: RpcRunner) -> None:
        services: dict[str, dict[str, grpc.RpcMethodHandler[Any, Any]]] = {}
        turns = ReadingTurns()
        for route in routes:
            service, method = route.name.split("/")
            services.setdefault(service, {})[method] = method_handler(route, runner, turns)
        for service, handlers in services.items():
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
            self._server.add_registered_method_handlers(
                service, {method: handlers[method] for method in handlers.keys() & _QUEUED_APART}
            )
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        listed = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server)
        await self._server.start()

    async def report_not_serving(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)


def method_handler(route: Route, runner: RpcRunner, turns: ReadingTurns) -> "grpc.RpcMethodHandler[Any, Any]":
    """Every RPC is declared to take a stream, because gRPC would read a single request as soon as it came.

    gRPC raises `InternalError` once the client has gone. It would log that, but not a cancellation.
    """

    async def run(requests: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        async def send(response: Message) -> None:
            try:
                await context.write(response)
            except grpc.aio.InternalError:
                raise asyncio.CancelledError from None

        async def receive(tenant: str) -> tuple[Any, int]:
            if route.method.client_streaming:
                return requests, 0
            # All clients of a Unix socket have one name.
            peer = "" if (name := context.peer()).startswith("unix") else name
            return _parse(route, await turns.read(tenant, peer, context.read))

        # gRPC reports a missing deadline as None, or as one that is centuries away.
        remaining: float | None = context.time_remaining()
        if remaining is not None and remaining > 1e9:
            remaining = None
        headers = dict(context.invocation_metadata() or ())
        return await runner.run(route, receive, headers, remaining, send)

    # gRPC keeps this frame after an abort, so the request lives in the other.
    async def serve(requests: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        try:
            return await run(requests, context)
        except SandkeeperError as error:
            status = rpc_status.to_status(status_of(error))
        try:
            return await context.abort(status.code, status.details, status.trailing_metadata)
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None

    make = grpc.stream_unary_rpc_method_handler
    if route.method.server_streaming:
        make = grpc.stream_stream_rpc_method_handler
    parse = route.request_type.FromString if route.method.client_streaming else None
    return make(serve, parse, route.response_type.SerializeToString)


def _parse(route: Route, data: object) -> tuple[Message, int]:
    """The request, and its size. `data` is not bytes if the client sent no message."""
    if isinstance(data, bytes):
        with suppress(DecodeError):
            return route.request_type.FromString(data), len(data)
    raise InvalidArgument("request", f"is missing, or is not a {route.method.input_type.name}")
