"""The webhooks that tenants have registered."""

from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Double,
    Table,
    Text,
    UniqueConstraint,
    bindparam,
    select,
)

from sandkeeper_server.store.event_model import EventFilter
from sandkeeper_server.store.schema import metadata

webhooks = Table(
    "webhooks",
    metadata,
    Column("uid", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("webhook_id", Text, nullable=False),
    Column("sealed_url", Text, nullable=False),
    Column("event_types", JSON, nullable=False),
    Column("labels", JSON, nullable=False),
    Column("create_time", Double, nullable=False),
    Column("sealed_secret", Text, nullable=False),
    Column("sealed_old_secret", Text),
    Column("old_secret_expire_time", Double),
    Column("disabled", Boolean, nullable=False),
    Column("replay_after", BigInteger, nullable=False),
    Column("replay_through", BigInteger, nullable=False),
    UniqueConstraint("tenant", "webhook_id"),
)

_FILTERS = select(webhooks.c.uid, webhooks.c.event_types, webhooks.c.labels).where(
    webhooks.c.tenant == bindparam("tenant"), ~webhooks.c.disabled
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Webhook:
    uid: str
    tenant: str
    webhook_id: str
    sealed_url: str
    """Many receivers put a token in their URL."""
    event_types: list[str]
    labels: dict[str, str]
    create_time: float
    sealed_secret: str
    sealed_old_secret: str | None = None
    old_secret_expire_time: float | None = None
    disabled: bool = False
    replay_after: int = 0
    replay_through: int = 0
    """With `replay_after`, the stretch of the journal that is still to be queued again."""

    @property
    def wanted(self) -> EventFilter:
        return _to_filter(self.event_types, self.labels)

    @property
    def replaying(self) -> bool:
        return self.replay_after < self.replay_through

    @property
    def rotated(self) -> bool:
        return self.old_secret_expire_time is not None

    def sealed_secrets_at(self, now: float) -> list[str]:
        if self.sealed_old_secret and now < (self.old_secret_expire_time or 0):
            return [self.sealed_secret, self.sealed_old_secret]
        return [self.sealed_secret]


def insert(connection: Connection, webhook: Webhook) -> None:
    connection.execute(webhooks.insert(), asdict(webhook))


def update(connection: Connection, uid: str, **changes: Any) -> None:
    connection.execute(webhooks.update().where(webhooks.c.uid == uid), changes)


def delete(connection: Connection, uid: str) -> None:
    """Its deliveries, which may be millions, are ignored from now on and go when their events do."""
    connection.execute(webhooks.delete().where(webhooks.c.uid == uid))


def get(connection: Connection, uid: str) -> Webhook | None:
    return next(iter(_select(connection, webhooks.c.uid == uid)), None)


def find(connection: Connection, tenant: str, webhook_id: str) -> Webhook | None:
    named = (webhooks.c.tenant == tenant) & (webhooks.c.webhook_id == webhook_id)
    return next(iter(_select(connection, named)), None)


def of_tenant(connection: Connection, tenant: str) -> list[Webhook]:
    """In order of id. A quota keeps them few."""
    return sorted(_select(connection, webhooks.c.tenant == tenant), key=lambda webhook: webhook.webhook_id)


def enabled_uids(connection: Connection) -> list[str]:
    return list(connection.scalars(select(webhooks.c.uid).where(~webhooks.c.disabled)))


def filters(connection: Connection, tenant: str) -> dict[str, EventFilter]:
    """Of the webhooks that take events, by uid."""
    rows = connection.execute(_FILTERS, {"tenant": tenant})
    return {uid: _to_filter(event_types, labels) for uid, event_types, labels in rows}


def _select(connection: Connection, condition: ColumnElement[bool]) -> list[Webhook]:
    return [Webhook(**row._asdict()) for row in connection.execute(select(webhooks).where(condition))]


def _to_filter(event_types: list[str], labels: dict[str, str]) -> EventFilter:
    return EventFilter(event_types=frozenset(event_types), labels=labels)
