"""Notices of what happened in the sandbox, kept until a server has committed them as events."""

from __future__ import annotations

from time import time

from sandkeeper_guest import frames
from sandkeeper_guest.ring import Ring, batch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandkeeper_guest.runtime.links import Call
    from sandkeeper_guest.storage import StateDirectory

NOTICES_OWED = "notices-owed"
"""A file that exists while background commands run, so that the next instance knows if a crash lost any."""

# About 10,000 notices. With no server no new work arrives, so far fewer than that can pile up.
_CAPACITY = 4 << 20


class Outbox:
    def __init__(self, state: StateDirectory, instance_id: str, generation: int) -> None:
        self._instance_id = instance_id
        self._ring = Ring(state, "outbox", generation, _CAPACITY)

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

    def save(self) -> None:
        self._ring.save(compact=True)

    async def send(self, call: Call, after: int, follow: bool) -> None:
        while True:
            if records := self._ring.after(after):
                after, body = batch(records)
                await call.send(None, body)
            elif follow:
                await self._ring.grown.wait()
            else:
                return
