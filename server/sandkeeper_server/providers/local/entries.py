"""Files as values, read from the host with the rights of any of its users."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

Content = bytes | str | None
"""A file's bytes, a link's target, or None for a directory."""


def mode_for(content: Content) -> int:
    is_script = isinstance(content, bytes) and content.startswith(b"#!")
    return 0o755 if content is None or is_script else 0o644


def public_entries(path: Path, name: Path) -> Iterator[tuple[Path, Content]]:
    """What every user of the host may read at and under `path`."""
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            yield name, os.readlink(path)
        elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
            yield name, path.read_bytes()
        elif stat.S_ISDIR(mode) and mode & stat.S_IROTH and mode & stat.S_IXOTH:
            yield name, None
            for child in os.listdir(path):
                yield from public_entries(path / child, name / child)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return


def public_bytes(path: Path) -> bytes:
    """Empty unless it is a file that every user may read."""
    _, content = next(public_entries(path, path), (path, None))
    return content if isinstance(content, bytes) else b""


def is_public(path: Path, below: Path = Path("/")) -> bool:
    """Whether any user can get from `below` to `path`."""
    parents = (parent for parent in path.parents if parent.is_relative_to(below))
    return all(parent.stat().st_mode & stat.S_IXOTH for parent in parents)
