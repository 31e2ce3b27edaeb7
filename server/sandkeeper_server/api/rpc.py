"""Running one RPC, whatever transport carries it: its deadline, trace, identity, keep-alives and errors."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import Any, Protocol

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from pydantic import Field

from sandkeeper_server.api.access import Identity
from sandkeeper_server.api.fields import MAX_REQUEST_BYTES
from sandkeeper_server.api.in_flight import BytesInFlight
from sandkeeper_server.api.rates import CallRates
from sandkeeper_server.api.status import as_public_error
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError, ShuttingDown
from sandkeeper_server.observability.tracing import act_as, rpc_span
from sandkeeper_server.units import Bytes, PositiveSeconds, SettingsGroup


class CallSettings(SettingsGroup):
    default_deadline: PositiveSeconds = 900
    """The budget of a call that has no deadline. A command's timeout is added; followed streams have none."""
    keep_alive_interval: PositiveSeconds = 15
    """How long a stream may be silent before it sends a keep-alive."""
    max_bytes_in_flight: Bytes = Field(default=Bytes(256 << 20), ge=MAX_REQUEST_BYTES)
    """The size of all unfinished requests together. Past it, large ones are refused and uploads wait."""
    sandbox_max_bytes_in_flight: Bytes = Field(default=Bytes(64 << 20), ge=MAX_REQUEST_BYTES)
    """The size of one sandbox's unfinished requests together. Past it, large ones are refused."""
    key_rate_limit: float = Field(default=0, ge=0, allow_inf_nan=False)
    """How many calls a second each API key may begin at this server, on average. 0 is no limit."""
    key_rate_burst: int = Field(default=100, ge=1)
    """With key_rate_limit: how many calls a key that has been quiet may begin at once."""


class Call:
    """What a handler knows about the call that it answers.

    `deadline` bounds ordinary work. `open_ended` is for a stream that the caller follows: it is the same, but
    never passes if the caller gave no deadline. `backstop`, a moment later, ends a handler that missed both.
    The handler of a stream that is not followed calls `bound_sending`.
    """

    __slots__ = (
        "automatic_keep_alive",
        "backstop",
        "deadline",
        "identity",
        "interruption",
        "open_ended",
        "sending_deadline",
    )
    identity: Identity

    def __init__(self, time_remaining: float | None, default_budget: float) -> None:
        self.automatic_keep_alive = True
        self.interruption: SandkeeperError | None = None
        self.sending_deadline: Deadline | None = None
        if time_remaining is None:
            self.deadline = Deadline.after(default_budget)
            self.open_ended = self.backstop = self.deadline.renewed(math.inf)
        else:
            # Stop a little early, so that our error with its phase arrives before the client gives up.
            margin = min(max(time_remaining / 10, 0.002), 0.25)
            self.deadline = self.open_ended = Deadline.after(time_remaining - margin)
            self.backstop = self.deadline.renewed(time_remaining - margin * 0.75)

    @property
    def tenant(self) -> str:
        return self.identity.tenant

    def bound_sending(self) -> None:
        """Wait only until `deadline` for a caller that has stopped reading, even if it gave no deadline."""
        if self.deadline is not self.open_ended:
            self.sending_deadline = self.deadline

    def deadline_after(self, seconds: float) -> Deadline:
        """The caller's deadline or, if it gave none, the default budget on top of `seconds`."""
        if self.deadline is self.open_ended:
            return self.deadline
        return self.deadline.renewed(self.deadline.remaining() + seconds)


class Route:
    """An RPC of the proto, with its handler. `routes.py` lists them all."""

    def __init__(self, method: MethodDescriptor, handler: Callable[[Any, Call], Any]) -> None:
        self.method = method
        self.handler = handler
        self.name = f"{method.containing_service.full_name}/{method.name}"
        self.writes = method.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS
        self.request_type: type[Any] = GetMessageClass(method.input_type)
        self.response_type: type[Any] = GetMessageClass(method.output_type)


Identify = Callable[[str | None, Deadline], Awaitable[Identity]]
Receive = Callable[[str], Awaitable[tuple[Any, int]]]
"""Reads a tenant's request, and gives it with its size. For an upload it gives an async iterator."""
Send = Callable[[Message], Awaitable[None]]


