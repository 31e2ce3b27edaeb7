"""Removes events once they are old."""

from functools import partial

from sqlalchemy import Connection

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.store import deliveries, journal, webhooks
from sandkeeper_server.store.database import STORE_SECONDS, Database

# Small, because the tenant's other writers wait for each batch.
_BATCH = 200
_LONGEST_PAUSE = 60


class Retention:
    def __init__(self, database: Database, clock: Clock, settings: EventSettings) -> None:
        self._database = database
        self._clock = clock
        self._settings = settings

    async def run(self) -> None:
        while self._settings.event_retention:
            await self._clock.sleep(min(self._settings.event_retention, _LONGEST_PAUSE))
            await self.prune()

    async def prune(self) -> None:
        for tenant in await self._database.read(journal.tenants, Deadline.after(STORE_SECONDS)):
            # Read first, so that an idle server never opens a write transaction.
            while await self._database.read(partial(self._expired, tenant), Deadline.after(STORE_SECONDS)):
                await self._database.write(partial(self._drop_batch, tenant), Deadline.after(STORE_SECONDS))

    def _drop_batch(self, tenant: str, connection: Connection) -> None:
        journal.lock(connection, tenant)
        journal.drop_oldest(connection, tenant, self._expired(tenant, connection))

    def _expired(self, tenant: str, connection: Connection) -> int:
        """The position of the last event in the next batch to delete, or 0 if there is none.

        An event that a webhook still awaits gets one retry period more. It cannot be held for ever, since a
        receiver that never catches up would fill the disk.
        """
        extent = journal.extent(connection, tenant)
        awaited = _first_awaited(connection, tenant, default=extent.head + 1)
        cutoff = self._clock.now() - self._settings.event_retention
        oldest = range(extent.pruned + 1, extent.head + 1)[:_BATCH]
        through = 0
        for event in journal.events_at(connection, tenant, oldest):
            grace = self._settings.webhook_retry_period if event.position >= awaited else 0
            if event.time + grace >= cutoff:
                break
            through = event.position
        return through


def _first_awaited(connection: Connection, tenant: str, default: int) -> int:
    positions = [default]
    for webhook in webhooks.of_tenant(connection, tenant):
        positions.append(deliveries.first_pending_position(connection, webhook.uid) or default)
        if webhook.replaying:
            positions.append(webhook.replay_after + 1)
    return min(positions)
