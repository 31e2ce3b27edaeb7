"""What a run needs of every provider, and the faults of those whose guests are processes on this machine."""

import signal
from contextlib import closing, contextmanager

from tests.faults.history import KILL_GUEST
from tests.faults.injector import NoTarget
from tests.harness.server import Backend


class Provider:
    """`stack` ends what it starts. `images` is the storage of every registry in the run."""

    name: str
    clients: int
    """How many work on it at once."""
    backend = Backend()
    image: str
    """One with bash, Python and curl."""
    registry = ""
    """The address at which it finds the run's images. Empty if it pulls from no registry."""
    effect_of_kill = KILL_GUEST
    has_volumes = has_credentials = True
    pause_between_faults = 8

    @property
    def strikes(self):
        return [self._kill_guest, self._stall_guest]

    def leftovers(self, data_dir):
        """Beyond the processes, mounts and cgroups, which `machine` finds."""
        raise NotImplementedError

    def prepare_volume(self):
        """Whatever must be done before a volume can be created."""

    def description(self, sandbox):
        """All that the provider itself shows of a sandbox, as text."""
        return ""

    @contextmanager
    def any_guest(self, sandboxes):
        """The first of these whose instance still runs, and its guest."""
        for sandbox in sandboxes:
            if guest := self.find_guest(sandbox):
                with closing(guest):
                    yield sandbox, guest
                return
        raise NoTarget

    def find_guest(self, sandbox):
        raise NotImplementedError

    def _kill_guest(self, injector):
        with (
            self.any_guest(injector.recent_sandboxes()) as (sandbox, guest),
            injector.recording(self.effect_of_kill, sandbox.instance_id),
        ):
            guest.signal(signal.SIGKILL)

    def _stall_guest(self, injector):
        with (
            self.any_guest(injector.recent_sandboxes()) as (sandbox, guest),
            injector.recording("stall guest", sandbox.instance_id),
            guest.stopped(),
        ):
            injector.stall()


def entries(*directories):
    return [f"file {path}" for directory in directories if directory.exists() for path in directory.iterdir()]
