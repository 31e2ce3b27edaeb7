"""Lets an instance end before its mounts do.

Unmounting an overlay writes out all that anyone has written to its file system, which on a busy disk takes
seconds. The last holder of the mount namespace pays for that, so a thread here is made the last.
"""

import asyncio
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from sandkeeper_server.providers.local.processes import Process

# Past this, an instance's own end pays, which slows its callers down to the disk's pace.
_MAX_WAITING = 64


class Unmounts:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(2, "local-unmounts")
        self._waiting: dict[str, Future[None]] = {}

    @contextmanager
    def put_off(self, uid: str, guest: Process | None) -> Iterator[None]:
        """The guest's mounts outlast the block, in which it is to be ended."""
        self._waiting = {name: closing for name, closing in self._waiting.items() if not closing.done()}
        namespace = None
        if guest and len(self._waiting) < _MAX_WAITING:
            with suppress(OSError):
                namespace = os.open(f"/proc/{guest.pid}/ns/mnt", os.O_RDONLY)
        try:
            yield
        finally:
            if namespace is not None:
                self._waiting[uid] = self._pool.submit(os.close, namespace)

    async def done(self, uid: str) -> None:
        """A sandbox's files must not be in two overlays at once."""
        if (closing := self._waiting.get(uid)) and not closing.done():
            await asyncio.shield(asyncio.wrap_future(closing))

    def close(self) -> None:
        self._pool.shutdown(wait=False)
