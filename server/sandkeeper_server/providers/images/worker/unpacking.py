"""Writes a layer's tar into the root directory, which is the layer's own, as an overlay's lower directory.

Deletions are applied last, because they concern only the layers below, wherever they stand in the tar. Each
becomes a whiteout. An opaque directory becomes a whiteout for everything that the lower layers have in it,
since the attribute for opaque directories has a different name for root's mounts and for a user's.
"""

import os
import stat
import tarfile
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, cast

from sandkeeper_guest.files.tar_headers import BoundedEntry, sparse_parts
from sandkeeper_server.providers.id_map import ID_COUNT
from sandkeeper_server.providers.images.worker.limits import Allowance, Refused
from sandkeeper_server.providers.images.worker.lower import LowerLayers
from sandkeeper_server.providers.images.worker.stream import LayerStream

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_AUFS_METADATA = "/.wh..wh."
_ATTRIBUTE = "SCHILY.xattr."
_NOBODY = 65534
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@dataclass(frozen=True)
class _Metadata:
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: float = 0
    attributes: dict[str, bytes] = field(default_factory=dict)

    @staticmethod
    def of_member(member: tarfile.TarInfo) -> "_Metadata":
        uid, gid = (number if 0 <= number < ID_COUNT else _NOBODY for number in (member.uid, member.gid))
        attributes = {
            name.removeprefix(_ATTRIBUTE): value.encode(errors="surrogateescape")
            for name, value in member.pax_headers.items()
            if name.startswith(_ATTRIBUTE) and _is_kept(name.removeprefix(_ATTRIBUTE))
        }
        return _Metadata(member.mode & 0o7777, uid, gid, member.mtime, attributes)

    @staticmethod
    def of_status(status: os.stat_result) -> "_Metadata":
        return _Metadata(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, status.st_mtime)


