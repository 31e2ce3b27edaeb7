"""Notices of what happened in the sandbox, kept until a server has committed them as events.

Work that will make a notice waits for `room` before it begins, so a slow or absent journal slows the callers.
"""

from __future__ import annotations

from time import time

from sandkeeper_guest import frames, jsontext
from sandkeeper_guest.protocol.limits import MAX_PENDING_NOTICES
from sandkeeper_guest.ring import Ring, batch
from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandkeeper_guest.runtime.links import Call
    from sandkeeper_guest.storage import StateDirectory

NOTICES_OWED = "notices-owed"
"""A file that exists while background commands run, so that the next instance knows if a crash lost any."""
_INTENT = "notice-intent"
"""A file that exists from just before `change_file` changes a file until its notice has been saved."""
_MAX_INTENT_BYTES = 4096

# About 10,000 notices: those that may be pending, and several times those of all work that is under way.
_CAPACITY = 4 << 20
# The next instance reads the whole file into memory.
_MAX_SPENT_FILE_BYTES = 256 << 10


class Outbox:
    def __init__(self, state: StateDirectory, instance_id: str, generation: int) -> None:
        self._state = state
        self._instance_id = instance_id
        self._ring = Ring(state, "outbox", generation, _CAPACITY)
        self._committed = self._ring.position
        self._emptied = loop.Signal()
        self._finish_interrupted_change()

    @property
    def full(self) -> bool:
        return self._ring.position - self._committed >= MAX_PENDING_NOTICES

    async def room(self) -> None:
        while self.full:
            await self._emptied.wait()

    def append(self, kind: str, trace_id: str = "", **data: object) -> None:
        """The notice is in the sandbox's files when this returns. `data` is small, and holds no secret."""
        self._ring.append(
            {
                "kind": kind,
                "time": time(),
                "trace_id": trace_id,
                "instance_id": self._instance_id,
                "data": data,
            }
        )
        self._ring.save()

    def change_file(self, name: str, content: bytes | None, kind: str, trace_id: str, **data: object) -> bool:
        """Make one of the guest's kept files, or remove it if `content` is None, and append a notice of that.

        If the guest is killed between the two, the next instance appends it. False if the disk is full.
        """
        intent = [name, content is not None, self._ring.position, kind, trace_id, data]
        self._state.write(_INTENT, jsontext.dumps(intent))
        if content is None:
            self._state.remove(name)
        changed = content is None or self._state.write(name, content)
        if changed:
            self.append(kind, trace_id, **data)
        self._state.remove(_INTENT)
        return changed

    def find(self, kind: str, **data: object) -> dict[str, Any] | None:
        """The data of an unacknowledged notice that has these values."""
        for _, record in self._ring.after(0):
            notice = frames.Decoder(len(record)).feed(record)[0].header()
            found = notice.get("data")
            if notice.get("kind") == kind and isinstance(found, dict) and data.items() <= found.items():
                return found
        return None

    def acknowledge(self, position: int) -> None:
        self._ring.discard_through(position)
        self._note_committed(position)
        if self._ring.spent_file_bytes > _MAX_SPENT_FILE_BYTES:
            self.save()

    def save(self) -> None:
        self._ring.save(compact=True)

    async def send(self, call: Call, after: int, follow: bool) -> None:
        # A server asks for what follows its last commit, whose acknowledgement may have been lost.
        self._note_committed(after)
        while True:
            if records := self._ring.after(after):
                after, body = batch(records)
                await call.send(None, body)
            elif follow:
                await self._ring.grown.wait()
            else:
                return

    def _finish_interrupted_change(self) -> None:
        if intent := self._state.read(_INTENT, _MAX_INTENT_BYTES):
            try:
                name, should_exist, position, kind, trace_id, data = jsontext.loads(intent)
                if self._state.has(name) == should_exist and not self._ring.after(position):
                    self.append(kind, trace_id, **data)
            except (TypeError, ValueError):
                pass  # Sandboxed code has spoiled the file.
            self._state.remove(_INTENT)

    def _note_committed(self, position: int) -> None:
        self._committed = max(self._committed, min(position, self._ring.position))
        self._emptied.notify()
