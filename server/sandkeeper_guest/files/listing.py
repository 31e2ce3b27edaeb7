"""Descriptions of files, and directories a page at a time."""

from __future__ import annotations

import os
import stat

from sandkeeper_guest import jsontext
from sandkeeper_guest.files.names import to_text
from sandkeeper_guest.files.trees import Closing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.protocol.values import FilePage, FileRow

# A response takes at most twice what its JSON does, and must stay under gRPC's 4 MiB.
_PAGE_BYTES = 1536 << 10


def describe(path: str, *, follow: bool = False) -> FileRow:
    return _describe(path, None, _tidy(path) or "/", follow)


def list_directory(path: str, after: str, limit: int) -> FilePage:
    """The entries that follow the name `after` in name order, and the `after` of the next page, if any."""
    parent = _tidy(path)
    with Closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as directory:
        names = _first_names(directory, after, limit + 1)
        entries: list[FileRow] = []
        size = 0
        for position, name in enumerate(names):
            if position == limit or size > _PAGE_BYTES:
                return entries, to_text(names[position - 1])
            try:
                entries.append(_describe(name, directory, f"{parent}/{name}", False))
            except FileNotFoundError:
                continue
            size += len(jsontext.dumps(entries[-1]))
        return entries, ""


def _tidy(path: str) -> str:
    """`..` stays, because where it leads depends on the links before it."""
    return "".join(f"/{part}" for part in path.split("/") if part not in ("", "."))


def _describe(name: str, directory: int | None, path: str, follow: bool) -> FileRow:
    status = os.stat(name, dir_fd=directory, follow_symlinks=follow)
    try:
        target = to_text(os.readlink(name, dir_fd=directory)) if stat.S_ISLNK(status.st_mode) else ""
    except PermissionError:
        target = ""  # Another user's links in /proc can be seen but not read.
    return (
        to_text(path),
        status.st_mode,
        status.st_size,
        status.st_mtime_ns,
        status.st_uid,
        status.st_gid,
        target,
    )


def _first_names(directory: int, after: str, count: int) -> list[str]:
    """Holds no more than twice `count` names, however many the directory has."""
    names: list[str] = []
    last = None
    with os.scandir(directory) as entries:
        for entry in entries:
            if (name := entry.name) > after and (last is None or name < last):
                names.append(name)
                if len(names) == 2 * count:
                    names = sorted(names)[:count]
                    last = names[-1]
    return sorted(names)[:count]
