"""Checks for two things that have the same id, at once or one after the other.

The server cannot make these checks, so a moment passes between one of them and the call that it protects.
A sandbox's destroy, stop and restore have no such gap: see `Visit.sandbox`.
"""

from contextlib import suppress
from datetime import datetime
from typing import Literal, TypeAlias

from sandkeeper import AsyncClient
from sandkeeper.console.visit import Visit
from sandkeeper.errors import SandboxNotFoundError

Kind: TypeAlias = Literal["sandbox", "snapshot", "volume", "webhook"]


async def unused_id(visit: Visit, kind: Kind) -> str | None:
    """The id in the form, if it has one.

    The server takes a second create with one id for a retry, and answers with what the first one made.
    A person would then believe, for example, that an old snapshot holds today's files.
    """
    wanted = visit.text("id")
    if wanted and await _create_time(visit.client, kind, wanted):
        raise ValueError(f"there is already a {kind} {wanted!r}; choose another id")
    return wanted or None


async def shown_id(visit: Visit, kind: Kind) -> str:
    """The id that a button acts on. The button also says when the one that its page showed was created."""
    given = visit.text(f"{kind}_id")
    if shown := visit.text("created"):
        present = await _create_time(visit.client, kind, given)
        if present and present != datetime.fromisoformat(shown):
            raise ValueError(f"{given!r} is now another {kind} than the one that the page showed")
    return given


async def _create_time(client: AsyncClient, kind: Kind, wanted: str) -> datetime | None:
    times: dict[str, datetime] = {}
    match kind:
        case "sandbox":
            with suppress(SandboxNotFoundError):
                return (await client.get_sandbox(wanted)).info.create_time
        case "snapshot":
            times = {each.snapshot_id: each.create_time for each in await client.list_snapshots()}
        case "volume":
            times = {each.volume_id: each.create_time for each in await client.volumes.list()}
        case "webhook":
            times = {each.webhook_id: each.create_time for each in await client.webhooks.list()}
    return times.get(wanted)
