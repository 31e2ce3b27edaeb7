"""Removing a small tree, which takes less time than starting `rm` does."""

import errno
import os
import stat
from itertools import islice

from sandkeeper_server.providers.tree_worker.entries import DIRECTORY

# `trim` ends within milliseconds, and holds few descriptors.
_SMALL_ENTRIES, _SMALL_BYTES, _SMALL_DEPTH = 400, 32 << 20, 16


def trim(top: str) -> bool:
    """Remove a small tree that nothing is changing. Of any other, or one that resists, only a part goes."""
    entries, size = 0, 0

    def remove_directory(name: str, parent: int | None, depth: int) -> None:
        nonlocal entries, size
        try:
            return os.rmdir(name, dir_fd=parent)  # Most are empty, and some of those cannot be opened.
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or depth > _SMALL_DEPTH:
                raise
        directory = os.open(name, DIRECTORY, dir_fd=parent)
        try:
            if os.geteuid():
                os.chmod(directory, stat.S_IRWXU)
            with os.scandir(directory) as listing:
                found = list(islice(listing, _SMALL_ENTRIES + 1))
            entries += len(found)
            for entry in found:
                if entry.is_file(follow_symlinks=False):
                    size += entry.stat(follow_symlinks=False).st_blocks * 512
                if entries > _SMALL_ENTRIES or size > _SMALL_BYTES:
                    raise OSError(errno.E2BIG, "the tree is not small")
                if entry.is_dir(follow_symlinks=False):
                    remove_directory(entry.name, directory, depth + 1)
                else:
                    os.unlink(entry.name, dir_fd=directory)
        finally:
            os.close(directory)
        return os.rmdir(name, dir_fd=parent)

    try:
        remove_directory(top, None, 0)
    except OSError:
        return not os.path.lexists(top)
    return True
