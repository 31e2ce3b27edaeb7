"""Starts the sandbox's processes and reaps them all, orphans included. Nothing else may call `waitpid`."""

from __future__ import annotations

import _signal as signal
import errno
import fcntl
import os
from time import monotonic

from sandkeeper_guest.errors import CannotStart
from sandkeeper_guest.runtime import libc, loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import NoReturn

    from sandkeeper_guest.runtime.users import User

_KILL_PATIENCE = 5.0
_KILL_INTERVAL = 0.05


class StartError(Exception):
    """`step` is what failed: "cwd", "exec", "user" or "setup"."""

    def __init__(self, step: str, number: int) -> None:
        super().__init__(f"{step}: {os.strerror(number)}")
        self.step = step
        self.errno = number

    def explain(self, program: str, cwd: str) -> CannotStart:
        reason = os.strerror(self.errno)
        if self.step == "cwd":
            return CannotStart(f"cwd {cwd[:256]!r}: {reason}", "BAD_CWD")
        if self.step != "exec":
            return CannotStart(f"cannot prepare the process ({self.step}): {reason}")
        if self.errno == errno.ENOENT:
            if "/" in program and os.path.exists(os.path.join(cwd, program)):
                message = "its interpreter was not found; check its #! line, which must not end in CRLF"
                return CannotStart(f"{program[:256]!r}: {message}", "NOT_FOUND")
            return CannotStart(f"{program[:256]!r}: not found", "NOT_FOUND")
        if self.errno == errno.E2BIG:
            return CannotStart(
                f"{program[:256]!r}: {reason}; Linux allows 128 KiB for one argument or variable"
            )
        return CannotStart(f"{program[:256]!r}: not executable ({reason})", "NOT_EXECUTABLE")


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.started: loop.Future[StartError | None] = loop.Future()
        """None once the program runs. After an error the process exits with 127 (not found) or 126."""
        self.exited: loop.Future[int] = loop.Future()
        """The exit code, or minus the signal."""

    def signal(self, number: int) -> None:
        """Signal only this process. Once it is reaped this does nothing, so a reused pid is never hit."""
        if not self.exited.done:
            _send(self.pid, number)

    def signal_group(self, number: int) -> None:
        # Until the child has called setsid there is no such group.
        if not self.exited.done and not _send(-self.pid, number):
            _send(self.pid, number)


