"""The list of webhooks."""

from sandkeeper.console import namesakes
from sandkeeper.console.visit import Done, State, Visit, link


async def show(visit: Visit) -> State:
    return {"page": visit.page_of(await visit.client.webhooks.list())}


async def create(visit: Visit) -> Done:
    webhook = await visit.client.webhooks.create(
        visit.text("url"),
        event_types=visit.words("event_types"),
        labels=visit.labels(),
        webhook_id=await namesakes.unused_id(visit, "webhook"),
    )
    return Done(go_to=link("webhooks", webhook.webhook_id), secret=webhook.secret)


async def delete(visit: Visit) -> Done:
    webhook_id = await namesakes.shown_id(visit, "webhook")
    await visit.client.webhooks.delete(webhook_id)
    return Done(f"Deleted {webhook_id}", go_to=link("webhooks"))
