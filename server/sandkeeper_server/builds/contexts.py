"""The contexts that callers have uploaded to this server. None outlives it: a caller just uploads again."""

import asyncio
import shutil
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sandkeeper_server.builds.context import MAX_ENTRIES, Context
from sandkeeper_server.builds.settings import BuildSettings
from sandkeeper_server.errors import InvalidArgument, Reason, SandkeeperError
from sandkeeper_server.tasks import OwnedTasks

_LARGEST_PER_TENANT = 4
"""A tenant may hold this many times the largest context."""
_DISK_RESERVE_BYTES = 256 << 20


@dataclass
class _Stored:
    context: Context
    file: Path
    cost: int
    users: int = 0
    expiry: asyncio.TimerHandle | None = None


class Contexts:
    def __init__(self, directory: Path, settings: BuildSettings, tasks: OwnedTasks) -> None:
        """It blocks, to remove what an earlier server left."""
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(0o700, exist_ok=True)
        self._directory = directory
        self._settings = settings
        self._tasks = tasks
        self._stored: dict[tuple[str, str], _Stored] = {}
        """By tenant and id, beginning with the least recently used."""
        self._held: Counter[str] = Counter()
        """What each tenant's contexts and unfinished uploads cost."""
        self._indexing = asyncio.Semaphore(2)

    async def upload(self, tenant: str, data: AsyncIterator[bytes]) -> str:
        file, cost, limit = self._directory / uuid.uuid4().hex, 0, self._settings.build_context_max_size
        is_kept = False
        making = asyncio.get_running_loop().run_in_executor(None, file.touch, 0o600)
        try:
            await asyncio.shield(making)
            async for piece in data:
                if cost + len(piece) > limit:
                    problem = f"the context has more than {limit:,} bytes; leave some out with .dockerignore"
                    raise InvalidArgument("data", problem, Reason.LIMIT_EXCEEDED)
                cost += self._charge(tenant, len(piece))
                await asyncio.to_thread(_append, file, piece)
            async with self._indexing:
                context, context_id = await asyncio.to_thread(_index, file)
            if (tenant, context_id) not in self._stored:
                # Its index takes memory, so many small files cost as much as a large one.
                cost += self._charge(tenant, max(0, context.entry_count * limit // (MAX_ENTRIES + 1) - cost))
                self._stored[tenant, context_id] = _Stored(context, file, cost)
                is_kept = True
        finally:
            if not is_kept:
                # The thread outlasts a cancellation, and must not make the file after its removal.
                making.add_done_callback(lambda _: self._release(tenant, file, cost))
        with self.using(tenant, context_id):
            return context_id

    @contextmanager
    def using(self, tenant: str, context_id: str) -> Iterator[Context]:
        """An empty id is a context with no files."""
        key = tenant, context_id
        if not context_id:
            yield Context()
            return
        if (stored := self._stored.pop(key, None)) is None:
            message = "the context has expired, or went to another server; upload it again"
            raise SandkeeperError(Reason.BUILD_CONTEXT_NOT_FOUND, message)
        self._stored[key] = stored
        stored.users += 1
        if stored.expiry:
            stored.expiry.cancel()
        try:
            yield stored.context
        finally:
            stored.users -= 1
            if not stored.users:
                retention = self._settings.build_context_retention
                stored.expiry = asyncio.get_running_loop().call_later(retention, self._drop, key)

    async def close(self) -> None:
        for stored in self._stored.values():
            if stored.expiry:
                stored.expiry.cancel()
        await asyncio.to_thread(shutil.rmtree, self._directory, ignore_errors=True)

    def _charge(self, tenant: str, cost: int) -> int:
        """Makes room by dropping the tenant's contexts that no build uses."""
        limit = _LARGEST_PER_TENANT * self._settings.build_context_max_size
        while self._held[tenant] + cost > limit:
            unused = (key for key, stored in self._stored.items() if key[0] == tenant and not stored.users)
            if (key := next(unused, None)) is None:
                raise SandkeeperError(
                    Reason.QUOTA_EXCEEDED,
                    f"the tenant's builds and uploads hold {limit:,} bytes of contexts; let some finish",
                    retry_after=5,
                    metadata={"limit": "build_context_max_size"},
                )
            self._drop(key)
        self._held[tenant] += cost
        return cost

    def _drop(self, key: tuple[str, str]) -> None:
        stored = self._stored.pop(key)
        if stored.expiry:
            stored.expiry.cancel()
        self._release(key[0], stored.file, stored.cost)

    def _release(self, tenant: str, file: Path, cost: int) -> None:
        self._held[tenant] -= cost
        self._tasks.spawn(asyncio.to_thread(file.unlink, missing_ok=True), "remove a build context")


def _append(file: Path, piece: bytes) -> None:
    """It never makes the file, which a cancelled upload may have removed already."""
    if shutil.disk_usage(file.parent).free < _DISK_RESERVE_BYTES:
        raise SandkeeperError(Reason.DISK_FULL, "the server's disk is nearly full; free some space")
    with file.open("r+b") as data:
        data.seek(0, 2)
        data.write(piece)


def _index(file: Path) -> tuple[Context, str]:
    context = Context.read(file)
    return context, context.digest()[:40]
