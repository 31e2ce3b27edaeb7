"""Unpacking an archive that a sandbox made, which may be hostile.

`tarfile`'s filters judge resolved paths, have been bypassed in releases that users still run, and refuse the
absolute symlinks that every virtual environment has. Here no symlink is ever followed instead: each path is
walked from the target one directory descriptor at a time, and what is in a member's place is unlinked first.
"""

import errno
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from sandkeeper.errors import InvalidArchiveError

_MAX_PATH_LENGTH = 4096
_MAX_EXTENSION_BYTES = 16 << 10
"""A guest puts no more than a path and a link's target in an extended header."""
_PAX_TYPES = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_EXTENSIONS = (*_PAX_TYPES, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_RECORD_START = re.compile(rb"(\d+) [^=]+=")
_LONG_NUMBER = re.compile(rb"(?<!\d)\d{256}")  # A file's name can be 255 digits.


def unpack(archive: IO[bytes], target: Path) -> None:
    """Owners, set-id bits, devices and FIFOs are dropped, and the umask applies."""
    root = os.open(target, os.O_RDONLY | os.O_DIRECTORY)
    try:
        read_members(archive, lambda tar, member: _unpack_member(tar, member, root))
    finally:
        os.close(root)


def read_members(archive: IO[bytes], take: Callable[[tarfile.TarFile, tarfile.TarInfo], None]) -> None:
    """Gives `take` each member. Nothing in the archive can make the work larger than the archive is."""
    start, end = archive.tell(), archive.seek(0, os.SEEK_END)
    archive.seek(start)
    try:
        with tarfile.open(fileobj=archive, mode="r:", tarinfo=_Member) as tar:
            for member in tar:
                if member.size < 0 or not member.offset_data <= tar.offset <= end:
                    raise tarfile.ReadError(f"the entry {member.name[:200]!r} has an impossible size")
                if member.issparse():
                    raise InvalidArchiveError(f"the archive's entry {member.name!r} is sparse")
                take(tar, member)
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        raise InvalidArchiveError(f"the sandbox sent a malformed archive: {error}") from None


class _Member(tarfile.TarInfo):
    """`tarfile` reads a header of any length into memory, and can take quadratic time to parse it."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> "_Member":
        """`tarfile` takes a damaged header for the end, and in some releases a negative size too."""
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"{error} at byte {tar.offset}") from None

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type == tarfile.XGLTYPE:
            raise tarfile.ReadError("it has a global header")
        if self.type in _EXTENSIONS:
            start = tar.fileobj.tell()
            if not 0 <= self.size <= _MAX_EXTENSION_BYTES or not self._is_sound(tar):
                raise tarfile.ReadError(f"it has an impossible header at byte {self.offset}")
            tar.fileobj.seek(start)
        return super()._proc_member(tar)  # type: ignore[misc, no-any-return]

    def _is_sound(self, tar: tarfile.TarFile) -> bool:
        """No long number, and no record that overlaps the next. `tarfile` parses the padding too."""
        if self.type not in _PAX_TYPES:
            return True
        records, position = tar.fileobj.read(self.size + -self.size % tarfile.BLOCKSIZE), 0
        if _LONG_NUMBER.search(records):
            return False
        while start := _RECORD_START.match(records, position):
            position += int(start[1])
            if position <= start.end():
                return False
        return True


def _unpack_member(tar: tarfile.TarFile, member: tarfile.TarInfo, root: int) -> None:
    if not (parts := _parts(member.name)):
        return
    name = parts[-1]
    try:
        with _directory(root, parts[:-1]) as parent:
            if member.isdir():
                _make_directory(parent, name, member.mode)
            elif member.isreg():
                _remove(parent, name)
                _write_file(tar, member, parent, name)
            elif member.issym():
                _remove(parent, name)
                os.symlink(member.linkname, name, dir_fd=parent)
            elif member.islnk():
                _remove(parent, name)
                *directories, source = _parts(member.linkname)
                with _directory(root, directories) as origin:
                    os.link(source, name, src_dir_fd=origin, dst_dir_fd=parent, follow_symlinks=False)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR):
            raise InvalidArchiveError(
                f"the archive's entry {member.name!r} would be written through a link or a file"
            ) from None
        error.filename, error.filename2 = member.name, None
        raise


def _parts(name: str) -> list[str]:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or len(name) > _MAX_PATH_LENGTH:
        raise InvalidArchiveError(f"the archive's entry {name[:200]!r} would leave its target")
    return list(path.parts)


@contextmanager
def _directory(root: int, parts: list[str]) -> Iterator[int]:
    current = os.dup(root)
    try:
        for part in parts:
            with suppress(FileExistsError):
                os.mkdir(part, dir_fd=current)
            previous = current
            current = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=previous)
            os.close(previous)
        yield current
    finally:
        os.close(current)


def _remove(parent: int, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=parent)


def _make_directory(parent: int, name: str, mode: int) -> None:
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
            return
    _remove(parent, name)
    os.mkdir(name, mode & 0o777 | stat.S_IRWXU, dir_fd=parent)


def _write_file(tar: tarfile.TarFile, member: tarfile.TarInfo, parent: int, name: str) -> None:
    contents = tar.extractfile(member)
    assert contents is not None
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777, dir_fd=parent)
    with os.fdopen(descriptor, "wb") as file:
        shutil.copyfileobj(contents, file)
        file.flush()
        os.utime(descriptor, (member.mtime, member.mtime))