class Processes:
    def __init__(self) -> None:
        self._children: dict[int, Process] = {}
        self._reaped = loop.Signal()
        self._ignored = [n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN]
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        loop.on_readable(self._wakeups, self._on_child_signal)

    def spawn(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: str,
        user: User,
        fds: Mapping[int, int],
        prepare: Callable[[], object] | None = None,
    ) -> Process:
        """Start a program, found on `env`'s PATH, in a session of its own. It never waits for the child.

        `fds` maps the child's descriptors to the guest's, which stay the caller's to close; of 0, 1 and 2,
        those left out are /dev/null. `prepare` runs in the child just before the program, to set a limit or
        take a terminal. Raises `OSError` if the sandbox has no room for another process.
        """
        failures, report = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            pid = os.fork()
            if pid == 0:
                self._become(argv, env, cwd, user, fds, prepare, report)
        except BaseException:
            os.close(failures)
            raise
        finally:
            os.close(report)
        process = self._watch(pid)

        def on_report() -> None:
            step, _, number = os.read(failures, 64).decode().partition(" ")
            loop.close(failures)
            process.started.resolve(StartError(step, int(number)) if step else None)

        loop.on_readable(failures, on_report)
        return process

    def fork(self, work: Callable[[], object], *, user: User, fds: Mapping[int, int]) -> Process:
        """Run `work`, which may block but not use the loop, in a child that is set up as `spawn`'s are.

        The child exits with 0 if `work` returns, and with 1 if it raises.
        """
        pid = os.fork()
        if pid == 0:
            try:
                os.close(self._leave_guest(fds, self._wakeups))
                user.become()
                libc.prctl(libc.PR_SET_DUMPABLE, 0)
                work()
                os._exit(0)
            finally:
                os._exit(1)
        process = self._watch(pid)
        process.started.resolve(None)
        return process

    def _watch(self, pid: int) -> Process:
        process = self._children[pid] = Process(pid)
        return process

    async def end_all(self, grace: float) -> None:
        """SIGTERM to every process of the sandbox, then SIGKILL to those that outlast `grace` seconds."""
        if grace > 0 and self._reap():
            _signal_all(signal.SIGTERM)
            _signal_all(signal.SIGCONT)
            await self._until_childless(grace)
        give_up = monotonic() + _KILL_PATIENCE
        while self._reap() and monotonic() < give_up:
            _signal_all(signal.SIGKILL)
            await self._until_childless(_KILL_INTERVAL)

    async def _until_childless(self, seconds: float) -> None:
        try:
            with loop.timeout(seconds):
                while self._reap():
                    await self._reaped.wait()
        except TimeoutError:
            pass

    def _on_child_signal(self) -> None:
        os.read(self._wakeups, 4096)
        self._reap()
        self._reaped.notify()

    def _reap(self) -> bool:
        """Whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if process := self._children.pop(pid, None):
                process.exited.resolve(os.waitstatus_to_exitcode(status))

    def _leave_guest(self, fds: Mapping[int, int], report: int) -> int:
        """In a new child, drop the guest's session, signal handlers and descriptors.

        Returns the new number of `report`.
        """
        signal.set_wakeup_fd(-1)
        os.setsid()
        for number in (signal.SIGCHLD, *self._ignored):
            signal.signal(number, signal.SIG_DFL)
        report = _arrange_descriptors(fds, report)
        _volunteer_for_oom_killer()
        return report

    def _become(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        user: User,
        fds: Mapping[int, int],
        prepare: Callable[[], object] | None,
        report: int,
    ) -> NoReturn:
        step, number = "setup", errno.EINVAL
        try:
            report = self._leave_guest(fds, report)
            step = "user"
            user.become()
            step = "cwd"
            os.chdir(cwd)
            step = "setup"
            if prepare is not None:
                prepare()
            step = "exec"
            _execute(argv, env)
        except OSError as error:
            number = error.errno or number
        finally:
            try:
                os.write(report, f"{step} {number}".encode())
            finally:
                os._exit(127 if (step, number) == ("exec", errno.ENOENT) else 126)


def _arrange_descriptors(fds: Mapping[int, int], report: int) -> int:
    """Leave only `fds` and `report` open, and return the new number of `report`."""
    wanted = dict(fds)
    for standard in (0, 1, 2):
        if standard not in wanted:
            wanted[standard] = os.open("/dev/null", os.O_RDWR)
    above = max(wanted) + 1
    report = fcntl.fcntl(report, fcntl.F_DUPFD_CLOEXEC, above)
    moved = {target: fcntl.fcntl(source, fcntl.F_DUPFD, above) for target, source in wanted.items()}
    for target, source in moved.items():
        os.dup2(source, target)
    kept = [*sorted(wanted), report]
    for low, high in zip(kept, [*kept[1:], os.sysconf("SC_OPEN_MAX")], strict=True):
        if low + 1 < high:
            os.closerange(low + 1, high)
    return report


def _volunteer_for_oom_killer() -> None:
    """When memory runs out, the kernel should pick a command and not the guest."""
    try:
        # Only a dumpable process owns its /proc files. It is safe: the guest's descriptors are closed.
        libc.prctl(libc.PR_SET_DUMPABLE, 1)
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
            score.write(b"1000")
    except OSError:
        pass


def _execute(argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """As `os.execvpe`, which would import `warnings` in every child."""
    program = argv[0]
    directories = [""] if "/" in program or not program else env.get("PATH", os.defpath).split(":")
    failure = OSError(errno.ENOENT, program)
    for directory in directories:
        path = os.path.join(directory, program)
        try:
            if "/" in program or os.access(path, os.F_OK):
                os.execve(path, list(argv), env)
        except PermissionError as error:
            failure = error
    raise failure


def _send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _signal_all(number: int) -> None:
    """Signal the guest's descendants. A relay that a provider started beside it is not one of them."""
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (parent := _parent_of(name)) is not None:
            children.setdefault(parent, []).append(int(name))
    if os.getpid() == 1 and children.get(0) == [1]:
        # This signals all processes at once, so none can escape by forking.
        _send(-1, number)
        return
    pending = children.pop(os.getpid(), [])
    while pending:
        pid = pending.pop()
        _send(pid, number)
        pending += children.pop(pid, [])


def _parent_of(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return int(file.read(1024).rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None
