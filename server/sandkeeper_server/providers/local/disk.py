"""Bounds disk use on any file system, without quotas, by measuring.

Free space is read four times a second, which costs nothing. The running sandboxes are measured when it has
fallen by enough to put one of them over its limit, and now and then regardless, since deletions elsewhere can
hide a fall.
"""

import asyncio
import errno
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sandkeeper_server.clock import Clock
from sandkeeper_server.providers.contract import Instance
from sandkeeper_server.providers.disk_limit import ADVICE, SLACK_BYTES, UNMEASURABLE, DiskUse
from sandkeeper_server.providers.local.instances import Instances, Record
from sandkeeper_server.providers.local.storage import Storage
from sandkeeper_server.providers.local.threads import Threads
from sandkeeper_server.providers.local.trees import Trees
from sandkeeper_server.providers.local.volumes import VolumeGuard

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_ROUND_SECONDS = 60
# Rounds that nothing prompted take at most this share of a core.
_IDLE_SHARE = 0.01
_BATCH = 200


@dataclass
class _Account(DiskUse):
    used: int = 0
    consumed_then: int = 0
    """The guard's `_consumed` when `used` was measured."""
    was_scarce: bool = False
    """Whether the disk was below its reserve then."""


class DiskGuard:
    def __init__(
        self,
        instances: Instances,
        storage: Storage,
        trees: Trees,
        threads: Threads,
        reserve: int,
        clock: Clock,
        volumes: VolumeGuard,
    ) -> None:
        self._instances = instances
        self._storage = storage
        self._trees = trees
        self._threads = threads
        self._reserve = reserve
        self._clock = clock
        self._volumes = volumes
        self._accounts: dict[Instance, _Account] = {}
        self._consumed = 0
        """The sum of every fall in free space so far."""

    def began_empty(self, instance: Instance) -> None:
        """Call it once the instance is launched. Others begin with what their first measurement finds."""
        self._accounts[instance] = _Account(0, 0, self._consumed)

    def require_room(self) -> None:
        if self._free_bytes() < self._reserve:
            raise OSError(errno.ENOSPC, "the data directory's disk has less free than local_disk_reserve")

    async def copy(self, layers: Sequence[Path], name: str, *, over_others: bool) -> tuple[Path, int]:
        """A new draft with the layers' files, and its size. It fails rather than use up the reserve."""
        draft = await self._threads.run(self._storage.new_draft, name)
        task = asyncio.create_task(self._trees.copy(layers, draft, over_others=over_others))
        try:
            while not task.done():
                await self._threads.run(self.require_room)
                await asyncio.wait([task], timeout=_POLL_SECONDS)
            return draft, task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def measure(self, uids: Sequence[str]) -> list[int]:
        """What each has written, deleted files that it holds open included, and its snapshot's files not."""
        sizes = await self._trees.measure([self._storage.sandbox(uid) for uid in uids])
        guests = await self._threads.run(self._instances.guest_pids, uids)
        held = dict(zip(guests, await self._trees.held_open(list(guests.values())), strict=True))
        return [
            UNMEASURABLE if size is None else size + held.get(uid, 0)
            for uid, size in zip(uids, sizes, strict=True)
        ]

    async def run(self) -> None:
        free, next_round = 0, self._clock.now() + _ROUND_SECONDS
        while True:
            await self._clock.sleep(_POLL_SECONDS)
            try:
                before, free = free, await self._threads.run(self._free_bytes)
                self._consumed += max(0, before - free)
                began, is_round = time.monotonic(), self._clock.now() >= next_round
                if is_round or free < before:
                    await self._inspect(everyone=is_round, is_scarce=free < self._reserve)
                await self._volumes.inspect(self._consumed, everyone=is_round, is_scarce=free < self._reserve)
                if is_round:
                    rest = (time.monotonic() - began) / _IDLE_SHARE
                    next_round = self._clock.now() + max(_ROUND_SECONDS, rest)
            except OSError as error:
                logger.warning("cannot measure the sandboxes' disk use: %s", error)

    async def _inspect(self, *, everyone: bool, is_scarce: bool) -> None:
        records = list(self._instances.records.values())
        self._accounts = {r.instance: self._accounts.get(r.instance) or _Account() for r in records}
        due = []
        for record in records:
            account = self._accounts[record.instance]
            room = 0 if is_scarce or account.least is None else record.disk_bytes - account.used
            might_be_over = self._consumed - account.consumed_then > max(room, SLACK_BYTES)
            if everyone or might_be_over:
                due.append((record, account))
        for start in range(0, len(due), _BATCH):
            batch = due[start : start + _BATCH]
            sizes = await self.measure([record.instance.sandbox_uid for record, _ in batch])
            for (record, account), used in zip(batch, sizes, strict=True):
                if why := _offence(record, account, used, is_scarce):
                    logger.warning("sandbox %s: %s", record.instance.sandbox_uid, why)
                    await self._threads.run(self._instances.kill_for_disk, record, why)
                account.used, account.consumed_then, account.was_scarce = used, self._consumed, is_scarce

    def _free_bytes(self) -> int:
        disk = os.statvfs(self._storage.directory)
        return disk.f_bavail * disk.f_frsize


def _offence(record: Record, account: _Account, used: int, is_scarce: bool) -> str | None:
    if why := account.judge(used, record.disk_bytes):
        return why
    if is_scarce and account.was_scarce and used > account.used + SLACK_BYTES:
        return f"The sandbox was killed for writing while the host's disk is nearly full. {ADVICE}"
    return None
