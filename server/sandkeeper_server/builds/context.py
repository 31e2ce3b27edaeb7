"""A build's context: a tar file that is indexed once and never unpacked, so no name in it reaches the host.

Everything here blocks.
"""

import hashlib
import json
import stat
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Self

from sandkeeper_guest.building import sources
from sandkeeper_guest.building.exporting import framed
from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_guest.files.tar_headers import StrictEntry
from sandkeeper_server.builds.dockerfile import Copy, DockerfileError
from sandkeeper_server.errors import InvalidArgument, Reason, SandkeeperError, printable

MAX_ENTRIES = 500_000

_MAX_PATH_BYTES = 4095
_MAX_NAME_BYTES = 128 * MAX_ENTRIES
"""Of all paths and links' targets together, which the index keeps in memory."""
_BLOCK_BYTES = 256 << 10
_TAR_TYPES = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}


@dataclass(frozen=True, slots=True)
class _Entry:
    mode: int
    """With its type."""
    modify_time: int = 0
    content: str = ""
    """A file's hash, or a link's target."""
    offset: int = 0
    size: int = 0


class Context:
    """A `sources.Tree`. Owners are not kept: root owns what is copied from a context."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._entries = {"": _Entry(stat.S_IFDIR | 0o755)}
        self._names: dict[str, list[str]] = {"": []}
        self._name_bytes = 0

    @classmethod
    def read(cls, file: Path) -> Self:
        context = cls(file)
        try:
            with file.open("rb") as data, tarfile.TarFile(fileobj=data, tarinfo=StrictEntry) as archive:
                while (member := archive.next()) is not None:
                    context._add(member, data)
                    archive.members.clear()  # type: ignore[attr-defined]
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise _invalid(f"it is not a complete, uncompressed tar archive ({error})") from None
        return context

    def kind(self, path: str) -> int:
        return stat.S_IFMT(self._entries[path].mode) if path in self._entries else 0

    def names(self, directory: str) -> Iterable[str]:
        return self._names[directory]

    def link_target(self, link: str) -> str:
        return self._entries[link].content

    @property
    def entry_count(self) -> int:
        return len(self._entries)

    def digest(self) -> str:
        return self._digest((path, path) for path in sorted(self._entries))

    def digest_of(self, step: Copy) -> str:
        """Of what the step copies from here. As in Docker's cache, times do not count."""
        selected = sources.select(self, step.sources)
        try:
            digest = self._digest(islice(selected, 2 * MAX_ENTRIES))
            if next(selected, None):
                raise DockerfileError(step.line, "its sources name too many files", Reason.LIMIT_EXCEEDED)
        except FileFailure as failure:
            hint = " in the context, or .dockerignore leaves it out" * (failure.reason == "FILE_NOT_FOUND")
            raise DockerfileError(step.line, failure.problem + hint) from None
        return digest

    def export(self, step: Copy) -> Iterator[bytes]:
        """The step's sources, as entries for the guest's `build.place`."""
        for name, path in sources.select(self, step.sources):
            entry, member = self._entries[path], tarfile.TarInfo(name)
            member.type, member.mode = _TAR_TYPES[stat.S_IFMT(entry.mode)], stat.S_IMODE(entry.mode)
            member.mtime, member.size = entry.modify_time, entry.size
            member.linkname = entry.content if member.issym() else ""
            yield from framed(member, self._content(entry))

    def _content(self, entry: _Entry) -> Iterator[bytes]:
        if entry.size and self._file:
            with self._file.open("rb") as data:
                yield from _blocks(data, entry.offset, entry.size)

    def _digest(self, selected: Iterable[tuple[str, str]]) -> str:
        digest = hashlib.sha256()
        for name, path in selected:
            entry = self._entries[path]
            digest.update(json.dumps([name, entry.mode, entry.content]).encode())
        return digest.hexdigest()

    def _add(self, member: tarfile.TarInfo, data: IO[bytes]) -> None:
        path = _path(member, member.name)
        entry = _Entry(member.mode & 0o7777, int(min(max(member.mtime, 0), 2**33 - 1)))
        if member.isdir():
            entry = replace(entry, mode=entry.mode | stat.S_IFDIR)
        elif member.issym() and member.linkname:
            entry = replace(entry, mode=0o777 | stat.S_IFLNK, content=_checked(member, member.linkname))
        elif member.islnk() and self.kind(original := _path(member, member.linkname)) == stat.S_IFREG:
            entry = self._entries[original]
        elif member.isreg() and not member.issparse():
            digest = hashlib.sha256()
            for block in _blocks(data, member.offset_data, member.size):
                digest.update(block)
            mode = entry.mode | stat.S_IFREG
            entry = _Entry(mode, entry.modify_time, digest.hexdigest(), member.offset_data, member.size)
        else:
            raise _refused(member, "is not a plain file, a directory or a link")
        if self.kind(path) not in (0, stat.S_IFMT(entry.mode)):
            raise _refused(member, "comes twice, as different kinds of file")
        missing, parent = [], path
        while parent not in self._entries:
            missing.append(parent)
            parent = parent.rpartition("/")[0]
        if missing and self.kind(parent) != stat.S_IFDIR:
            raise _refused(member, "lies below a file or a link")
        for new in reversed(missing):
            self._insert(new, entry if new == path else _Entry(stat.S_IFDIR | 0o755, entry.modify_time))
        self._entries[path] = entry
        self._name_bytes += len(member.linkname)
        if len(self._entries) > MAX_ENTRIES + 1 or self._name_bytes > _MAX_NAME_BYTES:
            problem = (
                f"the context may have {MAX_ENTRIES:,} entries, with {_MAX_NAME_BYTES >> 20} MiB of names"
            )
            raise InvalidArgument(
                "data", f"{problem}; leave some out with .dockerignore", Reason.LIMIT_EXCEEDED
            )

    def _insert(self, path: str, entry: _Entry) -> None:
        parent, _, name = path.rpartition("/")
        self._names[parent].append(name)
        self._entries[path] = entry
        self._name_bytes += len(path)
        if stat.S_ISDIR(entry.mode):
            self._names[path] = []


def _blocks(data: IO[bytes], offset: int, size: int) -> Iterator[bytes]:
    data.seek(offset)
    while size:
        if not (block := data.read(min(size, _BLOCK_BYTES))):
            raise tarfile.ReadError("it ends within a file")
        size -= len(block)
        yield block


def _path(member: tarfile.TarInfo, name: str) -> str:
    if _checked(member, name).startswith("/") or ".." in name.split("/"):
        raise _refused(member, "would leave the context; names must be relative, and without '..'")
    return "".join(f"/{part}" for part in sources.parts_of(name))


def _checked(member: tarfile.TarInfo, name: str) -> str:
    if "\0" in name or len(name) > _MAX_PATH_BYTES:
        raise _refused(member, "has a malformed name, or one that is too long")
    return name


def _refused(member: tarfile.TarInfo, problem: str) -> SandkeeperError:
    return _invalid(f"the entry {member.name[:200]!r} {problem}")


def _invalid(problem: str) -> SandkeeperError:
    return SandkeeperError(Reason.INVALID_ARCHIVE, f"the context is refused: {printable(problem, 600)}")
