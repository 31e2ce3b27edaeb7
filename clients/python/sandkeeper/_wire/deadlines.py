"""One deadline for every call in a block, across its retries."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from sandkeeper._wire.encoding import Seconds, as_seconds

CLEANUP_SECONDS = 30

_expiry: ContextVar[float] = ContextVar("sandkeeper_deadline", default=math.inf)


def deadline(seconds: Seconds) -> AbstractContextManager[None]:
    """Calls in the block raise `DeadlineExceededError` once `seconds` have passed. Blocks nest."""
    return _expiring_at(min(expiry(), time.monotonic() + as_seconds("seconds", seconds)))


def cleanup_deadline(since: float | None = None) -> AbstractContextManager[None]:
    """Clean-up gets a new deadline, since it often runs because the caller's has passed."""
    return _expiring_at((since or time.monotonic()) + CLEANUP_SECONDS)


def expiry() -> float:
    """On the monotonic clock; infinite outside any block."""
    return _expiry.get()


@contextmanager
def _expiring_at(moment: float) -> Iterator[None]:
    token = _expiry.set(moment)
    try:
        yield
    finally:
        _expiry.reset(token)
