"""A command's standard input: the bytes that came with the request, then those of WriteStdin."""

from __future__ import annotations

import os

from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.activity import Hold

_END_OF_FILE_KEY = b"\x04"


class Stdin:
    """It buffers nothing: a writer waits until the command has taken its bytes."""

    def __init__(self, initial: bytes, keep_open: bool, taken: int = 0, memory: Hold | None = None) -> None:
        """`memory` is released once `initial` has been written or dropped."""
        self._memory = memory
        self.taken = taken
        self.wanted = bool(initial) or keep_open
        self._initial = memoryview(initial)
        self._accepting = keep_open
        self._fd: int | None = None
        self._is_terminal = False
        self._within_line = initial[-1:] not in b"\r\n"
        self._writers: list[object] = []
        self._changed = loop.Signal()

    @property
    def has_writer(self) -> bool:
        return bool(self._writers)

    def connect(self, fd: int, is_terminal: bool = False) -> None:
        """Takes over `fd`, which is non-blocking."""
        self._fd, self._is_terminal = fd, is_terminal
        self._advance()

    def end(self) -> None:
        self._accepting = False
        self._drop_initial()
        if self._fd is not None:
            loop.close(self._fd)
            self._fd = None
        self._changed.notify()

    async def write(self, data: bytes, offset: int | None, close: bool) -> None:
        """Writers take turns. One that is cancelled leaves `taken` exact, so it can be repeated."""
        turn = object()
        self._writers.append(turn)
        try:
            while self._writers[0] is not turn:
                await self._changed.wait()
            if offset is not None and offset > self.taken:
                self._require_open()
                message = f"offset: the command has taken only {self.taken} bytes; go on from there"
                raise GuestError("OFFSET_OUT_OF_RANGE", message, offset=self.taken)
            await self._write(memoryview(data)[0 if offset is None else self.taken - offset :])
            if close and self._accepting:
                self._close()
        finally:
            self._writers.remove(turn)
            self._changed.notify()

    async def _write(self, rest: memoryview) -> None:
        while rest:
            self._require_open()
            written = 0 if self._initial else self._put(rest)
            if written:
                self._within_line = rest[written - 1] not in b"\r\n"
                self.taken += written
                rest = rest[written:]
            elif self._accepting:
                await self._changed.wait()

    def _require_open(self) -> None:
        if not self._accepting:
            message = "the command's stdin has ended, or was never open; start it with open_stdin"
            raise GuestError("STDIN_CLOSED", message, offset=self.taken)

    def _close(self) -> None:
        self._accepting = False
        if self._is_terminal:
            # In the middle of a line, the first Ctrl-D only flushes the line, and a second ends the input.
            self._initial = memoryview(bytes(self._initial) + _END_OF_FILE_KEY * (1 + self._within_line))
        self._advance()

    def _advance(self) -> None:
        if self._fd is None:
            return
        loop.on_writable(self._fd, None)
        if self._initial:
            written = self._put(self._initial)
            self._initial = self._initial[written:]
            if not self._initial:
                self._drop_initial()
        if not (self._initial or self._accepting):
            self.end()
        self._changed.notify()

    def _drop_initial(self) -> None:
        self._initial = memoryview(b"")  # An empty slice would keep the whole buffer.
        if self._memory is not None:
            self._memory.release()

    def _put(self, data: memoryview) -> int:
        if self._fd is None:
            return 0
        try:
            written = os.write(self._fd, data)
        except BlockingIOError:
            written = 0
        except OSError:
            self.end()
            return 0
        if written < len(data):
            loop.on_writable(self._fd, self._advance)
        return written
