"""Webhook delivery and retention, on a real store and with real receivers."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.events.background import delivering_events
from sandkeeper_server.events.retention import Retention
from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.events.webhooks.courier import PARALLEL_ATTEMPTS
from sandkeeper_server.store import journal, leases
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.deliveries import DeliveryState
from sandkeeper_server.store.event_model import EventFilter
from sandkeeper_server.store.vault import Vault
from tests.harness.receiver import Receiver
from tests.harness.store import append, read, write
from tests.harness.waiting import eventually

DAY = 86400
SETTINGS = {
    "webhook_allowed_networks": ["127.0.0.1"],
    "webhook_retry_delay": 0.02,
    "webhook_timeout": 3600,
    "event_retention": 0,
}
on_postgres = pytest.mark.parametrize("store_settings", ["postgres"], indirect=True)


class ShiftedClock(Clock):
    """Runs ahead of real time by `shift`, which cuts sleeps short."""

    shift = 0

    def now(self):
        return super().now() + self.shift

    async def sleep(self, seconds):
        end = self.now() + seconds
        await eventually(lambda: self.now() >= end, timeout=None)


@pytest.fixture
def clock():
    return ShiftedClock()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def serving(database, clock):
    @asynccontextmanager
    async def serve(database=database, name="only", **settings):
        def encode(event):
            return json.dumps({"position": event.position, "by": name})

        settings = EventSettings(**SETTINGS | settings)
        async with delivering_events(database, Vault("key"), clock, settings, encode) as registry:
            yield registry

    return serve


@pytest.fixture
async def registry(serving):
    async with serving() as registry:
        yield registry


@pytest.fixture
def strict_order(monkeypatch):
    """Otherwise an attempt that takes a second is overtaken by the next."""
    monkeypatch.setattr("sandkeeper_server.events.webhooks.courier._ORDER_SECONDS", 3600)


def soon():
    return Deadline.after(60)


async def subscribe(registry, receiver, webhook_id="hook", tenant="acme", **wanted):
    """Returns the secret."""
    return (await registry.create(tenant, webhook_id, receiver.url, EventFilter(**wanted), soon()))[1]


async def until_deliveries(registry, *expected):
    """Wait until the (state, attempts) of the deliveries are these, and return the deliveries."""

    async def reached():
        found = [listed.delivery for listed in await registry.list_deliveries("acme", soon())]
        return [(delivery.state, delivery.attempts) for delivery in found] == list(expected) and found

    return await eventually(reached)


def positions(posts):
    return [posted.event["position"] for posted in posts]


@pytest.mark.usefixtures("strict_order")
async def test_a_webhook_gets_its_tenants_later_matching_events_in_order(database, registry, receiver):
    await append(database, labels={"team": "a"})
    secret = await subscribe(registry, receiver, labels={"team": "a"})
    await append(database, labels={"team": "b"})
    await append(database, labels={"team": "a"}, tenant="other")
    events = await append(database, 5, labels={"team": "a"})
    await until_deliveries(registry, *[("delivered", 1)] * 5)
    assert [posted.event_id for posted in receiver.posts] == [event.event_id for event in events]
    assert all(posted.verifies(secret) for posted in receiver.posts)


@pytest.mark.usefixtures("strict_order")
async def test_a_retry_honours_retry_after_is_signed_afresh_and_blocks_nothing(
    database, registry, receiver, clock
):
    receiver.answer = lambda _: (503, {"retry-after": "200"}) if len(receiver.posts) == 1 else 204
    secret = await subscribe(registry, receiver)
    await append(database, 2)
    waiting, _ = await until_deliveries(registry, ("pending", 1), ("delivered", 1))
    assert (waiting.http_status, waiting.next_attempt_time) == (503, waiting.first_attempt_time + 200)
    assert await registry.count_pending(soon()) == 1
    clock.shift = 200
    await append(database)
    await until_deliveries(registry, ("delivered", 2), ("delivered", 1), ("delivered", 1))
    first, retry = (posted for posted in receiver.posts if posted.event_id == waiting.event_id)
    assert int(retry.headers["webhook-timestamp"]) >= int(first.headers["webhook-timestamp"]) + 200
    assert retry.verifies(secret)


async def test_a_delivery_is_retried_unprompted_and_then_marked_failed(database, registry, receiver, clock):
    receiver.answer = lambda _: 500
    await subscribe(registry, receiver)
    await append(database)
    await eventually(lambda: len(receiver.posts) >= 3)
    clock.shift = DAY
    (listed,) = await eventually(lambda: registry.list_deliveries("acme", soon(), state=DeliveryState.FAILED))
    assert (listed.delivery.http_status, listed.delivery.next_attempt_time) == (500, None)


async def test_a_receiver_that_hangs_delays_no_other_and_is_not_flooded(database, registry, receiver):
    with Receiver() as stuck:
        stuck.answer = stuck.hang
        await subscribe(registry, stuck, "stuck")
        await subscribe(registry, receiver)
        await append(database, 40)
        await eventually(lambda: len(receiver.accepted()) == 40 and len(stuck.posts) >= PARALLEL_ATTEMPTS)
        assert len(stuck.posts) == PARALLEL_ATTEMPTS


async def test_gone_disables_a_webhook_and_redelivery_fills_the_gap(database, registry, receiver):
    answers = {1: 204, 2: (503, {"retry-after": "3600"}), 3: 410}
    receiver.answer = lambda posted: answers[posted.event["position"]]
    await subscribe(registry, receiver, event_types=frozenset(["sandbox.created"]))
    await append(database, 2)
    await until_deliveries(registry, ("delivered", 1), ("pending", 1))
    await append(database)
    await until_deliveries(registry, ("delivered", 1), ("failed", 1), ("failed", 1))
    assert [webhook.disabled for webhook in await registry.list_webhooks("acme", soon())] == [True]

    await append(database)
    await append(database, event_type="sandbox.stopped")
    receiver.answer = lambda _: 204
    await registry.redeliver("acme", "hook", 1, soon())
    await append(database)
    await until_deliveries(registry, *[("delivered", 1)] * 5)
    assert sorted(positions(receiver.accepted())) == [1, 2, 3, 4, 6]


async def test_redelivery_goes_through_more_events_than_one_batch(database, registry, receiver, monkeypatch):
    monkeypatch.setattr("sandkeeper_server.events.webhooks.courier._REPLAY_BATCH", 3)
    await append(database, 10)
    await subscribe(registry, receiver)
    await registry.redeliver("acme", "hook", None, soon())
    await until_deliveries(registry, *[("delivered", 1)] * 10)
    assert sorted(positions(receiver.posts)) == list(range(1, 11))


async def test_an_attempt_under_way_does_not_count_as_the_redelivery(database, registry, receiver):
    receiver.answer = lambda _: receiver.hang() if len(receiver.posts) == 1 else 204
    await subscribe(registry, receiver)
    await append(database)
    await eventually(lambda: receiver.posts)
    await registry.redeliver("acme", "hook", None, soon())
    await until_deliveries(registry, ("delivered", 1))
    assert positions(receiver.posts) == [1, 1]


async def test_after_a_rotation_both_secrets_sign_until_the_overlap_ends(database, registry, receiver, clock):
    async def next_delivery_verifies(*secrets):
        (event,) = await append(database)
        posts = await eventually(lambda: [post for post in receiver.posts if post.event_id == event.event_id])
        return [posts[0].verifies(secret) for secret in secrets]

    first = await subscribe(registry, receiver)
    second = await registry.rotate_secret("acme", "hook", 120, soon())
    assert await next_delivery_verifies(first, second) == [True, True]
    clock.shift = 120
    assert await next_delivery_verifies(first, second) == [False, True]
    third = await registry.rotate_secret("acme", "hook", 0, soon())
    assert await next_delivery_verifies(second, third) == [False, True]


@pytest.mark.usefixtures("strict_order")
async def test_an_attempt_that_a_shutdown_interrupts_is_made_again(database, serving, receiver):
    receiver.answer = receiver.hang
    async with serving() as registry:
        await subscribe(registry, receiver)
        await append(database)
        await eventually(lambda: receiver.posts)
    await append(database)
    receiver.answer = lambda _: 204
    async with serving() as registry:
        await until_deliveries(registry, ("delivered", 1), ("delivered", 1))
    assert positions(receiver.posts) == [1, 1, 2]


async def test_an_outcome_that_cannot_be_stored_yet_is_not_sent_again(
    database, registry, receiver, monkeypatch
):
    monkeypatch.setattr("sandkeeper_server.events.leased_jobs._RETRY_SECONDS", 0.01)
    refusals = []

    def refuse(*_):
        refusals.append(1)
        raise SandkeeperError(Reason.DISK_FULL, "full")

    await subscribe(registry, receiver)
    with monkeypatch.context() as patch:
        patch.setattr("sandkeeper_server.store.deliveries.save", refuse)
        await append(database)
        await eventually(lambda: len(refusals) >= 3)
    await until_deliveries(registry, ("delivered", 1))
    assert len(receiver.posts) == 1


async def test_a_deleted_webhooks_deliveries_do_not_pass_to_its_namesake(database, registry, receiver):
    release = threading.Event()
    receiver.answer = lambda _: release.wait() and 500
    await subscribe(registry, receiver)
    await append(database)
    await eventually(lambda: receiver.posts)
    await registry.delete("acme", "hook", soon())
    release.set()
    receiver.answer = lambda _: 204
    await subscribe(registry, receiver)
    await append(database)
    await until_deliveries(registry, ("delivered", 1))
    assert (positions(receiver.posts), await registry.count_pending(soon())) == ([1, 2], 0)


async def test_a_repeated_create_shows_the_secret_only_for_a_while(registry, receiver, clock):
    first, retried = await asyncio.gather(subscribe(registry, receiver), subscribe(registry, receiver))
    assert first == retried != ""
    clock.shift = 300
    assert await subscribe(registry, receiver) == ""


async def test_another_tenant_cannot_see_or_change_a_webhook(database, registry, receiver):
    await subscribe(registry, receiver)
    (event,) = await append(database)
    assert await registry.list_webhooks("other", soon()) == []
    assert await registry.list_deliveries("other", soon(), event_id=event.event_id) == []
    for call in (
        registry.delete("other", "hook", soon()),
        registry.rotate_secret("other", "hook", None, soon()),
        registry.redeliver("other", "hook", None, soon()),
        registry.list_deliveries("other", soon(), webhook_id="hook"),
    ):
        with pytest.raises(SandkeeperError) as raised:
            await call
        assert raised.value.reason is Reason.WEBHOOK_NOT_FOUND


async def test_old_events_go_but_those_a_webhook_awaits_get_one_retry_period_more(
    database, serving, receiver, clock
):
    async def pruned_after(seconds):
        clock.shift = seconds
        await Retention(database, clock, EventSettings(event_retention=DAY)).prune()
        return (await read(database, journal.extent, "acme")).pruned

    receiver.answer = receiver.hang
    await append(database, 210, time=clock.now())
    async with serving() as registry:
        await subscribe(registry, receiver)
    await append(database, 2, time=clock.now())
    assert [await pruned_after(days * DAY) for days in (0.9, 1.1, 2.1)] == [0, 210, 212]
    assert await registry.list_deliveries("acme", soon()) == []


@on_postgres
async def test_one_replica_delivers_at_a_time_and_another_takes_over(
    database, store_settings, tmp_path, serving, receiver, clock
):
    async with Database.open(store_settings, tmp_path) as replica, AsyncExitStack() as first:
        await first.enter_async_context(serving(name="first"))
        await eventually(lambda: read(database, lambda c: c.execute(leases.leases.select()).all()))
        async with serving(replica, "second") as registry:
            await subscribe(registry, receiver)
            await append(replica, 3)
            await until_deliveries(registry, *[("delivered", 1)] * 3)
            await first.aclose()
            await append(database)
            clock.shift = 4
            await until_deliveries(registry, *[("delivered", 1)] * 4)
    assert [posted.event["by"] for posted in receiver.posts] == ["first"] * 3 + ["second"]


@on_postgres
async def test_a_replica_that_loses_the_lease_stops_delivering(database, registry, receiver, clock):
    def attempting():
        return "webhook attempt" in {task.get_name() for task in asyncio.all_tasks()}

    receiver.answer = receiver.hang
    await subscribe(registry, receiver)
    await append(database)
    await eventually(attempting)
    await write(database, leases.acquire, "event delivery", "usurper", clock.now() + 3600, 3600)
    clock.shift = 4
    await eventually(lambda: not attempting())
