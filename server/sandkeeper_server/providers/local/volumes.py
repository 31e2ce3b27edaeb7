"""Where volumes lie, and the guard of their sizes.

A volume is `volumes/DEPLOYMENT/UID/files`. It enters and leaves its place by one rename, from and to the
trash. The deployment is in the path because volumes with no record are removed: a server that is given the
wrong database must find none.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandkeeper_server.providers.disk_limit import SLACK_BYTES, UNMEASURABLE, VolumeUse
from sandkeeper_server.providers.durable_files import flush
from sandkeeper_server.providers.id_map import IdMap
from sandkeeper_server.providers.local.instances import Instances, Record
from sandkeeper_server.providers.local.storage import Storage
from sandkeeper_server.providers.local.threads import Threads
from sandkeeper_server.providers.local.trees import Trees

logger = logging.getLogger(__name__)

_BATCH = 200


class VolumeFiles:
    """Every method but `files` blocks, for a few system calls."""

    def __init__(self, storage: Storage, deployment: str, owner: IdMap) -> None:
        self._storage = storage
        self._directory = storage.directory / "volumes" / deployment
        self._owner = owner

    def files(self, uid: str) -> Path:
        return self._directory / uid / "files"

    def create(self, uid: str) -> bool:
        """False if it exists."""
        if self.files(uid).exists():
            return False
        draft = self._storage.new_draft(uid)
        (draft / "files").mkdir(parents=True)
        (draft / "files").chmod(0o777)
        os.chown(draft / "files", self._owner.uid, self._owner.gid)
        self._directory.mkdir(parents=True, exist_ok=True)
        draft.rename(self._directory / uid)
        draft.parent.rmdir()
        for directory in (self.files(uid), *self.files(uid).parents[:4]):
            flush(directory)
        return True

    def discard(self, uid: str) -> None:
        if (self._directory / uid).exists():
            (self._directory / uid).rename(self._storage.new_draft(uid))

    def uids(self) -> list[str]:
        with suppress(FileNotFoundError):
            return os.listdir(self._directory)
        return []


@dataclass
class _Account(VolumeUse):
    used: int = 0
    consumed_then: int = 0
    was_scarce: bool = False


class VolumeGuard:
    """Measures the volumes that may be growing, when `DiskGuard` has seen enough space go."""

    def __init__(self, files: VolumeFiles, instances: Instances, trees: Trees, threads: Threads) -> None:
        self._files = files
        self._instances = instances
        self._trees = trees
        self._threads = threads
        self._accounts: dict[str, _Account] = {}

    def began_empty(self, uid: str) -> None:
        self._accounts[uid] = _Account(least=0)

    def admit_writer(self, measured: Mapping[str, int]) -> None:
        """`measured` is from `VolumeGate.admit`."""
        for uid, used in measured.items():
            account = self._accounts.setdefault(uid, _Account())
            account.admit_writer(used)
            account.used = max(account.used, used)

    def forget(self, uid: str) -> None:
        self._accounts.pop(uid, None)

    def has_writers(self, uid: str) -> bool:
        return uid in self._writers()

    async def measure(self, uid: str) -> int:
        [size] = await self._trees.measure([self._files.files(uid).parent])
        return UNMEASURABLE if size is None else size

    async def inspect(self, consumed: int, *, everyone: bool, is_scarce: bool) -> None:
        """`consumed` is the sum of every fall in the disk's free space so far."""
        due = []
        for uid, [(name, record), *_] in self._writers().items():
            volume = record.written_volumes[name]
            account = self._accounts.setdefault(uid, _Account())
            room = 0 if is_scarce else volume.size_bytes - account.used
            if everyone or account.least is None or consumed - account.consumed_then > max(room, SLACK_BYTES):
                due.append((volume, account))
        for start in range(0, len(due), _BATCH):
            batch = due[start : start + _BATCH]
            sizes = await self._trees.measure([self._files.files(volume.uid).parent for volume, _ in batch])
            writers, guilty = self._writers(), {}
            for (volume, account), size in zip(batch, sizes, strict=True):
                used = UNMEASURABLE if size is None else size
                why = account.judge_writers(used, volume.size_bytes)
                if not why and is_scarce and account.was_scarce and used > account.used + SLACK_BYTES:
                    why = "grew while the host's disk is nearly full"
                account.used, account.consumed_then, account.was_scarce = used, consumed, is_scarce
                if why:
                    guilty[volume.uid] = why
            # Only now, since a writer may be admitted during a kill, with a newer measurement than these.
            for uid, why in guilty.items():
                await self._kill(writers.get(uid, ()), why)

    async def _kill(self, writers: Iterable[tuple[str, Record]], why: str) -> None:
        for name, record in writers:
            verdict = VolumeUse.verdict(name, why)
            logger.warning("sandbox %s: %s", record.instance.sandbox_uid, verdict)
            await self._threads.run(self._instances.kill_for_disk, record, verdict)

    def _writers(self) -> dict[str, list[tuple[str, Record]]]:
        """By a volume's uid, the instances that may write it, each with the id by which it knows it."""
        writers = defaultdict(list)
        for record in list(self._instances.records.values()):
            if record.written_volumes:  # This runs four times a second, over thousands.
                for name, volume in record.written_volumes.items():
                    writers[volume.uid].append((name, record))
        return writers
