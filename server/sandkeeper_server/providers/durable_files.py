"""Writing so that a power cut leaves the old content or the new. Every function blocks."""

import os
import sys
from pathlib import Path

from sandkeeper_guest.runtime import libc


def write_durably(path: Path, content: bytes, *, draft: Path) -> None:
    """`draft` is a name on the same file system that nothing else is using."""
    draft.write_bytes(content)
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    """A file's content, or a directory's entries."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def flush_tree(directory: Path) -> None:
    """It flushes the whole file system, which takes far less time than one flush for each file."""
    if sys.platform != "linux":
        os.sync()
        return
    handle = os.open(directory, os.O_RDONLY)
    try:
        libc.call("syncfs", handle)
    finally:
        os.close(handle)
