"""Runs webhook delivery and retention for the life of a server."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from sandkeeper_server.clock import Clock
from sandkeeper_server.events.leased_jobs import LeasedJobs
from sandkeeper_server.events.retention import Retention
from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.events.webhooks.courier import CourierTools
from sandkeeper_server.events.webhooks.dispatcher import Dispatcher
from sandkeeper_server.events.webhooks.registry import WebhookRegistry
from sandkeeper_server.events.webhooks.sender import Sender
from sandkeeper_server.net.lookups import Lookups
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.event_model import Event
from sandkeeper_server.store.vault import Vault
from sandkeeper_server.tasks import OwnedTasks


@asynccontextmanager
async def delivering_events(
    database: Database,
    vault: Vault,
    clock: Clock,
    settings: EventSettings,
    encode_body: Callable[[Event], str],
    resolver: Lookups | None = None,
) -> AsyncIterator[WebhookRegistry]:
    sender = Sender(settings, clock, resolver)
    dispatcher = Dispatcher(CourierTools(database, vault, sender, clock, settings, encode_body))
    jobs = LeasedJobs("event delivery", database, clock, settings.webhook_lease)
    tasks = OwnedTasks()
    tasks.spawn(jobs.run(dispatcher.run, Retention(database, clock, settings).run), "event delivery")
    try:
        yield WebhookRegistry(database, vault, sender, clock, settings)
    finally:
        await tasks.close()
        await sender.close()
