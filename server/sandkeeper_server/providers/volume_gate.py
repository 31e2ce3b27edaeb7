"""Keeps new writers away from a volume that is over its limit.

A guard that measures now and then misses a writer that ends between two measurements, and a series of those
could fill the disk. So a volume is also measured before each writer starts.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.providers.contract import ProviderError, ProviderVolume, StartRequest
from sandkeeper_server.providers.disk_limit import describe_use
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 5
"""After this a start is judged by the previous measurement, and the new one goes on for later starts."""
_SLOW_SECONDS = 1
_SLOW_SHARE = 0.1
"""A slow measurement that found room stands for a while, so that it takes only this share of the time."""


@dataclass
class _Account:
    used: int = 0
    stands_until: float = 0
    measuring: asyncio.Task[int | None] | None = None
    ceiling: int | None = None
    """While it is full, the size past which even `allow_full` is refused."""


@dataclass
class VolumeGate:
    _measure: Callable[[str], Awaitable[int]]
    """The bytes in the volume with this uid."""
    _tasks: OwnedTasks
    _now: Callable[[], float] = time.monotonic
    _accounts: defaultdict[str, _Account] = field(default_factory=lambda: defaultdict(_Account))

    async def admit(self, request: StartRequest) -> dict[str, int]:
        """Raises VOLUME_FULL. Returns the bytes, by uid, of the volumes that it could measure just now."""
        volumes = {} if request.only_collects else request.written_volumes
        measuring = {task: volume.uid for volume in volumes.values() if (task := self._refresh(volume))}
        done = (await asyncio.wait(measuring, timeout=_WAIT_SECONDS))[0] if measuring else set()
        for mount in request.spec.mounts:
            if not mount.read_only and mount.volume_id in volumes:
                self._judge(mount.volume_id, volumes[mount.volume_id], allow_full=mount.allow_full)
        return {measuring[task]: used for task in done if (used := task.result()) is not None}

    def forget(self, uid: str) -> None:
        self._accounts.pop(uid, None)

    def _refresh(self, volume: ProviderVolume) -> asyncio.Task[int | None] | None:
        """The measurement to wait for, if one is needed. Starts that come together share it."""
        account = self._accounts[volume.uid]
        if self._now() < account.stands_until:
            return None
        if account.measuring is None or account.measuring.done():
            account.measuring = self._tasks.spawn(self._update(volume, account), f"measure {volume.uid}")
        return account.measuring

    async def _update(self, volume: ProviderVolume, account: _Account) -> int | None:
        began = self._now()
        try:
            account.used = await self._measure(volume.uid)
        except (SandkeeperError, OSError) as error:
            logger.warning("cannot measure volume %s: %s", volume.uid, error)
            return None
        if account.used <= volume.size_bytes:
            account.ceiling = None
            if (spent := self._now() - began) > _SLOW_SECONDS:
                account.stands_until = began + spent / _SLOW_SHARE
        return account.used

    def _judge(self, name: str, volume: ProviderVolume, *, allow_full: bool) -> None:
        account = self._accounts[volume.uid]
        if account.used <= volume.size_bytes:
            return
        if account.ceiling is not None and account.used > account.ceiling:
            advice = (
                "it went on growing under allow_full, so mount it read-only, save its files and delete it"
            )
        elif allow_full:
            account.ceiling = account.ceiling or account.used + volume.size_bytes
            return
        else:
            advice = f"to delete files, mount it in a sandbox with allow_full, as in {name}:/full:allow-full"
        problem = f"volume '{name}' has {describe_use(account.used)}, over its limit of {volume.size_bytes}"
        raise ProviderError(Reason.VOLUME_FULL, f"{problem}; {advice}", metadata={"volume_id": name})
