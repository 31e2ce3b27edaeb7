"""Mounts, made only in mount namespaces of the launcher's own, so that not even a crash can leak one."""

from __future__ import annotations

import os
import sys

from sandkeeper_guest.runtime import libc

NOSUID, NODEV, NOEXEC, BIND = 0x2, 0x4, 0x8, 0x1000
_REMOUNT, _MOVE, _RECURSIVE, _PRIVATE, _SLAVE = 0x20, 0x2000, 0x4000, 0x40000, 0x80000
_ATTRIBUTE_READ_ONLY, _ATTRIBUTE_ID_MAP = 0x1, 0x100000
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_FROM_DESCRIPTOR, _DETACH = 0x1, 0x4, 0x2
# These numbers are the same on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}


def mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    try:
        libc.call("mount", *map(os.fsencode, (source, target, kind)), flags, os.fsencode(options))
    except OSError as error:
        raise OSError(error.errno, f"cannot mount {source} on {target}: {error.strerror}") from None


def enter_namespace() -> None:
    """The host's later mounts and unmounts still arrive in it, and none of its own get out."""
    libc.call("unshare", libc.CLONE_NEWNS)
    mount("none", "/", "", _RECURSIVE | _SLAVE)


def tmpfs(target: str, options: str) -> None:
    mount("tmpfs", target, "tmpfs", NOSUID | NODEV, options)


def resize_tmpfs(target: str, size: int) -> None:
    mount("tmpfs", target, "", _REMOUNT | NOSUID | NODEV, f"size={size}")


def bind(source: str, target: str) -> None:
    """Makes `target` if it is missing."""
    if not os.path.lexists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        (os.mkdir if os.path.isdir(source) else os.mknod)(target)
    mount(source, target, "", BIND | _RECURSIVE)


def bind_read_only(source: str, target: str) -> None:
    bind(source, target)
    _set_attributes(_AT_FDCWD, target, _AT_RECURSIVE, _ATTRIBUTE_READ_ONLY | NOSUID | NODEV)


def make_read_only(target: str) -> None:
    _set_attributes(_AT_FDCWD, target, 0, _ATTRIBUTE_READ_ONLY)


def ignore_set_id_and_devices(target: str) -> None:
    _set_attributes(_AT_FDCWD, target, 0, NOSUID | NODEV)


def bind_with_ids_mapped(source: str, target: str, user_namespace: int) -> None:
    """Read-only. A file of the host's user N appears as one of that namespace's user N."""
    tree = libc.call("syscall", _OPEN_TREE, _AT_FDCWD, os.fsencode(source), _OPEN_TREE_CLONE)
    try:
        _set_attributes(tree, "", _AT_EMPTY_PATH, _ATTRIBUTE_READ_ONLY | _ATTRIBUTE_ID_MAP, user_namespace)
        attach(tree, target)
    finally:
        os.close(tree)


def detached_copy(directory: int, *, read_only: bool) -> int:
    """A mount of it that is nowhere yet. What is mounted beneath it, now or later, is not in it."""
    tree = libc.call("syscall", _OPEN_TREE, directory, b"", _OPEN_TREE_CLONE | _AT_EMPTY_PATH | os.O_CLOEXEC)
    attributes = NOSUID | NODEV | (_ATTRIBUTE_READ_ONLY if read_only else 0)
    _set_attributes(tree, "", _AT_EMPTY_PATH, attributes, propagation=_PRIVATE)
    return tree


def map_ids(tree: int, user_namespace: int) -> None:
    """As `bind_with_ids_mapped`, for a detached mount."""
    _set_attributes(tree, "", _AT_EMPTY_PATH, _ATTRIBUTE_ID_MAP, user_namespace)


def attach(tree: int, target: str) -> None:
    libc.call("syscall", _MOVE_MOUNT, tree, b"", _AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_FROM_DESCRIPTOR)


def overlay(target: str, lower: list[str], options: str, upper: str = "", work: str = "") -> None:
    """`lower` is topmost first. Layers are named by descriptor, so that any number of any paths fit."""
    start, point = os.open(".", os.O_PATH), os.open(target, os.O_PATH)
    handles = [os.open(path, os.O_PATH) for path in (*lower, upper, work) if path]
    # An index would tie the files to their inode numbers, which a backup does not keep. Metacopy would leave
    # files in the upper layer without their data.
    options += f",index=off,metacopy=off,lowerdir={':'.join(map(str, handles[: len(lower)]))}"
    if upper:
        options += f",upperdir={handles[-2]},workdir={handles[-1]}"
    os.chdir("/proc/self/fd")
    try:
        mount("overlay", str(point), "overlay", NOSUID | NODEV, options)
    except OSError as error:
        raise OSError(error.errno, f"cannot mount an overlay: {os.strerror(error.errno or 0)}") from None
    finally:
        os.fchdir(start)
        for handle in (start, point, *handles):
            os.close(handle)


def move(source: str, target: str) -> None:
    mount(source, target, "", _MOVE)


def change_root(root: str) -> None:
    """Nothing of the old root stays in the namespace."""
    os.chdir(root)
    libc.call("syscall", _PIVOT_ROOT[os.uname().machine], b".", b".")
    libc.call("umount2", b".", _DETACH)
    os.chdir("/")


def _set_attributes(
    directory: int, path: str, flags: int, attributes: int, user_namespace: int = 0, propagation: int = 0
) -> None:
    fields = attributes, 0, propagation, user_namespace
    change = b"".join(field.to_bytes(8, sys.byteorder) for field in fields)
    libc.call("syscall", _MOUNT_SETATTR, directory, os.fsencode(path), flags, change, len(change))
