"""Works through one webhook's queue. Couriers share nothing, so a slow receiver delays no other."""

import asyncio
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from sqlalchemy import Connection

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.events.webhooks.retries import Attempt, after_attempt
from sandkeeper_server.events.webhooks.sender import Sender
from sandkeeper_server.store import deliveries, journal, webhooks
from sandkeeper_server.store.database import STORE_SECONDS, Database
from sandkeeper_server.store.deliveries import Delivery, DeliveryState
from sandkeeper_server.store.event_model import Event
from sandkeeper_server.store.journal_pages import read_page
from sandkeeper_server.store.vault import Vault
from sandkeeper_server.store.webhooks import Webhook
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)

PARALLEL_ATTEMPTS = 16
# To keep a sandbox's events in order, each waits for the one before it, but for no longer than this.
_ORDER_SECONDS = 1
_REPLAY_BATCH = 200


@dataclass(frozen=True)
class CourierTools:
    database: Database
    vault: Vault
    sender: Sender
    clock: Clock
    settings: EventSettings
    encode_body: Callable[[Event], str]


@dataclass(frozen=True)
class _Sending:
    sandbox_uid: str
    task: asyncio.Task[Delivery]


@dataclass(frozen=True)
class _Plan:
    webhook: Webhook
    due: list[tuple[Delivery, Event]]
    next_attempt_time: float | None


class Courier:
    """A delivery stays pending until its outcome is stored, so none is lost if the courier is stopped."""

    def __init__(self, webhook_uid: str, tools: CourierTools) -> None:
        self._uid = webhook_uid
        self._tools = tools
        self._woken = asyncio.Event()
        self._sending: dict[int, _Sending] = {}
        self._tasks = OwnedTasks()

    def wake(self) -> None:
        self._woken.set()

    @property
    def woken(self) -> bool:
        return self._woken.is_set()

    async def run(self) -> None:
        """Returns when nothing is pending, or the webhook is disabled or gone."""
        database = self._tools.database
        try:
            while True:
                self._woken.clear()
                await self._store_outcomes()
                planning = partial(self._plan, frozenset(self._sending))
                plan = await database.read(planning, Deadline.after(STORE_SECONDS))
                if plan is None:
                    return
                for delivery, event in plan.due:
                    self._launch(plan.webhook, delivery, event)
                if plan.webhook.replaying:
                    await self._replay(plan.webhook.tenant)
                elif self._sending or plan.next_attempt_time is not None:
                    await self._wait(plan.next_attempt_time)
                else:
                    return
        finally:
            await self._tasks.close()
            # Unsaved outcomes stay in memory for the next run, so a failed write does not cause a resend.
            self._sending = {
                key: sending for key, sending in self._sending.items() if not sending.task.cancelled()
            }

    def _plan(self, being_sent: frozenset[int], connection: Connection) -> _Plan | None:
        webhook = webhooks.get(connection, self._uid)
        if webhook is None or webhook.disabled:
            return None
        upcoming = deliveries.upcoming(connection, self._uid, PARALLEL_ATTEMPTS)
        waiting = [delivery for delivery in upcoming if delivery.position not in being_sent]
        waiting = waiting[: PARALLEL_ATTEMPTS - len(being_sent)]
        now = self._tools.clock.now()
        due = [delivery for delivery in waiting if (delivery.next_attempt_time or 0) <= now]
        events = journal.events_at(connection, webhook.tenant, [delivery.position for delivery in due])
        later = waiting[len(due) :]
        return _Plan(
            webhook, list(zip(due, events, strict=True)), later[0].next_attempt_time if later else None
        )

    def _launch(self, webhook: Webhook, delivery: Delivery, event: Event) -> None:
        earlier = [sending.task for sending in self._sending.values() if sending.sandbox_uid == event.uid]
        task = self._tasks.spawn(self._attempt(webhook, delivery, event, earlier[-1:]), "webhook attempt")
        task.add_done_callback(lambda _: self.wake())
        self._sending[delivery.position] = _Sending(event.uid, task)

    async def _attempt(
        self, webhook: Webhook, delivery: Delivery, event: Event, earlier: list[asyncio.Task[Delivery]]
    ) -> Delivery:
        tools = self._tools
        if earlier:
            await asyncio.wait(earlier, timeout=_ORDER_SECONDS)
        try:
            secrets = [tools.vault.open(sealed) for sealed in webhook.sealed_secrets_at(tools.clock.now())]
            url = tools.vault.open(webhook.sealed_url)
            attempt = await tools.sender.send(url, event.event_id, tools.encode_body(event), secrets)
        except Exception:
            # Count it as a failed attempt, so that it does not block later events.
            logger.exception("could not send event %s", event.event_id)
            attempt = Attempt(error="a fault in Sandkeeper; the server's log has the details")
        return after_attempt(delivery, attempt, tools.settings, tools.clock.now(), random.random())

    async def _store_outcomes(self) -> None:
        outcomes = [sending.task.result() for sending in self._sending.values() if sending.task.done()]
        if not outcomes:
            return
        gone = any(delivery.http_status == HTTPStatus.GONE for delivery in outcomes)

        def store(connection: Connection) -> None:
            if gone:
                journal.lock(connection, outcomes[0].tenant)
            deliveries.save(connection, outcomes)
            if gone:
                webhooks.update(connection, self._uid, disabled=True, replay_through=0)
                deliveries.fail_pending(connection, self._uid, "the webhook was disabled by a 410 answer")

        await self._tools.database.write(store, Deadline.after(STORE_SECONDS))
        for delivery in outcomes:
            del self._sending[delivery.position]
            if delivery.state is DeliveryState.FAILED:
                logger.warning("gave up delivering event %s: %s", delivery.event_id, delivery.error)

    async def _replay(self, tenant: str) -> None:
        queue_batch = partial(self._queue_replay_batch, tenant)
        for event in await self._tools.database.write(queue_batch, Deadline.after(STORE_SECONDS)):
            # An attempt that began before the redelivery was asked for does not count as it.
            if sending := self._sending.pop(event.position, None):
                sending.task.cancel()

    def _queue_replay_batch(self, tenant: str, connection: Connection) -> list[Event]:
        extent = journal.lock(connection, tenant)
        if (webhook := webhooks.get(connection, self._uid)) is None:
            return []
        after = max(webhook.replay_after, extent.pruned)
        page = read_page(connection, webhook.tenant, webhook.wanted, after, _REPLAY_BATCH)
        events = [event for event in page.events if event.position <= webhook.replay_through]
        deliveries.enqueue_again(connection, self._uid, events)
        webhooks.update(connection, self._uid, replay_after=page.position)
        return events

    async def _wait(self, until: float | None) -> None:
        if until is None:
            await self._woken.wait()
            return
        clock = self._tools.clock
        alarm = self._tasks.spawn(clock.sleep(until - clock.now()), "webhook retry")
        alarm.add_done_callback(lambda task: None if task.cancelled() else self.wake())
        await self._woken.wait()
        alarm.cancel()
