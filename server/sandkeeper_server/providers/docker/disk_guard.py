"""Enforces disk limits by asking the engine for sizes, since its own quotas work on few file systems."""

import asyncio
import json
import logging
import time
from collections import defaultdict
from collections.abc import Mapping

from sandkeeper_guest.protocol.limits import RECORD_FILES, UNCOUNTED_RECORD_BYTES
from sandkeeper_guest.storage import STATE_DIRECTORY
from sandkeeper_server.clock import Clock
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.providers.disk_limit import DiskUse, VolumeUse
from sandkeeper_server.providers.docker.engine import (
    CONFLICT,
    FAILED,
    NOT_FOUND,
    Engine,
    classified,
    tolerating,
)
from sandkeeper_server.providers.docker.names import DISK_LABEL, WRITES_LABEL, Names

logger = logging.getLogger(__name__)

# The engine walks every file that a container wrote, so measuring may take only this share of the time.
_BUSY_SHARE = 0.05
_PATIENCE = 600
_REMEMBERED_VERDICTS = 1000


class DiskGuard:
    """Instances are identified by the names of their containers."""

    def __init__(self, engine: Engine, names: Names, clock: Clock, interval: float) -> None:
        self._engine = engine
        self._names = names
        self._clock = clock
        self._interval = interval
        self._uses: dict[str, DiskUse] = {}
        self._verdicts: dict[str, str] = {}
        self._volumes: dict[str, VolumeUse] = {}
        self._measuring_volumes = asyncio.Lock()

    def began_empty(self, name: str) -> None:
        self._uses[name] = DiskUse(least=0)

    def volume_began_empty(self, volume: str) -> None:
        self._volumes.setdefault(volume, VolumeUse(least=0))

    def admit_writer(self, measured: Mapping[str, int]) -> None:
        """`measured` is from `VolumeGate.admit`."""
        for uid, used in measured.items():
            self._volumes.setdefault(self._names.volume(uid), VolumeUse()).admit_writer(used)

    def forget_volume(self, volume: str) -> None:
        self._volumes.pop(volume, None)

    def verdict(self, name: str) -> str:
        """Why the guard killed the instance, if it did."""
        return self._verdicts.get(name, "")

    async def measure_volume(self, uid: str) -> int:
        with classified():
            async with asyncio.timeout(_PATIENCE):
                return (await self._volume_sizes()).get(self._names.volume(uid), 0)

    async def _volume_sizes(self) -> dict[str, int]:
        """By name. One that the engine could not measure is left out."""
        async with self._measuring_volumes:  # Older engines refuse a second measurement at once.
            volumes = await self._engine.measure_volumes()
        sizes = {each["Name"]: (each.get("UsageData") or {}).get("Size", -1) for each in volumes}
        return {name: size for name, size in sizes.items() if size >= 0}

    async def run(self) -> None:
        spent = 0.0
        while True:
            await self._clock.sleep(max(self._interval, min(spent / _BUSY_SHARE, _PATIENCE)))
            began = time.monotonic()
            try:
                with classified():
                    async with asyncio.timeout(_PATIENCE):
                        await self._inspect_all()
            except SandkeeperError as error:
                # The calls that need the engine report that it is down.
                logger.debug("cannot measure the containers' disk use: %s", error)
            spent = time.monotonic() - began

    async def _inspect_all(self) -> None:
        ended = set(self._uses)
        writers: defaultdict[str, dict[str, str]] = defaultdict(dict)
        limits: dict[str, int] = {}
        filters = json.dumps({"label": [self._names.label_filter, DISK_LABEL]})
        for container in await self._engine.client.containers.list(filters=filters):
            for name in filter(self._names.instance, container["Names"]):
                for volume, (volume_id, size) in json.loads(
                    container["Labels"].get(WRITES_LABEL, "{}")
                ).items():
                    writers[volume][name[1:]], limits[volume] = volume_id, size
                if limit := int(container["Labels"][DISK_LABEL]):
                    ended.discard(name[1:])
                    # If one container cannot be measured, the others must still be checked.
                    with tolerating(FAILED):
                        await self._inspect(name[1:], limit)
        for name in ended:
            del self._uses[name]
        if writers:
            await self._inspect_volumes(writers, limits)

    async def _inspect_volumes(self, writers: dict[str, dict[str, str]], limits: dict[str, int]) -> None:
        """`writers` has, for each volume, the containers that may write it, each with the volume's id."""
        for name, used in (await self._volume_sizes()).items():
            if name not in writers:
                continue
            use = self._volumes.setdefault(name, VolumeUse())
            if offence := use.judge_writers(used, limits[name]):
                for container, volume_id in writers[name].items():
                    await self._kill(container, use.verdict(volume_id, offence))

    async def _inspect(self, name: str, limit: int) -> None:
        used = (await self._engine.inspect(name, size=True) or {}).get("SizeRw", -1)
        if used > limit:
            # The guest's spools are deleted files, which the engine does not count.
            sizes = [await self._engine.file_size(name, f"{STATE_DIRECTORY}/{file}") for file in RECORD_FILES]
            used = max(0, used - min(sum(sizes), UNCOUNTED_RECORD_BYTES))
        if used < 0 or not (verdict := self._uses.setdefault(name, DiskUse()).judge(used, limit)):
            return
        await self._kill(name, verdict)

    async def _kill(self, name: str, verdict: str) -> None:
        self._verdicts[name] = f"{verdict}\n"
        if len(self._verdicts) > _REMEMBERED_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        logger.warning("container %s: %s", name, verdict)
        with tolerating(NOT_FOUND, CONFLICT):
            await self._engine.container(name).kill()
