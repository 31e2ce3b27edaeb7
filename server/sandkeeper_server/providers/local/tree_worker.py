"""A program that copies, measures or removes trees which a sandbox made, and may still be changing.

    tree_worker.py IDS merge MARKS TARGET LAYER...     one layer that does what these do, topmost first
    tree_worker.py IDS flatten MARKS TARGET LAYER...   the same, for layers with nothing beneath them
    tree_worker.py IDS trim TREE                       removes it if it is small, and prints 1 if it did
    tree_worker.py IDS serve                           one of those three for each message on its input
    tree_worker.py IDS measure TREE...                 prints the bytes of each, or -1 if too deep to tell
    tree_worker.py IDS held PID...                     prints the bytes of deleted files open in each sandbox
    tree_worker.py IDS remove TREE

A copy prints about how many bytes the layer takes. A message holds the words from the verb on, between NULs.

IDS is an id map to become root of, or empty. MARKS is the namespace of the attributes in which overlays mark
directories. The program goes from descriptor to descriptor and opens nothing through a link, so no race can
lead it out of a tree, and no path is too long. On failure its exit code is the errno.
"""

import errno
import os
import resource
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice

from sandkeeper_guest.launcher import user_namespace
from sandkeeper_guest.protocol import limits
from sandkeeper_guest.runtime import libc
from sandkeeper_guest.storage import STATE_DIRECTORY

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# An entry was removed, or replaced by one of another kind, since it was listed.
_CHANGED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
# Every entry costs at least this, which bounds the inodes that a sandbox can take.
_ENTRY_BYTES = 4096
# Where AppArmor denies bubblewrap's children their capabilities, only the owner's own rights pass a mode.
_REMOVE = 'rm -rf -- "$1" 2>/dev/null || { chmod -R u+rwX -- "$1"; rm -rf -- "$1"; }'
_MAX_MESSAGE_BYTES = 1 << 16
# A finished copy leaves a descriptor open for each layer, and a few more.
_MAX_LEFT_OPEN = 128
# `trim` ends within milliseconds, and holds few descriptors.
_SMALL_ENTRIES, _SMALL_BYTES, _SMALL_DEPTH = 400, 32 << 20, 16
_LISTABLE = stat.S_IRUSR | stat.S_IXUSR


def _open(name: str, flags: int, directory: int) -> int | None:
    try:
        return os.open(name, flags, dir_fd=directory)
    except OSError as error:
        if error.errno not in _CHANGED:
            raise
        return None


def walk(top: str) -> Iterator[os.stat_result]:
    stack: list[tuple[int, list[str], ExitStack]] = []

    def enter(directory: int, leaving: ExitStack) -> None:
        leaving.callback(os.close, directory)
        stack.append((directory, [], leaving.pop_all()))
        with suppress(FileNotFoundError):
            stack[-1][1].extend(set(os.listdir(directory)))

    try:
        enter(os.open(top, _DIRECTORY), ExitStack())
        while stack:
            directory, names, _ = stack[-1]
            if not names:
                stack.pop()[2].close()
            elif info := _status(name := names.pop(), directory):
                yield info
                if stat.S_ISDIR(info.st_mode):
                    with ExitStack() as leaving:
                        if info.st_mode & _LISTABLE != _LISTABLE:
                            _lend_rights(name, directory, leaving)
                        if (child := _open(name, _DIRECTORY, directory)) is not None:
                            enter(child, leaving)
    finally:
        for _, _, leaving in stack:
            leaving.close()


def _lend_rights(name: str, directory: int, until: ExitStack) -> None:
    """Without capabilities, a directory that its owner may not list could hide any amount."""
    if (handle := _open(name, os.O_PATH | _DIRECTORY, directory)) is None:
        return
    until.callback(os.close, handle)
    path, mode = f"/proc/self/fd/{handle}", stat.S_IMODE(os.fstat(handle).st_mode)

    def take_back() -> None:
        if stat.S_IMODE(os.fstat(handle).st_mode) == mode | _LISTABLE:
            os.chmod(path, mode)

    if not os.access(path, os.R_OK | os.X_OK, effective_ids=True):
        os.chmod(path, mode | _LISTABLE)
        until.callback(take_back)


