"""The newest records of a log or an outbox: in memory, with a copy in a file for the next instance.

A record is a MESSAGE frame whose header has its `position`, `generation << 40 | n`. The same bytes are
kept, saved and sent to the server. The file is only a copy, so a full disk or its deletion loses nothing
while the instance lives.
"""

from __future__ import annotations

import sys
from _collections import deque

from sandkeeper_guest import frames
from sandkeeper_guest.protocol.limits import GENERATION_SHIFT
from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.storage import StateDirectory

_RECORD_OVERHEAD = 128


class Ring:
    def __init__(self, state: StateDirectory, name: str, generation: int, capacity: int) -> None:
        self.grown = loop.Signal()
        self.position = generation << GENERATION_SHIFT
        """The position of the newest record."""
        self._state = state
        self._name = name
        self._capacity = capacity
        self._first_position = self.position
        self._records: deque[tuple[int, bytes]] = deque()
        self._cost = 0
        self._dropped_through = 0
        self._loaded = False
        self._saved_through = self.position
        self._file_size: int | None = None  # None when the file must be written anew.

    def append(self, header: dict[str, object], body: bytes = b"") -> None:
        """Positions advance by one for each byte of a body. A record's own is that of its last byte."""
        self.position += len(body) or 1
        header["position"] = self.position
        record = frames.encode(frames.MESSAGE, 0, header, body)
        self._records.append((self.position, record))
        self._cost += len(record) + _RECORD_OVERHEAD
        self._trim()
        self.grown.notify()

    @property
    def dropped_through(self) -> int:
        """The position of the newest record that was dropped to make room, or 0."""
        self._load()
        return self._dropped_through

    def after(self, position: int) -> list[tuple[int, bytes]]:
        """Positions and records, oldest first. The cost grows with the answer, not with the ring."""
        self._load()
        found = []
        for record in reversed(self._records):
            if record[0] <= position:
                break
            found.append(record)
        return found[::-1]

    @property
    def spent_file_bytes(self) -> int:
        """About how much compacting would take out of the file."""
        return (self._file_size or 0) - self._cost

    def discard_through(self, position: int) -> None:
        self._load()
        while self._records and self._records[0][0] <= position:
            self._cost -= len(self._records.popleft()[1]) + _RECORD_OVERHEAD

    def save(self, *, compact: bool = False) -> None:
        """Bring the file up to date, if the disk allows. Only compacting takes discarded records out."""
        fresh = b"".join(record for _, record in self.after(self._saved_through))
        size = None if compact else self._file_size
        if (
            size is not None
            and self._dropped_through <= self._saved_through
            and size + len(fresh) <= 2 * self._capacity
            and self._state.append(self._name, fresh, size)
        ):
            self._file_size = size + len(fresh)
        else:
            start = frames.encode(frames.HELLO, 0, {"position": self._dropped_through})
            whole = b"".join([start, *(record for _, record in self._records)])
            self._file_size = len(whole) if self._state.write(self._name, whole) else None
        self._saved_through = self.position

    def _trim(self) -> None:
        while self._cost > self._capacity:
            self._dropped_through, record = self._records.popleft()
            self._cost -= len(record) + _RECORD_OVERHEAD

    def _load(self) -> None:
        """Put the records of earlier instances before this one's. It is put off to keep a wake quick."""
        if self._loaded:
            return
        self._loaded = True
        if self._dropped_through:
            return
        earlier, last = [], -1
        saved = self._state.read(self._name, 2 * self._capacity)
        try:
            # Without a size limit, a damaged last frame looks unfinished, and the earlier ones are kept.
            for frame in frames.Decoder(sys.maxsize).feed(saved):
                header = frame.header()
                position = header.get("position")
                record = frames.encode(frames.MESSAGE, 0, header, frame.body)
                if not isinstance(position, int) or not last < position <= self._first_position:
                    break
                last = position
                if frame.kind == frames.HELLO:
                    self._dropped_through = position
                elif len(record) <= frames.CHUNK_BYTES:
                    earlier.append((position, record))
        except (frames.ProtocolError, ValueError, RecursionError):
            pass
        self._records.extendleft(reversed(earlier))
        self._cost += sum(len(record) + _RECORD_OVERHEAD for _, record in earlier)
        self._trim()


def batch(records: list[tuple[int, bytes]]) -> tuple[int, bytes]:
    """As many of the first records as fit one message, and the position of the last of those."""
    size = count = 0
    while count < len(records) and size < frames.CHUNK_BYTES:
        size += len(records[count][1])
        count += 1
    return records[count - 1][0], b"".join(record for _, record in records[:count])
