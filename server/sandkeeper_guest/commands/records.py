"""The records of a sandbox's last commands, in a file that survives stops and crashes.

An entry is a frame: the record as its header, and the end of the output as its body. A command gets one when
it is accepted and another when it ends; the later one counts. Memory holds only where each entry is, unless
the disk has refused it.
"""

from __future__ import annotations

import os
import stat

from sandkeeper_guest import frames
from sandkeeper_guest.protocol.limits import KEPT_COMMANDS, MIB
from sandkeeper_guest.storage import remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

    from sandkeeper_guest.storage import StateDirectory

_MAX_ENTRY_BYTES = 1 * MIB
_MAX_FILE_BYTES = 64 * MIB
_MAX_FILE_ENTRIES = 4 * KEPT_COMMANDS
_FLAGS = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK


class Entry:
    __slots__ = ("finished", "number", "position", "session_id", "size", "unsaved")

    def __init__(self, record: dict[str, Any], position: int, size: int) -> None:
        self.number = int(record["number"])
        self.session_id = str(record["session_id"])
        self.finished = record["result"] is not None
        self.position = position
        self.size = size
        self.unsaved: bytes | None = None


class Records:
    def __init__(self, storage: StateDirectory) -> None:
        self.entries: dict[str, Entry] = {}
        """By command id, in the order they were last written."""
        self._storage = storage
        self._path = f"{storage.path}/commands"
        self._fd = -1
        self._size = self._count = 0
        try:
            self._fd = os.open(self._path, _FLAGS, 0o600)
            self._load()
        except OSError:
            self._rewrite()

    def get(self, command_id: str) -> tuple[dict[str, Any], bytes] | None:
        if entry := self.entries.get(command_id):
            try:
                (frame,) = frames.Decoder(_MAX_ENTRY_BYTES).feed(self._read(entry))
                return frame.header(), frame.body
            except (OSError, ValueError, frames.ProtocolError):
                del self.entries[command_id]
        return None

    def put(self, record: dict[str, Any], output: bytes = b"") -> None:
        data = frames.encode(frames.MESSAGE, 0, record, output)
        self.entries.pop(record["id"], None)
        entry = self.entries[record["id"]] = Entry(record, self._size, len(data))
        try:
            written = os.pwrite(self._fd, data, self._size)
        except OSError:
            written = 0
        if written == len(data):
            self._size += written
            self._count += 1
        else:
            entry.unsaved = data
            self._cut_torn_entry()

    def trim(self, active: Container[str], active_count: int) -> None:
        """Forget the commands that ended first, and now and then drop their entries from the file."""
        while len(self.entries) > KEPT_COMMANDS + active_count:
            del self.entries[next(command_id for command_id in self.entries if command_id not in active)]
        if self._count > _MAX_FILE_ENTRIES or self._size > _MAX_FILE_BYTES:
            self._rewrite()

    def remove(self, unwanted: Callable[[Entry], bool]) -> None:
        kept = {command_id: entry for command_id, entry in self.entries.items() if not unwanted(entry)}
        if len(kept) < len(self.entries):
            self.entries = kept
            self._rewrite()

    def newest(self, room: int) -> bytes:
        """A file of this kind, with as many of the last entries as fit."""
        chosen = []
        for entry in reversed(self.entries.values()):
            if (room := room - entry.size) < 0:
                break
            chosen.append(self._read(entry))
        return b"".join(reversed(chosen))

    def save(self) -> None:
        """Leave a whole file for the next instance, even if this one was deleted or the disk was full."""
        is_in_place = self._fd >= 0 and os.path.exists(self._path) and os.fstat(self._fd).st_nlink > 0
        is_lean = self._count <= len(self.entries) + KEPT_COMMANDS // 4
        if not (is_in_place and is_lean) or any(entry.unsaved for entry in self.entries.values()):
            self._rewrite()

    def _cut_torn_entry(self) -> None:
        """A shorter entry would overwrite only its beginning, and the rest would be read as frames."""
        try:
            os.ftruncate(self._fd, self._size)
        except OSError:
            pass

    def _read(self, entry: Entry) -> bytes:
        return entry.unsaved or os.pread(self._fd, entry.size, entry.position)

    def _load(self) -> None:
        """Up to the first entry that is torn or spoiled."""
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):
            raise OSError("not a file")
        decoder = frames.Decoder(_MAX_ENTRY_BYTES)
        try:
            while self._size < 2 * _MAX_FILE_BYTES and (data := os.read(self._fd, frames.CHUNK_BYTES)):
                for frame in decoder.feed(data):
                    record = frame.header()
                    entry = Entry(record, self._size, frame.size)
                    self.entries.pop(record["id"], None)
                    self.entries[str(record["id"])] = entry
                    self._size += frame.size
                    self._count += 1
        except (KeyError, TypeError, ValueError, frames.ProtocolError):
            pass
        os.ftruncate(self._fd, self._size)

    def _rewrite(self) -> None:
        draft, fd, positions = f"{self._path}.new", -1, [0]
        self._count = len(self.entries)
        try:
            self._storage.repair()
            remove_tree(draft)
            fd = os.open(draft, _FLAGS | os.O_EXCL, 0o600)
            with open(fd, "wb", closefd=False) as file:
                for entry in self.entries.values():
                    positions.append(positions[-1] + file.write(self._read(entry)))
            if os.path.isdir(self._path):
                remove_tree(self._path)
            os.replace(draft, self._path)
        except OSError:
            remove_tree(draft)
        else:
            self._fd, fd, self._size = fd, self._fd, positions.pop()
            for entry, position in zip(self.entries.values(), positions, strict=True):
                entry.position, entry.unsaved = position, None
        if fd >= 0:
            os.close(fd)
