"""A budget of time that is passed down through every layer, and knows the phase it ran out in."""

import asyncio
import math
from dataclasses import dataclass
from types import TracebackType
from typing import Self, TypeVar

from sandkeeper_server.errors import DeadlineExceeded
from sandkeeper_server.observability.tracing import PhaseSpan

T = TypeVar("T")


@dataclass(slots=True)
class _Progress:
    phase: str = "queueing"


class Deadline:
    """An instant on the event loop's clock."""

    __slots__ = ("_progress", "expires_at")

    def __init__(self, expires_at: float, progress: _Progress | None = None) -> None:
        self.expires_at = expires_at
        self._progress = progress or _Progress()

    @classmethod
    def after(cls, seconds: float) -> Self:
        """`math.inf` is for streams that a caller follows for as long as it likes."""
        return cls(asyncio.get_running_loop().time() + seconds)

    def remaining(self) -> float:
        return max(0.0, self.expires_at - asyncio.get_running_loop().time())

    @property
    def current_phase(self) -> str:
        return self._progress.phase

    def within(self, seconds: float) -> "Deadline":
        """A step of the same work that may take at most `seconds` of what is left."""
        return Deadline(min(self.expires_at, asyncio.get_running_loop().time() + seconds), self._progress)

    def renewed(self, seconds: float) -> "Deadline":
        """A step of the same work with a budget of its own, such as an image pull."""
        return Deadline(asyncio.get_running_loop().time() + seconds, self._progress)

    def phase(self, name: str, *, traced: bool = True) -> "_Phase":
        """Bound a block: `async with deadline.phase("connect"):`.

        At the deadline the block is cancelled and `DeadlineExceeded` names the innermost phase. A block
        whose deadline has already passed does not start. Per-chunk waits pass `traced=False`.
        """
        return _Phase(self, name, traced)

    async def wait_for(self, work: "asyncio.Future[T]", work_deadline: "Deadline") -> T:
        """Wait for work that someone else owns. It goes on if this deadline passes or the caller leaves."""
        if not work.done():
            remaining = self.remaining()
            await asyncio.wait([work], timeout=None if remaining == math.inf else remaining)
            if not work.done():
                raise DeadlineExceeded(work_deadline.current_phase)
        return work.result()


class _Phase:
    __slots__ = ("_deadline", "_name", "_outer", "_span", "_timeout", "_traced")

    def __init__(self, deadline: Deadline, name: str, traced: bool) -> None:
        self._deadline = deadline
        self._name = name
        self._traced = traced

    async def __aenter__(self) -> None:
        deadline = self._deadline
        remaining = deadline.remaining()
        if not remaining:
            raise DeadlineExceeded(self._name)
        self._outer, deadline._progress.phase = deadline._progress.phase, self._name
        self._span = PhaseSpan.start(self._name, remaining) if self._traced else None
        self._timeout = None if remaining == math.inf else asyncio.timeout_at(deadline.expires_at)
        if self._timeout is not None:
            await self._timeout.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        progress = self._deadline._progress
        try:
            if self._timeout is not None:
                await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            error = DeadlineExceeded(progress.phase)
            raise error from None
        finally:
            # On cancellation keep the inner phase's name, so that the outer phase that timed out reports it.
            if not isinstance(error, asyncio.CancelledError):
                progress.phase = self._outer
            if self._span is not None:
                self._span.end(error, expired=self._timeout is not None and self._timeout.expired())
