"""The hosts that a sandbox contacted, and those that it was refused."""

from sandkeeper.console.visit import State, Visit

_MAX_EVENTS = 1000


async def show(visit: Visit) -> State:
    box = await visit.sandbox()
    events = visit.client.events(
        sandbox_id=box.id,
        event_types=["egress.connected", "egress.refused"],
        newest_first=True,
        limit=_MAX_EVENTS,
    )
    return {"page": visit.page_of([event async for event in events if event.uid == box.info.uid])}
