"""Extracting a tar stream into a directory, and nowhere else.

The archive is first received and checked, so that a broken upload or a malformed archive changes nothing.
`tarfile` only parses. Every entry is made through a descriptor of its parent directory, reached one name at
a time, so no link in the archive or already in the target leads a write outside, even one made meanwhile.
"""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator

from sandkeeper_guest.files.drafts import SPARE_DIRECTORY, Draft, replace, write_all
from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_guest.files.packing import Member
from sandkeeper_guest.files.reading import location
from sandkeeper_guest.files.tar_headers import StrictEntry, sparse_parts
from sandkeeper_guest.files.trees import Closing, make_directories, nearest_existing, open_directory
from sandkeeper_guest.frames import CHUNK_BYTES

_MAX_DEPTH = 2048
_Parts = tuple[str, ...]


def unpack(target: str, data: Iterable[bytes]) -> int:
    """Returns the number of entries."""
    nearest = nearest_existing(target + "/")
    with (
        open_directory(nearest if os.access(nearest, os.W_OK) else SPARE_DIRECTORY) as directory,
        Draft(directory, 0o600) as received,
    ):
        for chunk in data:
            write_all(received.descriptor, chunk)
        count = 0
        for entry, _ in _members(received.descriptor):
            _check(entry)
            count += 1
        make_directories(target)
        with open_directory(target) as root:
            extraction = Extraction(root, target)
            try:
                for entry, content in _members(received.descriptor):
                    extraction.add(entry, content)
                extraction.finish()
            finally:
                extraction.restore_read_only()
    return count


def _members(descriptor: int) -> Iterator[Member]:
    os.lseek(descriptor, 0, os.SEEK_SET)
    try:
        with (
            open(descriptor, "rb", closefd=False) as file,
            tarfile.open(fileobj=file, tarinfo=StrictEntry, encoding="utf-8") as archive,
        ):
            while (entry := archive.next()) is not None:
                yield entry, _content(archive, entry)
                archive.members.clear()  # type: ignore[attr-defined]
            while archive.fileobj.read(CHUNK_BYTES):
                pass  # A compressed archive's checksum comes last.
    except Exception as error:  # Each decompressor has errors of its own.
        raise _malformed(error) from None


