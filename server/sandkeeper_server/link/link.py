"""Calls to a guest, multiplexed over one byte stream. `sandkeeper_guest.frames` describes the protocol.

Whatever the guest sends, memory stays bounded: by the size of a frame, and by each stream's window.
"""

import asyncio
import contextvars
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, Self, TypeVar

from sandkeeper_guest import frames
from sandkeeper_guest.protocol import FEATURES
from sandkeeper_guest.protocol.op import Op, Struct
from sandkeeper_guest.protocol.supervision import Configure, GetStatus
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError
from sandkeeper_server.link.replies import GuestOutdated, LinkLost, Message, parse_reply, refusal
from sandkeeper_server.link.stream import ByteStream
from sandkeeper_server.observability.tracing import current_trace_id

R = TypeVar("R")

# Requests that a guest has not read yet. Past this it has stalled, and more would only fill the server.
_MAX_UNSENT_BYTES = 128 << 20
# No window limits frames that nobody waits for, so reading pauses after this many in a row.
_MAX_STRAY_FRAMES = 1000
_STRAY_PAUSE = 0.1
# Their replies correct the estimate of the guest's clock, so a wrong estimate must not make them expire.
_CLOCK_OPS = (Configure, GetStatus)
_CLOCK_DRIFT = 1e-3
_CLOCK_GRAIN = 0.005


