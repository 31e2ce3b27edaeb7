"""Signals as something to read, so that one `select` waits for them and for descriptors."""

from __future__ import annotations

import _signal as signal
import os
import sys

from sandkeeper_guest.runtime import libc

_RECORD_BYTES = 128
_MASK_BYTES = 128
_MOST_AT_ONCE = 64


class SignalQueue:
    def __init__(self, numbers: list[int]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        mask = sum(1 << number - 1 for number in numbers).to_bytes(8, sys.byteorder).ljust(_MASK_BYTES, b"\0")
        self.fd = libc.call("signalfd", -1, mask, os.O_NONBLOCK | os.O_CLOEXEC)

    def take(self) -> list[tuple[int, int]]:
        """The number and the sender's pid of each signal that has arrived."""
        arrived: list[tuple[int, int]] = []
        try:
            # One at a time, because gVisor's records are shorter than Linux's.
            while len(arrived) < _MOST_AT_ONCE:
                number, _, _, sender = memoryview(os.read(self.fd, _RECORD_BYTES)[:16]).cast("I")
                arrived.append((number, sender))
        except BlockingIOError:
            pass
        return arrived
