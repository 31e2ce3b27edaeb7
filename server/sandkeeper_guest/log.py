"""The sandbox's log. Every command's output passes through it, so writing never looks at single lines.

A record holds one or more whole lines of one source. Positions count bytes, which gives each line its own
when the server cuts the record up.
"""

from __future__ import annotations

from time import time

from sandkeeper_guest import frames
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.protocol.supervision import LogProgress
from sandkeeper_guest.redaction import Redactor
from sandkeeper_guest.ring import Ring, batch
from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.runtime.links import Call
    from sandkeeper_guest.storage import StateDirectory

CAPACITY = 2 << 20
_PIECE_BYTES = 64 << 10  # A longer line is cut into entries.
_MAX_RECORD_BYTES = 3 * _PIECE_BYTES
_SAVE_DELAY = 0.25
_UNFINISHED_LINE_DELAY = 2.0


class Log:
    def __init__(self, state: StateDirectory, generation: int) -> None:
        self.redactor = Redactor()
        self._ring = Ring(state, "log", generation, CAPACITY)
        self._save_timer: loop.Timer | None = None

    def writer(self, source: str, stream: str, command_id: str = "") -> LogWriter:
        """`source` is "main", "command" or "service"; `stream` is "stdout" or "stderr"."""
        return LogWriter(self, {"source": source, "stream": stream, "command_id": command_id})

    def note(self, line: str) -> None:
        """A line from Sandkeeper itself."""
        writer = self.writer("service", "stderr")
        writer.write(line.encode(errors="replace"))
        writer.close()

    def append(self, origin: dict[str, object], lines: bytes) -> None:
        # Masking a very short secret can make the text many times longer.
        while len(lines) > _MAX_RECORD_BYTES:
            end = lines.rfind(b"\n", 0, _MAX_RECORD_BYTES) + 1 or _whole_characters(lines, _MAX_RECORD_BYTES)
            self._ring.append(origin | {"time": time()}, lines[:end].removesuffix(b"\n") + b"\n")
            lines = lines[end:]
        self._ring.append(origin | {"time": time()}, lines)
        if self._save_timer is None:
            self._save_timer = loop.call_later(_SAVE_DELAY, self.save)

    def save(self) -> None:
        if self._save_timer is not None:
            self._save_timer.cancel()
            self._save_timer = None
        self._ring.save()

    def start_of_tail(self, lines: int, after: int) -> int:
        """The position that the last `lines` lines follow, or `after` if that is later."""
        for position, record in reversed(self._ring.after(after)):
            body = frames.Decoder(len(record)).feed(record)[0].body
            count = body.count(b"\n")
            if count > lines:
                return max(after, position - len(body) + len(body.rsplit(b"\n", lines + 1)[0]) + 1)
            lines -= count
        return max(after, self._ring.dropped_through)

    async def send(self, call: Call, after: int | None, tail: int | None, follow: bool) -> None:
        """Send the position that the answer starts after, then records."""
        if tail is not None or after is None:
            after = self.start_of_tail(CAPACITY if tail is None else tail, after or 0)
        elif after < self._ring.dropped_through:
            raise GuestError("CURSOR_EXPIRED", "cursor: the log has dropped what follows it; ask for a tail")
        # Without following, the answer is the log as it is now, however fast it grows.
        records = self._ring.after(after)
        await call.send(LogProgress(after=after))
        while records or follow:
            if records:
                after, body = batch(records)
                records = [record for record in records if record[0] > after]
                await call.send(None, body)
                continue
            # Records are fetched only when they can be sent, so a stalled reader keeps none in memory.
            await call.writable()
            if after < self._ring.dropped_through:
                after = self._ring.dropped_through
                await call.send(LogProgress(skipped_to=after, time=time()))
            elif not (records := self._ring.after(after)):
                await self._ring.grown.wait()


class LogWriter:
    """Joins the chunks of one stream of output into lines."""

    __slots__ = ("_log", "_origin", "_timer", "_unfinished")

    def __init__(self, log: Log, origin: dict[str, object]) -> None:
        self._log = log
        self._origin = origin
        self._unfinished = b""
        self._timer: loop.Timer | None = None

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            text = self._unfinished + data[start : start + _PIECE_BYTES]
            end = text.rfind(b"\n") + 1
            self._unfinished = text[end:]
            if end:
                self._log.append(self._origin, self._log.redactor.redact(text[:end]))
                self._stop_timer()
            if len(self._unfinished) >= _PIECE_BYTES:
                self._cut_line()
        if self._unfinished and self._timer is None:
            self._timer = loop.call_later(_UNFINISHED_LINE_DELAY, self._cut_line)

    def close(self) -> None:
        """End a last line that has no newline. Writing may go on afterwards."""
        self._stop_timer()
        if self._unfinished:
            self.write(b"\n")

    def _cut_line(self) -> None:
        """Log the line so far. An end that could be half a secret or half a character waits for more."""
        self._stop_timer()
        text = self._log.redactor.redact(self._unfinished)
        end = _whole_characters(text, self._log.redactor.safe_length(text))
        self._unfinished = text[end:]
        if end:
            self._log.append(self._origin, text[:end] + b"\n")

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _whole_characters(text: bytes, end: int) -> int:
    """`end`, or a little less if a UTF-8 sequence would be cut there."""
    for back in range(1, min(3, end) + 1):
        byte = text[end - back]
        if byte >= 0xC0:
            length = 2 if byte < 0xE0 else 3 if byte < 0xF0 else 4
            return end - back if length > back else end
        if byte < 0x80:
            break
    return end
