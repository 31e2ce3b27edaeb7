"""How long events are kept, and how webhooks are delivered."""

from pydantic import NonNegativeInt

from sandkeeper_server.net.addresses import AddressRange
from sandkeeper_server.units import PositiveSeconds, Seconds, SettingsGroup

_DAY = 86400


class EventSettings(SettingsGroup):
    event_retention: Seconds = 7 * _DAY
    """How long events and the records of their deliveries are kept. Zero is for ever."""

    webhook_allowed_networks: list[AddressRange] = []  # noqa: RUF012
    """Loopback and private ranges that webhooks may be sent to, such as 127.0.0.0/8."""

    webhook_timeout: PositiveSeconds = 15
    """How long a receiver has to answer one attempt."""

    webhook_retry_delay: PositiveSeconds = 2
    """The longest wait before a delivery's first retry. It doubles with each attempt, up to an hour."""

    webhook_retry_period: Seconds = _DAY
    """How long after its first attempt a delivery is retried before it is marked failed."""

    webhook_secret_overlap: Seconds = _DAY
    """How long the old secret also signs after a rotation, unless the request says otherwise."""

    webhook_lease: PositiveSeconds = 15
    """With replicas: how long after the one that delivers webhooks has died another may take over."""

    tenant_max_webhooks: NonNegativeInt = 100
    """How many webhooks each tenant may have. 0 is no limit."""
