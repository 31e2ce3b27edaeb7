"""Writing so that a power cut leaves the old content or the new. Both functions block."""

import os
from pathlib import Path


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
