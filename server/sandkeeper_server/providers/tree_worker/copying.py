"""Copying a stack of overlay layers into one."""

import errno
import os
import stat
from contextlib import suppress

from sandkeeper_server.providers.tree_worker.entries import DIRECTORY, ENTRY_BYTES, open_entry, status


class _Merged:
    """A directory as an overlay shows it."""

    def __init__(self, parts: list[tuple[int, int]], beneath: str | None) -> None:
        self.parts = parts
        """The number of each layer that has a part of it, with a descriptor. The topmost comes first."""
        self.beneath = beneath
        """The path whose entries it also shows from what lies beneath all the layers, if it shows any."""

    def names(self) -> list[str]:
        found = set()
        for _, directory in self.parts:
            with suppress(FileNotFoundError):
                found.update(os.listdir(directory))
        return list(found)

    def close(self) -> None:
        for _, directory in self.parts:
            os.close(directory)


class Layers:
    """Looks names up as the kernel's overlay does, from the marks that it left in the layers."""

    def __init__(self, marks: str, layers: tuple[str, ...], has_more_beneath: bool) -> None:
        self._opaque, self._redirect = f"{marks}.overlay.opaque", f"{marks}.overlay.redirect"
        self._follows_redirects = marks == "trusted"
        tops = [(number, os.open(layer, DIRECTORY)) for number, layer in enumerate(layers)]
        self.root = _Merged(tops, "" if has_more_beneath else None)

    def directory(self, parent: _Merged, name: str) -> _Merged:
        parts: list[tuple[int, int]] = []
        for number, holder in parent.parts:
            if (directory := open_entry(name, DIRECTORY, holder)) is None:
                if status(name, holder):
                    return _Merged(parts, None)  # A file or a deletion hides all that is lower.
                continue
            parts.append((number, directory))
            if _attribute(directory, self._opaque) == "y":
                return _Merged(parts, None)
            renamed_from = _attribute(directory, self._redirect) if self._follows_redirects else ""
            if renamed_from.startswith("/"):
                lower = self._follow(renamed_from, below=number)
                return _Merged(parts + lower.parts, lower.beneath)
            name = renamed_from or name
        return _Merged(parts, None if parent.beneath is None else f"{parent.beneath}/{name}")

    def mark(self, copy: int, directory: _Merged, parent: _Merged, name: str) -> None:
        """Make the copy show from beneath what `directory` does."""
        usual = None if parent.beneath is None else f"{parent.beneath}/{name}"
        if directory.beneath is None and usual is not None:
            os.setxattr(copy, self._opaque, b"y")
        elif directory.beneath is not None and directory.beneath != usual:
            os.setxattr(copy, self._redirect, os.fsencode(directory.beneath))

    def _follow(self, path: str, below: int) -> _Merged:
        found = _Merged(
            [(number, os.dup(top)) for number, top in self.root.parts[below + 1 :]], self.root.beneath
        )
        for name in path.split("/")[1:]:
            parent, found = found, self.directory(found, name)
            parent.close()
        return found


def _attribute(directory: int, name: str) -> str:
    try:
        return os.fsdecode(os.getxattr(directory, name))
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
        return ""


def copy(layers: Layers, target: str) -> int:
    """Keeps owners, modes, times, attributes, holes and hard links. `target` must not exist."""
    server, size = os.stat(os.path.dirname(target)), ENTRY_BYTES
    for path in (target, f"{target}.links"):
        os.mkdir(path, 0o755)
        os.chown(path, server.st_uid, server.st_gid)
    links = os.open(f"{target}.links", DIRECTORY)
    stack = [(layers.root, layers.root.names(), os.open(target, DIRECTORY))]
    while len(stack) > 1 or stack[0][1]:
        source, names, into = stack[-1]
        if not names:
            _, topmost = source.parts[0]
            _copy_metadata(topmost, into, os.fstat(topmost))
            source.close()
            os.close(stack.pop()[2])
            continue
        name = names.pop()
        holder, info = next(((d, info) for _, d in source.parts if (info := status(name, d))), (0, None))
        if info is None or (stat.S_ISCHR(info.st_mode) and source.beneath is None):
            continue  # It has gone meanwhile, or it marks a deletion and there is nothing left to hide.
        size += max(ENTRY_BYTES, info.st_blocks * 512 // max(1, info.st_nlink))
        if stat.S_ISREG(info.st_mode):
            _copy_file(name, holder, into, links)
        elif not stat.S_ISDIR(info.st_mode):
            _copy_special(name, holder, into, info)
        elif (directory := layers.directory(source, name)).parts:
            os.mkdir(name, dir_fd=into)
            stack.append((directory, directory.names(), os.open(name, DIRECTORY, dir_fd=into)))
            layers.mark(stack[-1][2], directory, source, name)
    for name in os.listdir(links):
        os.unlink(name, dir_fd=links)
    return size


def _copy_file(name: str, directory: int, into: int, links: int) -> None:
    source = open_entry(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, directory)
    if source is None:
        return
    try:
        info = os.fstat(source)
        if not stat.S_ISREG(info.st_mode):
            return
        # The time tells apart a new file that has taken the number of a deleted one.
        identity = f"{info.st_dev}-{info.st_ino}-{info.st_ctime_ns}"
        if info.st_nlink > 1:
            with suppress(FileNotFoundError):
                os.link(identity, name, src_dir_fd=links, dst_dir_fd=into)
                return
        target = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=into)
        _copy_data(source, target, info.st_size)
        _copy_metadata(source, target, info)
        os.close(target)
        if info.st_nlink > 1:
            os.link(name, identity, src_dir_fd=into, dst_dir_fd=links)
    finally:
        os.close(source)


def _copy_data(source: int, target: int, size: int) -> None:
    position = 0
    while position < size:
        try:
            position = os.lseek(source, position, os.SEEK_DATA)
            end = min(size, os.lseek(source, position, os.SEEK_HOLE))
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        if end <= position or not (copied := _copy_range(source, target, position, end - position)):
            break
        position += copied
    if position != size:
        os.ftruncate(target, size)


def _copy_range(source: int, target: int, position: int, count: int) -> int:
    try:
        # This shares the blocks where the file system can. A Python built for old systems lacks it.
        if hasattr(os, "copy_file_range"):
            return os.copy_file_range(source, target, count, position, position)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
    os.lseek(target, position, os.SEEK_SET)
    return os.sendfile(target, source, position, count)


def _copy_metadata(source: int, target: int, info: os.stat_result) -> None:
    os.chown(target, info.st_uid, info.st_gid)
    try:
        for name in filter(_is_kept, os.listxattr(source)):
            os.setxattr(target, name, os.getxattr(source, name))
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
    os.chmod(target, stat.S_IMODE(info.st_mode))
    os.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns))


def _is_kept(attribute: str) -> bool:
    namespace, _, name = attribute.partition(".")
    return not name.startswith("overlay.") and (namespace == "user" or name.startswith("posix_acl_"))


def _copy_special(name: str, directory: int, into: int, info: os.stat_result) -> None:
    if stat.S_ISLNK(info.st_mode):
        try:
            destination = os.readlink(name, dir_fd=directory)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EINVAL):
                raise
            return
        os.symlink(destination, name, dir_fd=into)
    else:
        # Device 0, the overlay's mark of a deleted file, is the only one that a sandbox can have.
        os.mknod(name, info.st_mode, 0, dir_fd=into)
    os.chown(name, info.st_uid, info.st_gid, dir_fd=into, follow_symlinks=False)
    os.utime(name, ns=(info.st_atime_ns, info.st_mtime_ns), dir_fd=into, follow_symlinks=False)
