"""Runs a command as a process of its own: an argv, or a script in a copy of the session's shell."""

from __future__ import annotations

import os
import resource

from sandkeeper_guest.commands.spool import STDERR, STDOUT
from sandkeeper_guest.protocol.limits import KIB, MIB
from sandkeeper_guest.runtime.descendants import RLIMIT_LOCKS, Descendants, tag_environment
from sandkeeper_guest.shell import shell_text
from sandkeeper_guest.shell.bash import find_bash, memory_file
from sandkeeper_guest.shell.quoting import export

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from sandkeeper_guest.commands.command import Command, Request
    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.runtime.processes import Process
    from sandkeeper_guest.shell.shell_state import ShellState

_COMPOUND_MARKS = b"\n;&|(`"
# Linux gives arguments a quarter of the stack limit, which is usually 8 MiB, and never more than 6 MiB.
_USUAL_ARGUMENT_BYTES, _WIDEST_STACK_BYTES = 1 * MIB, 24 * MIB


class Program:
    def __init__(self, guest: Guest, command: Command, request: Request, env: dict[str, str]) -> None:
        self._guest = guest
        self._command = command
        self._request = request
        self._env = ({"TERM": "xterm-256color"} if request.op.terminal else {}) | env | request.env
        self._env |= tag_environment(command.tag)
        self._fds: dict[int, int] = {}

    async def run_argv(self, directory: str) -> None:
        await self._run(self._request.op.argv, directory)

    async def run_script(self, directory: str, state: ShellState, status: int) -> None:
        script = self._request.script
        bash = find_bash(self._env)
        # Given a single command, `bash -c` replaces itself with it, so signals and the status pass directly.
        # Longer scripts are kept out of bash's arguments, where their own `pkill -f` would match them.
        lone = len(script) < 4 * KIB and len(script.translate(None, _COMPOUND_MARKS)) == len(script)
        # With `own_shell`, a script ends as in a session: a child's signal becomes an exit code.
        lone &= not self._request.op.own_shell
        restore = state.assignments(["BASH_ENV"], self._env) + state.script(omit=self._request.env)
        # Bash that starts in POSIX mode skips BASH_ENV, and so would run nothing.
        if (posix := self._env.pop("POSIXLY_CORRECT", None)) is not None:
            restore += export("POSIXLY_CORRECT", posix)
        self._fds[3] = memory_file(shell_text.copy_file(restore, status, b"" if lone else script))
        self._env |= {
            "BASH_ENV": "/dev/fd/3",
            "PWD": os.path.join(directory, self._request.op.cwd).rstrip("/"),
        }
        text = os.fsdecode(script) if lone else shell_text.EVALUATE_COPY
        if self._request.op.own_shell and b"return" in script:
            self._fds[4], text = memory_file(shell_text.SOURCED_FILE), shell_text.SOURCE_COPY
        await self._run([bash, "--norc", "-c", "--", text, "bash"], directory)

    async def _run(self, argv: Sequence[str], directory: str) -> None:
        command, request = self._command, self._request
        cwd = os.path.join(directory, request.op.cwd) if request.op.cwd else directory
        kills = self._guest.oom.kills()
        try:
            process = self._spawn(argv, cwd)
            command.begin(Descendants(command.tag.__eq__, leader=process.pid), request.op.timeout)
            if await command.until(process.started) and (failure := process.started.result()):
                raise failure.explain(argv[0], cwd)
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

    def _spawn(self, argv: Sequence[str], cwd: str) -> Process:
        try:
            if self._request.op.terminal:
                self._open_terminal(*self._request.op.terminal)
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
            source, self._fds[1 + stream] = self._request.user.pipe()
            os.set_blocking(source, False)
            self._command.read_from(source, stream, self._guest.log)
        if self._command.stdin.wanted:
            self._fds[0], sink = self._request.user.pipe()
            os.set_blocking(sink, False)
            self._command.stdin.connect(sink)

    def _open_terminal(self, rows: int, columns: int) -> None:
        from sandkeeper_guest.commands import terminal

        master, slave = terminal.open_pair(rows, columns)
        self._command.terminal = master
        self._fds |= {0: slave, 1: slave, 2: slave}
        self._request.user.take_ownership(slave)
        self._command.read_from(os.dup(master), STDOUT, self._guest.log)
        self._command.stdin.connect(os.dup(master), is_terminal=True)

    def _prepare(self) -> None:
        """Runs in the child."""
        if self._request.op.terminal:
            from sandkeeper_guest.commands import terminal

            terminal.take_control()
        _set_soft_limit(RLIMIT_LOCKS, self._command.tag)
        if sum(len(argument) + 9 for argument in self._request.op.argv) > _USUAL_ARGUMENT_BYTES:
            _set_soft_limit(resource.RLIMIT_STACK, _WIDEST_STACK_BYTES)


def _set_soft_limit(limit: int, value: int) -> None:
    try:
        resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))
    except (OSError, ValueError):
        pass
