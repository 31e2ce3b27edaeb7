"""What tenants do with their webhooks.

Every change locks the tenant's journal. That orders it against events, so that one committed after a
webhook was made is always queued for it, and against other changes.
"""

import base64
import secrets
import uuid
from dataclasses import dataclass

from sqlalchemy import Connection
from yarl import URL

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.events.webhooks.sender import Sender, parse_url
from sandkeeper_server.store import deliveries, journal, webhooks
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.deliveries import Delivery, DeliveryState
from sandkeeper_server.store.event_model import EventFilter
from sandkeeper_server.store.notifications import notify
from sandkeeper_server.store.vault import Vault
from sandkeeper_server.store.webhooks import Webhook

# For this long, repeating a create returns the secret again, in case the first answer was lost.
_RETRY_SHOWS_SECRET_SECONDS = 300


@dataclass(frozen=True, slots=True)
class ListedDelivery:
    webhook_id: str
    delivery: Delivery


class WebhookRegistry:
    def __init__(
        self, database: Database, vault: Vault, sender: Sender, clock: Clock, settings: EventSettings
    ) -> None:
        self._database = database
        self._vault = vault
        self._sender = sender
        self._clock = clock
        self._settings = settings

    async def create(
        self, tenant: str, webhook_id: str, url: str, wanted: EventFilter, deadline: Deadline
    ) -> tuple[Webhook, str]:
        """Returns the webhook and its secret. Repeating the request returns the same webhook."""
        await self._sender.refuse_unreachable(parse_url(url), deadline)
        new = Webhook(
            uid=uuid.uuid4().hex,
            tenant=tenant,
            webhook_id=webhook_id,
            sealed_url=self._vault.seal(url.strip()),
            event_types=sorted(wanted.event_types),
            labels=dict(wanted.labels),
            create_time=self._clock.now(),
            sealed_secret=self._vault.seal(_new_secret()),
        )
        webhook = await self._database.write(lambda connection: self._insert(connection, new), deadline)
        if (self._vault.open(webhook.sealed_url), webhook.wanted) != (url.strip(), wanted):
            raise SandkeeperError(
                Reason.WEBHOOK_EXISTS,
                f"webhook '{webhook_id}' exists with another URL or filter; delete it or choose another id",
            )
        recent = new.create_time - webhook.create_time < _RETRY_SHOWS_SECRET_SECONDS
        return webhook, self._vault.open(webhook.sealed_secret) if recent and not webhook.rotated else ""

    def _insert(self, connection: Connection, new: Webhook) -> Webhook:
        journal.lock(connection, new.tenant)
        if existing := webhooks.find(connection, new.tenant, new.webhook_id):
            return existing
        quota = self._settings.tenant_max_webhooks
        if quota and len(webhooks.of_tenant(connection, new.tenant)) >= quota:
            raise SandkeeperError(
                Reason.QUOTA_EXCEEDED,
                f"a tenant may have {quota} webhooks; delete one, or raise tenant_max_webhooks",
                retry_after=60,
            )
        webhooks.insert(connection, new)
        return new

    def shown_url(self, webhook: Webhook) -> str:
        url = self._vault.open(webhook.sealed_url)
        return str(URL(url).with_password("***")) if URL(url).password else url

    async def list_webhooks(self, tenant: str, deadline: Deadline) -> list[Webhook]:
        return await self._database.read(lambda connection: webhooks.of_tenant(connection, tenant), deadline)

    async def delete(self, tenant: str, webhook_id: str, deadline: Deadline) -> None:
        def delete(connection: Connection) -> None:
            webhooks.delete(connection, _begin_change(connection, tenant, webhook_id).uid)

        await self._database.write(delete, deadline)

    async def rotate_secret(
        self, tenant: str, webhook_id: str, overlap: float | None, deadline: Deadline
    ) -> str:
        secret = _new_secret()
        overlap = self._settings.webhook_secret_overlap if overlap is None else overlap

        def rotate(connection: Connection) -> None:
            webhook = _begin_change(connection, tenant, webhook_id)
            webhooks.update(
                connection,
                webhook.uid,
                sealed_secret=self._vault.seal(secret),
                sealed_old_secret=webhook.sealed_secret if overlap else None,
                old_secret_expire_time=self._clock.now() + overlap,
            )

        await self._database.write(rotate, deadline)
        return secret

    async def redeliver(self, tenant: str, webhook_id: str, after: int | None, deadline: Deadline) -> None:
        """Only records the request. The webhook's courier then queues the events, in batches."""

        def request_replay(connection: Connection) -> None:
            webhook = _begin_change(connection, tenant, webhook_id)
            extent = journal.extent(connection, tenant)
            start = extent.pruned if after is None else after
            extent.require(start)
            if webhook.replaying:
                start = min(start, webhook.replay_after)
            webhooks.update(
                connection, webhook.uid, disabled=False, replay_after=start, replay_through=extent.head
            )

        await self._database.write(request_replay, deadline)

    async def list_deliveries(
        self,
        tenant: str,
        deadline: Deadline,
        *,
        webhook_id: str = "",
        event_id: str = "",
        state: DeliveryState | None = None,
        after: tuple[int, str] = (0, ""),
        count: int = 100,
    ) -> list[ListedDelivery]:
        def search(connection: Connection) -> list[ListedDelivery]:
            among = (
                [_require(connection, tenant, webhook_id)]
                if webhook_id
                else webhooks.of_tenant(connection, tenant)
            )
            ids = {webhook.uid: webhook.webhook_id for webhook in among}
            found = deliveries.search(
                connection, tenant, list(ids), event_id=event_id, state=state, after=after, count=count
            )
            return [ListedDelivery(ids[delivery.webhook_uid], delivery) for delivery in found]

        return await self._database.read(search, deadline)

    async def count_pending(self, deadline: Deadline) -> int:
        return await self._database.read(deliveries.count_pending, deadline)


def _new_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def _begin_change(connection: Connection, tenant: str, webhook_id: str) -> Webhook:
    journal.lock(connection, tenant)
    webhook = _require(connection, tenant, webhook_id)
    notify(connection, deliveries.TOPIC, webhook.uid)
    return webhook


def _require(connection: Connection, tenant: str, webhook_id: str) -> Webhook:
    webhook = webhooks.find(connection, tenant, webhook_id)
    if webhook is None:
        raise SandkeeperError(
            Reason.WEBHOOK_NOT_FOUND,
            f"there is no webhook '{webhook_id}'; ListWebhooks shows those there are",
        )
    return webhook
