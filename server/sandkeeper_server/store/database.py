"""Transactions in worker threads, each under a deadline."""

import asyncio
import contextvars
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError, StartupError
from sandkeeper_server.store import migrations, properties
from sandkeeper_server.store.backends import Backend, Failure, SqliteBackend
from sandkeeper_server.store.notifications import Notification, Notifications, take_pending
from sandkeeper_server.store.settings import StoreSettings
from sandkeeper_server.tasks import OwnedTasks

if TYPE_CHECKING:
    from sandkeeper_server.store.postgres import PostgresBackend

T = TypeVar("T")
logger = logging.getLogger(__name__)

STORE_SECONDS = 30
"""The time allowed for a transaction that no caller waits for."""

_ATTEMPTS = 3


class _Caller:
    """Lets a worker thread see whether anybody still waits for it."""

    def __init__(self, deadline: Deadline) -> None:
        self._expires_at = time.monotonic() + deadline.remaining()
        self.left = threading.Event()

    def require_waiting(self) -> None:
        if self.left.is_set() or time.monotonic() >= self._expires_at:
            raise DeadlineExceeded("store")


class Database:
    """`read` and `write` run `work(connection)` in one transaction, and return its result.

    An exception from `work` rolls the transaction back. `work` runs again after a deadlock, on a stale
    connection or a full disk, so it must change nothing but the database. On PostgreSQL writes run side by
    side at READ COMMITTED: guard an update by its WHERE clause, or lock the row first.
    """

    deployment: str
    """A random tag, made with the database, that marks this deployment's instances at a provider."""

    def __init__(self, backend: Backend, shared: "PostgresBackend | None") -> None:
        self._backend = backend
        self._shared = shared
        self._loop = asyncio.get_running_loop()
        self._readers = ThreadPoolExecutor(backend.reader_threads, "store-read")
        self._writers = ThreadPoolExecutor(backend.writer_threads, "store-write")
        self.notifications = Notifications()

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: StoreSettings, data_dir: Path) -> AsyncIterator[Self]:
        """Connect, and bring the schema up to date. Raises `StartupError`."""
        if settings.database_url:
            from sandkeeper_server.store.postgres import PostgresBackend

            postgres = PostgresBackend(settings.database_url.get_secret_value())
            database = cls(postgres, postgres)
        else:
            database = cls(SqliteBackend(data_dir), None)
        tasks = OwnedTasks()
        try:
            database.deployment = await asyncio.to_thread(database._prepare)
            if database._shared is not None:
                hub = database.notifications
                tasks.spawn(database._shared.listen(hub.deliver_missed, hub.deliver_payload), "notifications")
            yield database
        finally:
            await tasks.close()
            await asyncio.to_thread(database._close)

    @property
    def location(self) -> str:
        return self._backend.location

    @property
    def shared(self) -> bool:
        """Whether other servers may be using this database."""
        return self._shared is not None

    async def read(self, work: Callable[[Connection], T], deadline: Deadline) -> T:
        """`work` sees one snapshot, which holds every write that has returned."""
        return await self._run(work, deadline, write=False)

    async def write(self, work: Callable[[Connection], T], deadline: Deadline) -> T:
        """Returns once the commit is on disk.

        If the caller is cancelled or runs out of time, the write is dropped, unless its commit has begun.
        A commit always wakes its listeners.
        """
        return await self._run(work, deadline, write=True)

    async def _run(self, work: Callable[[Connection], T], deadline: Deadline, *, write: bool) -> T:
        async with deadline.phase("store"):
            caller = _Caller(deadline)
            threads = self._writers if write else self._readers
            context = contextvars.copy_context()
            try:
                return await self._loop.run_in_executor(
                    threads, context.run, self._transact, work, caller, write
                )
            except asyncio.CancelledError:
                caller.left.set()
                raise

    def _transact(self, work: Callable[[Connection], T], caller: _Caller, write: bool) -> T:
        engine = self._backend.writer if write else self._backend.reader
        attempts_left = _ATTEMPTS
        while True:
            attempts_left -= 1
            committing = False
            caller.require_waiting()
            try:
                with engine.connect() as connection:
                    take_pending(connection)  # Left by a transaction that rolled back.
                    self._backend.begin(connection, write=write)
                    result = work(connection)
                    if write:
                        pending = self._broadcast(connection)
                        caller.require_waiting()
                        committing = True
                        self._commit(connection, pending)
                    return result
            except DBAPIError as error:
                failure = self._backend.classify(error)
                if failure is None:
                    raise
                rolled_back = failure is Failure.CONFLICT or (error.connection_invalidated and not committing)
                if failure is Failure.DISK_FULL and attempts_left:
                    rolled_back = self._backend.make_room()
                if not (rolled_back and attempts_left):
                    logger.warning("%s: %s", self._backend.location, error.orig)
                    raise _public_error(failure) from None

    def _broadcast(self, connection: Connection) -> set[Notification]:
        pending = take_pending(connection)
        if self._shared is not None:
            for notification in pending:
                self._shared.broadcast(connection, self.notifications.to_payload(notification))
        return pending

    def _commit(self, connection: Connection, pending: set[Notification]) -> None:
        try:
            connection.commit()
        finally:
            # A commit whose answer was lost may still have happened.
            if pending:
                self._loop.call_soon_threadsafe(self.notifications.deliver, pending)

    def _prepare(self) -> str:
        try:
            with self._backend.writer.connect() as connection:
                self._backend.begin(connection, write=True)
                self._backend.exclude_other_migrators(connection)
                migrations.upgrade(connection)
                if why := properties.get(connection, properties.CLOSED):
                    raise StartupError(f"cannot use the database {self._backend.location}: {why}")
                deployment = properties.deployment_tag(connection)
                connection.commit()
                return deployment
        except DBAPIError as error:
            raise StartupError(f"cannot open the database {self._backend.location}: {error.orig}") from None

    def _close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writers.shutdown(cancel_futures=True)
        self._backend.dispose()


def is_store_failure(error: SandkeeperError) -> bool:
    """Whether the store was down or slow, which says nothing about a sandbox or its provider."""
    timed_out = isinstance(error, DeadlineExceeded) and error.phase == "store"
    return timed_out or error.reason is Reason.STORE_UNAVAILABLE


def _public_error(failure: Failure) -> SandkeeperError:
    if failure is Failure.DISK_FULL:
        return SandkeeperError(
            Reason.DISK_FULL, "the disk that holds the server's database is full; free some space on it"
        )
    return SandkeeperError(
        Reason.STORE_UNAVAILABLE, "the server cannot use its database at the moment; try again", retry_after=1
    )
