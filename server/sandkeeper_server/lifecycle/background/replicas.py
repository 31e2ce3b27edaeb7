"""Keeps this server's work in step with the store: after a restart, and as other replicas act or die."""

import asyncio
import os
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

from sqlalchemy import Connection

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import StartupError
from sandkeeper_server.lifecycle.instances.runs import Runs
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.rules.changes import Change, Occasion
from sandkeeper_server.lifecycle.waiting import Alarm
from sandkeeper_server.store import cleanups, sandboxes, servers
from sandkeeper_server.store.database import STORE_SECONDS, Database
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.tasks import OwnedTasks

SERVER_ID_FILE = "server-id"
_LEAVE_SECONDS = 2


async def identify_server(database: Database, data_dir: Path) -> str:
    """A server is its data directory, since that is where the sandboxes bound to its host are."""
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
    return server_id


class Replica:
    def __init__(
        self, ledger: Ledger, placement: Placement, runs: Runs, tasks: OwnedTasks, address: str
    ) -> None:
        self._ledger = ledger
        self._database = ledger.database
        self._providers = placement.providers
        self._runs = runs
        self._tasks = tasks
        self._address = address
        self.alarm = Alarm(ledger.clock)

    async def enter(self) -> None:
        """What this server had in hand before it restarted is due at once."""
        now = self._ledger.clock.now()
        await self._database.write(
            lambda connection: cleanups.release(connection, self._ledger.server_id, now),
            Deadline.after(STORE_SECONDS),
        )
        await self.renew_lease()

    async def renew_lease(self) -> None:
        await self._lease(self._ledger.settings.replica_lease, STORE_SECONDS)

    async def leave(self) -> None:
        """Let the others take over now, rather than when the lease lapses."""
        await self._lease(0, _LEAVE_SECONDS)

    async def _lease(self, seconds: float, budget: float) -> None:
        server = servers.Server(self._ledger.server_id, self._address, self._ledger.clock.now() + seconds)
        await self._database.write(lambda connection: servers.put(connection, server), Deadline.after(budget))

    def on_notification(self, key: str | None) -> None:
        if key is None:
            self.alarm.ring()
            return
        writer, _, uid = key.partition(" ")
        if writer != self._ledger.server_id and (self._runs.get(uid) or self._ledger.is_watched(uid)):
            self._tasks.spawn(self._ledger.refresh(uid), f"refresh {uid}")

    async def sweep(self) -> None:
        """Resume this server's own sandboxes, take over those of the dead, and reread what may be stale."""
        me = self._ledger.server_id

        def read(connection: Connection) -> tuple[dict[str, tuple[str, int]], set[str]]:
            living = servers.living(connection, self._ledger.clock.now())
            return sandboxes.active(connection, me, self._providers), living | {me}

        active, living = await self._database.read(read, Deadline.after(STORE_SECONDS))
        known = {run.record.uid: run.record.version for run in self._runs}
        stale = (known.keys() - active.keys()) | self._ledger.watched
        for uid, (owner, version) in active.items():
            if owner not in living:
                await self._ledger.change(uid, partial(_take_over, owner))
            elif known.get(uid, -1 if owner == me else version) != version:
                stale.add(uid)
        for uid in stale:
            await self._ledger.refresh(uid)


def _take_over(dead: str, record: SandboxRecord, at: Occasion) -> Change | None:
    return Change(replace(record, owner=at.server_id)) if record.owner == dead else None
