"""Giving up capabilities."""

from __future__ import annotations

import errno
import os
import sys

from sandkeeper_guest.runtime import libc

_CAP_SYS_ADMIN = 21
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_THIS_PROCESS = (0x20080522).to_bytes(4, sys.byteorder) + bytes(4)


def keep_only(capabilities: list[int]) -> None:
    """For good: no program that this process or its descendants run gains another, or changes its user."""
    for number in range(64):
        try:
            if number not in capabilities:
                libc.prctl(_PR_CAPBSET_DROP, number)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            break  # The kernel knows no more.
    _set(capabilities)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1)


def reach_files_as(number: int) -> None:
    """Be able to mount, but open only what this uid and gid may."""
    os.setgroups([])
    libc.call("setfsgid", number)
    libc.call("setfsuid", number)
    _set([_CAP_SYS_ADMIN])


def _set(capabilities: list[int]) -> None:
    """All that Sandkeeper uses lie in the first of the kernel's two words."""
    mask = sum(1 << number for number in capabilities).to_bytes(4, sys.byteorder)
    effective, permitted, inheritable = mask, mask, bytes(4)
    libc.call("capset", _THIS_PROCESS, effective + permitted + inheritable + bytes(12))
