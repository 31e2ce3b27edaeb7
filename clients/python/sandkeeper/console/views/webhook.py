"""One webhook and its deliveries."""

import asyncio
from dataclasses import dataclass

from sandkeeper import AsyncClient, Event, Webhook, WebhookDelivery
from sandkeeper.console import namesakes
from sandkeeper.console.visit import Done, State, Visit
from sandkeeper.errors import WebhookNotFoundError

_RECENT_ROWS = 20
_FAILED_ROWS = 100


@dataclass(frozen=True)
class Row:
    delivery: WebhookDelivery
    event: Event | None = None
    cursor_before: str = ""
    """Redelivering from here begins with this event."""


async def show(visit: Visit) -> State:
    client, webhook_id = visit.client, visit.fields["webhook_id"]
    webhook = next((each for each in await client.webhooks.list() if each.webhook_id == webhook_id), None)
    if webhook is None:
        raise WebhookNotFoundError(f"there is no webhook {webhook_id!r}")
    if visit.text("state") == "failed":
        rows = await _failed(client, webhook)
        has_more = len(rows) > _FAILED_ROWS
        return {"webhook": webhook, "rows": rows[:_FAILED_ROWS], "older": None, "has_more": has_more}
    return {"webhook": webhook, **await _recent(client, webhook, visit.text("before"))}


async def _recent(client: AsyncClient, webhook: Webhook, before: str) -> State:
    """Deliveries are listed only oldest first, so this finds the newest events and asks about each."""
    stream = client.events(
        event_types=webhook.event_types,
        labels=webhook.labels,
        cursor=before,
        newest_first=True,
        limit=_RECENT_ROWS + 1,
    )
    events = [event async for event in stream]

    async def rows_of(event: Event, cursor_before: str) -> list[Row]:
        deliveries = client.webhooks.deliveries(webhook.webhook_id, event_id=event.event_id)
        return [Row(delivery, event, cursor_before) async for delivery in deliveries]

    cursors_before = [*(event.cursor for event in events[1:]), ""]
    found = await asyncio.gather(*map(rows_of, events[:_RECENT_ROWS], cursors_before))
    has_older = len(events) > _RECENT_ROWS and bool(found[-1])
    return {
        "rows": [row for rows in found for row in rows],
        "older": events[_RECENT_ROWS - 1].cursor if has_older else None,
    }


async def _failed(client: AsyncClient, webhook: Webhook) -> list[Row]:
    rows = []
    async with client.webhooks.deliveries(webhook.webhook_id, state="failed") as deliveries:
        async for delivery in deliveries:
            rows.append(Row(delivery))
            if len(rows) > _FAILED_ROWS:
                break
    return rows


async def redeliver(visit: Visit) -> Done:
    webhook_id = await namesakes.shown_id(visit, "webhook")
    await visit.client.webhooks.redeliver(webhook_id, cursor=visit.text("cursor"))
    return Done("The events will be sent again")
