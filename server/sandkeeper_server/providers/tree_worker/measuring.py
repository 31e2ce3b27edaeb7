"""How much of the disk a sandbox's files take, deleted ones that it holds open included."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from sandkeeper_guest.protocol import limits
from sandkeeper_guest.runtime import libc
from sandkeeper_guest.storage import STATE_DIRECTORY
from sandkeeper_server.providers.tree_worker.entries import DIRECTORY, ENTRY_BYTES, open_entry, status

_LISTABLE = stat.S_IRUSR | stat.S_IXUSR


def walk(top: str) -> Iterator[os.stat_result]:
    stack: list[tuple[int, list[str], ExitStack]] = []

    def enter(directory: int, leaving: ExitStack) -> None:
        leaving.callback(os.close, directory)
        stack.append((directory, [], leaving.pop_all()))
        with suppress(FileNotFoundError):
            stack[-1][1].extend(set(os.listdir(directory)))

    try:
        enter(os.open(top, DIRECTORY), ExitStack())
        while stack:
            directory, names, _ = stack[-1]
            if not names:
                stack.pop()[2].close()
            elif info := status(name := names.pop(), directory):
                yield info
                if stat.S_ISDIR(info.st_mode):
                    with ExitStack() as leaving:
                        if info.st_mode & _LISTABLE != _LISTABLE:
                            _lend_rights(name, directory, leaving)
                        if (child := open_entry(name, DIRECTORY, directory)) is not None:
                            enter(child, leaving)
    finally:
        for _, _, leaving in stack:
            leaving.close()


def _lend_rights(name: str, directory: int, until: ExitStack) -> None:
    """Without capabilities, a directory that its owner may not list could hide any amount."""
    if (handle := open_entry(name, os.O_PATH | DIRECTORY, directory)) is None:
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
            total += max(ENTRY_BYTES, info.st_blocks * 512) if info.st_ino not in linked else 0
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
                directory = os.open(name, DIRECTORY, dir_fd=directory)
            except OSError:
                return 0
            opened.callback(os.close, directory)
        assert directory is not None
        return sum(info.st_blocks * 512 for name in limits.RECORD_FILES if (info := status(name, directory)))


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
