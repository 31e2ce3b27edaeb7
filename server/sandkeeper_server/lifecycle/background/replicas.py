"""Keeps this server's work in step with the store: after a restart, and as other replicas act or die."""

import asyncio
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sqlalchemy import Connection

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError, StartupError
from sandkeeper_server.lifecycle.concurrency import Alarm
from sandkeeper_server.lifecycle.instances.registry import ActiveInstances
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.providers.contract import SandboxProvider
from sandkeeper_server.providers.durable_files import flush
from sandkeeper_server.store import cleanups, sandboxes, servers
from sandkeeper_server.store.database import STORE_SECONDS, Database
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.tasks import OwnedTasks

SERVER_ID_FILE = "server-id"
_LEAVE_SECONDS = 2
_REMEMBER_DEAD_SECONDS = 24 * 3600


async def identify_server(database: Database, data_dir: Path) -> str:
    """The id is kept in the data directory, because the files of its host-bound sandboxes are there."""
    if not database.shared:
        return database.deployment
    path = data_dir / SERVER_ID_FILE
    try:
        return await asyncio.to_thread(_read_or_make_id, path)
    except OSError as error:
        raise StartupError(f"cannot keep this server's identity in {path}: {error.strerror}") from None


def _read_or_make_id(path: Path) -> str:
    with path.open("a+") as file:
        file.seek(0)
        if not (server_id := file.read().strip()):
            server_id = uuid.uuid4().hex
            print(server_id, file=file, flush=True)
            os.fsync(file.fileno())
            flush(path.parent)
    return server_id


@dataclass
class Replica:
    _database: Database
    _settings: LifecycleSettings
    _clock: Clock
    _server_id: str
    _address: str
    _providers: Mapping[str, SandboxProvider]
    _ledger: Ledger
    _instances: ActiveInstances
    _tasks: OwnedTasks
    alarm: Alarm
    _renewal_time: float | None = None
    _patient_until: float = 0

    async def enter(self) -> None:
        """Take a lease, and make the cleanups that this server held before its restart due at once."""
        now = self._clock.now()

        def tidy(connection: Connection) -> None:
            cleanups.release(connection, self._server_id, now)
            if self._database.shared:
                # A server that keeps no data directory, as in a Pod, has a new id at each start.
                servers.forget_dead(connection, now - _REMEMBER_DEAD_SECONDS)

        await self._database.write(tidy, Deadline.after(STORE_SECONDS))
        await self.renew_lease()

    async def renew_lease(self) -> None:
        await self._lease(self._settings.replica_lease, STORE_SECONDS)
        now = self._clock.now()
        if self._has_missed_renewal(now):
            self._patient_until = now + self._settings.replica_lease
        self._renewal_time = now

    def _has_missed_renewal(self, now: float) -> bool:
        """A renewal is due every third of a lease."""
        return self._renewal_time is not None and now - self._renewal_time > self._settings.replica_lease / 2

    def _may_take_over(self) -> bool:
        """What kept this server from the store may have kept the others too. They get a lease's time."""
        now = self._clock.now()
        return not self._database.shared or (now >= self._patient_until and not self._has_missed_renewal(now))

    async def leave(self) -> None:
        """Let the others take over now, rather than when the lease lapses."""
        if self._database.shared:
            with suppress(SandkeeperError):
                await self._lease(0, _LEAVE_SECONDS)

    async def _lease(self, seconds: float, budget: float) -> None:
        server = servers.Server(self._server_id, self._address, self._clock.now() + seconds)
        await self._database.write(lambda connection: servers.put(connection, server), Deadline.after(budget))

    def on_notification(self, key: str | None) -> None:
        if key is None:
            self.alarm.ring()
            return
        writer, _, uid = key.partition(" ")
        if writer != self._server_id and (self._instances.get(uid) or uid in self._ledger.watched):
            self._tasks.spawn(self._ledger.refresh(uid), f"refresh {uid}")

    async def sweep(self) -> None:
        """Resume this server's sandboxes, take over those of dead servers, and reread stale records."""
        me = self._server_id

        def read(connection: Connection) -> tuple[dict[str, tuple[str, int]], set[str]]:
            living = servers.living(connection, self._clock.now())
            return sandboxes.active(connection, me, self._providers), living | {me}

        active, living = await self._database.read(read, Deadline.after(STORE_SECONDS))
        known = {instance.record.uid: instance.record.version for instance in self._instances}
        stale = (known.keys() - active.keys()) | self._ledger.watched
        for uid, (owner, version) in active.items():
            if owner not in living and self._may_take_over():
                await self._ledger.change(uid, partial(_take_over, owner))
            elif known.get(uid, -1 if owner == me else version) != version:
                stale.add(uid)
        for uid in stale:
            await self._ledger.refresh(uid)


def _take_over(dead: str, record: SandboxRecord, ctx: ChangeContext) -> Change | None:
    return Change(replace(record, owner=ctx.server_id)) if record.owner == dead else None
