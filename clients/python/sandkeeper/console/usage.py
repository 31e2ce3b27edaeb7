"""Recent measurements of sandboxes. The server keeps none, so they are taken while a page shows them."""

import time
from collections import deque
from dataclasses import dataclass

from sandkeeper import AsyncSandbox, Usage

WINDOW_SECONDS = 300
_MIN_INTERVAL_SECONDS = 0.9
_MAX_SANDBOXES = 50


@dataclass(frozen=True)
class Sample:
    time: float
    usage: Usage
    cpu_percent: float | None
    """Since the sample before, so the first has none."""


class UsageHistory:
    def __init__(self) -> None:
        self._by_instance: dict[str, deque[Sample]] = {}
        """The one that was last looked at is last."""

    async def measure(self, box: AsyncSandbox) -> list[Sample]:
        """Takes a sample if one is due, and returns those of the window, oldest first."""
        samples = self._by_instance.pop(box.info.instance_id, deque())
        self._by_instance[box.info.instance_id] = samples
        if len(self._by_instance) > _MAX_SANDBOXES:
            del self._by_instance[next(iter(self._by_instance))]
        if not samples or time.monotonic() - samples[-1].time >= _MIN_INTERVAL_SECONDS:
            usage, now, percent = await box.usage(), time.monotonic(), None
            while samples and samples[0].time < now - WINDOW_SECONDS:
                samples.popleft()
            # Another page may have taken one meanwhile.
            if samples and now - samples[-1].time < _MIN_INTERVAL_SECONDS:
                return list(samples)
            if samples:
                used = max(usage.cpu_seconds - samples[-1].usage.cpu_seconds, 0)
                percent = 100 * used / (now - samples[-1].time)
            samples.append(Sample(now, usage, percent))
        return list(samples)
