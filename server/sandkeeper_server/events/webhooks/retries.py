"""What becomes of a delivery after an attempt. No I/O."""

from dataclasses import dataclass, replace
from datetime import UTC
from email.utils import parsedate_to_datetime
from http import HTTPStatus

from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.store.deliveries import Delivery, DeliveryState

_LONGEST_DELAY = 3600
_MOST_DOUBLINGS = 32


@dataclass(frozen=True, slots=True)
class Attempt:
    http_status: int = 0
    error: str = ""
    """Empty if the receiver took the event."""
    retry_after: str = ""
    """The reply's Retry-After header."""


def after_attempt(
    delivery: Delivery, attempt: Attempt, settings: EventSettings, now: float, jitter: float
) -> Delivery:
    """`jitter` is a random number from 0 to 1."""
    first_attempt_time = now if delivery.first_attempt_time is None else delivery.first_attempt_time
    give_up_time = first_attempt_time + settings.webhook_retry_period
    not_before = now + _seconds_asked(attempt.retry_after, now)
    next_attempt_time = None
    if not attempt.error:
        state = DeliveryState.DELIVERED
    elif attempt.http_status == HTTPStatus.GONE or not_before >= give_up_time:
        state = DeliveryState.FAILED
    else:
        state = DeliveryState.PENDING
        ceiling = min(
            settings.webhook_retry_delay * 2 ** min(delivery.attempts, _MOST_DOUBLINGS), _LONGEST_DELAY
        )
        next_attempt_time = min(max(now + ceiling * (1 + jitter) / 2, not_before), give_up_time)
    return replace(
        delivery,
        state=state,
        attempts=delivery.attempts + 1,
        http_status=attempt.http_status,
        error=attempt.error,
        first_attempt_time=first_attempt_time,
        next_attempt_time=next_attempt_time,
    )


def _seconds_asked(retry_after: str, now: float) -> float:
    """The header is a number of seconds or a date. Anything else asks for nothing."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        date = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return 0
    return max(0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now)


def refusal(host: str | None) -> str:
    """The error for a receiver whose address the rule does not permit."""
    return (
        f"{host} is a loopback or private address; the server's webhook_allowed_networks setting can allow it"
    )
