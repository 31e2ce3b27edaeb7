"""One pull of an image at a time, however many callers wait for it."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.tasks import OwnedTasks

T = TypeVar("T")
Report = Callable[[str], None]

# The pull outlasts its last caller's deadline a little, so that the caller fails with its own error.
_OVERTIME_SECONDS = 1
_LONGEST_SECONDS = 7 * 24 * 3600


@dataclass
class _Pull(Generic[T]):
    listeners: list[Report] = field(default_factory=list)
    task: asyncio.Task[T] = field(init=False)
    expiry: asyncio.TimerHandle | None = None
    ends_at: float = 0

    def report(self, line: str) -> None:
        for listener in self.listeners:
            listener(line)

    def last_until(self, deadline: Deadline) -> None:
        if deadline.expires_at > self.ends_at:
            self.ends_at = deadline.expires_at
            if self.expiry:
                self.expiry.cancel()
            seconds = min(deadline.remaining(), _LONGEST_SECONDS) + _OVERTIME_SECONDS
            self.expiry = asyncio.get_running_loop().call_later(seconds, self.task.cancel)


class SharedPulls(Generic[T]):
    def __init__(self, tasks: OwnedTasks) -> None:
        self._tasks = tasks
        self._pulls: dict[str, _Pull[T]] = {}

    async def join(
        self, name: str, work: Callable[[Report], Coroutine[Any, Any, T]], deadline: Deadline, report: Report
    ) -> T:
        """Wait for the pull of `name`, and begin it with `work` if none is under way.

        It runs until the latest deadline of its callers even if they all leave, so that a retry finds it.
        """
        async with deadline.phase("image"):
            pull = self._pulls.get(name)
            if pull is None or pull.task.done() or pull.task.cancelling():
                pull = self._begin(name, work)
            pull.last_until(deadline)
            pull.listeners.append(report)
            try:
                await asyncio.wait([pull.task])
            finally:
                pull.listeners.remove(report)
            return pull.task.result()

    def _begin(self, name: str, work: Callable[[Report], Coroutine[Any, Any, T]]) -> _Pull[T]:
        def forget(_: object) -> None:
            if pull.expiry:
                pull.expiry.cancel()
            if self._pulls.get(name) is pull:
                del self._pulls[name]

        pull: _Pull[T] = _Pull()
        pull.task = self._tasks.spawn(work(pull.report), f"pull of {name}")
        pull.task.add_done_callback(forget)
        self._pulls[name] = pull
        return pull
