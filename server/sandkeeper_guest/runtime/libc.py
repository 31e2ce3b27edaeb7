"""The few system calls that `os` lacks, through `_ctypes`: `ctypes` itself takes 5 ms to import."""

from __future__ import annotations

import _ctypes
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2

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
