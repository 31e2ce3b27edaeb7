import signal
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tests.faults.history import BREAK_LINK, KILL_LAUNCHER, STALL_LAUNCHER
from tests.faults.injector import NoTarget
from tests.faults.processes import Held, all_pids, inner_pids, read_proc
from tests.faults.providers.base import Provider, entries
from tests.harness.registry import running_registry
from tests.harness.server import Backend


class Local(Provider):
    name = "local"
    clients = 5
    pause_between_faults = 1.5

    def __init__(self, stack, directory, images):
        registry = stack.enter_context(running_registry(directory, images.storage, auth=None))
        self.backend = Backend(registry.settings, registry.env)
        self.registry, self.image = registry.address, f"{registry.address}/{images.BASE}"
        self._run_directory = directory.parent

    @property
    def strikes(self):
        return [*super().strikes, self._break_link, self._stall_launcher, self._kill_launcher]

    def leftovers(self, data_dir):
        local = data_dir / "local"
        names = ("sandboxes", "running", "snapshots", "layers", "pool", "trash")
        unfinished = (*local.glob("images/*/layers/*.draft"), *local.glob("images/*/layers/trash-*"))
        found = entries(*(local / name for name in names), *local.glob("volumes/*"))
        return found + [f"file {path}" for path in unfinished]

    def find_guest(self, sandbox):
        label = f"-Xsandkeeper={sandbox.uid}/{sandbox.instance_id}"
        return Held.find([sandbox.pid], lambda pid: label in read_proc(pid, "cmdline").split("\0"))

    def _break_link(self, injector):
        with (
            self.any_guest(injector.recent_sandboxes()) as (sandbox, guest),
            injector.recording(BREAK_LINK, sandbox.instance_id),
        ):
            if not guest.break_links():
                raise NoTarget

    def _stall_launcher(self, injector):
        with self._launcher(injector) as launcher, injector.recording(STALL_LAUNCHER), launcher.stopped():
            injector.stall()

    def _kill_launcher(self, injector):
        with self._launcher(injector) as launcher, injector.recording(KILL_LAUNCHER):
            launcher.signal(signal.SIGKILL)

    @contextmanager
    def _launcher(self, injector):
        """One of this run's, which work in the data directory. A fork that is becoming a guest is not one."""

        def is_launcher(pid):
            with suppress(OSError):
                is_ours = Path(f"/proc/{pid}/cwd").readlink().is_relative_to(self._run_directory)
                return is_ours and read_proc(pid, "comm") == "sandkeeper-fork\n" and not inner_pids(pid)
            return False

        pids = all_pids()
        if not (launcher := Held.find(injector.rng.sample(pids, len(pids)), is_launcher)):
            raise NoTarget
        with closing(launcher):
            yield launcher
