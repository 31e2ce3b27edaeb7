"""Bounds the bytes of requests that the server holds, and returns their memory afterwards."""

import asyncio
import gc
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from sandkeeper_guest.protocol.limits import SMALL_REQUEST_BYTES
from sandkeeper_guest.runtime import libc
from sandkeeper_server.errors import Reason, SandkeeperError

T = TypeVar("T")

RETRY_SECONDS = 0.25
_TURNS_PER_TENANT, _TURNS_PER_CONNECTION = 16, 8
ASSURED_SHARE = 16
_TURN_SECONDS = 1
_RECLAIM_AFTER_BYTES = 16 << 20
_RECLAIM_DELAY = 2


class ReadingTurns:
    """Lets only a few requests be read at once, since a request's size is known only when it has been read.

    The others wait in their clients, which flow control holds back. A slow sender keeps its connection's
    turn, but gives up its tenant's after a moment.
    """

    def __init__(self) -> None:
        self._tenants = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_TURNS_PER_TENANT))
        self._connections: dict[str, asyncio.Semaphore] = {}
        self._readers: Counter[str] = Counter()

    async def read(self, tenant: str, peer: str, receive: Callable[[], Awaitable[T]]) -> T:
        """`peer` names the connection. It is empty if connections cannot be told apart."""
        if not peer:
            return await self._in_turn(self._tenants[tenant], receive)
        if (connection := self._connections.get(peer)) is None:
            connection = self._connections[peer] = asyncio.Semaphore(_TURNS_PER_CONNECTION)
        self._readers[peer] += 1
        try:
            async with connection:
                return await self._in_turn(self._tenants[tenant], receive)
        finally:
            self._readers[peer] -= 1
            if not self._readers[peer]:
                del self._readers[peer], self._connections[peer]

    async def _in_turn(self, turns: asyncio.Semaphore, receive: Callable[[], Awaitable[T]]) -> T:
        await turns.acquire()
        has_turn = True

        def give_up_turn() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                turns.release()

        timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, give_up_turn)
        try:
            return await receive()
        finally:
            timer.cancel()
            give_up_turn()


class BytesInFlight:
    """A request counts until its call ends. Small ones never count, so a kill always gets through.

    A tenant that holds little is served even when others have filled the server.
    """

    def __init__(self, server_limit: int, sandbox_limit: int) -> None:
        self._server_limit = server_limit
        self._sandbox_limit = sandbox_limit
        self._total = 0
        self._by_tenant: Counter[str] = Counter()
        self._by_sandbox: Counter[tuple[str, str]] = Counter()
        self._released = asyncio.Event()
        self._reclaimer = _Reclaimer()

    def admit(self, tenant: str, sandbox_id: str, size: int) -> AbstractContextManager[None]:
        """Count a request for the length of a `with` block, or raise OVERLOADED."""
        return nullcontext() if size <= SMALL_REQUEST_BYTES else self._counting(tenant, sandbox_id, size)

    @contextmanager
    def _counting(self, tenant: str, sandbox_id: str, size: int) -> Iterator[None]:
        key = tenant, sandbox_id
        if sandbox_id and self._by_sandbox[key] + size > self._sandbox_limit:
            raise self._refusal("sandbox", "sandbox_max_bytes_in_flight", size)
        if not self._has_room(tenant, size):
            raise self._refusal("server", "max_bytes_in_flight", size)
        self._by_sandbox[key] += size
        self._take(tenant, size)
        failed = True
        try:
            yield
            failed = False
        finally:
            self._by_sandbox[key] -= size
            if not self._by_sandbox[key]:
                del self._by_sandbox[key]
            self._release(tenant, size)
            self._reclaimer.note(size, failed=failed)

    async def paced(self, tenant: str, upload: AsyncIterator[Any]) -> AsyncGenerator[Any]:
        """An upload cannot be refused half way, so its next message waits until the server has room."""
        async for message in upload:
            size = len(message.data)
            self._take(tenant, size)
            try:
                yield message
            finally:
                self._release(tenant, size)
                self._reclaimer.note(size, failed=False)
            del message
            await self.wait_for_room(tenant, 1)

    async def wait_for_room(self, tenant: str, size: int) -> None:
        while not self._has_room(tenant, size):
            self._released.clear()
            await self._released.wait()

    def _has_room(self, tenant: str, size: int) -> bool:
        limit = self._server_limit
        return self._total + size <= limit or self._by_tenant[tenant] < limit // ASSURED_SHARE

    def _take(self, tenant: str, size: int) -> None:
        self._total += size
        self._by_tenant[tenant] += size

    def _release(self, tenant: str, size: int) -> None:
        self._total -= size
        self._by_tenant[tenant] -= size
        self._released.set()

    def _refusal(self, scope: str, setting: str, size: int) -> SandkeeperError:
        self._reclaimer.note(size, failed=False)
        message = (
            f"the {scope} has as many bytes of unfinished requests as {setting} allows; "
            "nothing was started, so send the request again shortly"
        )
        return SandkeeperError(
            Reason.OVERLOADED, message, retry_after=RETRY_SECONDS, metadata={"scope": scope}
        )


class _Reclaimer:
    """After a burst, gives freed memory back to the kernel, which glibc would not do by itself."""

    def __init__(self) -> None:
        self._freed = self._failed = 0

    def note(self, size: int, *, failed: bool) -> None:
        if self._freed < _RECLAIM_AFTER_BYTES <= self._freed + size:
            asyncio.get_running_loop().call_later(_RECLAIM_DELAY, self._reclaim)
        self._freed += size
        self._failed += size if failed else 0

    def _reclaim(self) -> None:
        self._freed = 0
        # An error's traceback can tie its request into a cycle, and the collector counts objects, not bytes.
        if self._failed >= _RECLAIM_AFTER_BYTES:
            self._failed = 0
            gc.collect()
        asyncio.get_running_loop().run_in_executor(None, libc.trim_heap)
