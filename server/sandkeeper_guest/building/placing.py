"""Puts files where COPY and ADD would, as BuildKit does. It runs as root, while nothing else does.

Paths are followed through the sandbox's links, since a step may write anywhere in its own root.
"""

import errno
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from sandkeeper_guest.building.sources import parts_of
from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_guest.files.tar_headers import BoundedEntry
from sandkeeper_guest.frames import CHUNK_BYTES
from sandkeeper_guest.protocol.building import Place
from sandkeeper_guest.runtime import users

Owner = tuple[int, int]

_NOBODY = 65534
_READ_BYTES = 16 << 10  # At every header, `tarfile` copies what is left of this much.


def find_owner(text: str) -> Owner | None:
    """`text` is as in --chown. A number with no group is also the group, whatever /etc/passwd says."""
    if not text:
        return None
    user = users.find(f"{text}:{text}" if text.isdigit() else text)
    return user.uid, user.gid


def make_directories(path: str, owner: Owner | None) -> None:
    """Those that are missing belong to `owner`."""
    missing = []
    while not os.path.isdir(path):
        missing.append(path := os.path.realpath(path))
        path = os.path.dirname(path)
    for directory in reversed(missing):
        if os.path.lexists(directory):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), directory)
        os.mkdir(directory, 0o755)
        if owner:
            os.chown(directory, *owner)


def place(op: Place, stream: IO[bytes]) -> None:
    owner = find_owner(op.chown)
    writer = _Writer(owner, op.chmod)

    def below_destination(name: str) -> str:
        return os.path.join(op.destination, *name.split("/")[2:])

    with tarfile.open(fileobj=stream, mode="r|", bufsize=_READ_BYTES, encoding="utf-8") as archive:
        for entry, content in _members(archive):
            if entry.name.count("/") > 1:
                writer.write(below_destination(entry.name), entry, content, below_destination)
            elif entry.isdir():
                make_directories(op.destination, owner)
            elif op.unpack and content:
                with tempfile.TemporaryFile(dir="/") as spooled:
                    shutil.copyfileobj(content, spooled, CHUNK_BYTES)
                    if not _unpack(spooled, op.destination, owner):
                        spooled.seek(0)
                        writer.write(_path_of_file(op, entry, owner), entry, spooled, below_destination)
            else:
                writer.write(_path_of_file(op, entry, owner), entry, content, below_destination)
    writer.finish()


def _path_of_file(op: Place, entry: tarfile.TarInfo, owner: Owner | None) -> str:
    path = os.path.realpath(op.destination)
    if op.into_directory or os.path.isdir(path):
        path = os.path.join(path, os.path.basename(entry.name))
    make_directories(os.path.dirname(path), owner)
    return path


def _unpack(file: IO[bytes], destination: str, owner: Owner | None) -> bool:
    """False if it is no archive. That is told by its content, and not by its name."""

    def below_destination(name: str) -> str:
        return os.path.join(destination, *parts_of(name))

    file.seek(0)
    try:
        archive = tarfile.open(fileobj=file, tarinfo=BoundedEntry, encoding="utf-8")  # noqa: SIM115
    except (tarfile.TarError, EOFError):
        return False
    with archive:
        if archive.firstmember is None:  # type: ignore[attr-defined]
            return False  # Any file that begins with zeros passes for an empty archive.
        make_directories(destination, owner)
        writer = _Writer(owner, None)
        for entry, content in _members(archive):
            if parts_of(entry.name):
                path = below_destination(entry.name)
                make_directories(os.path.dirname(path), owner)
                writer.write(path, entry, content, below_destination)
        writer.finish()
    return True


def _members(archive: tarfile.TarFile) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    while (entry := archive.next()) is not None:
        yield entry, archive.extractfile(entry) if entry.isreg() else None
        archive.members.clear()  # type: ignore[attr-defined]


class _Writer:
    def __init__(self, owner: Owner | None, mode: int | None) -> None:
        self._owner = owner
        self._mode = mode
        self._directory_times: dict[str, float] = {}

    def write(
        self, path: str, entry: tarfile.TarInfo, content: IO[bytes] | None, locate: Callable[[str], str]
    ) -> None:
        """`locate` gives the path of an earlier entry. Devices are left out, as they are of images."""
        if entry.isdir():
            if os.path.islink(path) and os.path.isdir(path):
                return  # As /bin often is. What belongs in it goes where it leads.
            if not os.path.isdir(path):
                os.mkdir(path)
            self._directory_times[path] = entry.mtime
        elif entry.isreg() or entry.islnk() or entry.issym() or entry.isfifo():
            if os.path.isdir(path) and not os.path.islink(path):
                raise FileFailure("IS_DIRECTORY", f"a file cannot replace the directory {path[:200]!r}")
            if os.path.lexists(path):
                os.unlink(path)
            _create(path, entry, content, locate)
        else:
            return
        if not entry.islnk():
            self._set_attributes(path, entry)

    def finish(self) -> None:
        for path, time in self._directory_times.items():
            os.utime(path, (time, time))

    def _set_attributes(self, path: str, entry: tarfile.TarInfo) -> None:
        try:
            os.lchown(path, *(self._owner or (entry.uid, entry.gid)))
        except OSError as error:
            if error.errno != errno.EINVAL or self._owner:
                raise
            # The sandbox does not have that id. In an image, the file would be nobody's too.
            os.lchown(path, min(entry.uid, _NOBODY), min(entry.gid, _NOBODY))
        if not entry.issym():
            os.chmod(path, entry.mode if self._mode is None else self._mode)
        os.utime(path, (entry.mtime, entry.mtime), follow_symlinks=False)


def _create(
    path: str, entry: tarfile.TarInfo, content: IO[bytes] | None, locate: Callable[[str], str]
) -> None:
    if content is not None:
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file, CHUNK_BYTES)
    elif entry.issym():
        os.symlink(entry.linkname, path)
    elif entry.islnk():
        os.link(locate(entry.linkname), path, follow_symlinks=False)
    else:
        os.mkfifo(path)
