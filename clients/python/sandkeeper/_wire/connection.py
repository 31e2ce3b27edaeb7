"""Calls with deadlines, typed errors, and retries where the caller says that they are safe."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from asyncio import CancelledError
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, Protocol, TypeAlias, TypeVar

import grpc

from sandkeeper import errors
from sandkeeper._wire import deadlines, versions
from sandkeeper._wire.lasting import LastingWork
from sandkeeper._wire.status import translate
from sandkeeper._wire.transport import (
    BlockingTransport,
    Download,
    Request,
    Response,
    T,
    Transport,
    Unary,
    Upload,
    run_blocking,
)
from sandkeeper.v1.file_service_pb2 import WriteFileRequest, WriteFileResponse
from sandkeeper.v1.file_service_pb2_grpc import FileServiceStub
from sandkeeper.v1.sandbox_service_pb2 import DestroySandboxRequest
from sandkeeper.v1.sandbox_service_pb2_grpc import SandboxServiceStub
from sandkeeper.v1.server_info_pb2 import GetServerInfoRequest
from sandkeeper.v1.session_service_pb2 import KillCommandRequest
from sandkeeper.v1.session_service_pb2_grpc import SessionServiceStub
from sandkeeper.v1.volume_service_pb2_grpc import VolumeServiceStub
from sandkeeper.v1.webhook_service_pb2_grpc import WebhookServiceStub

PAGE_SIZE = 1000
GIVEN_UP = (CancelledError, KeyboardInterrupt, SystemExit, errors.DeadlineExceededError)

_log = logging.getLogger("sandkeeper")
# A call that is refused for room or for its rate is in effect queued, so it gets the default deadline.
_ROOM_PATIENCE = 900
# A unary call shows no progress. But gRPC gives up connecting after 20 s, so a longer attempt had reached the
# server, and its end is a new outage.
_SURELY_CONNECTED_SECONDS = 30
_UNDO_POLL_SECONDS = 0.01
_PASSING = (
    errors.ConnectionFailedError,
    errors.LinkLostError,
    errors.ProviderUnavailableError,
    errors.ShuttingDownError,
    errors.StoreUnavailableError,
)
_closing = ContextVar("sandkeeper_closing", default=False)
"""Set for the calls that `close` itself makes, which are the only ones that a closed client lets through."""

CleanUp: TypeAlias = Callable[[], Coroutine[Any, Any, object]]
Undo: TypeAlias = DestroySandboxRequest | KillCommandRequest


class _PageRequest(Protocol):
    page_size: int
    page_token: str


class _Page(Protocol):
    next_page_token: str


PageRequest = TypeVar("PageRequest", bound=_PageRequest)
Page = TypeVar("Page", bound=_Page)


class Connection:
    def __init__(self, transport: Transport, retry_for: float, no_wake: bool = False) -> None:
        self.transport = transport
        self._no_wake = no_wake
        self.retry_for = retry_for
        self.answered = False
        """Until the server has answered once, a failure to connect more likely means a wrong address."""
        self._knows_newer_options = False
        self._closed = False
        self._owed: dict[CleanUp, None] = {}
        """The clean-ups of the blocks that are open, oldest first."""
        self._undos: dict[object, Sequence[Undo]] = {}
        """What would undo each of the calls that are under way."""
        self._undoing = LastingWork()
        self._for_undos: Connection | None = None
        """A blocking connection, which needs no event loop and stays open a little longer than this one."""
        self._opening_for_undos = threading.Lock()
        self._last_undone_at = -math.inf

    @cached_property
    def sandboxes(self) -> SandboxServiceStub:
        return SandboxServiceStub(self.transport.channel())

    @cached_property
    def sessions(self) -> SessionServiceStub:
        return SessionServiceStub(self.transport.channel())

    @cached_property
    def files(self) -> FileServiceStub:
        return FileServiceStub(self.transport.channel())

    @cached_property
    def write_whole_file(self) -> Unary[WriteFileRequest, WriteFileResponse]:
        """WriteFile with a single request. On the wire that is a unary call, which needs no thread."""
        return self.transport.channel().unary_unary(
            "/sandkeeper.v1.FileService/WriteFile",
            WriteFileRequest.SerializeToString,
            WriteFileResponse.FromString,
        )

    @cached_property
    def volumes(self) -> VolumeServiceStub:
        return VolumeServiceStub(self.transport.channel())

    @cached_property
    def webhooks(self) -> WebhookServiceStub:
        return WebhookServiceStub(self.transport.channel())

    async def call_once(self, rpc: Unary[Request, Response], request: Request) -> Response:
        """For requests that are not safe to repeat. Only one that was refused unstarted is sent again."""
        return await self.call(rpc, request, Retries(self, patience=0))

    async def _attempt(self, rpc: Unary[Request, Response], request: Request, retries: Retries) -> Response:
        began = time.monotonic()
        try:
            response = await self.transport.unary(rpc, request, self._timeout(deadlines.expiry()))
        except grpc.RpcError as failure:
            error = self._error(failure)
            broke = isinstance(error, errors.ConnectionFailedError | errors.ShuttingDownError)
            if broke and time.monotonic() - began > _SURELY_CONNECTED_SECONDS:
                retries.progressed()
            raise error from None
        self.answered = True
        return response

    async def call(
        self, rpc: Unary[Request, Response], request: Request, retries: Retries | None = None
    ) -> Response:
        """For requests that are safe to repeat."""
        retries = retries or Retries(self)
        await self._prepare(request)
        return await self.retrying(lambda: self._attempt(rpc, request, retries), retries)

    async def retrying(self, attempt: Callable[[], Awaitable[T]], retries: Retries | None = None) -> T:
        retries = retries or Retries(self)
        while True:
            try:
                return await attempt()
            except errors.SandkeeperError as error:
                await retries.wait_or_raise(error)

    async def pages(self, rpc: Unary[PageRequest, Page], request: PageRequest) -> AsyncGenerator[Page, None]:
        request.page_size = request.page_size or PAGE_SIZE
        while True:
            page = await self.call(rpc, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def stream(
        self, rpc: Download[Request, Response], request: Request, retries: Retries | None = None
    ) -> AsyncGenerator[Response, None]:
        """Sends `request` again after a break. The reader keeps the position in it up to date."""
        retries = retries or Retries(self)
        await self._prepare(request)
        while True:
            responses = self.transport.download(rpc, request, self._timeout(retries.expiry))
            try:
                async with aclosing(responses):
                    async for response in responses:
                        self.answered = True
                        retries.progressed()
                        yield response
                return
            except grpc.RpcError as failure:
                error = self._error(failure)
            await retries.wait_or_raise(error)

    async def upload(self, rpc: Upload[Request, Response], requests: AsyncIterator[Request]) -> Response:
        """If `requests` raises, the upload ends without its commit, and that exception is raised."""
        source_failure: Exception | None = None

        async def until_failure() -> AsyncIterator[Request]:
            nonlocal source_failure
            try:
                async for request in requests:
                    yield request
            except Exception as error:
                source_failure = error

        try:
            response = await self.transport.upload(rpc, until_failure(), self._timeout(deadlines.expiry()))
        except grpc.RpcError as failure:
            raise source_failure or self._error(failure) from None
        self.answered = True
        return response

    async def clean_up(self, work: Coroutine[Any, Any, object], pending: BaseException | None) -> None:
        """Runs even after the caller's deadline or cancellation, and never replaces the current error."""
        try:
            with deadlines.cleanup_deadline():
                await self.transport.uncancellable(work)
        except errors.SandkeeperError as error:
            if pending is None:
                raise
            pending.add_note(f"Cleaning up failed too: {error}")

    @asynccontextmanager
    async def finishing_with(self, work: CleanUp) -> AsyncIterator[None]:
        """Runs `work` when the block ends, or when the client is closed before that. It may be run twice."""
        self._owed[work] = None
        pending = None
        try:
            yield
        except BaseException as error:
            pending = error
            raise
        finally:
            try:
                if not self._closed:
                    await self.clean_up(work(), pending)
            finally:
                if not self._closed:
                    self._owed.pop(work, None)

    @asynccontextmanager
    async def undoing_if_given_up(self, undos: Sequence[Undo]) -> AsyncIterator[None]:
        """Sends `undos` if the block is cancelled, interrupted or out of time, or the client is closed first.

        The server undoes a call whose caller has gone, but not one whose answer was already on its way.
        The block's error does not wait for them. `close` does, and so does the program's exit.
        """
        call = object()
        self._undos[call] = undos
        try:
            yield
        except GIVEN_UP:
            if not self._closed:
                self._start_undoing(undos)
            raise
        else:
            if self._closed:  # What the block made is being destroyed, so it must not be handed out.
                raise errors.SandkeeperError("the client is closed")
        finally:
            if not self._closed:
                del self._undos[call]

    def _start_undoing(self, undos: Sequence[Undo]) -> None:
        for undo in undos:
            with self._opening_for_undos:
                if self._for_undos is None:
                    self._for_undos = Connection(BlockingTransport(self.transport.endpoint), self.retry_for)
            self._for_undos.answered |= self.answered
            self._undoing.start(partial(self._for_undos._send_undo, undo, time.monotonic()))

    def _send_undo(self, undo: Undo, given_up_at: float) -> None:
        """Its wait for a thread counts against its time only while the server completes no others."""
        try:
            with deadlines.cleanup_deadline(since=max(given_up_at, self._last_undone_at)):
                if isinstance(undo, KillCommandRequest):
                    run_blocking(self.call(self.sessions.KillCommand, undo))
                else:
                    run_blocking(self.call(self.sandboxes.DestroySandbox, undo))
        except errors.NotFoundError:
            pass  # The call had made nothing, or that has gone since.
        except errors.SandkeeperError as error:
            _log.warning("undoing a given-up call failed for sandbox %s: %s", undo.sandbox_id, error)
            return
        self._last_undone_at = time.monotonic()

    async def close(self) -> None:
        """Other tasks may still be inside their blocks, as after an error in one task of a `gather`."""
        was_open, self._closed = not self._closed, True
        try:
            if was_open and self._owed:
                await self.transport.uncancellable(self._finish_blocks())
        finally:
            try:
                await self.transport.close()
            finally:
                if was_open:
                    await self._finish_undoing()

    async def _finish_undoing(self) -> None:
        """It comes after the calls have been ended, since one might otherwise take effect after its undo."""
        for undos in self._undos.copy().values():
            self._start_undoing(undos)
        if self._for_undos:
            await self.transport.uncancellable(self._wait_for_undos())
            await self._for_undos.close()

    async def _wait_for_undos(self) -> None:
        """It polls, because an event loop's executor takes no work once the main thread has ended."""
        while self._undoing.count_threads():
            await self.transport.sleep(_UNDO_POLL_SECONDS)

    async def _finish_blocks(self) -> None:
        token = _closing.set(True)
        try:
            for work in reversed(self._owed.copy()):
                try:
                    with deadlines.cleanup_deadline():
                        await work()
                except errors.SandkeeperError as error:
                    _log.warning("cleaning up after an open block failed: %s", error)
                    if isinstance(error, errors.ConnectionFailedError | errors.DeadlineExceededError):
                        return  # Each of the others would wait as long.
        finally:
            _closing.reset(token)

    async def _prepare(self, request: object) -> None:
        """Adds `no_wake`, and refuses a request of which the server would ignore a part."""
        if self._no_wake and hasattr(request, "no_wake"):
            request.no_wake = True
        if self._knows_newer_options or not (options := versions.newer_options(request)):
            return
        if versions.is_first_release(await self.call(self.sandboxes.GetServerInfo, GetServerInfoRequest())):
            raise errors.ServerOutdatedError(
                f"the server at {self.transport.endpoint.target} is older than this client, "
                f"and would ignore {' and '.join(options)}; upgrade it"
            )
        self._knows_newer_options = True

    def _timeout(self, expiry: float) -> float | None:
        if self._closed and not _closing.get():
            raise errors.SandkeeperError("the client is closed")
        return None if expiry == math.inf else max(expiry - time.monotonic(), 0)

    def _error(self, failure: grpc.RpcError) -> errors.SandkeeperError:
        if self._closed and not _closing.get():
            return errors.SandkeeperError("the client is closed")
        error = translate(failure, self.transport.endpoint)
        self.answered |= bool(error.reason)
        return error


