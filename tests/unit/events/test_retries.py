from email.utils import formatdate
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.events.webhooks.retries import Attempt, after_attempt
from sandkeeper_server.store.deliveries import Delivery, DeliveryState

NEW = Delivery(tenant="acme", position=1, webhook_uid="w", event_id="e")
SETTINGS = EventSettings()
NOW = 1_800_000_000


@given(st.floats(0, 1))
def test_retries_begin_within_five_seconds_back_off_and_end_after_a_day(jitter):
    delivery, times = NEW, [NOW]
    while (
        delivery := after_attempt(delivery, Attempt(500, "no"), SETTINGS, times[-1], jitter)
    ).next_attempt_time:
        times.append(delivery.next_attempt_time)
    waits = [later - earlier for earlier, later in pairwise(times)]
    assert 0 < waits[0] < 5
    assert waits[1] == pytest.approx(2 * waits[0], abs=0.001)
    assert 1800 <= round(max(waits)) <= 3600
    assert (times[-1], delivery.state, delivery.attempts) == (NOW + 86400, DeliveryState.FAILED, len(times))


@pytest.mark.parametrize(
    ("header", "wait"),
    [
        ("120", 120),
        (" 7200 ", 7200),
        (formatdate(NOW + 90, usegmt=True), 90),
        (formatdate(NOW + 90), 90),
        (formatdate(NOW - 90, usegmt=True), 2),
        ("0", 2),
        ("-5", 2),
        ("nan", 2),
        ("soon", 2),
    ],
)
def test_retry_after_lengthens_the_wait(header, wait):
    assert after_attempt(NEW, Attempt(429, "no", header), SETTINGS, NOW, 1).next_attempt_time == NOW + wait


@pytest.mark.parametrize("attempt", [Attempt(410, "gone"), Attempt(503, "no", "9" * 5000)])
def test_a_receiver_that_is_gone_or_asks_for_more_than_the_retry_period_fails_the_delivery(attempt):
    delivery = after_attempt(NEW, attempt, SETTINGS, NOW, 0)
    assert (delivery.state, delivery.next_attempt_time) == (DeliveryState.FAILED, None)


@given(st.text())
def test_no_retry_after_header_spoils_a_success(header):
    assert after_attempt(NEW, Attempt(200, "", header), SETTINGS, NOW, 0).state is DeliveryState.DELIVERED
