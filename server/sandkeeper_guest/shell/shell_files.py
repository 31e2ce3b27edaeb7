"""A shell's working files. Scripts can delete or spoil them, so they can be made anew at any time."""

from __future__ import annotations

import os

from sandkeeper_guest.runtime import loop
from sandkeeper_guest.storage import make_run_directory, remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.runtime.users import User

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05


class ShellFiles:
    def __init__(self, directory: str, user: User, fixed: dict[str, bytes]) -> None:
        self.report: int | None = None
        self._directory = directory
        self._user = user
        self._fixed = fixed
        self._command_file: int | None = None
        self._fifos: list[str] = []

    def build(self) -> None:
        self.remove()
        parent = os.path.dirname(self._directory)
        make_run_directory(parent)
        if not os.access(parent, os.W_OK | os.X_OK):
            os.chmod(parent, 0o755)
        os.mkdir(self._directory)
        os.chmod(self._directory, 0o711)
        for name, content in self._fixed.items():
            with open(self._create(name), "wb") as file:
                file.write(content)
        # Bash begins its error messages with the name of the file that it is running.
        self._command_file = self._create("bash")
        self.report = self._open_fifo("report", os.O_RDWR)

    def write_command(self, content: bytes) -> None:
        """Overwrites the last one, so a short command needs no new space and can clean up a full disk."""
        if self._command_file is None:
            raise FileNotFoundError
        written = 0
        while written < len(content):
            written += os.pwrite(self._command_file, content[written:], written)
        os.ftruncate(self._command_file, written)

    def open_fifo(self, name: str, flags: int) -> int:
        """Each command has FIFOs of its own, since the jobs of an earlier one may still write to theirs."""
        self._fifos.append(name)
        return self._open_fifo(name, flags)

    async def unblock_readers(self, name: str) -> None:
        """Opening a FIFO again, as `cat /dev/stdin` does, blocks until it has a writer, and it may have none.

        Such a reader cannot be detected, so this opens the FIFO for writing now and then, until cancelled.
        """
        pause = _FIRST_PAUSE
        while True:
            await loop.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            try:
                os.close(os.open(f"{self._directory}/{name}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
            except OSError:
                pass

    def unlink_fifos(self) -> None:
        while self._fifos:
            try:
                os.unlink(f"{self._directory}/{self._fifos.pop()}")
            except OSError:
                pass

    def remove(self) -> None:
        for fd in (self.report, self._command_file):
            if fd is not None:
                loop.close(fd)
        self.report = self._command_file = None
        self._fifos.clear()
        remove_tree(self._directory)

    def _create(self, name: str) -> int:
        fd = os.open(f"{self._directory}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400)
        self._user.take_ownership(fd)
        return fd

    def _open_fifo(self, name: str, flags: int) -> int:
        path = f"{self._directory}/{name}"
        os.mkfifo(path, 0o600)
        fd = os.open(path, flags | os.O_NONBLOCK)
        self._user.take_ownership(fd)
        return fd