class Retries:
    """The back-off of one call. Its time for retries starts again whenever the call makes progress."""

    def __init__(
        self, connection: Connection, patience: float | None = None, *, wait_for_room: bool = True
    ) -> None:
        self.expiry = deadlines.expiry()
        self.may_have_arrived = False
        """Whether the request may have taken effect before the latest error."""
        self._connection = connection
        self._patience = connection.retry_for if patience is None else patience
        self._failing_since: float | None = None
        self._waits_for_room = wait_for_room
        self._refused_since: float | None = None

    def progressed(self) -> None:
        self.may_have_arrived = True
        self._failing_since = self._refused_since = None

    async def wait_or_raise(self, error: errors.SandkeeperError) -> None:
        now = time.monotonic()
        if isinstance(error, errors.OverloadedError):
            pause = self._pause_for_room(error, now)
        elif isinstance(error, errors.RateLimitedError):
            pause = max(self._pause_for_room(error, now), error.retry_after or 0)
        else:
            pause = self._pause_for_recovery(error, now)
            self.may_have_arrived = True
        if now + pause >= self.expiry:
            await self._connection.transport.sleep(max(self.expiry - now, 0))
            raise errors.DeadlineExceededError(f"the deadline passed while retrying: {error}") from error
        _log.info("retrying in %.2f s: %s", pause, error)
        await self._connection.transport.sleep(pause)

    def _pause_for_room(self, error: errors.ResourceExhaustedError, now: float) -> float:
        """The jitter is wide, because callers that were refused together would be refused together again."""
        self._failing_since = None
        if self._refused_since is None:
            self._refused_since = now
        refused_for = now - self._refused_since
        waits = self._waits_for_room or isinstance(error, errors.RateLimitedError)
        if not (waits and self._connection.retry_for) or refused_for >= _ROOM_PATIENCE:
            raise error
        return min((error.retry_after or 0.25) + refused_for / 4, 4) * random.uniform(0.25, 1.25)

    def _pause_for_recovery(self, error: errors.SandkeeperError, now: float) -> float:
        if self._failing_since is None:
            self._failing_since = now
        failing_for = now - self._failing_since
        if not (isinstance(error, _PASSING) and self._connection.answered and failing_for < self._patience):
            raise error
        return error.retry_after or min(0.05 + failing_for / 2, 2) * random.uniform(0.5, 1)
