"""Runs a command's script in its session's shell, where it can change the directory and the variables."""

from __future__ import annotations

import _signal as signal
import os

from sandkeeper_guest.commands.spool import STDERR, STDOUT
from sandkeeper_guest.errors import CannotStart
from sandkeeper_guest.runtime import loop
from sandkeeper_guest.runtime.descendants import Descendants
from sandkeeper_guest.shell import shell_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandkeeper_guest.commands.command import Command, Request
    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.shell.session_shell import SessionShell
    from sandkeeper_guest.shell.shell import Shell

# The shell is told to abort before its children are killed. Otherwise, in `rm -r "$(slow)/"`, it would go on
# with the empty output of the killed `slow`.
_ABORT_HEAD_START = 0.02
_ABORT_PATIENCE = 1.0
_ATTEMPTS = 3


class ShellScript:
    def __init__(self, guest: Guest, session_shell: SessionShell, command: Command, request: Request) -> None:
        self._guest = guest
        self._session_shell = session_shell
        self._command = command
        self._request = request

    async def run(self, environment: dict[str, str], live: Callable[[], dict[str, str]]) -> None:
        command, session_shell, kills = self._command, self._session_shell, self._guest.oom.kills()
        # An earlier script may have damaged the shell, so that this one does not begin. The second attempt
        # has new working files, and the third a new bash.
        for attempt in range(_ATTEMPTS):
            shell = await session_shell.idle_shell(self._request.user, environment, live)
            if command.ending:
                command.conclude(0)
                return
            status = await self._attempt(shell, live())
            if status != shell_text.NOT_RUN or command.ending:
                break
            command.release_outputs()
            await shell.settle()
            if attempt:
                await session_shell.end(broken=True)
            elif not shell.ended:
                shell.rebuild_files()
        if status is None:
            code = shell.process.exited.result()
            await session_shell.end(broken=True)
        elif status.isdigit() or command.ending:
            # A script can report any number, and one that is no exit code would spoil the command's record.
            code = min(int(status[:4]), 255) if status.isdigit() else 0
        else:
            raise self._refusal(status)
        await command.await_substitutions(self._request.script)
        oom_killed = code != 0 and self._guest.oom.kills() != kills
        session_shell.last_exit_code = command.conclude(
            code, oom_killed=oom_killed, shell_restarted=session_shell.take_restarted()
        )

    async def _attempt(self, shell: Shell, live: dict[str, str]) -> bytes | None:
        """The status that the shell reports, or None if the script ended the shell."""
        command, op, env = self._command, self._request.op, self._request.env
        scoped = [*env, *(("PWD", "OLDPWD") if op.cwd else ())]
        prelude = self._session_shell.switch_scope(scoped, op.secret_env.values(), live)
        text = self._command_file(shell)
        try:
            stdin = self._open_files(shell, text)
        except OSError:
            command.release_outputs()
            shell.rebuild_files()
            stdin = self._open_files(shell, text)

        def connect_stdin() -> None:
            """Not before the shell has opened the FIFO: closing the other end then would lose the input."""
            shell.on_input_open = None
            command.stdin.connect(stdin.pop())

        shell.on_input_open = connect_stdin if stdin else None
        status = shell.run(prelude, shell.text.run(command.tag, env, op.cwd, stdin=bool(stdin)))
        command.begin(Descendants(command.tag.__eq__, leader=shell.process.pid), op.timeout)
        unblocking = loop.spawn(shell.files.unblock_readers("in")) if stdin else None
        try:
            if not await command.until(status):
                await self._abort(shell, status)
            return await status
        finally:
            shell.on_input_open = None
            if unblocking is not None:
                unblocking.cancel()
            for fd in stdin:
                os.close(fd)
            shell.files.unlink_fifos()

    def _command_file(self, shell: Shell) -> bytes:
        script, stdin = self._request.script, self._command.stdin.wanted
        returns = b"RETURN" in script or self._session_shell.kept.mentions(b" RETURN")
        status = self._session_shell.last_exit_code
        return shell.text.command_file(script, status=status, stdin=stdin, may_trap_return=returns)

    def _open_files(self, shell: Shell, text: bytes) -> list[int]:
        """Returns stdin's descriptor, if the command has input."""
        command, files = self._command, shell.files
        files.write_command(text)
        command.put_off_reading()
        command.read_from(files.open_fifo("out", os.O_RDONLY), STDOUT, self._guest.log)
        command.read_from(files.open_fifo("err", os.O_RDONLY), STDERR, self._guest.log)
        return [files.open_fifo("in", os.O_RDWR)] if command.stdin.wanted else []

    async def _abort(self, shell: Shell, status: loop.Future[bytes | None]) -> None:
        """End the script and its processes. The shell is spared, unless it will not leave the script."""
        command, pid = self._command, shell.process.pid
        descendants = command.descendants
        assert descendants is not None

        def abort_if_running() -> bool:
            if not status.done:
                descendants.spared = pid if shell.abort() else 0
            return not status.done

        command.output_filter = lambda text: _without_kill_message(text, shell.directory)
        descendants.spared = pid
        abort_if_running()
        await loop.sleep(_ABORT_HEAD_START)
        abort_if_running()
        await command.end_descendants(abort_if_running)
        try:
            with loop.timeout(_ABORT_PATIENCE):
                await status
        except TimeoutError:
            shell.process.signal(signal.SIGKILL)
            await descendants.kill()

    def _refusal(self, status: bytes) -> CannotStart:
        if status == shell_text.BAD_DIRECTORY:
            cwd = self._request.op.cwd
            try:
                os.stat(os.path.join(os.fsdecode(self._session_shell.kept.current().directory), cwd, ""))
                reason = "Permission denied"
            except OSError as error:
                reason = os.strerror(error.errno or 0)
            return CannotStart(f"cwd {cwd[:256]!r}: {reason}", "BAD_CWD")
        if status == shell_text.BAD_ENV:
            return CannotStart("env: one of the variables is read-only in the session's shell")
        return CannotStart("the shell cannot read its working files; something keeps removing them")


def _without_kill_message(text: bytes, directory: str) -> bytes:
    """Drop what bash prints about a child that the guest itself has killed."""
    before, found, remark = text.rpartition(f"{directory}/bash: line ".encode())
    if found and (b" Killed " in remark or b" Terminated " in remark):
        return before
    return text.removesuffix(b"Terminated\n")
