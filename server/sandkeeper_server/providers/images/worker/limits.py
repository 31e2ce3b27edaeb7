"""How much a layer may write."""

import errno
import os

_BLOCK_BYTES = 4096
_DISK_CHECK_BYTES = 16 << 20
TOO_LARGE = "it unpacks to more than local_image_max_size"


class Refused(Exception):
    """The layer is malformed or past a limit."""


class Allowance:
    def __init__(self, max_bytes: int, max_entries: int, reserve: int) -> None:
        self._max_bytes = max_bytes
        self._max_entries = max_entries
        self._reserve = reserve
        self._next_disk_check = 0
        self.bytes = self.entries = 0

    def take(self, size: int = 0) -> None:
        """Count an entry before it is written, as a whole number of blocks and at least one."""
        self.entries += 1
        self.bytes += max(1, -(-size // _BLOCK_BYTES)) * _BLOCK_BYTES
        if self.entries > self._max_entries:
            raise Refused("it has more entries than local_image_max_entries")
        if self.bytes > self._max_bytes:
            raise Refused(TOO_LARGE)
        if self.bytes >= self._next_disk_check:
            self._next_disk_check = self.bytes + _DISK_CHECK_BYTES
            disk = os.statvfs("/")
            if disk.f_bavail * disk.f_frsize - size < self._reserve:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
