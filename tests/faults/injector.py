"""Injects the faults and records them. Each affects only what this run has started."""

import time
from contextlib import contextmanager, suppress

from tests.faults.history import KILL_SERVER, Fault

_RECENT_CALLS = 2000
_MOST_CANDIDATES = 8


class NoTarget(Exception):
    """There is nothing to strike at the moment."""


class FaultInjector:
    """A strike is a function that takes the injector. Use one injector from one thread only."""

    def __init__(self, history, rng, provider=""):
        self._history = history
        self._provider = provider
        self.rng = rng

    def inject_until(self, finishing, strikes, longest_pause):
        """Every kind of fault is injected once before any is repeated."""
        while True:
            for strike in self.rng.sample(strikes, len(strikes)):
                if finishing.wait(self.rng.random() * longest_pause):
                    return
                with suppress(NoTarget):
                    strike(self)

    def restart(self, replica, downtime=0):
        with self.recording(KILL_SERVER, replica=replica.number):
            replica.kill()
            time.sleep(downtime)
            if self.rng.random() < 0.1:
                # Late in its start, it probes the host and adopts instances.
                with self.recording("kill starting server"):
                    replica.start_and_kill(self.rng.uniform(0.7, 1.1))
            replica.start()

    @contextmanager
    def recording(self, kind, instance_id="", replica=None):
        began = time.monotonic()
        yield
        self._history.faults.append(
            Fault(kind, began, time.monotonic(), instance_id, replica, self._provider)
        )

    def stall(self, longest=3):
        time.sleep(0.2 * (longest / 0.2) ** self.rng.random())

    def recent_sandboxes(self):
        """Some of the provider's that a server has lately described. Their instances may have ended since."""
        responses = (call.response for call in self._history.calls[-_RECENT_CALLS:])
        described = (response.sandbox for response in responses if hasattr(response, "sandbox"))
        latest = {each.uid: each for each in described if each.spec.provider == self._provider}
        candidates = [each for each in latest.values() if each.instance_id][-_MOST_CANDIDATES:]
        return self.rng.sample(candidates, len(candidates))
