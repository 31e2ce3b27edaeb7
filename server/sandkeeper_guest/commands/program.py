"""Runs a command as a process of its own: an argv, or a script in a copy of the session's shell."""

from __future__ import annotations

import errno
import os
import resource

from sandkeeper_guest.commands.command import CannotStart
from sandkeeper_guest.commands.spool import STDERR, STDOUT
from sandkeeper_guest.protocol.limits import KIB, MIB
from sandkeeper_guest.runtime import libc
from sandkeeper_guest.runtime.descendants import RLIMIT_LOCKS, Descendants, tag_environment
from sandkeeper_guest.shell import shell_text
from sandkeeper_guest.shell.quoting import export

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.commands.command import Command, Request
    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.runtime.processes import Process, StartError
    from sandkeeper_guest.runtime.users import User
    from sandkeeper_guest.shell.shell_state import ShellState

_MFD_CLOEXEC = 1
_BASH_DIRECTORIES = ("/bin", "/usr/bin", "/usr/local/bin")
_COMPOUND_MARKS = b"\n;&|(`"
# Linux gives arguments a quarter of the stack limit, which is usually 8 MiB, and never more than 6 MiB.
_USUAL_ARGUMENT_BYTES, _WIDEST_STACK_BYTES = 1 * MIB, 24 * MIB


def find_bash(env: dict[str, str]) -> str:
    for directory in (*_BASH_DIRECTORIES, *env.get("PATH", "").split(":")):
        if directory.startswith("/") and os.access(f"{directory}/bash", os.X_OK):
            return f"{directory}/bash"
    raise CannotStart("a script needs bash, which this sandbox lacks; install it, or use argv", "NOT_FOUND")


def memory_file(content: bytes) -> int:
    fd = libc.call("memfd_create", b"sandkeeper", _MFD_CLOEXEC)  # Not every Python has it in `os`.
    with open(fd, "wb", closefd=False) as file:
        file.write(content)
    return fd


def hand_over(fd: int, user: User) -> None:
    """A process needs to own a pipe in order to open it again, as by /dev/stdout."""
    if not user.is_guest:
        os.fchown(fd, user.uid, user.gid)


def explain(failure: StartError, program: str, cwd: str) -> CannotStart:
    reason = os.strerror(failure.errno)
    if failure.step == "cwd":
        return CannotStart(f"cwd {cwd[:256]!r}: {reason}", "BAD_CWD")
    if failure.step != "exec":
        return CannotStart(f"cannot prepare the process ({failure.step}): {reason}")
    if failure.errno == errno.ENOENT:
        if "/" in program and os.path.exists(os.path.join(cwd, program)):
            message = "its interpreter was not found; check its #! line, which must not end in CRLF"
            return CannotStart(f"{program[:256]!r}: {message}", "NOT_FOUND")
        return CannotStart(f"{program[:256]!r}: not found", "NOT_FOUND")
    if failure.errno == errno.E2BIG:
        return CannotStart(f"{program[:256]!r}: {reason}; Linux allows 128 KiB for one argument or variable")
    return CannotStart(f"{program[:256]!r}: not executable ({reason})", "NOT_EXECUTABLE")


class Program:
    def __init__(self, guest: Guest, command: Command, request: Request, env: dict[str, str]) -> None:
        self._guest = guest
        self._command = command
        self._request = request
        self._env = ({"TERM": "xterm-256color"} if request.terminal else {}) | env | request.env
        self._env |= tag_environment(command.tag)
        self._fds: dict[int, int] = {}

    async def run_argv(self, directory: str) -> None:
        await self._run(self._request.argv, directory)

    async def run_script(self, directory: str, state: ShellState, status: int) -> None:
        script = self._request.script
        bash = find_bash(self._env)
        # Bash becomes the program of a lone command, which then gets signals and gives its status directly.
        # Longer scripts stay out of the arguments, where `pkill -f` would match them.
        lone = len(script) < 4 * KIB and len(script.translate(None, _COMPOUND_MARKS)) == len(script)
        restore = state.assignments(["BASH_ENV"], self._env) + state.script(omit=self._request.env)
        # Bash that starts in POSIX mode skips BASH_ENV, and so would run nothing.
        if (posix := self._env.pop("POSIXLY_CORRECT", None)) is not None:
            restore += export("POSIXLY_CORRECT", posix)
        self._fds[3] = memory_file(shell_text.copy_file(restore, status, b"" if lone else script))
        self._env |= {"BASH_ENV": "/dev/fd/3", "PWD": os.path.join(directory, self._request.cwd).rstrip("/")}
        text = os.fsdecode(script) if lone else shell_text.EVALUATE_COPY
        await self._run([bash, "--norc", "-c", "--", text, "bash"], directory)

    async def _run(self, argv: list[str], directory: str) -> None:
        command, request = self._command, self._request
        cwd = os.path.join(directory, request.cwd) if request.cwd else directory
        kills = self._guest.oom.kills()
        try:
            process = self._spawn(argv, cwd)
            command.begin(Descendants(command.tag.__eq__, leader=process.pid), request.timeout)
            if await command.until(process.started) and (failure := process.started.result()):
                raise explain(failure, argv[0], cwd)
            command.started = True
            command.changed.notify()
            if not await command.until(process.exited):
                await command.end_descendants(lambda: not process.exited.done)
            await command.await_substitutions(request.script)
            # A process that is stuck in the kernel can outlast SIGKILL.
            code = process.exited.result() if process.exited.done else 0
            command.conclude(code, oom_killed=code != 0 and self._guest.oom.kills() != kills)
        finally:
            if command.terminal is not None:
                os.close(command.terminal)
                command.terminal = None

    def _spawn(self, argv: list[str], cwd: str) -> Process:
        try:
            if self._request.terminal:
                self._open_terminal(*self._request.terminal)
            else:
                self._open_pipes()
            return self._guest.processes.spawn(
                argv, env=self._env, cwd=cwd, user=self._request.user, fds=self._fds, prepare=self._prepare
            )
        finally:
            for fd in set(self._fds.values()):
                os.close(fd)

    def _open_pipes(self) -> None:
        for stream in (STDOUT, STDERR):
            source, self._fds[1 + stream] = os.pipe()
            os.set_blocking(source, False)
            self._command.read_from(source, stream, self._guest.log)
            hand_over(source, self._request.user)
        if self._command.stdin.wanted:
            self._fds[0], sink = os.pipe()
            os.set_blocking(sink, False)
            self._command.stdin.connect(sink)
            hand_over(self._fds[0], self._request.user)

    def _open_terminal(self, rows: int, columns: int) -> None:
        from sandkeeper_guest.commands import terminal

        master, slave = terminal.open_pair(rows, columns)
        self._command.terminal = master
        self._fds |= {0: slave, 1: slave, 2: slave}
        hand_over(slave, self._request.user)
        self._command.read_from(os.dup(master), STDOUT, self._guest.log)
        self._command.stdin.connect(os.dup(master), is_terminal=True)

    def _prepare(self) -> None:
        """Runs in the child."""
        if self._request.terminal:
            from sandkeeper_guest.commands import terminal

            terminal.take_control()
        _set_soft_limit(RLIMIT_LOCKS, self._command.tag)
        if sum(len(argument) + 9 for argument in self._request.argv) > _USUAL_ARGUMENT_BYTES:
            _set_soft_limit(resource.RLIMIT_STACK, _WIDEST_STACK_BYTES)


def _set_soft_limit(limit: int, value: int) -> None:
    try:
        resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))
    except (OSError, ValueError):
        pass
