"""Keeps a courier running for each webhook that has something to deliver."""

import asyncio

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.events.leased_jobs import keep_trying
from sandkeeper_server.events.webhooks.courier import Courier, CourierTools
from sandkeeper_server.store import deliveries, webhooks
from sandkeeper_server.store.database import STORE_SECONDS
from sandkeeper_server.tasks import OwnedTasks


class Dispatcher:
    def __init__(self, tools: CourierTools) -> None:
        self._tools = tools
        self._couriers: dict[str, Courier] = {}
        self._tasks = OwnedTasks()
        self._may_have_missed = asyncio.Event()

    async def run(self) -> None:
        """Deliver until cancelled."""
        try:
            with self._tools.database.notifications.listening(deliveries.TOPIC, self._on_change):
                while True:
                    self._may_have_missed.clear()
                    await keep_trying(self._wake_all, "finding webhooks", self._tools.clock)
                    await self._may_have_missed.wait()
        finally:
            await self._tasks.close()
            self._couriers.clear()

    async def _wake_all(self) -> None:
        for uid in await self._tools.database.read(webhooks.enabled_uids, Deadline.after(STORE_SECONDS)):
            self._on_change(uid)

    def _on_change(self, webhook_uid: str | None) -> None:
        if webhook_uid is None:
            self._may_have_missed.set()
            return
        if webhook_uid not in self._couriers:
            self._couriers[webhook_uid] = Courier(webhook_uid, self._tools)
            self._tasks.spawn(self._run_courier(webhook_uid), "webhook courier")
        self._couriers[webhook_uid].wake()

    async def _run_courier(self, webhook_uid: str) -> None:
        courier = self._couriers[webhook_uid]
        # A wake-up may arrive just as the courier finds its queue empty.
        while courier.woken:
            await keep_trying(courier.run, "webhook delivery", self._tools.clock)
        del self._couriers[webhook_uid]
