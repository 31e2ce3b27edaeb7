"""Disk space that is set aside for the database.

Room is made on a full disk by destroying sandboxes and deleting snapshots, and each of those begins with a
write. So a file holds some space, and gives up a part of it whenever a write finds none.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

RESERVE_FILE = "disk-reserve"
RESERVE_BYTES = 8 << 20
_PART_BYTES = 512 << 10


class Reserve:
    """The server works without it, so its own failures are ignored."""

    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / RESERVE_FILE
        self._whole = False
        self.refill()
        # Opening the database makes its side files.
        if not self._whole and shutil.disk_usage(data_dir).free < _PART_BYTES:
            self.release_part()

    def refill(self) -> None:
        if self._whole or not hasattr(os, "posix_fallocate"):  # macOS has none.
            return
        with suppress(OSError):
            if shutil.disk_usage(self._path.parent).free >= 2 * RESERVE_BYTES:
                with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
                self._whole = True

    def release_part(self) -> bool:
        """Whether there was any left."""
        self._whole = False
        with suppress(OSError):
            if size := self._path.stat().st_size:
                os.truncate(self._path, max(0, size - _PART_BYTES))
                return True
        return False