def measure(top: str) -> int:
    total, linked = 0, set()
    try:
        for info in walk(top):
            total += max(_ENTRY_BYTES, info.st_blocks * 512) if info.st_ino not in linked else 0
            if info.st_nlink > 1:
                linked.add(info.st_ino)
    except FileNotFoundError:
        return 0
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        return -1
    return max(0, total - min(_record_bytes(top), limits.UNCOUNTED_RECORD_BYTES))


def _record_bytes(sandbox: str) -> int:
    """The size of the guest's own records among a sandbox's files."""
    with ExitStack() as opened:
        directory = None
        for name in (sandbox, *f"files{STATE_DIRECTORY}".split("/")):
            try:
                directory = os.open(name, _DIRECTORY, dir_fd=directory)
            except OSError:
                return 0
            opened.callback(os.close, directory)
        assert directory is not None
        return sum(info.st_blocks * 512 for name in limits.RECORD_FILES if (info := _status(name, directory)))


def held(pid: str) -> int:
    """`pid` is a guest. A child counts, from inside the sandbox's user namespace, where it may look."""
    counted, answer = os.pipe()
    if not (child := os.fork()):
        try:
            with suppress(OSError):
                disk = os.statvfs(f"/proc/{pid}/root").f_blocks
                namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
                os.chdir(f"/proc/{pid}/root/proc")
                if os.geteuid() != 0:
                    libc.call("setns", namespace, 0)
                os.write(answer, b"%d" % _held_on(disk))
        finally:
            os._exit(0)
    os.close(answer)
    os.waitpid(child, 0)
    with open(counted, "rb") as file:
        return int(file.read() or 0)


def _held_on(disk_blocks: int) -> int:
    """Overlays give one disk several device numbers, so it is known by its size.

    The deleted files of process 1, the guest, are its spools.
    """
    sizes, spools = {}, set()
    for process in filter(str.isdigit, os.listdir()):
        with suppress(OSError):
            for name in os.listdir(f"{process}/fd"):
                with suppress(OSError):
                    info = os.stat(path := f"{process}/fd/{name}")
                    is_deleted = stat.S_ISREG(info.st_mode) and not info.st_nlink
                    if is_deleted and os.statvfs(path).f_blocks == disk_blocks:
                        sizes[info.st_dev, info.st_ino] = info.st_blocks * 512
                        if process == "1":
                            spools.add((info.st_dev, info.st_ino))
    return sum(sizes.values()) - min(sum(sizes[spool] for spool in spools), limits.UNCOUNTED_SPOOL_BYTES)


def trim(top: str) -> bool:
    """Remove a small tree that nothing is changing. Of any other, or one that resists, only a part goes."""
    entries, size = 0, 0

    def remove_directory(name: str, parent: int | None, depth: int) -> None:
        nonlocal entries, size
        try:
            return os.rmdir(name, dir_fd=parent)  # Most are empty, and some of those cannot be opened.
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or depth > _SMALL_DEPTH:
                raise
        directory = os.open(name, _DIRECTORY, dir_fd=parent)
        try:
            if os.geteuid():
                os.chmod(directory, stat.S_IRWXU)
            with os.scandir(directory) as listing:
                found = list(islice(listing, _SMALL_ENTRIES + 1))
            entries += len(found)
            for entry in found:
                if entry.is_file(follow_symlinks=False):
                    size += entry.stat(follow_symlinks=False).st_blocks * 512
                if entries > _SMALL_ENTRIES or size > _SMALL_BYTES:
                    raise OSError(errno.E2BIG, "the tree is not small")
                if entry.is_dir(follow_symlinks=False):
                    remove_directory(entry.name, directory, depth + 1)
                else:
                    os.unlink(entry.name, dir_fd=directory)
        finally:
            os.close(directory)
        return os.rmdir(name, dir_fd=parent)

    try:
        remove_directory(top, None, 0)
    except OSError:
        return not os.path.lexists(top)
    return True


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


