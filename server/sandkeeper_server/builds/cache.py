"""Each tenant's cache of steps: hidden snapshots, whose ids are hashes of what went into them.

A step's id covers the very snapshot that it ran on. So when a step is run again, nothing that was built on
its earlier result can be found any more. A build renews all its steps together, and among equals the newest
go first, so a step never goes before those that stand on it.
"""

import hashlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from sqlalchemy import Connection

from sandkeeper_server.builds.settings import BuildSettings
from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.lifecycle.concurrency import KeyedLock
from sandkeeper_server.lifecycle.requests.snapshots import Snapshots
from sandkeeper_server.store import sandboxes, snapshots
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.records import Defaults, SandboxRecord, SnapshotRecord

_PURPOSE = "step"
_UNKNOWN_BYTES = 64 << 20
"""What a step counts for if its provider cannot tell its size."""
_LEAST_BYTES = 64 << 10


def digest(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def step_id(*inputs: object) -> str:
    return snapshots.hidden_id(_PURPOSE, digest(*inputs))


def is_fresh(snapshot: SnapshotRecord, now: float) -> bool:
    """Where a provider drops snapshots, a build's result should have at least half its time ahead."""
    expire_time = snapshot.files.expire_time
    return expire_time is None or now < (snapshot.create_time + expire_time) / 2


@dataclass
class Cache:
    _database: Database
    _snapshots: Snapshots
    _settings: BuildSettings
    _clock: Clock
    _making: KeyedLock = field(default_factory=KeyedLock)
    _pinned: Counter[tuple[str, str]] = field(default_factory=Counter)

    def pin(self, tenant: str, step: str) -> None:
        """Keep it from this server's trimming until `release`."""
        self._pinned[tenant, step] += 1

    async def find(self, tenant: str, step: str, deadline: Deadline) -> SnapshotRecord | None:
        return await self._database.read(
            lambda connection: snapshots.find(connection, tenant, step), deadline
        )

    @asynccontextmanager
    async def lookup(
        self, tenant: str, step: str, made_after: float, deadline: Deadline
    ) -> AsyncIterator[SnapshotRecord | None]:
        """If it gives None, the block should `save` the step. Builds that need it too wait meanwhile."""

        def locked(connection: Connection) -> Iterable[SnapshotRecord]:
            return filter(None, [snapshots.find(connection, tenant, step, lock=True)])

        async with self._making.holding(f"{tenant} {step}", deadline):
            found = await self.find(tenant, step, deadline)
            if found and found.create_time >= made_after and is_fresh(found, self._clock.now()):
                yield found
                return
            if found:
                await self._snapshots.delete_chosen(locked, deadline)
            yield None

    async def save(
        self, sandbox: SandboxRecord, step: str, deadline: Deadline, defaults: Defaults | None = None
    ) -> SnapshotRecord:
        keep_for = self._settings.build_cache_retention
        return await self._snapshots.create_hidden(
            sandbox, step, deadline, keep_for=keep_for, defaults=defaults
        )

    async def release(self, tenant: str, steps: Collection[str], deadline: Deadline) -> None:
        """Unpin a build's steps, note that they were used, and trim the tenant's cache to its budget."""
        self._pinned -= Counter((tenant, step) for step in steps)
        pinned = {step for owner, step in self._pinned if owner == tenant}
        until = self._clock.now() + self._settings.build_cache_retention

        def over_budget(connection: Connection) -> Iterator[SnapshotRecord]:
            sandboxes.lock_admission(connection)
            snapshots.keep_hidden(connection, tenant, steps, until)
            total = 0
            for step, size in snapshots.hidden_sizes(connection, tenant, _PURPOSE):
                total += max(size, _LEAST_BYTES) if size else _UNKNOWN_BYTES
                if total > self._settings.build_cache_size and step not in pinned:
                    yield from filter(None, [snapshots.find(connection, tenant, step, lock=True)])

        await self._snapshots.delete_chosen(over_budget, deadline)
