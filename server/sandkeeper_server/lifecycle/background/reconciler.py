"""Finds instances that carry this deployment's tag and have no owner."""

import logging
from collections.abc import Sequence

from sqlalchemy import Connection

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.lifecycle.background.cleanup import Cleaner
from sandkeeper_server.lifecycle.instances.runs import Runs
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.providers.contract import Instance
from sandkeeper_server.store import cleanups, sandboxes
from sandkeeper_server.store.cleanups import Cleanup, Kind
from sandkeeper_server.store.database import STORE_SECONDS

logger = logging.getLogger(__name__)

_LIST_SECONDS = 60


class Reconciler:
    def __init__(self, ledger: Ledger, placement: Placement, runs: Runs, cleaner: Cleaner) -> None:
        self._ledger = ledger
        self._providers = placement.providers
        self._runs = runs
        self._cleaner = cleaner

    async def remove_orphans(self, name: str) -> None:
        """An instance is stored before it exists, so one that is listed and then not found is stray."""
        deadline = Deadline.after(_LIST_SECONDS)
        # One that stops in the ordinary way while the list is on its way is no orphan.
        known = {run.instance for run in self._runs}
        async with deadline.phase("connect", traced=False):
            listed = await self._providers[name].list(deadline)
        known |= {run.instance for run in self._runs}
        strangers = [info.instance for info in listed if info.instance not in known]
        if not strangers:
            return
        deadline, database = Deadline.after(STORE_SECONDS), self._ledger.database
        orphans = await database.read(lambda connection: self._orphans(connection, name, strangers), deadline)
        if not orphans:
            return
        for cleanup in await database.write(
            lambda connection: [self._ledger.add_cleanup(connection, orphan) for orphan in orphans], deadline
        ):
            logger.warning("removing instance %s, which has no owner", cleanup.target)
            self._cleaner.begin(cleanup)

    def _orphans(self, connection: Connection, name: str, instances: Sequence[Instance]) -> list[Cleanup]:
        found = []
        for instance in instances:
            record = sandboxes.get(connection, instance.sandbox_uid)
            if record is not None and record.state.active and record.instance_id == instance.instance_id:
                continue
            if any(
                cleanup.kind is Kind.SANDBOX or cleanup.target == instance.instance_id
                for cleanup in cleanups.of_sandbox(connection, instance.sandbox_uid)
            ):
                continue
            found.append(
                Cleanup(
                    kind=Kind.INSTANCE if record else Kind.SANDBOX,
                    tenant=record.tenant if record else "",
                    provider=name,
                    host=self._ledger.server_id if self._providers[name].capabilities.host_bound else "",
                    sandbox_uid=instance.sandbox_uid,
                    target=instance.instance_id,
                )
            )
        return found
