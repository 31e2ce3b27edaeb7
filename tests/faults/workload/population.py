"""What one provider's clients know of. They share it, so their calls race each other."""

import itertools
import threading
from contextlib import contextmanager, suppress


class NothingToPick(Exception):
    pass


class Population:
    def __init__(self, provider):
        self.provider = provider
        self.sandboxes = []
        self.snapshots = []
        self.doubts = []
        """For each thing that may exist though no answer said so: since when, and how a client removes it."""
        self.overdue = []
        """For each create or fork that ran out: the call, the time of day, and a filter for its events."""
        self.commands = {}
        """By sandbox id, the background commands that were acknowledged."""
        self.with_credential = set()
        self._reserved = set()
        self._serial = itertools.count()
        self._lock = threading.Lock()

    def new_id(self, kind):
        return f"{self.provider.name}-{kind}-{next(self._serial)}"

    def pick(self, rng, among, *, remove=False):
        with self._lock:
            if not among:
                raise NothingToPick
            index = rng.randrange(len(among))
            return among.pop(index) if remove else among[index]

    def oldest_doubt(self, before):
        with self._lock:
            if not self.doubts or self.doubts[0][0] > before:
                raise NothingToPick
            return self.doubts.pop(0)[1]

    def forget(self, sandbox_id):
        """False if another client was first."""
        with self._lock, suppress(ValueError):
            self.sandboxes.remove(sandbox_id)
            return True
        return False

    @contextmanager
    def reserving(self, sandbox_id):
        """It keeps out only those who reserve it too."""
        with self._lock:
            if sandbox_id in self._reserved:
                raise NothingToPick
            self._reserved.add(sandbox_id)
        try:
            yield
        finally:
            self._reserved.remove(sandbox_id)