def _content(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> Iterator[bytes]:
    """Without a sparse file's holes. No chunk spans two of its parts."""
    parts = sparse_parts(entry)
    try:
        archive.fileobj.seek(entry.offset_data)
        for _, size in [(0, entry.size)] if parts is None else parts:
            while size:
                if not (chunk := archive.fileobj.read(min(size, CHUNK_BYTES))):
                    raise tarfile.ReadError("it ends within a file")
                size -= len(chunk)
                yield chunk
    except Exception as error:
        raise _malformed(error) from None


def _write(file: int, entry: tarfile.TarInfo, content: Iterable[bytes]) -> None:
    chunks = iter(content)
    if (parts := sparse_parts(entry)) is None:
        for chunk in chunks:
            write_all(file, chunk)
        return
    os.ftruncate(file, entry.size)
    for offset, size in parts:
        os.lseek(file, offset, os.SEEK_SET)
        while size:
            write_all(file, chunk := next(chunks))
            size -= len(chunk)


def _malformed(error: Exception) -> FileFailure:
    # When no format fits, tarfile lists what each of them made of the data, a line each.
    detail = "" if "\n" in str(error) else f" ({error})"
    return FileFailure(
        "INVALID_ARCHIVE", f"the data is not a complete tar, tar.gz, tar.bz2 or tar.xz{detail}"
    )


def _check(entry: tarfile.TarInfo) -> None:
    if not (entry.isreg() or entry.isdir() or entry.issym() or entry.islnk() or entry.isfifo()):
        raise _refused(entry, "is a device, or of an unknown type")
    if "\0" in entry.name + entry.linkname or not abs(entry.mtime) < 2**63:
        raise _refused(entry, "has a malformed name or time")
    for name in (entry.name, entry.linkname) if entry.islnk() else (entry.name,):
        if name.startswith("/") or ".." in _parts(name):
            raise _refused(entry, "would leave the target; names must be relative, and without '..'")
        if len(_parts(name)) > _MAX_DEPTH:
            raise _refused(entry, f"lies more than {_MAX_DEPTH} directories deep")
        if not (_parts(name) or entry.isdir()):
            raise _refused(entry, "has no name")


def _parts(name: str) -> _Parts:
    return tuple(part for part in name.split("/") if part not in ("", "."))


def _refused(entry: tarfile.TarInfo, problem: str) -> FileFailure:
    return FileFailure("INVALID_ARCHIVE", f"the entry {entry.name[:200]!r} {problem}")


class Extraction:
    """Entries belong to the user, and keep their permission bits and modification time."""

    def __init__(self, root: int, target: str) -> None:
        self._root = root
        self._target = target
        self._made: dict[_Parts, tuple[int, float] | None] = {}
        """New directories. Their modes and times wait until nothing more is put in them."""
        self._read_only: list[tuple[_Parts, int]] = []
        """Existing directories that were made writable for the extraction, with their own modes."""

    def add(self, entry: tarfile.TarInfo, content: Iterable[bytes]) -> None:
        parts = _parts(entry.name)
        try:
            if entry.isdir():
                os.close(self._reach(entry, parts))
                if parts in self._made:
                    self._made[parts] = entry.mode & 0o777, entry.mtime
                else:
                    self._make_writable(entry, parts)
                return
            with Closing(self._reach(entry, parts[:-1])) as directory:
                self._place(entry, content, directory, parts[-1])
        except OSError as error:
            raise FileFailure.of(error, os.path.join(self._target, *parts)) from None

    def _make_writable(self, entry: tarfile.TarInfo, parts: _Parts) -> None:
        """An earlier upload of the same archive may have left the directory read-only."""
        with Closing(self._reach(entry, parts)) as directory:
            status = os.fstat(directory)
            if status.st_uid == os.geteuid() and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(f"/proc/self/fd/{directory}", status.st_mode | stat.S_IRWXU)
                self._read_only.append((parts, status.st_mode))

    def restore_read_only(self) -> None:
        for parts, mode in reversed(self._read_only):
            with Closing(self._reach(tarfile.TarInfo("/".join(parts)), parts)) as directory:
                os.chmod(f"/proc/self/fd/{directory}", mode)

    def finish(self) -> None:
        for parts, attributes in reversed(self._made.items()):
            if attributes is None:
                continue
            with Closing(self._reach(tarfile.TarInfo("/".join(parts)), parts)) as directory:
                mode, time = attributes
                os.utime(".", (time, time), dir_fd=directory)
                os.chmod(".", mode, dir_fd=directory)

    def _place(self, entry: tarfile.TarInfo, content: Iterable[bytes], directory: int, name: str) -> None:
        mode, times = entry.mode & 0o777, (entry.mtime, entry.mtime)
        if entry.isreg():
            with Draft(directory, 0o600) as draft:
                _write(draft.descriptor, entry, content)
                os.fchmod(draft.descriptor, mode)
                os.utime(draft.descriptor, times)
                draft.publish(directory, name)
        elif entry.issym():
            replace(directory, name, lambda new: os.symlink(entry.linkname, new, dir_fd=directory))
            os.utime(name, times, dir_fd=directory, follow_symlinks=False)
        elif entry.isfifo():
            replace(directory, name, lambda new: os.mkfifo(new, mode, dir_fd=directory))
            os.utime(name, times, dir_fd=directory, follow_symlinks=False)
        else:
            self._link(entry, directory, name)

    def _link(self, entry: tarfile.TarInfo, directory: int, name: str) -> None:
        *parents, original = _parts(entry.linkname)
        source = self._reach(entry, tuple(parents))
        try:
            replace(
                directory,
                name,
                lambda new: os.link(
                    original, new, src_dir_fd=source, dst_dir_fd=directory, follow_symlinks=False
                ),
            )
        except FileNotFoundError:
            raise _refused(entry, "is a hard link to a file that does not come before it") from None
        finally:
            os.close(source)

    def _reach(self, entry: tarfile.TarInfo, parts: _Parts) -> int:
        """Open the directory, making what is missing of it."""
        directory = os.dup(self._root)
        for depth, name in enumerate(parts, 1):
            with Closing(directory) as parent:
                if self._make(parent, name):
                    self._made[parts[:depth]] = None
                if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
                    directory = self._follow(entry, parent, name)
                else:
                    directory = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        return directory

    @staticmethod
    def _make(parent: int, name: str) -> bool:
        try:
            os.mkdir(name, dir_fd=parent)
        except FileExistsError:
            return False
        return True

    def _follow(self, entry: tarfile.TarInfo, directory: int, link: str) -> int:
        try:
            reached = os.open(link, os.O_PATH | os.O_DIRECTORY, dir_fd=directory)
        except FileNotFoundError:
            raise _refused(entry, f"lies behind {link!r}, a link to nothing") from None
        if not os.path.join(location(reached), "").startswith(os.path.join(location(self._root), "")):
            os.close(reached)
            raise _refused(entry, f"would leave the target through the link {link!r}")
        return reached
