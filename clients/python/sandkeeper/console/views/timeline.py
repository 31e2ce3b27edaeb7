"""What happened to a sandbox, and why. Events outlive it, so this page does too."""

from contextlib import suppress

from sandkeeper.console.visit import State, Visit
from sandkeeper.errors import SandboxNotFoundError

_EVENTS = 100


async def show(visit: Visit) -> State:
    with suppress(SandboxNotFoundError):
        await visit.sandbox()
    stream = visit.client.events(
        sandbox_id=visit.fields["sandbox_id"],
        cursor=visit.text("before"),
        newest_first=True,
        limit=_EVENTS + 1,
    )
    events = [event async for event in stream]
    # Those before are of an earlier sandbox with the same id.
    if visit.box:
        events = [event for event in events if event.uid == visit.box.info.uid]
    return {
        "events": events[:_EVENTS],
        "older": events[_EVENTS - 1].cursor if len(events) > _EVENTS else None,
    }