class _Layers:
    """Looks names up as the kernel's overlay does, from the marks that it left in the layers."""

    def __init__(self, marks: str, layers: tuple[str, ...], has_more_beneath: bool) -> None:
        self._opaque, self._redirect = f"{marks}.overlay.opaque", f"{marks}.overlay.redirect"
        self._follows_redirects = marks == "trusted"
        tops = [(number, os.open(layer, _DIRECTORY)) for number, layer in enumerate(layers)]
        self.root = _Merged(tops, "" if has_more_beneath else None)

    def directory(self, parent: _Merged, name: str) -> _Merged:
        parts: list[tuple[int, int]] = []
        for number, holder in parent.parts:
            if (directory := _open(name, _DIRECTORY, holder)) is None:
                if _status(name, holder):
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


def _status(name: str, directory: int) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        return None


def _attribute(directory: int, name: str) -> str:
    try:
        return os.fsdecode(os.getxattr(directory, name))
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
        return ""


def copy(layers: _Layers, target: str) -> int:
    """Keeps owners, modes, times, attributes, holes and hard links. `target` must not exist."""
    server, size = os.stat(os.path.dirname(target)), _ENTRY_BYTES
    for path in (target, f"{target}.links"):
        os.mkdir(path, 0o755)
        os.chown(path, server.st_uid, server.st_gid)
    links = os.open(f"{target}.links", _DIRECTORY)
    stack = [(layers.root, layers.root.names(), os.open(target, _DIRECTORY))]
    while len(stack) > 1 or stack[0][1]:
        source, names, into = stack[-1]
        if not names:
            _, topmost = source.parts[0]
            _copy_metadata(topmost, into, os.fstat(topmost))
            source.close()
            os.close(stack.pop()[2])
            continue
        name = names.pop()
        holder, info = next(((d, info) for _, d in source.parts if (info := _status(name, d))), (0, None))
        if info is None or (stat.S_ISCHR(info.st_mode) and source.beneath is None):
            continue  # It has gone meanwhile, or it marks a deletion and there is nothing left to hide.
        size += max(_ENTRY_BYTES, info.st_blocks * 512 // max(1, info.st_nlink))
        if stat.S_ISREG(info.st_mode):
            _copy_file(name, holder, into, links)
        elif not stat.S_ISDIR(info.st_mode):
            _copy_special(name, holder, into, info)
        elif (directory := layers.directory(source, name)).parts:
            os.mkdir(name, dir_fd=into)
            stack.append((directory, directory.names(), os.open(name, _DIRECTORY, dir_fd=into)))
            layers.mark(stack[-1][2], directory, source, name)
    for name in os.listdir(links):
        os.unlink(name, dir_fd=links)
    return size


def _copy_file(name: str, directory: int, into: int, links: int) -> None:
    source = _open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, directory)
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


def _perform_and_report(verb: str, *arguments: str) -> None:
    if verb == "trim":
        answer = int(trim(*arguments))
    else:
        marks, target, *layers = arguments
        answer = copy(_Layers(marks, tuple(layers), verb == "merge"), target)
    os.write(1, b"%d\n" % answer)


def main(id_map: str, verb: str, *arguments: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.umask(0)
    try:
        if id_map:
            user_namespace.become_root(id_map)
        if verb in ("merge", "flatten", "trim"):
            _perform_and_report(verb, *arguments)
        elif verb == "serve":
            while message := os.read(0, _MAX_MESSAGE_BYTES):
                _perform_and_report(*os.fsdecode(message).split("\0"))
                os.closerange(3, _MAX_LEFT_OPEN)
        elif verb == "remove":
            os.execv("/bin/sh", ["sh", "-c", _REMOVE, "sh", *arguments])
        else:
            print(*map(measure if verb == "measure" else held, arguments))
    except OSError as error:
        sys.exit(error.errno or errno.EPERM)


if __name__ == "__main__":
    main(*sys.argv[1:])
