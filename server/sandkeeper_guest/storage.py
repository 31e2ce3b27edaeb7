"""The guest's kept files. Sandboxed code can delete, replace or fill them, and the guest must go on."""

from __future__ import annotations

import os
import stat

RUN_DIRECTORY = "/run/sandkeeper"
"""The guest's working files. It should be a tmpfs."""
STATE_DIRECTORY = "/var/lib/sandkeeper"
"""The guest's kept files. It must be writable, and a part of what stops and snapshots keep."""

SERVICE_SUFFIX = ".service"
"""Of the files in `shells/` that each describe a service."""

_OWNER_MARKER = "sandbox"
_INHERITED = ("sessions", "shells")


def read_regular_file(path: str, limit: int) -> bytes:
    """The first `limit` bytes. Empty if the file is missing, unreadable, or something that could block."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            status = os.fstat(fd)
            return os.read(fd, min(limit, status.st_size)) if stat.S_ISREG(status.st_mode) else b""
        finally:
            os.close(fd)
    except OSError:
        return b""


def remove_tree(path: str) -> None:
    """Remove what can be removed of a file or a directory. Links are not followed."""
    try:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            os.chmod(path, 0o700)
            _empty(path)
            os.rmdir(path)
        else:
            os.unlink(path)
    except (OSError, RecursionError):
        pass


def make_run_directory(path: str) -> None:
    """If root deletes it from a /run that all may write, another user can put their own in its place.

    That one is moved aside: its owner could lead a removal elsewhere, by swapping a link into it.
    """
    try:
        owner = os.lstat(path).st_uid
    except FileNotFoundError:
        os.makedirs(path)
        return
    if os.getuid() == 0 and owner != 0 and not os.path.ismount(path):
        os.rename(path, f"{path}.{os.urandom(4).hex()}")
        os.mkdir(path)


def _empty(directory: str, spared: tuple[str, ...] = ()) -> None:
    for name in os.listdir(directory):
        if name not in spared:
            remove_tree(f"{directory}/{name}")


class StateDirectory:
    """Part of the sandbox's files, so it survives a stop. Names may have slashes. No method raises."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._sandbox_uid = b""

    def belongs_to(self, sandbox_uid: str) -> bool:
        return self.read(_OWNER_MARKER, 64) == sandbox_uid.encode()

    def claim(self, sandbox_uid: str, *, inherits: bool = False) -> None:
        """Empty the directory if it was another sandbox's. With `inherits`, only its sessions stay."""
        self._sandbox_uid = sandbox_uid.encode()
        if inherits or not self.belongs_to(sandbox_uid):
            try:
                _empty(self.path, _INHERITED if inherits else ())
            except OSError:
                pass
            self.write(_OWNER_MARKER, self._sandbox_uid)
        if os.getuid() == 0:
            self._close_to_others()

    def _close_to_others(self) -> None:
        """It holds the state of root's shells, and may date from when the sandbox had only one user."""
        try:
            os.chown(self.path, 0, 0)
            os.chmod(self.path, 0o700)
            for entry in os.scandir(self.path):
                if entry.is_symlink():
                    os.unlink(entry.path)
        except OSError:
            pass

    def repair(self) -> None:
        """Put the marker back if it was deleted; without it the next instance would start afresh."""
        if self.read(_OWNER_MARKER, 64) != self._sandbox_uid:
            self.write(_OWNER_MARKER, self._sandbox_uid)

    def read(self, name: str, limit: int) -> bytes:
        return read_regular_file(f"{self.path}/{name}", limit)

    def has(self, name: str) -> bool:
        return os.path.isfile(f"{self.path}/{name}")

    def names(self, directory: str, suffix: str) -> list[str]:
        """Those entries of `directory` that end in `suffix`, without it."""
        try:
            entries = os.listdir(f"{self.path}/{directory}")
        except OSError:
            return []
        return [entry.removesuffix(suffix) for entry in entries if entry.endswith(suffix)]

    def write(self, name: str, data: bytes) -> bool:
        """Replace a file atomically. False if that failed, as on a full disk; the old one then stays."""
        if name != _OWNER_MARKER:
            self.repair()
        path = f"{self.path}/{name}"
        draft = f"{path}.new"
        try:
            os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
            remove_tree(draft)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
            if os.path.isdir(path):
                remove_tree(path)
            os.replace(draft, path)
        except OSError:
            remove_tree(draft)
            return False
        return True

    def append(self, name: str, data: bytes, size: int) -> bool:
        """Add to a file that should be `size` bytes long. False if it is not, or if the write failed."""
        try:
            fd = os.open(f"{self.path}/{name}", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                return os.fstat(fd).st_size == size and os.write(fd, data) == len(data)
            finally:
                os.close(fd)
        except OSError:
            return False

    def remove(self, name: str) -> None:
        remove_tree(f"{self.path}/{name}")
