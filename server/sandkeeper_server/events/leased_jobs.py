"""Background jobs that run on one replica at a time, and are tried again when they fail."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Awaitable, Callable

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.store import leases
from sandkeeper_server.store.database import Database
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)

Work = Callable[[], Awaitable[None]]

_RETRY_SECONDS = 2
_RELEASE_SECONDS = 1


async def keep_trying(work: Work, name: str, clock: Clock) -> None:
    """Run the work again until it returns."""
    while True:
        try:
            return await work()
        except SandkeeperError as error:
            logger.warning("%s will be tried again: %s", name, error.message)
        except Exception:
            logger.exception("%s failed, and will be tried again", name)
        await clock.sleep(_RETRY_SECONDS)


class LeasedJobs:
    """Runs jobs while this server holds a lease, and cancels them before the lease can pass to another."""

    def __init__(self, name: str, database: Database, clock: Clock, lease_seconds: float) -> None:
        self._name = name
        self._database = database
        self._clock = clock
        self._lease_seconds = lease_seconds
        self._holder = uuid.uuid4().hex

    async def run(self, *jobs: Work) -> None:
        """Runs until cancelled."""
        tasks = OwnedTasks()
        try:
            if not self._database.shared:
                # A lone server takes no lease, so after a crash it need not wait for its old one to end.
                self._start(jobs, tasks)
                await asyncio.Future()
            while True:
                try:
                    await self._hold_lease(lambda: self._start(jobs, tasks))
                except Exception as error:
                    logger.warning("cannot hold the lease on %s: %s", self._name, error)
                await tasks.close()
                await self._clock.sleep(self._lease_seconds / 4)
        finally:
            await tasks.close()
            if self._database.shared:
                await self._release()

    def _start(self, jobs: tuple[Work, ...], tasks: OwnedTasks) -> None:
        for job in jobs:
            tasks.spawn(keep_trying(job, self._name, self._clock), self._name)

    async def _hold_lease(self, on_acquired: Callable[[], None]) -> None:
        """Returns if the lease is another's, and raises if it cannot be renewed in time."""
        safe_until = await self._claim(Deadline.after(self._lease_seconds / 2))
        if safe_until:
            on_acquired()
        while safe_until:
            await self._clock.sleep(self._lease_seconds / 4)
            safe_until = await self._claim(safe_until)

    async def _claim(self, deadline: Deadline) -> Deadline | None:
        # The last quarter is the margin for clocks that disagree.
        safe_until = Deadline.after(self._lease_seconds * 3 / 4)
        now = self._clock.now()
        held = await self._database.write(
            lambda connection: leases.acquire(connection, self._name, self._holder, now, self._lease_seconds),
            deadline,
        )
        return safe_until if held else None

    async def _release(self) -> None:
        with contextlib.suppress(SandkeeperError):
            await self._database.write(
                lambda connection: leases.release(connection, self._name, self._holder),
                Deadline.after(_RELEASE_SECONDS),
            )
