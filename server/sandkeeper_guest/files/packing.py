"""A directory or a file as a tar stream."""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator

from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_guest.files.reading import chunks, open_regular, require_regular
from sandkeeper_guest.files.trees import Closing, Walk

Member = tuple[tarfile.TarInfo, Iterable[bytes]]
"""An entry and its content, which must be read before the next member is asked for."""

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def pack(path: str) -> Iterator[bytes]:
    """A directory's entries are named from that directory; a single file has its own name."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        members = members_below(path)
    else:
        require_regular(status)
        members = member_at(path, None, status, os.path.basename(path), follow=True)
    for entry, content in members:
        yield entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        yield from content
        yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def members_below(root: str) -> Iterator[Member]:
    with Walk(root) as walk:
        try:
            for status in walk.steps():
                try:
                    yield from member_at(walk.name, walk.directory, status, walk.path)
                except FileNotFoundError:
                    continue
        except OSError as error:
            raise FileFailure.of(error, os.path.join(root, walk.path)) from None
        except FileFailure as failure:
            failure.path = os.path.join(root, walk.path)
            raise


def member_at(
    path: str, directory: int | None, status: os.stat_result, name: str, *, follow: bool = False
) -> Iterator[Member]:
    """Yields once, with the file open; or not at all, for a socket or a device."""
    kind = _TYPES.get(stat.S_IFMT(status.st_mode))
    if kind is None:
        return
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.mtime = kind, stat.S_IMODE(status.st_mode), int(status.st_mtime)
    entry.uid, entry.gid = status.st_uid, status.st_gid
    if entry.issym():
        entry.linkname = os.readlink(path, dir_fd=directory)
    if not entry.isreg():
        yield entry, ()
        return
    with Closing(open_regular(path, os.O_RDONLY | (0 if follow else os.O_NOFOLLOW), directory)) as descriptor:
        entry.size = os.fstat(descriptor).st_size
        yield entry, _content(descriptor, entry)


def _content(descriptor: int, entry: tarfile.TarInfo) -> Iterator[bytes]:
    missing = entry.size
    for chunk in chunks(descriptor, entry.size):
        missing -= len(chunk)
        yield chunk
    if missing:
        raise FileFailure("FILE_OPERATION_FAILED", f"{entry.name!r} shrank while it was being read")
