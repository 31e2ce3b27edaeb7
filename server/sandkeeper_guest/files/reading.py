"""Opening and reading regular files, and nothing else that a path may name."""

import os
import stat

from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_guest.frames import CHUNK_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


def require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise FileFailure("IS_DIRECTORY", "it is a directory")
    if not stat.S_ISREG(status.st_mode):
        kind = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}.get(
            stat.S_IFMT(status.st_mode), "a device"
        )
        raise FileFailure("NOT_REGULAR_FILE", f"it is {kind}; use a command to read or write it")


def location(descriptor: int) -> str:
    """Where an open file really is, whichever links led to it."""
    return os.readlink(f"/proc/self/fd/{descriptor}")


def open_regular(path: str, flags: int, directory: int | None = None) -> int:
    # Merely opening a FIFO or a device has effects, so look first; and again, as the path can change.
    require_regular(os.stat(path, dir_fd=directory))
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=directory)
    try:
        status = os.fstat(descriptor)
        require_regular(status)
        if not status.st_size:
            _refuse_process_secrets(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _refuse_process_secrets(descriptor: int) -> None:
    try:
        path = location(descriptor)
    except OSError:
        return  # Its path is too long to read, so it is not in /proc.
    # The kernel lets a process into its own /proc entry, and a worker's memory is a copy of the guest's.
    if path.startswith((f"/proc/{os.getpid()}/", f"/proc/{os.getppid()}/")):
        raise FileFailure("FILE_PERMISSION_DENIED", "it belongs to Sandkeeper's own process")
    # A read-only key may read files, but not `secret_env`.
    if path.startswith("/proc/") and path.endswith(("/environ", "/mem")):
        raise FileFailure("FILE_PERMISSION_DENIED", "it can hold a process's secrets; use a command")


def chunks(descriptor: int, length: int | None) -> "Iterator[bytes]":
    """From the current position, up to `length` bytes or the end of the file."""
    while chunk := os.read(descriptor, CHUNK_BYTES if length is None else min(length, CHUNK_BYTES)):
        yield chunk
        if length is not None:
            length -= len(chunk)


def read_file(path: str, offset: int, length: int | None) -> "Iterator[bytes]":
    descriptor = open_regular(path, os.O_RDONLY)
    try:
        # Stop at the current size, so that reading a growing log ends. Files in /proc claim to have none.
        if size := os.fstat(descriptor).st_size:
            if offset >= size:
                return
            length = min(size - offset, size if length is None else length)
        if offset:
            os.lseek(descriptor, offset, os.SEEK_SET)
        yield from chunks(descriptor, length)
    except BlockingIOError:
        raise FileFailure("NOT_REGULAR_FILE", "reading it waits for more; use a command") from None
    finally:
        os.close(descriptor)
