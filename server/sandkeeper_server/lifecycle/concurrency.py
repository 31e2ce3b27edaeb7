"""Locks, alarms, back-off and joining, for the lifecycle's tasks."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import TypeVar

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError

T = TypeVar("T")


class KeyedLock:
    """A lock for each key, which exists only while it is held or wanted."""

    def __init__(self) -> None:
        self._locks: dict[str, asyncio.Lock] = {}
        self._users: Counter[str] = Counter()

    def is_held(self, key: str) -> bool:
        return key in self._locks

    @asynccontextmanager
    async def holding(self, key: str, deadline: Deadline) -> AsyncIterator[None]:
        lock = self._locks.setdefault(key, asyncio.Lock())
        self._users[key] += 1
        try:
            async with deadline.phase("queueing", traced=False):
                await lock.acquire()
            try:
                yield
            finally:
                lock.release()
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._locks[key]


class Alarm:
    """Wakes one task at the earliest of the times asked for since it last woke."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._time = math.inf
        self._moved = asyncio.Event()

    def set(self, time: float | None) -> None:
        if time is not None and time < self._time:
            self._time = time
            self._moved.set()

    def ring(self) -> None:
        self.set(-math.inf)

    async def wait(self, at_most: float) -> None:
        self.set(self._clock.now() + at_most)
        while (left := self._time - self._clock.now()) > 0:
            self._moved.clear()
            try:
                # The event loop's timers are coarser than the clock.
                async with asyncio.timeout(max(left, 0.001)):
                    await self._moved.wait()
            except TimeoutError:
                break
        self._time = math.inf


def backoff(first: float, longest: float) -> Iterator[float]:
    """Pauses that double, with jitter so that tasks that failed together do not retry together."""
    pause = min(first, longest)
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(longest, pause * 2)


async def join(
    work: "asyncio.Task[T]", work_deadline: Deadline, deadline: Deadline, if_cancelled: SandkeeperError
) -> T:
    """As `Deadline.wait_for`, but raises `if_cancelled` if the task's owner cancels it."""
    try:
        return await deadline.wait_for(work, work_deadline)
    except asyncio.CancelledError:
        waiter = asyncio.current_task()
        if waiter is not None and waiter.cancelling():
            raise
        raise if_cancelled from None
