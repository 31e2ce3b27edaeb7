"""What every RPC goes through: its deadline, trace, credentials, keep-alives and error mapping.

A servicer is a plain class with a snake_case method for each RPC, which takes the request and a `Call`.
The handlers are wrapped here, not by gRPC interceptors, which would cost several tasks for each call.
"""

import asyncio
import math
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message_factory import GetMessageClass

from sandkeeper_server.api.access import Identity
from sandkeeper_server.api.status import as_public_error, status_of
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError, ShuttingDown
from sandkeeper_server.observability.tracing import rpc_span
from sandkeeper_server.units import PositiveSeconds, SettingsGroup

Context = grpc.aio.ServicerContext[Any, Any]


class CallSettings(SettingsGroup):
    default_deadline: PositiveSeconds = 900
    """The budget of a call that has no deadline. A command's timeout is added; followed streams have none."""
    keep_alive_interval: PositiveSeconds = 15
    """How long a stream may be silent before it sends a keep-alive."""


class Call:
    """What a servicer knows about the call that it answers."""

    __slots__ = ("automatic_keep_alive", "backstop", "deadline", "identity", "interruption", "open_ended")
    identity: Identity

    def __init__(self, time_remaining: float | None, default_budget: float) -> None:
        self.automatic_keep_alive = True
        self.interruption: SandkeeperError | None = None
        # gRPC reports a missing deadline as None, or as one that is centuries away.
        if time_remaining is None or time_remaining > 1e9:
            self.deadline = Deadline.after(default_budget)
            self.open_ended = self.backstop = self.deadline.renewed(math.inf)
        else:
            # The answer, which names the phase, must reach the client before it gives up by itself.
            margin = min(max(time_remaining / 10, 0.002), 0.25)
            self.deadline = self.open_ended = Deadline.after(time_remaining - margin)
            self.backstop = self.deadline.renewed(time_remaining - margin * 0.75)

    @property
    def tenant(self) -> str:
        return self.identity.tenant

    def deadline_after(self, seconds: float) -> Deadline:
        """The caller's deadline or, if it gave none, the default budget on top of `seconds`."""
        if self.deadline is self.open_ended:
            return self.deadline
        return self.deadline.renewed(self.deadline.remaining() + seconds)


Handler = Callable[[Any, Call, Context], Awaitable[Any]]
Identify = Callable[[str | None, Deadline], Awaitable[Identity]]


class Dispatcher:
    def __init__(self, settings: CallSettings, identify: Identify) -> None:
        self._settings = settings
        self._identify = identify
        self._calls: dict[Call, asyncio.Task[Any]] = {}
        self._closed = False

    def mount(self, server: grpc.aio.Server, service: ServiceDescriptor, *servicers: object) -> None:
        """Serve each of the service's RPCs by the one servicer that has its method."""
        handlers = {}
        for method in service.methods:
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
            (behaviour,) = (getattr(servicer, name) for servicer in servicers if hasattr(servicer, name))
            handlers[method.name] = self._method_handler(method, behaviour)
        # Each registered method has a queue of its own, so an Exec never waits behind a burst of creates.
        server.add_registered_method_handlers(service.full_name, handlers)

    def end_calls(self, error: SandkeeperError, of: Callable[[Identity], bool]) -> None:
        for call, task in self._calls.items():
            if call.interruption is None and of(call.identity):
                call.interruption = error
                task.cancel()

    def refuse_new_calls(self) -> None:
        self._closed = True

    def _method_handler(self, method: MethodDescriptor, behaviour: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        request_type = GetMessageClass(method.input_type)
        response_type: Any = GetMessageClass(method.output_type)
        handler: Handler
        if method.server_streaming:
            make = grpc.unary_stream_rpc_method_handler
            handler = partial(self._stream, behaviour, response_type(keep_alive={}))
        else:
            unary = not method.client_streaming
            make = grpc.unary_unary_rpc_method_handler if unary else grpc.stream_unary_rpc_method_handler

            def handler(request: Any, call: Call, context: Context) -> Any:
                return behaviour(request, call)

        name = f"{method.containing_service.full_name}/{method.name}"
        writes = method.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS
        return make(
            self._wrap(name, writes, handler), request_type.FromString, response_type.SerializeToString
        )

    def _wrap(self, name: str, writes: bool, handler: Handler) -> Callable[[Any, Context], Awaitable[Any]]:
        async def serve(request: Any, context: Context) -> Any:
            call = Call(context.time_remaining(), self._settings.default_deadline)
            metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
            try:
                with rpc_span(name, metadata.get("traceparent"), call.open_ended.remaining()):
                    try:
                        call.identity = await self._identify(metadata.get("authorization"), call.deadline)
                        if writes and call.identity.read_only:
                            raise SandkeeperError(Reason.READ_ONLY_KEY, "use a key with the role 'full'")
                        return await self._run(handler, request, call, context)
                    except Exception as error:
                        raise as_public_error(error) from None
            except SandkeeperError as error:
                status = status_of(error)
            try:
                return await context.abort(status.code, status.details, status.trailing_metadata)
            except grpc.aio.InternalError:
                # The client has gone, which gRPC would log as a fault.
                raise asyncio.CancelledError from None

        return serve

    async def _run(self, handler: Handler, request: Any, call: Call, context: Context) -> Any:
        if self._closed:
            raise ShuttingDown()
        task = asyncio.current_task()
        assert task is not None
        self._calls[call] = task
        try:
            async with call.backstop.phase("queueing", traced=False):
                return await handler(request, call, context)
        except asyncio.CancelledError:
            if call.interruption is None or task.uncancel():
                raise
            raise call.interruption from None
        finally:
            del self._calls[call]

    async def _stream(
        self,
        behaviour: Callable[[Any, Call], AsyncGenerator[Any, None]],
        keep_alive: Any,
        request: Any,
        call: Call,
        context: Context,
    ) -> None:
        writing = asyncio.Lock()
        written = 0

        async def fill_silences() -> None:
            while call.automatic_keep_alive:
                before = written
                await asyncio.sleep(self._settings.keep_alive_interval)
                if written == before and call.automatic_keep_alive:
                    async with writing:
                        await context.write(keep_alive)

        filler = asyncio.create_task(fill_silences())
        try:
            async with aclosing(behaviour(request, call)) as responses:
                async for response in responses:
                    async with writing:
                        await context.write(response)
                    written += 1
            await writing.acquire()
        except grpc.aio.InternalError:
            # This is how a write tells that the client has gone.
            raise asyncio.CancelledError from None
        finally:
            filler.cancel()
            filler.add_done_callback(lambda task: task.cancelled() or task.exception())
