"""A session's persistent shell: a succession of bash processes, each taking over the state of the last."""

from __future__ import annotations

import _signal as signal
import os

from sandkeeper_guest.commands.command import CannotStart
from sandkeeper_guest.commands.program import explain
from sandkeeper_guest.commands.spool import STDERR, STDOUT
from sandkeeper_guest.runtime import loop
from sandkeeper_guest.runtime.descendants import Descendants, make_tag, tag_environment
from sandkeeper_guest.shell import shell_text
from sandkeeper_guest.shell.inert import sole_program
from sandkeeper_guest.shell.quoting import change_directory
from sandkeeper_guest.shell.shell import Shell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandkeeper_guest.commands.command import Command, Request
    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.runtime.users import User
    from sandkeeper_guest.shell.kept_state import KeptState
    from sandkeeper_guest.shell.shell_state import ShellState

# The shell must see the abort before the death of a child, or it would run `rm -r "$(killed)/"` with the gap.
_ABORT_HEAD_START = 0.02
_ABORT_PATIENCE = 1.0
_ATTEMPTS = 3


class SessionShell:
    """It runs one script at a time; the session sees to that."""

    def __init__(self, guest: Guest, serial: int, cwd: str, kept: KeptState) -> None:
        self.status = 0
        self.kept = kept
        self._guest = guest
        self._directory = f"{guest.run_directory}/{serial}"
        self._tag = make_tag(serial, 0)
        self._cwd = cwd
        self._shell: Shell | None = None
        self._environment: dict[str, str] = {}
        self._live: dict[str, str] = {}
        self._running = False
        self._after_kill = False
        self._restarted = False

    @property
    def pid(self) -> int:
        return self._shell.process.pid if self._shell and not self._shell.ended else 0

    async def state(self) -> ShellState:
        """As the last script to finish left it."""
        if self._shell is not None and not self._running:
            await self._shell.settle()
        return self.kept.current()

    async def end(self) -> None:
        """The next script starts a new shell, and is not told that one was restarted."""
        if shell := self._shell:
            shell.process.signal(signal.SIGKILL)
            await shell.process.exited
            self._shell = None

    async def run(
        self,
        command: Command,
        request: Request,
        environment: dict[str, str],
        live: Callable[[], dict[str, str]],
    ) -> None:
        """`live` gives the part of the environment that can change: the sandbox's secrets and proxy."""
        kills = self._guest.oom.kills()
        for attempt in range(_ATTEMPTS):
            shell = await self._idle_shell(request.user, environment, live)
            if command.ending:
                command.conclude(0)
                return
            status = await self._attempt(shell, command, request, live())
            if status != shell_text.NOT_RUN or command.ending:
                break
            command.release_outputs()
            await shell.settle()
            if attempt:
                # New files did not help, so a script has broken the shell itself.
                await self.end()
                self._restarted = True
            elif not shell.ended:
                shell.rebuild_files()
        if status is None:
            code = shell.process.exited.result()
        elif status.isdigit() or command.ending:
            code = int(status) if status.isdigit() else 0
        else:
            raise _refusal(status, request, self.kept.current())
        await command.await_substitutions(request.script)
        if status is None:
            self._shell = None
        restarted, self._restarted = self._restarted or status is None, False
        command.conclude(
            code, oom_killed=code != 0 and self._guest.oom.kills() != kills, shell_restarted=restarted
        )
        self.status = command.record["result"]["exit_code"]

    async def _idle_shell(
        self, user: User, environment: dict[str, str], live: Callable[[], dict[str, str]]
    ) -> Shell:
        if shell := self._shell:
            await shell.settle()
            if not shell.ended:
                return shell
            self._shell, self._restarted = None, True
        self._environment, self._live = environment, live()
        self.kept.scoped = []
        self.kept.keep_off_disk(self._guest.config.secret_env.values())
        shell = await self._start(user, self.kept.current())
        if shell.ended and not self._guest.activity.draining and shell.process.exited.result() >= 0:
            # Better a session without its state than one that can never run anything again.
            self.kept.discard()
            self._restarted = True
            shell = await self._start(user, self.kept.current())
        if shell.ended:
            raise CannotStart("bash ended as it started; check BASH_ENV and the sandbox's limits")
        return shell

    async def _start(self, user: User, state: ShellState) -> Shell:
        shell = Shell(self._directory, user, lambda dump: self.kept.take(dump, self._environment, self._live))
        restore = change_directory(state.directory or self._cwd) + b"\n" + state.script()
        env = self._environment | self._live | tag_environment(self._tag)
        shell.start(self._guest.processes, env, shell_text.state_file(self._cwd, restore))
        self._shell = shell
        await shell.settle()
        if shell.ended:
            self._shell = None
            if failure := await shell.process.started:
                raise explain(failure, "bash", "/")
        return shell

    async def _attempt(
        self, shell: Shell, command: Command, request: Request, live: dict[str, str]
    ) -> bytes | None:
        rescope = self._rescope(request, live)
        program = b"" if rescope or self.kept.scoped or command.stdin.wanted else sole_program(request.script)
        inert = bool(program) and not shell.may_define(program)
        try:
            stdin = self._prepare(shell, command, request, inert)
        except OSError:
            command.release_outputs()
            shell.rebuild_files()
            stdin = self._prepare(shell, command, request, inert)

        def connect_stdin() -> None:
            shell.on_input_open = None
            command.stdin.connect(stdin.pop())

        shell.on_input_open = connect_stdin if stdin else None
        line = shell.text.run(
            command.tag, request.env, request.cwd, stdin=bool(stdin), after_kill=self._after_kill
        )
        status = shell.send(rescope + line)
        pid = shell.process.pid
        command.begin(Descendants(command.tag.__eq__, leader=pid), request.timeout)
        self._running, self._after_kill = True, False
        greeter = loop.spawn(shell.files.greet_readers("in")) if stdin else None
        try:
            if not await command.until(status):
                await self._abort(shell, command, status)
            return await status
        finally:
            self._running = False
            shell.on_input_open = None
            if greeter is not None:
                greeter.cancel()
            for fd in stdin:
                os.close(fd)
            shell.files.unlink_fifos()

    def _prepare(self, shell: Shell, command: Command, request: Request, inert: bool) -> list[int]:
        """Returns stdin's descriptor, if any. To close it before the shell has opened it loses the input."""
        script, wanted, files = request.script, command.stdin.wanted, shell.files
        if inert:
            text = shell_text.inert_command_file(script)
        else:
            returns = b"RETURN" in script or self.kept.mentions(b" RETURN")
            text = shell.text.command_file(script, status=self.status, stdin=wanted, may_trap_return=returns)
        files.write_command(text)
        command.put_off_reading()
        command.read_from(files.open_fifo("out", os.O_RDONLY), STDOUT, self._guest.log)
        command.read_from(files.open_fifo("err", os.O_RDONLY), STDERR, self._guest.log)
        return [files.open_fifo("in", os.O_RDWR)] if wanted else []

    def _rescope(self, request: Request, live: dict[str, str]) -> bytes:
        """The commands that take back the last command's `env` and `cwd`, and bring secrets up to date."""
        stale, lines = self.kept.scoped, b""
        if request.secrets or live != self._live:
            self.kept.keep_off_disk([*request.secrets, *self._guest.config.secret_env.values()])
            changed = [name for name in self._live | live if live.get(name) != self._live.get(name)]
            self.kept.current().forget(changed)
            stale, self._live = stale + changed, live
        if "PWD" in stale:
            # Should the shell's own directory be gone, it must not stay in the last command's.
            lines = change_directory(self._cwd) + b"\n"
        if stale:
            lines += self.kept.current().assignments(stale, self._environment | live)
        self.kept.scoped = [*request.env, *(("PWD", "OLDPWD") if request.cwd else ())]
        return lines

    async def _abort(self, shell: Shell, command: Command, status: loop.Future[bytes | None]) -> None:
        assert command.descendants is not None
        descendants, pid = command.descendants, shell.process.pid

        def lingers() -> bool:
            if not status.done:
                descendants.spared = pid if shell.abort() else 0
            return not status.done

        self._after_kill = True
        command.output_filter = lambda text: _without_obituary(text, shell.directory)
        descendants.spared = pid
        lingers()
        await loop.sleep(_ABORT_HEAD_START)
        lingers()
        await command.end_descendants(lingers)
        try:
            with loop.timeout(_ABORT_PATIENCE):
                await status
        except TimeoutError:
            shell.process.signal(signal.SIGKILL)
            await descendants.kill()


def _without_obituary(text: bytes, directory: str) -> bytes:
    """Drop the shell's remark on a child that the guest itself has killed."""
    before, found, remark = text.rpartition(f"{directory}/bash: line ".encode())
    if found and (b" Killed " in remark or b" Terminated " in remark):
        return before
    return text.removesuffix(b"Terminated\n")


def _refusal(status: bytes, request: Request, state: ShellState) -> CannotStart:
    if status == shell_text.BAD_DIRECTORY:
        try:
            os.stat(os.path.join(os.fsdecode(state.directory), request.cwd, ""))
            reason = "Permission denied"
        except OSError as error:
            reason = os.strerror(error.errno or 0)
        return CannotStart(f"cwd {request.cwd[:256]!r}: {reason}", "BAD_CWD")
    if status == shell_text.BAD_ENV:
        return CannotStart("env: one of the variables is read-only in the session's shell")
    return CannotStart("the shell cannot read its working files; something keeps removing them")
