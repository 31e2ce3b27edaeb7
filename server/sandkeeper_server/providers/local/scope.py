"""A scope of systemd's that holds the sandboxes, apart from the unit or the login session of the server.

systemd leaves alone only the cgroups that it has delegated, and cannot start a unit again while that unit's
cgroup hands out controllers. A scope of their own avoids both. It lasts while it has any process:

    sandkeeper.slice/sandkeeper-DEPLOYMENT.scope/
        launchers/                         the launchers, and a `cat` that ends with the server
        sandkeeper-DEPLOYMENT-INSTANCE/    one for each instance

Root asks the system's manager for it. Anyone else asks their own.
"""

import errno
import os
import shlex
import shutil
import subprocess
import threading
import time
from pathlib import Path

from sandkeeper_guest.runtime.libc import write_setting
from sandkeeper_server.providers.local.cgroups import hand_out_controllers, unified_group

_LAUNCHERS = "launchers"
_PATIENCE = 30
_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
_PROPERTIES = (
    ("Description", "s", "Sandkeeper's sandboxes"),
    ("Slice", "s", "sandkeeper.slice"),
    ("Delegate", "b", "true"),
    ("TasksMax", "t", str(2**64 - 1)),
    ("CollectMode", "s", "inactive-or-failed"),
)


def host_has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


class Scope:
    """Its calls block, and raise `OSError` with what systemd said."""

    directory: Path

    def __init__(self, deployment: str) -> None:
        self._unit = f"sandkeeper-{deployment}.scope"
        # The usual address, since a system unit and `su` have none in their environment.
        bus = f"--address=unix:path=/run/user/{os.geteuid()}/bus" if os.geteuid() else "--system"
        self._call = [shutil.which("busctl") or "busctl", bus, f"--timeout={_PATIENCE}", "call", *_MANAGER]
        self._attach = ["AttachProcessesToUnit", "ssau", self._unit, f"/{_LAUNCHERS}", "1"]
        self._holder: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    @property
    def command_prefix(self) -> list[str]:
        """Runs a command in the scope. An ordinary user's can join an instance's cgroup only from there."""
        return ["/bin/sh", "-c", f'{shlex.join([*self._call, *self._attach])} $$ && exec "$@"', "sandkeeper"]

    def hold(self) -> None:
        """Make sure that the scope exists, and that it lasts until `close` or the server's end."""
        with self._lock:
            if self._holder and self._holder.poll() is None:
                return
            self._let_go()
            self._holder = subprocess.Popen(
                ["cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            try:
                self.directory = self._enter(self._holder.pid)
                hand_out_controllers(self.directory)
            except BaseException:
                self._let_go()
                raise

    def close(self) -> None:
        """The scope goes when its last sandbox has ended."""
        with self._lock:
            self._let_go()

    def _let_go(self) -> None:
        if self._holder:
            self._holder.communicate()
            self._holder = None

    def _enter(self, pid: int) -> Path:
        """A scope that exists may be just ending, or a replica on this host may be just starting it."""
        properties = [("PIDs", "au", "1", str(pid)), *_PROPERTIES]
        start = ["StartTransientUnit", "ssa(sv)a(sa(sv))", self._unit, "fail", str(len(properties))]
        start += [*(word for each in properties for word in each), "0"]
        end, is_asked_for = time.monotonic() + _PATIENCE, False
        while time.monotonic() < end:
            group = unified_group(Path(f"/proc/{pid}"))
            if group and group.parent.name == self._unit:
                return group.parent
            if group and group.name == self._unit:
                (group / _LAUNCHERS).mkdir(exist_ok=True)
                write_setting(group / _LAUNCHERS / "cgroup.procs", pid)
                return group
            if not is_asked_for:
                refusal = self._ask(start)
                if refusal and self._unit not in refusal:  # It names the unit to say that it exists.
                    raise OSError(errno.EIO, refusal)
                is_asked_for = not refusal or not self._ask([*self._attach, str(pid)])
            time.sleep(0.01)
        raise OSError(errno.ETIMEDOUT, f"systemd did not start {self._unit} in time")

    def _ask(self, call: list[str]) -> str:
        """Returns the refusal, if there is one."""
        try:
            done = subprocess.run(
                [*self._call, *call], capture_output=True, text=True, timeout=_PATIENCE, check=False
            )
        except subprocess.TimeoutExpired:
            return "systemd did not answer"
        return done.stderr.strip() or "busctl failed" if done.returncode else ""