class Transport(Protocol):
    """Takes calls from a port to the runner."""

    async def start(self, routes: Sequence[Route], runner: "RpcRunner") -> None: ...

    async def stop(self, grace: float) -> None: ...


class RpcRunner:
    def __init__(self, settings: CallSettings, identify: Identify) -> None:
        self.settings = settings
        self._identify = identify
        self._calls: dict[Call, asyncio.Task[Any]] = {}
        self.in_flight = BytesInFlight(settings.max_bytes_in_flight, settings.sandbox_max_bytes_in_flight)
        self._rates = CallRates(settings.key_rate_limit, settings.key_rate_burst)
        self.is_closed = False

    async def run(
        self,
        route: Route,
        receive: Receive,
        headers: Mapping[str, Any],
        time_remaining: float | None,
        send: Send,
    ) -> Any:
        """Returns the response, or passes a stream's responses to `send`. Raises only `SandkeeperError`.

        `headers` have lower-case names. When the client leaves, the transport cancels the task, or raises
        `CancelledError` from `send`.
        """
        call = Call(time_remaining, self.settings.default_deadline)
        with rpc_span(route.name, headers.get("traceparent"), call.open_ended.remaining()):
            try:
                call.identity = await self._identify(headers.get("authorization"), call.deadline)
                act_as(call.identity.key_id)
                self._rates.admit(call.identity.key_id)
                if route.writes and call.identity.read_only:
                    raise SandkeeperError(Reason.READ_ONLY_KEY, "use a key with the role 'full'")
                return await self._handle(route, receive, call, send)
            except Exception as error:
                raise as_public_error(error) from None

    def end_calls(self, error: SandkeeperError, of: Callable[[Identity], bool]) -> None:
        for call, task in self._calls.items():
            if call.interruption is None and of(call.identity):
                call.interruption = error
                task.cancel()

    def refuse_new_calls(self) -> None:
        self.is_closed = True

    async def _handle(self, route: Route, receive: Receive, call: Call, send: Send) -> Any:
        if self.is_closed:
            raise ShuttingDown()
        task = asyncio.current_task()
        assert task is not None
        self._calls[call] = task
        try:
            async with call.backstop.phase("queueing", traced=False):
                request, size = await receive(call.tenant)
                if route.method.client_streaming:
                    async with aclosing(self.in_flight.paced(call.tenant, request)) as upload:
                        return await route.handler(upload, call)
                with self.in_flight.admit(call.tenant, getattr(request, "sandbox_id", ""), size):
                    if route.method.server_streaming:
                        return await self._stream(route, request, call, send)
                    return await route.handler(request, call)
        except asyncio.CancelledError:
            if call.interruption is None or task.uncancel():
                raise
            raise call.interruption from None
        finally:
            del self._calls[call]

    async def _stream(self, route: Route, request: Any, call: Call, send: Send) -> None:
        sending = asyncio.Lock()
        sent = 0
        interval = self.settings.keep_alive_interval
        keep_alives: asyncio.Handle | asyncio.Task[None]

        async def send_keep_alives() -> None:
            before = 0
            while call.automatic_keep_alive:
                if sent == before:
                    async with sending:
                        await send(route.response_type(keep_alive={}))
                before = sent
                await asyncio.sleep(interval)

        def begin_keep_alives() -> None:
            nonlocal keep_alives
            keep_alives = asyncio.create_task(send_keep_alives())
            keep_alives.add_done_callback(lambda task: task.cancelled() or task.exception())

        def in_time() -> AbstractAsyncContextManager[None]:
            deadline = call.sending_deadline
            return nullcontext() if deadline is None else deadline.phase("download", traced=False)

        # Most streams end long before the first is due, and a timer costs less than a task.
        keep_alives = asyncio.get_running_loop().call_later(interval, begin_keep_alives)
        try:
            async with aclosing(route.handler(request, call)) as responses:
                async for response in responses:
                    async with in_time(), sending:
                        await send(response)
                    sent += 1
            async with in_time():
                await sending.acquire()  # So that a keep-alive is not cancelled when it is half sent.
        finally:
            keep_alives.cancel()