class Link:
    """Owns its byte stream, and one task that reads and writes it."""

    def __init__(self, transport: ByteStream) -> None:
        self.stamp_actor: Callable[[Op[Any]], str] = lambda _: ""
        """The owner of a link that carries callers' ops sets it. See `actors.py`."""
        self._transport = transport
        self._streams: dict[int, Stream[Any]] = {}
        self._last_stream = 0
        self._last_written_stream = 0
        self._unsent: list[tuple[int, bytes]] = []
        self._unsent_bytes = 0
        self._has_unsent = asyncio.Event()
        self._greeted = asyncio.Event()
        self._failed = asyncio.Event()
        self._cause = ""
        self._missing_features: tuple[str, ...] = FEATURES
        self._clock_lead = math.inf
        self._clock_read_at = 0.0
        self._post(0, frames.encode(frames.HELLO, 0, {"protocol": frames.PROTOCOL}))
        # The link outlives the call that opened it, and must not hold on to that call's trace.
        self._task = asyncio.create_task(self._run(), name="link", context=contextvars.Context())

    @classmethod
    async def connect(cls, transport: ByteStream, deadline: Deadline) -> Self:
        """Wait for the guest's greeting. On any failure the transport is closed."""
        link = cls(transport)
        try:
            async with deadline.phase("connect"):
                await link._greeted.wait()
            link._check_open()
        except BaseException:
            link.abort("it was given up")
            raise
        return link

    @property
    def closed(self) -> bool:
        return self._failed.is_set()

    def has_feature(self, feature: str) -> bool:
        """It is one of the protocol's `FEATURES`."""
        return feature not in self._missing_features

    def supports(self, op: Op[Any]) -> bool:
        """Whether the guest has the op, and each of its arguments that is set."""
        for feature in self._missing_features:
            op_name, _, argument = feature.partition(":")
            if op_name == op.op_name and (
                not argument or getattr(op, argument) != getattr(type(op), argument)
            ):
                return False
        return True

    def open(self, op: Op[R], deadline: Deadline, *, body: bytes = b"", phase: str = "guest") -> "Stream[R]":
        """Send a request. The caller must close the stream, best by `with`; that cancels an unfinished op."""
        self._check_open()
        if not self.supports(op):
            raise GuestOutdated
        budget = deadline.remaining()
        if not budget:
            raise DeadlineExceeded(phase)
        if len(self._streams) >= frames.MAX_STREAMS or self._unsent_bytes > _MAX_UNSENT_BYTES:
            message = "the sandbox has too many open calls; let some finish"
            raise SandkeeperError(Reason.SANDBOX_BUSY, message, retry_after=1)
        number = self._last_stream + 1
        header = {
            "op": op.op_name,
            "args": op,
            "budget": None if budget == math.inf else budget,
            "expires": None if isinstance(op, _CLOCK_OPS) else self._on_guest_clock(deadline.expires_at),
            "trace": current_trace_id() + self.stamp_actor(op),
        }
        self._post(number, _encode(frames.OPEN, number, header, body))
        self._last_stream = number
        stream = self._streams[number] = Stream(self, number, type(op), deadline, phase)
        return stream

    async def call(self, op: Op[R], deadline: Deadline, *, body: bytes = b"", phase: str = "guest") -> R:
        """One request and its checked reply. Cancelling this cancels the op."""
        async with deadline.phase(phase):
            with self.open(op, deadline, body=body, phase=phase) as stream:
                return parse_reply(type(op), await stream.end())

    def note_clock(self, guest_time: float, asked_at: float) -> None:
        """Learn how far the guest's clock can be ahead, from a reading that it took after `asked_at`.

        Deadlines are sent on that clock, so that a delayed request does not start after its caller has left.
        """
        bound = self._on_guest_clock(asked_at)
        # A slow answer gives a loose bound. An earlier, tighter one is kept unless this reading disproves it.
        answered_at = asyncio.get_running_loop().time()
        if bound is None or guest_time < bound or guest_time > bound + (answered_at - asked_at):
            self._clock_lead, self._clock_read_at = guest_time - asked_at, asked_at

    def _on_guest_clock(self, instant: float) -> float | None:
        """The latest that the guest's clock can show at `instant`, or None before its first reading."""
        latest = instant + self._clock_lead + _CLOCK_DRIFT * (instant - self._clock_read_at) + _CLOCK_GRAIN
        return latest if math.isfinite(latest) else None

    def abort(self, cause: str) -> None:
        """Fail every open call with `LinkLost`. The guest sees them as detached, not as cancelled."""
        if self.closed:
            return
        self._cause = cause
        self._failed.set()
        self._greeted.set()
        self._unsent.clear()
        for stream in self._streams.values():
            stream._end(LinkLost(cause))
        self._streams.clear()

    async def close(self) -> None:
        self.abort("the server closed it")
        await self.wait_closed()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._task])

    def _check_open(self) -> None:
        if self.closed:
            raise LinkLost(self._cause)

    def _post(self, number: int, frame: bytes) -> None:
        if not self.closed:
            self._unsent.append((number, frame))
            self._unsent_bytes += len(frame)
            self._has_unsent.set()

    def _cancel(self, number: int) -> None:
        if self._streams.pop(number, None) is None:
            return
        # Its unsent frames are dropped, so a request that waited behind a slow write never starts.
        self._unsent = [entry for entry in self._unsent if entry[0] != number]
        self._unsent_bytes = sum(len(frame) for _, frame in self._unsent)
        if number <= self._last_written_stream:
            self._post(number, frames.encode(frames.CANCEL, number))

    async def _run(self) -> None:
        pumps = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        try:
            await self._failed.wait()
        finally:
            self.abort("the server is stopping")
            for pump in pumps:
                pump.cancel()
            try:
                await asyncio.wait(pumps)
            finally:
                await self._transport.close()

    async def _write(self) -> None:
        try:
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                data = b"".join([frame for _, frame in self._unsent])
                self._unsent, self._unsent_bytes = [], 0
                self._last_written_stream = self._last_stream
                if data:
                    await self._transport.write(data)
                del data
        except (OSError, SandkeeperError):
            pass
        finally:
            self.abort("the connection broke")

    async def _read(self) -> None:
        decoder = frames.Decoder(frames.MAX_FRAME_FROM_GUEST)
        strays = 0
        try:
            while data := await self._transport.read():
                for frame in decoder.feed(data):
                    strays = 0 if self._dispatch(frame) else strays + 1
                    if strays == _MAX_STRAY_FRAMES:
                        strays = 0
                        await asyncio.sleep(_STRAY_PAUSE)
                # An idle link should not keep its last chunk alive.
                data = frame = None  # type: ignore[assignment]
        except frames.ProtocolError as error:
            self.abort(f"the guest broke the protocol: {error}")
        except (OSError, SandkeeperError):
            pass
        finally:
            self.abort("the connection ended")

    def _dispatch(self, frame: frames.Frame) -> bool:
        """Whether anybody wanted the frame."""
        if not self._greeted.is_set():
            if frame.kind != frames.HELLO or frame.header().get("protocol") != frames.PROTOCOL:
                raise frames.ProtocolError(f"it does not speak version {frames.PROTOCOL}")
            features = frame.header().get("features")
            listed = features if isinstance(features, list) else []
            self._missing_features = tuple(feature for feature in FEATURES if feature not in listed)
            self._greeted.set()
            return True
        stream = self._streams.get(frame.stream)
        if stream is None:
            return False
        if frame.kind in (frames.END, frames.ERROR):
            del self._streams[frame.stream]
            stream._end(frame)
        elif frame.kind in (frames.MESSAGE, frames.CREDIT):
            stream._deliver(frame)
        else:
            return False
        return True