class Unpacker:
    def __init__(self, lower: LowerLayers, allowance: Allowance, many_ids: bool) -> None:
        self._lower = lower
        self._allowance = allowance
        self._many_ids = many_ids
        self._directories: dict[str, _Metadata | None] = {"/": None}
        """Every directory by its real path. None is one that the tar has no entry for."""
        self._deleted: set[str] = set()
        self._opaque: set[str] = set()
        self._devices: set[str] = set()

    def unpack(self, stream: LayerStream) -> None:
        try:
            tar = tarfile.TarFile(fileobj=cast(IO[bytes], stream), tarinfo=BoundedEntry, encoding="utf-8")
        except tarfile.ReadError:
            if stream.tell():
                raise
        else:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                self._add(member, stream)
            # tarfile takes a broken header for the end of the archive.
            if any(stream.last_read):
                raise Refused("a layer has a broken tar header")
        self._finish()

    def _add(self, member: tarfile.TarInfo, stream: LayerStream) -> None:
        self._allowance.take(member.size if member.isreg() else 0)
        path = _normal(member.name)
        if member.ischr() or member.isblk() or (member.islnk() and _normal(member.linkname) in self._devices):
            self._devices.add(path)
            return
        if _AUFS_METADATA in path.removesuffix(_OPAQUE):
            return
        parent, name = os.path.split(path)
        parent = self._make_directory(parent)
        path, metadata = os.path.join(parent, name), _Metadata.of_member(member)
        if name == _OPAQUE:
            self._opaque.add(parent)
        elif name.startswith(_WHITEOUT):
            if name.removeprefix(_WHITEOUT) in ("", ".", ".."):
                raise Refused(f"a layer has the invalid whiteout {member.name!r}")
            self._deleted.add(os.path.join(parent, name.removeprefix(_WHITEOUT)))
        elif member.isdir():
            if path not in self._directories:
                self._remove(path)
                os.mkdir(path, 0o755)
            self._directories[path] = metadata
        else:
            self._remove(path)
            if member.islnk():
                self._link(path, _normal(member.linkname))
            elif member.issym():
                os.symlink(member.linkname, path)
                self._apply(path, metadata, is_link=True)
            elif member.isfifo():
                os.mkfifo(path)
                self._apply(path, metadata)
            elif member.isreg():
                self._write(path, member, stream, metadata)
            else:
                raise Refused(f"the entry {member.name!r} of a layer has an unknown type")

    def _make_directory(self, path: str) -> str:
        """Returns its real path. Links of this layer are followed, within the root; a lower one is hidden."""
        if path not in self._directories:
            path = self._make_real_directory(os.path.realpath(path))
        return path

    def _make_real_directory(self, path: str) -> str:
        if path not in self._directories:
            self._make_real_directory(os.path.dirname(path))
            self._allowance.take()
            os.mkdir(path, 0o755)
            self._directories[path] = None
        return path

    def _remove(self, path: str) -> None:
        """A later entry replaces an earlier one of the same name."""
        if path == "/":
            raise Refused("a layer's root is not a directory")
        if path in self._directories:
            for gone in (*empty(path), path):
                del self._directories[gone]
            os.rmdir(path)
        elif os.access(path, os.F_OK, follow_symlinks=False):
            os.unlink(path)

    def _write(self, path: str, member: tarfile.TarInfo, stream: LayerStream, metadata: _Metadata) -> None:
        file = os.open(path, _NEW_FILE, 0o600)
        parts = sparse_parts(member)
        for offset, size in [(0, member.size)] if parts is None else parts:
            end = offset + size
            for piece in stream.pieces(size):
                while piece:
                    written = os.pwrite(file, piece, offset)
                    piece, offset = piece[written:], offset + written
            if offset < end:
                raise Refused("a layer ends in the middle of a file")
        if parts is not None:
            os.ftruncate(file, member.size)
        self._apply(file, metadata)
        os.close(file)

    def _link(self, path: str, target: str) -> None:
        """A lower layer's file is copied, so that the layer, which other images share, stays untouched."""
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(target).st_mode):
                raise Refused(f"a layer has a hard link to the directory {target!r}")
            os.link(target, path, follow_symlinks=False)
            return
        entry = self._lower.find(target)
        if entry is None or not (stat.S_ISREG(entry.status.st_mode) or stat.S_ISLNK(entry.status.st_mode)):
            raise Refused(f"a layer has a hard link to {target!r}, which is no file of the image")
        metadata = _Metadata.of_status(entry.status)
        if stat.S_ISLNK(entry.status.st_mode):
            os.symlink(os.readlink(f".{target}", dir_fd=entry.layers[0]), path)
            self._apply(path, metadata, is_link=True)
            return
        self._allowance.take(entry.status.st_size)
        source, copy = os.open(f".{target}", os.O_RDONLY, dir_fd=entry.layers[0]), os.open(path, _NEW_FILE)
        while os.sendfile(copy, source, None, 1 << 30):
            pass
        self._apply(copy, metadata)
        os.close(source)
        os.close(copy)

    def _finish(self) -> None:
        hidden = [*self._deleted, *(child for path in self._opaque for child in self._lower.children(path))]
        replaced = set()
        while hidden:
            path = hidden.pop()
            if (
                path in replaced
                or os.path.dirname(path) not in self._directories
                or not self._lower.find(path)
            ):
                continue
            if path in self._directories:
                replaced.add(path)
                hidden += self._lower.children(path)
            elif not os.path.lexists(path):
                self._allowance.take()
                os.mknod(path, stat.S_IFCHR, 0)
        for path, metadata in self._directories.items():
            if metadata is None and path not in replaced and (below := self._lower.directory(path)):
                metadata = _Metadata.of_status(below.status)
            self._apply(path, metadata or _Metadata())

    def _apply(self, target: str | int, metadata: _Metadata, *, is_link: bool = False) -> None:
        """The owner comes first, since changing it clears set-id bits and capabilities."""
        if self._many_ids:
            os.chown(target, metadata.uid, metadata.gid, follow_symlinks=not is_link)
        if not is_link:
            os.chmod(target, metadata.mode)
            for name, value in metadata.attributes.items():
                with suppress(OSError):  # Not every file system has attributes, or room for large ones.
                    os.setxattr(target, name, value)
        os.utime(target, (metadata.mtime, metadata.mtime), follow_symlinks=not is_link)


def empty(top: str) -> list[str]:
    """Delete everything in a directory. Returns the directories that were in it."""
    directories = [top]
    for directory in directories:
        for entry in list(os.scandir(directory)):
            if entry.is_dir(follow_symlinks=False):
                directories.append(entry.path)
            else:
                os.unlink(entry.path)
    for directory in reversed(directories[1:]):
        os.rmdir(directory)
    return directories[1:]


def _normal(name: str) -> str:
    """An absolute path, in which `..` stops at the root."""
    return os.path.normpath("/" + name.lstrip("/"))


def _is_kept(attribute: str) -> bool:
    """With the overlay's own attributes, a layer could redirect a directory or a file's data."""
    if attribute.startswith("user."):
        return not attribute.startswith("user.overlay.")
    return attribute == "security.capability"
