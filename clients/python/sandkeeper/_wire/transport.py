"""The few operations that differ between blocking code and asyncio."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar, cast

import grpc

from sandkeeper._wire.endpoint import Endpoint

T = TypeVar("T")
Request = TypeVar("Request")
Response = TypeVar("Response")

Unary: TypeAlias = "grpc.UnaryUnaryMultiCallable[Request, Response]"
Download: TypeAlias = "grpc.UnaryStreamMultiCallable[Request, Response]"
Upload: TypeAlias = "grpc.StreamUnaryMultiCallable[Request, Response]"

_OPTIONS = (
    # Pings bound every call that has no deadline: they find a server that froze or vanished.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # A new client must not inherit another's reconnection back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # Blocking streams are read by the caller's thread, which saves a thread and a hand-over per message.
    ("SingleThreadedUnaryStream", 1),
)

# glibc gives back the top of its heap once that is twice the largest block that was ever freed. The copies
# of one message pass that, and each would begin with page faults. So a larger block is freed, untouched.
bytes(4 << 20)


def run_blocking(step: Awaitable[T]) -> T:
    """Finishes a coroutine that only awaits a `BlockingTransport`."""
    try:
        step.__await__().send(None)
    except StopIteration as finished:
        return cast(T, finished.value)
    raise RuntimeError("asynchronous input needs AsyncClient")


async def finish_task(work: Coroutine[Any, Any, object]) -> None:
    """Holds back the caller's cancellation until `work` has ended."""
    task = asyncio.create_task(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    try:
        task.result()
    finally:
        if cancellation:
            raise cancellation


class Transport(ABC):
    """Calls raise `grpc.RpcError`. Cancelling or closing one cancels it at the server."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._metadata = (("authorization", f"Bearer {endpoint.api_key}"),) if endpoint.api_key else ()

    def _open(self, library: Any) -> Any:
        options = (*_OPTIONS, ("grpc.enable_http_proxy", int(not self.endpoint.on_this_host)))
        if not self.endpoint.tls:
            return library.insecure_channel(self.endpoint.target, options)
        credentials = grpc.ssl_channel_credentials(self.endpoint.root_certificates)
        return library.secure_channel(self.endpoint.target, credentials, options)

    @abstractmethod
    def channel(self) -> grpc.Channel:
        """Typed as the blocking kind, so that one set of stub types serves both."""

    @abstractmethod
    async def unary(
        self, rpc: Unary[Request, Response], request: Request, timeout: float | None
    ) -> Response: ...

    @abstractmethod
    def download(
        self, rpc: Download[Request, Response], request: Request, timeout: float | None
    ) -> AsyncGenerator[Response, None]: ...

    @abstractmethod
    async def upload(
        self, rpc: Upload[Request, Response], requests: AsyncIterator[Request], timeout: float | None
    ) -> Response: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Runs something that blocks, such as local file access."""

    @abstractmethod
    def start(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        """Runs `work`, which must not raise, beside the caller. Returns a function that abandons it."""

    @abstractmethod
    async def uncancellable(self, work: Coroutine[Any, Any, object]) -> None:
        """Finishes `work` even if the caller is cancelled meanwhile."""

    @abstractmethod
    async def close(self) -> None: ...


class BlockingTransport(Transport):
    def __init__(self, endpoint: Endpoint, channel: grpc.Channel | None = None) -> None:
        super().__init__(endpoint)
        self._channel: grpc.Channel = channel or self._open(grpc)

    def channel(self) -> grpc.Channel:
        return self._channel

    async def unary(self, rpc: Unary[Request, Response], request: Request, timeout: float | None) -> Response:
        return rpc(request, timeout=timeout, metadata=self._metadata)

    async def download(
        self, rpc: Download[Request, Response], request: Request, timeout: float | None
    ) -> AsyncGenerator[Response, None]:
        call = rpc(request, timeout=timeout, metadata=self._metadata)
        try:
            for response in call:
                yield response
        finally:
            call.cancel()

    async def upload(
        self, rpc: Upload[Request, Response], requests: AsyncIterator[Request], timeout: float | None
    ) -> Response:
        def pull() -> Iterator[Request]:
            with suppress(StopAsyncIteration):
                while True:
                    yield run_blocking(anext(requests))

        return rpc(pull(), timeout=timeout, metadata=self._metadata)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def start(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        # A thread that waits for input cannot be stopped, so it must not hold up the program's exit.
        threading.Thread(
            target=contextvars.copy_context().run, args=(run_blocking, work), daemon=True
        ).start()
        return lambda: None

    async def uncancellable(self, work: Coroutine[Any, Any, object]) -> None:
        await work

    async def close(self) -> None:
        self._channel.close()


class AsyncioTransport(Transport):
    _channel: grpc.aio.Channel | None = None

    def channel(self) -> grpc.Channel:
        # A channel belongs to the loop that it is made in, so it is made at the first call.
        self._channel = self._channel or self._open(grpc.aio)
        return cast(grpc.Channel, self._channel)

    def _call(self, rpc: Any, request: object, timeout: float | None) -> Any:
        return rpc(request, timeout=timeout, metadata=self._metadata)

    async def unary(self, rpc: Unary[Request, Response], request: Request, timeout: float | None) -> Response:
        return cast(Response, await self._call(rpc, request, timeout))

    async def download(
        self, rpc: Download[Request, Response], request: Request, timeout: float | None
    ) -> AsyncGenerator[Response, None]:
        call = self._call(rpc, request, timeout)
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                yield response
        finally:
            call.cancel()

    async def upload(
        self, rpc: Upload[Request, Response], requests: AsyncIterator[Request], timeout: float | None
    ) -> Response:
        call = self._call(rpc, requests, timeout)
        first: list[grpc.aio.AioRpcError] = []

        def keep_status(_: object) -> None:
            code, details = run_blocking(call.code()), run_blocking(call.details())
            trailers = run_blocking(call.trailing_metadata())
            first.append(grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, details))

        # A write that was under way when the call failed replaces its status with a bare INTERNAL.
        call.add_done_callback(keep_status)
        try:
            return cast(Response, await call)
        except grpc.aio.AioRpcError as last:
            if last.code() is grpc.StatusCode.INTERNAL and first:
                raise first[0] from None
            raise

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def start(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        return asyncio.create_task(work).cancel

    async def uncancellable(self, work: Coroutine[Any, Any, object]) -> None:
        await finish_task(work)

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()
