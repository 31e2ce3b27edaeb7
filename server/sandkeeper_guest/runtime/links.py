"""The guest's end of its links to servers. Each stream that a server opens is a `Call`, run as a task."""

from __future__ import annotations

import _socket
import os
from _collections import deque
from time import monotonic

from sandkeeper_guest import frames
from sandkeeper_guest.errors import GuestError, shortage
from sandkeeper_guest.protocol import FEATURES
from sandkeeper_guest.runtime import libc, loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any

    from sandkeeper_guest.activity import Hold
    from sandkeeper_guest.protocol.op import Struct

    Handler = Callable[["Call"], Awaitable[Struct | tuple[Struct | None, bytes] | None]]

MAX_LINKS = 64
# Senders wait while more than this is unsent, so that the answer to a heartbeat is never held up for long.
_MAX_BACKLOG = 512 << 10
# Allocating the large buffer costs three system calls and a page fault, so it is used only after a full read.
_SMALL_READ, _BULK_READ = 16 << 10, frames.CHUNK_BYTES + 4096
_FRAMES_PER_WRITE = 256
_ACCEPT_PAUSE = 0.1
_TRIM_DELAY = 1.0


class _Trimmer:
    """Keeps freed memory during a large transfer, and returns it to the kernel afterwards.

    glibc gives back the top of its heap once that is twice the largest block that was ever freed. With
    several copies of a chunk that happens at every chunk, and each then begins with 64 page faults.
    """

    def __init__(self) -> None:
        self._moved = 0

    def note(self, size: int) -> None:
        if self._moved < frames.CHUNK_BYTES <= self._moved + size:
            bytes(frames.WINDOW)  # A larger block, freed untouched.
            loop.call_later(_TRIM_DELAY, self._trim)
        self._moved += size

    def _trim(self) -> None:
        self._moved = 0
        libc.trim_heap()


_trimmer = _Trimmer()


class Call:
    """A request, from its OPEN frame to the END frame that carries what its handler returned.

    The op is cancelled when the caller leaves or its budget runs out, and when the link closes. Only in
    the last case is `detached` true: the caller may come back, so its work should go on.
    """

    def __init__(self, link: Link, frame: frames.Frame) -> None:
        header = frame.header()
        self.op: str = header["op"]
        self.args: dict[str, Any] = header.get("args") or {}
        self.body = frame.body
        self.header_bytes = len(frame.encoded_header)
        self.memory: Hold | None = None
        """What the request takes of the guest's allowance."""
        self.trace_id: str = header.get("trace", "")
        self.detached = False
        self.link = link
        self._stream = frame.stream
        self._flow = frames.Flow()
        self._inbox: deque[frames.Frame] = deque()
        self._changed = loop.Signal()
        self._abandoned = False
        self._task = loop.spawn(self._run())
        budget, expires = header.get("budget"), header.get("expires")
        if budget is not None and expires is not None:
            budget = min(budget, expires - monotonic())
        # Timers fire before new tasks begin, so a request that arrives too late never starts.
        self._timer = None if budget is None else loop.call_later(budget, self._expire)

    async def send(self, header: Struct | None = None, body: bytes = b"") -> None:
        """Waits for credit, so a slow reader slows the sender. A cancelled send has sent nothing."""
        await self.writable()
        if not self._abandoned:
            frame = frames.encode(frames.MESSAGE, self._stream, header, body)
            self._flow.sent(frame)
            self.link.write(frame, more_may_follow=True)

    def narrow_receive_window(self, window: int) -> None:
        self._flow.receive_window = window

    async def writable(self) -> None:
        """Once this returns, the next `send` does not wait."""
        while not self._abandoned:
            if not self._flow.may_send:
                await self._changed.wait()
            elif self.link.backlog > _MAX_BACKLOG:
                await self.link.flushed.wait()
            else:
                return

    async def receive(self) -> tuple[dict[str, Any], bytes] | None:
        """The server's next header and body, or None once it has finished sending."""
        while not self._inbox:
            await self._changed.wait()
        if self._inbox[0].kind == frames.END:
            return None
        frame = self._inbox.popleft()
        if credit := self._flow.taken(frame):
            self.link.write(credit)
        return frame.header(), frame.body

    def deliver(self, frame: frames.Frame) -> None:
        if frame.kind == frames.CANCEL:
            self.abandon(detached=False)
        elif frame.kind == frames.CREDIT:
            self._flow.credited(frame)
        elif frame.kind == frames.MESSAGE:
            self._flow.received(frame)
            self._inbox.append(frame)
        elif frame.kind == frames.END:
            self._inbox.append(frame)
        self._changed.notify()

    def abandon(self, *, detached: bool) -> None:
        self.detached = detached
        self._close()
        self._task.cancel()

    def end(self, error: GuestError) -> None:
        """Answer with the error now, and cancel the op."""
        self._refuse(error)
        self._task.cancel()

    async def _run(self) -> None:
        try:
            result = await self.link.handler(self)
            header, body = result if isinstance(result, tuple) else (result, b"")
            self._answer(frames.encode(frames.END, self._stream, header, body))
        except GuestError as error:
            self._refuse(error)
        except Exception as error:
            loop.report(error)
            self._refuse(shortage(error) or GuestError("INTERNAL", f"{self.op}: {type(error).__name__}"))
        except loop.Cancelled:
            # Unless the call was abandoned, the op awaited a task that somebody cancelled.
            self._refuse(GuestError("INTERRUPTED", "the sandbox ended the work that the call waited for"))
        finally:
            # The call may be part of a cycle, and the collector may not run for a long time.
            self.body, self.args = b"", {}
            self._inbox.clear()

    def _expire(self) -> None:
        self.end(GuestError("DEADLINE_EXCEEDED", "the call's budget ran out"))

    def _refuse(self, error: GuestError) -> None:
        header = {"reason": error.reason, "message": error.message, "metadata": error.metadata}
        self._answer(frames.encode(frames.ERROR, self._stream, header))

    def _answer(self, frame: bytes) -> None:
        if len(frame) > frames.MAX_FRAME_FROM_GUEST:
            self._refuse(GuestError("LIMIT_EXCEEDED", "the answer is too large; ask for less at a time"))
        elif not self._abandoned:
            self._close()
            self.link.write(frame)

    def _close(self) -> None:
        self._abandoned = True
        self.link.calls.pop(self._stream, None)
        if self._timer is not None:
            self._timer.cancel()
        self._changed.notify()