class Stream(Generic[R]):
    """One op in progress. Every wait ends by `deadline`. One task may send while another receives."""

    def __init__(self, link: Link, number: int, op: type[Op[R]], deadline: Deadline, phase: str) -> None:
        self._op = op
        self.deadline = deadline
        self._link = link
        self._number = number
        self._phase = phase
        self._flow = frames.Flow()
        self._inbox: deque[frames.Frame] = deque()
        self._last: frames.Frame | SandkeeperError | None = None
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def ended(self) -> bool:
        """Whether the op is over, so that sending is useless. Messages may still be unread."""
        return self._last is not None

    @property
    def succeeded(self) -> bool:
        return isinstance(self._last, frames.Frame) and self._last.kind == frames.END

    @property
    def unread_bytes(self) -> int:
        return sum(frame.size for frame in self._inbox)

    async def receive(self) -> Message | None:
        """The next message, or None once the op has returned. Its failure is raised after its messages."""
        if not self._inbox and self._last is None:
            async with self.deadline.phase(self._phase, traced=False):
                while not self._inbox and self._last is None:
                    await self._changed()
        if not self._inbox:
            self._outcome()
            return None
        return self._take()

    def receive_waiting(self) -> list[Message]:
        """The messages that have arrived and are unread."""
        return [self._take() for _ in range(len(self._inbox))]

    async def accepted(self) -> Message:
        """The first message, by which an op says that it has begun. On failure the stream is closed."""
        try:
            message = await self.receive()
            if message is None:
                raise LinkLost("the guest ended a call that it had not accepted")
        except BaseException:
            self.close()
            raise
        return message

    async def __aiter__(self) -> AsyncIterator[Message]:
        while (message := await self.receive()) is not None:
            yield message

    async def result(self) -> R:
        """The op's checked reply. Messages that are still unread are dropped."""
        while await self.receive() is not None:
            pass
        return parse_reply(self._op, self._outcome())

    async def end(self, on_message: Callable[[Message], object] = lambda _: None) -> Message:
        """The unchecked END frame. Unlike the other waits, this needs the caller to enforce the deadline."""
        while self._inbox or self._last is None:
            if self._inbox:
                on_message(self._take())
            else:
                await self._changed()
        return self._outcome()

    async def send(self, header: Struct | None = None, body: bytes = b"") -> None:
        """Waits for credit. Raises the op's failure if it has failed, and does nothing if it has returned."""
        if not self._flow.may_send and self._last is None:
            async with self.deadline.phase(self._phase, traced=False):
                while not self._flow.may_send and self._last is None:
                    await self._changed()
        if self._last is not None:
            self._outcome()
            return
        frame = _encode(frames.MESSAGE, self._number, header, body)
        self._flow.sent(frame)
        self._link._post(self._number, frame)

    def narrow_send_window(self, window: int) -> None:
        self._flow.send_window = window

    def finish_sending(self) -> None:
        if self._last is None:
            self._link._post(self._number, frames.encode(frames.END, self._number))

    def close(self) -> None:
        """Cancel the op, unless it has ended."""
        if self._last is None:
            self._link._cancel(self._number)
            self._end(SandkeeperError(Reason.INTERRUPTED, "the call to the sandbox was closed"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take(self) -> Message:
        frame = self._inbox.popleft()
        if (credit := self._flow.taken(frame)) and self._last is None:
            self._link._post(self._number, credit)
        return self._message(frame)

    def _deliver(self, frame: frames.Frame) -> None:
        if frame.kind == frames.CREDIT:
            self._flow.credited(frame)
        else:
            self._flow.received(frame)
            self._inbox.append(frame)
        self._wake()

    def _end(self, last: frames.Frame | SandkeeperError) -> None:
        self._last = last
        self._wake()

    def _changed(self) -> asyncio.Future[None]:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters = [*(other for other in self._waiters if not other.done()), waiter]
        return waiter

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _outcome(self) -> Message:
        assert self._last is not None
        if isinstance(self._last, SandkeeperError):
            raise self._last
        message = self._message(self._last)
        if self._last.kind == frames.ERROR:
            raise refusal(message.header, self._phase)
        return message

    def _message(self, frame: frames.Frame) -> Message:
        try:
            return Message(frame.header(), frame.body)
        except frames.ProtocolError as error:
            cause = f"the guest broke the protocol: {error}"
            self._link.abort(cause)
            raise LinkLost(cause) from None


def _encode(kind: int, number: int, header: "frames.Header", body: bytes) -> bytes:
    frame = frames.encode(kind, number, header, body)
    if len(frame) > frames.MAX_FRAME_TO_GUEST:
        message = f"the request takes more than {frames.MAX_FRAME_TO_GUEST >> 20} MiB; send it in parts"
        raise SandkeeperError(Reason.LIMIT_EXCEEDED, message)
    return frame
