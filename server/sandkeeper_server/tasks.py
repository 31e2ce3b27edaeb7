"""The owner of tasks that outlive the call that began them."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from sandkeeper_server.errors import SandkeeperError

T = TypeVar("T")
logger = logging.getLogger(__name__)


class OwnedTasks:
    """Unlike in a TaskGroup, one task's failure is logged and leaves the others running."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def __len__(self) -> int:
        return len(self._tasks)

    async def close(self) -> None:
        """Cancel every task, those spawned meanwhile too, and wait for them to unwind."""
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(set(self._tasks))

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, SandkeeperError):
            logger.info("%s ended with %s", task.get_name(), error.reason.name)
        elif error is not None:
            logger.error("%s failed", task.get_name(), exc_info=error)


async def outlast_cancellation(work: "asyncio.Future[T]") -> None:
    """For a caller that is being cancelled already, and has no use for the result."""
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:
            continue
    if not work.cancelled():
        work.exception()
