"""The frames of the guest protocol, and its flow control. No I/O; the server uses this module too.

    kind (1 byte) | stream (4) | header length (4) | body length (4) | header (a JSON object) | body

Numbers are big-endian. Each side begins with HELLO. Only the server opens streams:

    server:  OPEN  MESSAGE*  END?           or CANCEL at any time
    guest:         MESSAGE*  END | ERROR    which closes the stream

Frames for a stream that has closed are dropped, as are kinds and header keys that a side does not know.
Running guests outlive upgrades of the server, so nothing here may be changed or removed.
"""

from __future__ import annotations

from sandkeeper_guest import jsontext

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from sandkeeper_guest.protocol.op import Struct

    Header = Mapping[str, object] | Struct | None

PROTOCOL = 1

HELLO = 1  # {"protocol", "features" (from the guest)}
OPEN = 2  # {"op", "args", "trace", "budget" (seconds or null), "expires" (the guest's clock, or null)}
MESSAGE = 3
END = 4
ERROR = 5  # {"reason", "message", "metadata"}
CANCEL = 6
CREDIT = 7  # {"bytes"}

PREFIX_BYTES = 13
MAX_FRAME_TO_GUEST = 32 << 20
MAX_FRAME_FROM_GUEST = 5 << 20
MAX_STREAMS = 2048
WINDOW = 1 << 20
CHUNK_BYTES = 256 << 10  # The size of body that moves bulk data best.

# A queued message costs memory beyond its bytes; without this, a window would hold 80,000 empty ones.
_MESSAGE_OVERHEAD = 256


class ProtocolError(Exception):
    """The other side broke the protocol, and the link cannot go on."""


class Frame:
    __slots__ = ("body", "encoded_header", "kind", "stream")

    def __init__(self, kind: int, stream: int, encoded_header: bytes, body: bytes) -> None:
        self.kind = kind
        self.stream = stream
        self.encoded_header = encoded_header
        self.body = body

    @property
    def size(self) -> int:
        return PREFIX_BYTES + len(self.encoded_header) + len(self.body)

    def header(self) -> dict[str, Any]:
        """Parsed on demand: JSON can take thirty times its size in memory, so queues hold it as bytes."""
        if not self.encoded_header:
            return {}
        try:
            header = jsontext.loads(self.encoded_header)
        except ValueError:
            raise ProtocolError("a header is not JSON") from None
        if not isinstance(header, dict):
            raise ProtocolError("a header is not a JSON object")
        return header


def encode(kind: int, stream: int, header: Header = None, body: bytes = b"") -> bytes:
    encoded = jsontext.dumps(header) if header else b""
    prefix = kind << 96 | stream << 64 | len(encoded) << 32 | len(body)
    return b"".join((prefix.to_bytes(PREFIX_BYTES, "big"), encoded, body))


class Decoder:
    """Turns bytes, however they are cut, into frames. It holds at most one frame of `max_frame` bytes."""

    def __init__(self, max_frame: int) -> None:
        self._max_frame = max_frame
        self._partial = bytearray()
        self._needed = PREFIX_BYTES

    def feed(self, data: bytes) -> list[Frame]:
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return []
        frames = []
        view = memoryview(self._partial or data)
        start, self._needed = 0, PREFIX_BYTES
        while len(view) - start >= PREFIX_BYTES:
            header_start = start + PREFIX_BYTES
            prefix = int.from_bytes(view[start:header_start], "big")
            body_start = header_start + (prefix >> 32 & 0xFFFFFFFF)
            end = body_start + (prefix & 0xFFFFFFFF)
            if end - start > self._max_frame:
                raise ProtocolError(f"a frame of {end - start} bytes is over the limit")
            if end > len(view):
                self._needed = end - start
                break
            header, body = bytes(view[header_start:body_start]), bytes(view[body_start:end])
            frames.append(Frame(prefix >> 96, prefix >> 64 & 0xFFFFFFFF, header, body))
            start = end
        self._partial = bytearray(view[start:])
        return frames


class Flow:
    """One side's account of a stream's MESSAGE frames, both ways.

    A side may send while it has any credit, so it exceeds the window by one frame at most. The receiver
    returns credit as its reader takes messages.
    """

    __slots__ = ("_credit", "_taken", "_unreturned", "receive_window", "send_window")

    def __init__(self) -> None:
        self.send_window = self.receive_window = WINDOW
        """A receiver may ask its sender to use less. It still accepts a whole WINDOW."""
        self._credit = WINDOW
        self._unreturned = 0
        self._taken = 0

    @property
    def may_send(self) -> bool:
        return self._credit > WINDOW - self.send_window

    def sent(self, frame: bytes) -> None:
        self._credit -= len(frame) + _MESSAGE_OVERHEAD

    def credited(self, frame: Frame) -> None:
        amount = frame.header().get("bytes")
        if not isinstance(amount, int) or not 0 < amount <= WINDOW - self._credit:
            raise ProtocolError("credit for bytes that were never sent")
        self._credit += amount

    def received(self, frame: Frame) -> None:
        if self._unreturned >= WINDOW:
            raise ProtocolError("a message was sent without credit")
        self._unreturned += frame.size + _MESSAGE_OVERHEAD

    def taken(self, frame: Frame) -> bytes | None:
        """The CREDIT frame to send, when one is due."""
        self._taken += frame.size + _MESSAGE_OVERHEAD
        if self._taken < self.receive_window // 4:
            return None
        amount, self._taken = self._taken, 0
        self._unreturned -= amount
        return encode(CREDIT, frame.stream, {"bytes": amount})
