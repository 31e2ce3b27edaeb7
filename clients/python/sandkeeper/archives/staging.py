"""Downloads are received in full, beside their target, before the target changes.

Making a stage touches no file, and `close` may follow an `open` that failed or never ran.
"""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from sandkeeper._wire.encoding import new_id
from sandkeeper.archives.unpacking import unpack


def is_pipe(path: Path) -> bool:
    """Whether what is written there cannot be taken back, as with a pipe or a terminal."""
    return path.exists() and not (path.is_file() or path.is_dir())


class StagedFile:
    """Replaces the target as a plain write would: through a symlink, and keeping an existing file's mode."""

    file: IO[bytes]

    def __init__(self, target: Path, mode: int) -> None:
        self._target = target
        self._mode = mode & 0o777
        self._partial: Path | None = None
        self._opened = ExitStack()

    def open(self) -> None:
        if self._target.exists() and not self._target.is_file():
            # /dev/null or a pipe must be written to, not replaced. A directory fails here, by its name.
            self.file = self._opened.enter_context(self._target.open("wb"))
            return
        self._target = self._target.resolve()
        self._target.parent.mkdir(parents=True, exist_ok=True)
        self._partial = self._target.with_name(f".sandkeeper-{new_id()}")
        self._opened.callback(self._partial.unlink, missing_ok=True)
        descriptor = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self._mode)
        self.file = self._opened.enter_context(os.fdopen(descriptor, "wb"))
        if self._target.exists():
            self._partial.chmod(self._target.stat().st_mode & 0o777)

    def commit(self) -> None:
        self.file.close()
        if self._partial:
            self._partial.replace(self._target)

    def close(self) -> None:
        self._opened.close()


class StagedArchive:
    file: IO[bytes]

    def __init__(self, target: Path) -> None:
        self._target = target
        self._opened = ExitStack()

    def open(self) -> None:
        self._target.mkdir(parents=True, exist_ok=True)
        self.file = self._opened.enter_context(tempfile.TemporaryFile(dir=self._target))  # noqa: SIM115

    def commit(self) -> None:
        self.file.seek(0)
        unpack(self.file, self._target)

    def close(self) -> None:
        self._opened.close()
