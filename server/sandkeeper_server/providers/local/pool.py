"""Keeps a few guests launched, for the default machine and for the kinds of sandbox in recent use.

The pool only ever saves time. It launches one guest at a time, never while a sandbox is being started, and it
gives up all that it has when the host runs short.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from sandkeeper_server.clock import Clock
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.images.store import LEASE_SECONDS
from sandkeeper_server.providers.local.pooled_guests import Kind, PooledGuest, PooledGuests
from sandkeeper_server.providers.local.shortages import SHORTAGES
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)

RECENT_KINDS = 4
RECENT_SECONDS = LEASE_SECONDS / 2
"""Any use of an image keeps it for longer than this, so the pool needs no hold of its own."""
REST_SECONDS = 30
"""How long the pool launches nothing after a shortage or a failure."""
# A start that has left the provider still has its guest to configure and its first command to run.
_HEAD_START_SECONDS = 0.04
_ROUND_SECONDS = 10


@dataclass
class _Shelf:
    wanted: int = 0
    use_time: float = 0
    guests: list[PooledGuest] = field(default_factory=list)


class Pool:
    def __init__(self, size: int, default: Kind, guests: PooledGuests, clock: Clock) -> None:
        self.size = size
        self._default = default
        self._guests = guests
        self._clock = clock
        self._shelves = {default: _Shelf(wanted=size)}
        """The most recently used comes last."""
        self._starts = 0
        self._rest_end = 0.0
        self._start_ended = asyncio.Event()
        self._filling, self._removals = OwnedTasks(), OwnedTasks()

    def begin(self) -> None:
        self._filling.spawn(self._keep_filled(), "local pool")

    @contextmanager
    def standing_back(self) -> Iterator[None]:
        """For the length of any start."""
        self._starts += 1
        try:
            yield
        finally:
            self._starts -= 1
            self._start_ended.set()

    @contextmanager
    def offer(self, kind: Kind) -> Iterator[PooledGuest | None]:
        """A guest that leaves the pool for good. It is removed unless the block hands it over.

        Each use makes room for one more of its kind, so an image that is used once costs one guest.
        """
        shelf = self._shelves[kind] = self._shelves.pop(kind, _Shelf())
        shelf.wanted, shelf.use_time = min(shelf.wanted + 1, self.size), self._clock.now()
        self._drop_unused_kinds()
        guest = shelf.guests.pop(0) if shelf.guests else None
        try:
            yield guest
        finally:
            if guest and not guest.is_handed_over:
                # What spoiled this one has probably spoiled the others.
                shelf.guests.append(guest)
                self._empty(shelf)

    def give_way(self) -> None:
        """The host is short of something that pooled guests may be holding."""
        self._rest_end = self._clock.now() + REST_SECONDS
        for shelf in self._shelves.values():
            self._empty(shelf)

    async def forget_snapshot(self, snapshot_uid: str) -> None:
        """Call it once no new fork of the snapshot can begin."""
        kinds = [kind for kind in self._shelves if kind.snapshot == snapshot_uid]
        if removals := [removal for kind in kinds for removal in self._empty(self._shelves.pop(kind))]:
            await asyncio.wait(removals)

    async def close(self) -> None:
        """No start may be under way."""
        await self._filling.close()
        if removals := [removal for shelf in self._shelves.values() for removal in self._empty(shelf)]:
            await asyncio.wait(removals)
        await self._removals.close()
        await self._clear_all()

    async def _keep_filled(self) -> None:
        await self._clear_all()
        await asyncio.sleep(_HEAD_START_SECONDS)  # A private server's first create comes at once.
        while self.size:
            if self._start_ended.is_set():
                await asyncio.sleep(_HEAD_START_SECONDS)
                self._start_ended.clear()
            self._drop_unused_kinds()
            short = [kind for kind, shelf in self._shelves.items() if len(shelf.guests) < shelf.wanted]
            if short and not self._starts and not self._is_resting():
                await self._add(short[-1])
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ROUND_SECONDS):
                        await self._start_ended.wait()

    async def _add(self, kind: Kind) -> None:
        shelf = self._shelves[kind]
        try:
            guest = await self._guests.launch(kind)
        except (OSError, ProviderError) as error:
            if self._shelves.get(kind) is not shelf:
                return
            is_shortage = isinstance(error, OSError) and error.errno in SHORTAGES
            if kind != self._default and not is_shortage:
                # One tenant's image or snapshot has gone or is broken, which must cost the others nothing.
                self._empty(self._shelves.pop(kind))
            else:
                logger.warning("the pool cannot launch a guest, and rests for %d s: %s", REST_SECONDS, error)
                self.give_way()
            return
        shelf.guests.append(guest)
        if self._shelves.get(kind) is not shelf or self._is_resting():
            self._empty(shelf)

    def _is_resting(self) -> bool:
        return self._clock.now() < self._rest_end

    def _drop_unused_kinds(self) -> None:
        others = [kind for kind in reversed(self._shelves) if kind != self._default]
        for rank, kind in enumerate(others):
            if rank >= RECENT_KINDS or self._clock.now() - self._shelves[kind].use_time > RECENT_SECONDS:
                self._empty(self._shelves.pop(kind))

    def _empty(self, shelf: _Shelf) -> list[asyncio.Task[None]]:
        guests, shelf.guests = shelf.guests, []
        return [
            self._removals.spawn(self._guests.remove(guest), "removing a pooled guest") for guest in guests
        ]

    async def _clear_all(self) -> None:
        try:
            await self._guests.clear_all()
        except OSError as error:
            logger.warning("cannot clear the pool's directory; the next server tries again: %s", error)
