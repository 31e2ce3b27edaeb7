"""Looking at a directory's entries while a sandbox may be changing them."""

import errno
import os

DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# An entry was removed, or replaced by one of another kind, since it was listed.
_CHANGED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
# Every entry costs at least this, which bounds the inodes that a sandbox can take.
ENTRY_BYTES = 4096


def open_entry(name: str, flags: int, directory: int) -> int | None:
    try:
        return os.open(name, flags, dir_fd=directory)
    except OSError as error:
        if error.errno not in _CHANGED:
            raise
        return None


def status(name: str, directory: int) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        return None
