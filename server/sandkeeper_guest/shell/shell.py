"""One bash process that runs a session's scripts, and the guest's side of the exchange in `shell_text`.

The shell is busy from the moment it is sent something until it has reported its state in a dump. Meanwhile a
watchdog checks whether it has read all it was sent without answering, which means that a script has broken
it. The shell is then repaired, and ended if that fails, so no script can hang a session.
"""

from __future__ import annotations

import _signal as signal
import os

from sandkeeper_guest.protocol.limits import MAX_SHELL_STATE_BYTES
from sandkeeper_guest.runtime import libc, loop
from sandkeeper_guest.runtime.descendants import is_stopped
from sandkeeper_guest.shell import shell_text
from sandkeeper_guest.shell.bash import find_bash, memory_file
from sandkeeper_guest.shell.shell_files import ShellFiles
from sandkeeper_guest.shell.shell_state import SECTIONS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandkeeper_guest.runtime.processes import Processes
    from sandkeeper_guest.runtime.users import User

_READ_BYTES = 64 << 10
_FIRST_CHECK, _SLOWEST_CHECK = 0.05, 1.0
_DUMP_PATIENCE = 30.0


class Shell:
    def __init__(self, directory: str, user: User, on_dump: Callable[[bytes], None]) -> None:
        self.directory = directory
        self.text = shell_text.ShellText(directory)
        self.files = ShellFiles(directory, user, self.text.fixed_files())
        self.ended = False
        self.on_input_open: Callable[[], None] | None = None
        self._user = user
        self._report = _Report(self._on_field, self._on_dump)
        self._take_dump = on_dump
        self._control: int | None = None
        self._unsent = memoryview(b"")
        self._sent_bytes = 0
        self._status: loop.Future[bytes | None] = loop.Future()
        self._idle: loop.Future[None] = loop.Future()
        self._stalls = 0
        self._aborted = False
        self._watchdog: loop.Timer | None = None
        self._pause = _FIRST_CHECK

    def start(self, processes: Processes, env: dict[str, str], state_file: bytes) -> None:
        argv, fds = [find_bash(env), "--norc", "/dev/fd/3"], {}
        try:
            self.files.build()
            fds[3], self._control = self._user.pipe()
            os.set_blocking(self._control, False)
            fds[4] = memory_file(state_file)
            self.process = processes.spawn(argv, env=env, cwd="/", user=self._user, fds=fds)
        except OSError:
            self._close()
            raise
        finally:
            for fd in fds.values():
                os.close(fd)
        self.process.exited.when_done(self._on_exit)
        self._send(self.text.boot())

    @property
    def working(self) -> bool:
        """Whether it is starting or running a script, and so has no newer state to report yet."""
        return not self._status.done

    def run(self, prelude: bytes, line: bytes) -> loop.Future[bytes | None]:
        """Only when idle. The future gets the status, or None if the shell ends first."""
        aborted, self._aborted = self._aborted, False
        return self._send(prelude + (shell_text.FORGET_JOBS if aborted else b"") + line)

    async def settle(self) -> None:
        """Wait for the dump that follows a status, or for the end of the shell. Not while a command runs."""
        self._read()
        if not self._idle.done:
            idle = self._idle
            try:
                with loop.timeout(_DUMP_PATIENCE):
                    await self._status  # `_on_field` stops listening when the status arrives.
                    self._listen()
                    await idle
            except TimeoutError:
                self.process.signal(signal.SIGKILL)
                await idle

    def abort(self) -> bool:
        """Ask the shell to leave its script. False if `exec` has made it another program."""
        self._aborted = True
        if not self._write(b"\n"):
            return False
        self.process.signal(shell_text.ABORT_SIGNAL)
        return True

    def rebuild_files(self) -> None:
        self.files.build()
        self._report.reset()
        self._listen()

    def _send(self, lines: bytes) -> loop.Future[bytes | None]:
        self._status, self._idle = loop.Future(), loop.Future()
        self._sent_bytes = self._stalls = 0
        self._write(lines)
        self._listen()
        if self._watchdog is not None and self._pause > _FIRST_CHECK:
            self._watchdog.cancel()
            self._watchdog = None
        self._pause = _FIRST_CHECK
        self._watchdog = self._watchdog or loop.call_later(self._pause, self._check_progress)
        return self._status

    def _on_field(self, field: bytes) -> None:
        if field == shell_text.INPUT_OPEN:
            if self.on_input_open is not None:
                self.on_input_open()
        elif self.files.report is not None:
            self._status.resolve(field)
            # Bash writes a dump line by line. It is read in one go later, and not with a wake-up for each.
            loop.on_readable(self.files.report, None)

    def _on_dump(self, dump: bytes | None) -> None:
        if dump is not None:
            self._take_dump(dump)
        # A dump that follows no status comes from a shell that is exiting, which is not idle.
        if self._status.done:
            self._idle.resolve(None)
            self._listen()  # A shell that is told to end dumps again, and would block on a full FIFO.

    def _on_exit(self) -> None:
        self._read_pending()
        self.ended = True
        self._status.resolve(shell_text.NOT_RUN if self._unread() >= self._sent_bytes else None)
        self._idle.resolve(None)
        self._close()

    def _listen(self) -> None:
        if self.files.report is not None:
            loop.on_readable(self.files.report, self._read)

    def _read(self) -> int:
        if self.files.report is None:
            return 0
        try:
            data = os.read(self.files.report, _READ_BYTES)
        except BlockingIOError:
            return 0
        self._report.feed(data)
        return len(data)

    def _read_pending(self) -> None:
        """Only what is there now. Any process of the shell's user can write to the FIFO, and never stop."""
        left = 0 if self.files.report is None else libc.unread_bytes(self.files.report)
        while left > 0 and (size := self._read()):
            left -= size

    def _write(self, lines: bytes = b"") -> bool:
        if self._control is None:
            return False
        if lines:
            # `_on_exit` compares this with what is unread, so aborts and repairs must be counted too.
            self._sent_bytes += len(lines)
            self._unsent = memoryview(bytes(self._unsent) + lines)
        try:
            self._unsent = self._unsent[os.write(self._control, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            loop.on_writable(self._control, None)
            return False
        loop.on_writable(self._control, self._write if self._unsent else None)
        return True

    def _unread(self) -> int:
        if self._control is None:
            return 0
        return libc.unread_bytes(self._control) + len(self._unsent)

    def _check_progress(self) -> None:
        self._watchdog = None
        has_read_all = not self._unread()
        if not self._idle.done:
            self._read_pending()
        if self._idle.done:
            return
        self._listen()
        self._pause = min(2 * self._pause, _SLOWEST_CHECK)
        self._watchdog = loop.call_later(self._pause, self._check_progress)
        if has_read_all:
            self._recover()
        elif self._pause > 2 * _FIRST_CHECK and is_stopped(self.process.pid):
            self.process.signal(signal.SIGCONT)

    def _recover(self) -> None:
        self._stalls += 1
        if self._stalls == 1:
            self.rebuild_files()
            self._write(self.text.repair())
        elif self._control is not None:
            self._write(shell_text.GIVE_UP)
            self._close_control()
        elif self._pause == _SLOWEST_CHECK and self._stalls > 4:
            self.process.signal(signal.SIGKILL)

    def _close_control(self) -> None:
        if self._control is not None:
            loop.close(self._control)
            self._control = None

    def _close(self) -> None:
        self._close_control()
        self.files.remove()


class _Report:
    """Cuts what the shell reports into fields and dumps. A dump that is too large is handed on as None."""

    def __init__(self, on_field: Callable[[bytes], None], on_dump: Callable[[bytes | None], None]) -> None:
        self._on_field = on_field
        self._on_dump = on_dump
        self.reset()

    def reset(self) -> None:
        self._pieces: list[bytes] = []
        self._sections: list[bytes] | None = None
        self._size = 0

    def feed(self, data: bytes) -> None:
        *complete, rest = data.split(b"\0")
        self._size += len(data)
        for end in complete:
            field, self._pieces = b"".join([*self._pieces, end]), []
            self._take(field)
        if rest and self._size <= MAX_SHELL_STATE_BYTES:
            self._pieces.append(rest)

    def _take(self, field: bytes) -> None:
        # A signal can cut one dump short, and then the EXIT trap begins another.
        if field == shell_text.DUMP:
            self._sections = []
        elif self._sections is not None:
            self._sections.append(field)
            if len(self._sections) == SECTIONS:
                dump = b"\0".join([*self._sections, b""]) if self._size <= MAX_SHELL_STATE_BYTES else None
                self.reset()
                self._on_dump(dump)
        elif field:
            self._on_field(field)
