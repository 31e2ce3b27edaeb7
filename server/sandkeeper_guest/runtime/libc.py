"""The system calls that `os` lacks, always or in a Python that was built for old systems, such as conda's.

The server uses this module too. It goes through `_ctypes`, because `ctypes` itself takes 5 ms to import.
"""

from __future__ import annotations

import _ctypes
import fcntl
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CLONE_NEWNS = 0x20000
CLONE_NEWPID = 0x20000000
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2
_MFD_CLOEXEC = 1
_M_ARENA_MAX = -8
_FIONREAD = 0x541B
# These numbers are the same on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434

_ffi: Any = _ctypes
_Int = type(_ffi._SimpleCData)("Int", (_ffi._SimpleCData,), {"_type_": "i"})
_Function = type(_ffi.CFuncPtr)(
    "Function",
    (_ffi.CFuncPtr,),
    {"_flags_": _ffi.FUNCFLAG_CDECL | _ffi.FUNCFLAG_USE_ERRNO, "_restype_": _Int},
)
_process = _ffi.dlopen(None)


def call(name: str, *arguments: int | bytes | None) -> int:
    """Call a function of the C library that returns -1 and sets errno when it fails."""
    result: int = _Function(_ffi.dlsym(_process, name))(*arguments)
    if result == -1:
        number = _ffi.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def prctl(option: int, value: int | bytes) -> None:
    call("prctl", option, value, None, None, None)


def add_seccomp_filter(code: bytes) -> None:
    """`code` is BPF instructions of eight bytes each."""
    instructions = (_Int * (len(code) // 4)).from_buffer_copy(code)
    program = (len(code) // 8 | _ffi.addressof(instructions) << 64).to_bytes(16, sys.byteorder)
    call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, None, None)


def write_setting(path: str | os.PathLike[str], value: object) -> None:
    """Write to one of the kernel's files, which takes a value in one write and may refuse it."""
    file = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(file, str(value).encode())
    finally:
        os.close(file)


def unread_bytes(descriptor: int) -> int:
    """How much waits in a pipe or a socket."""
    return int.from_bytes(fcntl.ioctl(descriptor, _FIONREAD, bytes(4)), sys.byteorder)


def share_one_heap() -> None:
    """Call it before any thread starts. glibc would give each a heap whose end `trim_heap` cannot free."""
    try:
        call("mallopt", _M_ARENA_MAX, 1)
    except OSError:
        pass


def trim_heap() -> None:
    """Give freed memory back to the kernel. Only glibc has the call, and only glibc needs it."""
    try:
        call("malloc_trim", None)
    except OSError:
        pass


def pidfd_open(pid: int) -> int:
    return call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(handle: int, number: int) -> None:
    call("syscall", _PIDFD_SEND_SIGNAL, handle, number, None, 0)


def memfd_create(name: str) -> int:
    return call("memfd_create", name.encode(), _MFD_CLOEXEC)
