"""Downloads are received in full, beside their target, before the target changes."""

import os
import tempfile
from pathlib import Path

from sandkeeper._wire.encoding import new_id
from sandkeeper.archives.unpacking import unpack


def is_pipe(path: Path) -> bool:
    """Whether what is written there cannot be taken back, as with a pipe or a terminal."""
    return path.exists() and not (path.is_file() or path.is_dir())


class StagedFile:
    """Replaces the target as a plain write would: through a symlink, and keeping an existing file's mode."""

    def __init__(self, target: Path, mode: int) -> None:
        self._target = target.resolve()
        self._partial: Path | None = None
        if target.exists() and not target.is_file():
            # /dev/null or a pipe must be written to, not replaced. A directory fails here, by its name.
            self.file = target.open("wb")
            return
        self._target.parent.mkdir(parents=True, exist_ok=True)
        self._partial = self._target.with_name(f".sandkeeper-{new_id()}")
        descriptor = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777)
        self.file = os.fdopen(descriptor, "wb")
        if self._target.exists():
            self._partial.chmod(self._target.stat().st_mode & 0o777)

    def commit(self) -> None:
        self.file.close()
        if self._partial:
            self._partial.replace(self._target)

    def close(self) -> None:
        if self._partial:
            self._partial.unlink(missing_ok=True)
        self.file.close()


class StagedArchive:
    def __init__(self, target: Path) -> None:
        self._target = target
        target.mkdir(parents=True, exist_ok=True)
        self.file = tempfile.TemporaryFile(dir=target)  # noqa: SIM115

    def commit(self) -> None:
        self.file.seek(0)
        unpack(self.file, self._target)

    def close(self) -> None:
        self.file.close()