class Link:
    def __init__(self, fd: int, handler: Handler, on_close: Callable[[Link], None]) -> None:
        self.handler = handler
        self.calls: dict[int, Call] = {}
        self.backlog = 0
        self.flushed = loop.Signal()
        self._fd = fd
        self._on_close = on_close
        self._decoder = frames.Decoder(frames.MAX_FRAME_TO_GUEST)
        self._unsent: list[memoryview] = []
        self._is_full = False
        self._closed = False
        self._read_size = _SMALL_READ
        loop.on_readable(fd, self._read)
        self.write(frames.encode(frames.HELLO, 0, {"protocol": frames.PROTOCOL, "features": FEATURES}))

    def write(self, frame: bytes, *, more_may_follow: bool = False) -> None:
        """If more may follow, a small frame waits until its task does, so the server wakes once for all."""
        if self._closed:
            return
        self._unsent.append(memoryview(frame))
        self.backlog += len(frame)
        if self._is_full:
            return
        if not more_may_follow or self.backlog >= _SMALL_READ:
            self._flush()
        elif len(self._unsent) == 1:
            loop.call_soon(self._flush)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        loop.close(self._fd)
        self._unsent.clear()
        for call in list(self.calls.values()):
            call.abandon(detached=True)
        self.flushed.notify()
        self._on_close(self)

    def _flush(self) -> None:
        if not self._unsent:
            return
        try:
            while self._unsent:
                written = os.writev(self._fd, self._unsent[:_FRAMES_PER_WRITE])
                self.backlog -= written
                _trimmer.note(written)
                self._forget_sent(written)
        except BlockingIOError:
            pass
        except OSError:
            # Reading closes the link, after any CANCEL that the server sent before it left.
            self._unsent.clear()
        if self._is_full != bool(self._unsent):
            self._is_full = not self._is_full
            loop.on_writable(self._fd, self._flush if self._is_full else None)
        if self.backlog <= _MAX_BACKLOG:
            self.flushed.notify()

    def _forget_sent(self, size: int) -> None:
        whole = 0
        while size and size >= len(self._unsent[whole]):
            size -= len(self._unsent[whole])
            whole += 1
        del self._unsent[:whole]
        if size:
            self._unsent[0] = self._unsent[0][size:]

    def _read(self) -> None:
        try:
            data = os.read(self._fd, self._read_size)
            self._read_size = _SMALL_READ if len(data) < _SMALL_READ else _BULK_READ
            _trimmer.note(len(data))
            for frame in self._decoder.feed(data):
                self._dispatch(frame)
        except BlockingIOError:
            return
        except (OSError, MemoryError, KeyError, TypeError, frames.ProtocolError):
            data = b""
        if not data:
            self.close()

    def _dispatch(self, frame: frames.Frame) -> None:
        if call := self.calls.get(frame.stream):
            call.deliver(frame)
        elif frame.kind == frames.OPEN:
            if len(self.calls) >= frames.MAX_STREAMS:
                raise frames.ProtocolError("too many streams")
            self.calls[frame.stream] = Call(self, frame)


async def accept(listener: _socket.socket) -> int:
    """The next connection's descriptor. A failure, such as a lack of descriptors, is waited out."""
    while True:
        await loop.readable(listener.fileno())
        try:
            fd: int = listener._accept()[0]  # type: ignore[attr-defined]
            return fd
        except OSError:
            await loop.sleep(_ACCEPT_PAUSE)


class Links:
    """The open links, by whichever listener they came."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._open: list[Link] = []

    async def serve(self, listener: _socket.socket) -> None:
        """Accept links until the guest ends."""
        listener.setblocking(False)
        while True:
            self.admit(_socket.socket(fileno=await accept(listener)))

    def admit(self, connection: _socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, frames.WINDOW)
        if len(self._open) >= MAX_LINKS:
            # The oldest link may be left over from a server that is gone, and must not keep a new one out.
            self._open[0].close()
        self._open.append(Link(connection.detach(), self._handler, self._open.remove))
