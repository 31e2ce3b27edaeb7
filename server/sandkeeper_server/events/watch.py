"""Follows the journal for any number of watchers.

Each watched tenant has one feed, which reads new events once after their commit and keeps the latest. A
watcher is only a position. It takes the next event from the feed if it is there, and from the store if
not. So past and new events come from the same loop, with no switch between them in which one could be lost,
and nothing queues up for a watcher that stops reading.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.store import journal
from sandkeeper_server.store.database import STORE_SECONDS, Database
from sandkeeper_server.store.event_model import Event, EventFilter
from sandkeeper_server.store.journal_pages import Page, read_page

Message = TypeVar("Message")

RECENT_EVENTS = 1024
_PAGE_SIZE = 128


@dataclass(frozen=True, slots=True)
class Progress:
    """Every matching event up to this position has been given."""

    position: int


class _Feed(Generic[Message]):
    def __init__(self, database: Database, tenant: str, encode: Callable[[Event], Message]) -> None:
        self.watchers = 0
        self.head = 0
        self.recent: dict[int, tuple[Event, Message]] = {}
        self._database = database
        self._tenant = tenant
        self._encode = encode
        self._stale = asyncio.Event()
        self._advanced = asyncio.Event()
        # The feed serves every watcher, so it belongs to no call's trace.
        self.task = asyncio.create_task(self._follow(), name="event feed", context=contextvars.Context())
        self.task.add_done_callback(lambda _: self._advanced.set())

    async def wait(self, until: float) -> None:
        """Wait for the head to move, or for a time on the loop's clock. Raises what ended the feed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await self._advanced.wait()
        if self.task.done():
            self.task.result()

    async def _follow(self) -> None:
        with self._database.notifications.listening(journal.TOPIC, self._on_commit):
            extent = await _read_extent(self._database, self._tenant, Deadline.after(STORE_SECONDS))
            self._advance(extent.head)
            while True:
                await self._stale.wait()
                self._stale.clear()
                deadline = Deadline.after(STORE_SECONDS)
                page = await _read(self._database, self._tenant, EventFilter(), self.head, deadline)
                for event in page.events:
                    self.recent[event.position] = event, self._encode(event)
                    self.recent.pop(event.position - RECENT_EVENTS, None)
                self._advance(page.position)
                if page.has_more:
                    self._stale.set()

    def _on_commit(self, tenant: str | None) -> None:
        if tenant in (self._tenant, None):
            self._stale.set()

    def _advance(self, head: int) -> None:
        self.head = head
        self._advanced.set()
        self._advanced.clear()


class Watchers(Generic[Message]):
    def __init__(self, database: Database, encode: Callable[[Event], Message], keep_alive: float) -> None:
        self._database = database
        self._encode = encode
        self._keep_alive = keep_alive
        self._feeds: dict[str, _Feed[Message]] = {}

    async def watch(
        self, tenant: str, wanted: EventFilter, after: int | None, deadline: Deadline, *, from_beginning: bool
    ) -> AsyncGenerator[Message | Progress, None]:
        """Give `Progress` first and whenever it has been quiet, and each matching event once, in order.

        With no position it begins now. `deadline` bounds the reads; the caller ends the stream.
        """
        loop = asyncio.get_running_loop()
        extent = await _read_extent(self._database, tenant, deadline.within(STORE_SECONDS))
        position = after if after is not None else extent.pruned if from_beginning else extent.head
        extent.require(position)
        async with self._join(tenant) as feed:
            progress_due = loop.time()
            while True:
                if loop.time() >= progress_due:
                    yield Progress(position)
                    progress_due = loop.time() + self._keep_alive
                if entry := feed.recent.get(position + 1):
                    position += 1
                    messages = [entry[1]] if wanted.matches(entry[0]) else []
                elif position < feed.head:
                    page = await _read(
                        self._database, tenant, wanted, position, deadline.within(STORE_SECONDS)
                    )
                    position = page.position
                    messages = [self._encode(event) for event in page.events]
                else:
                    await feed.wait(progress_due)
                    continue
                for message in messages:
                    yield message
                    progress_due = loop.time() + self._keep_alive

    @contextlib.asynccontextmanager
    async def _join(self, tenant: str) -> AsyncIterator[_Feed[Message]]:
        feed = self._feeds.get(tenant)
        if feed is None or feed.task.done():
            feed = self._feeds[tenant] = _Feed(self._database, tenant, self._encode)
        feed.watchers += 1
        try:
            yield feed
        finally:
            feed.watchers -= 1
            if not feed.watchers:
                if self._feeds.get(tenant) is feed:
                    del self._feeds[tenant]
                feed.task.cancel()
                await asyncio.gather(feed.task, return_exceptions=True)


async def _read_extent(database: Database, tenant: str, deadline: Deadline) -> journal.Extent:
    return await database.read(lambda connection: journal.extent(connection, tenant), deadline)


async def _read(database: Database, tenant: str, wanted: EventFilter, after: int, deadline: Deadline) -> Page:
    return await database.read(
        lambda connection: read_page(connection, tenant, wanted, after, _PAGE_SIZE), deadline
    )
