"""Copies a sandbox many times: all of the copies or none.

The copies begin from a hidden snapshot. One commit makes them all, each with a claim (see `claims.py`), and
drops the snapshot's record. Another clears all the claims, once every copy runs. Between the two, a crash or
a caller that gives up leaves only claimed sandboxes, which the timers destroy.

The copies' ids follow from the `fork_id`, which is how a retry finds them.
"""

import asyncio
import hashlib
import json
import math
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from sqlalchemy import Connection

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument, Reason, SandkeeperError
from sandkeeper_server.lifecycle import claims, quotas
from sandkeeper_server.lifecycle.claims import Claims
from sandkeeper_server.lifecycle.instances.last_notices import LastNotices
from sandkeeper_server.lifecycle.ledger import Ledger, Watch
from sandkeeper_server.lifecycle.requests.access import Access, require_started
from sandkeeper_server.lifecycle.requests.ports import new_token
from sandkeeper_server.lifecycle.requests.snapshots import Snapshots, usable_snapshot
from sandkeeper_server.lifecycle.requests.volumes import require_volumes_of
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.store import sandboxes, snapshots
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.event_model import EventReason, EventType
from sandkeeper_server.store.records import SandboxRecord, SnapshotRecord
from sandkeeper_server.tasks import OwnedTasks

MAX_FORKS = 256

_SNAPSHOT_SECONDS = 60
"""How long a snapshot whose caller has gone waits for a retry."""
_NO_VERDICT = (Reason.SHUTTING_DOWN, Reason.STORE_UNAVAILABLE)


@dataclass(frozen=True)
class ForkRequest:
    tenant: str
    sandbox_id: str
    fork_id: str
    count: int
    labels: Mapping[str, str]

    @property
    def fingerprint(self) -> str:
        """It is stored, so it must not change. Nor must the ids."""
        return _digest("fork", self.sandbox_id, self.count, dict(self.labels))

    def ids(self, count: int) -> list[str]:
        name = _digest(self.fork_id)[:20]
        return [f"fork-{name}-{number}" for number in range(count)]


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@dataclass
class Forker:
    _database: Database
    _settings: LifecycleSettings
    _server_id: str
    _ledger: Ledger
    _claims: Claims
    _access: Access
    _snapshots: Snapshots
    _last_notices: LastNotices
    _tasks: OwnedTasks

    async def fork(self, request: ForkRequest, max_labels: int, deadline: Deadline) -> list[SandboxRecord]:
        while True:
            earlier = await self._database.read(partial(_find, request), deadline)
            if not earlier:
                source = await self._access.use(request.tenant, request.sandbox_id, deadline)
                _require_room_for_labels(source, request, max_labels)
                copies = await self._make(source, request, deadline)
            else:
                copies = await self._rejoin(earlier, request, deadline)
            if copies:
                return copies

    async def _make(
        self, source: SandboxRecord, request: ForkRequest, deadline: Deadline
    ) -> list[SandboxRecord]:
        """Empty if another call has made them meanwhile."""
        # A snapshot pauses the source, so a fork that cannot fit is refused before it too.
        if not await self._database.read(partial(_admit, request, self._settings, self._server_id), deadline):
            return []
        snapshot_id = snapshots.hidden_id("fork", _digest(source.uid, request.fork_id)[:32])
        await self._snapshots.create_hidden(source, snapshot_id, deadline, keep_for=_SNAPSHOT_SECONDS)
        claim = self._claims.new(deadline)
        drafts = [_draft(source, request, sandbox_id, claim) for sandbox_id in request.ids(request.count)]
        with ExitStack() as stack:
            watches = self._follow(drafts, stack)
            try:
                copies = await self._ledger.transact_all(
                    list(watches), partial(_insert, request, drafts, snapshot_id), deadline
                )
            except SandkeeperError:
                await self._drop_snapshot(request.tenant, snapshot_id, deadline)
                raise
            if copies:
                return await self._answer(copies, watches, deadline)
        await self._drop_snapshot(request.tenant, snapshot_id, deadline)
        return []

    async def _rejoin(
        self, earlier: list[SandboxRecord], request: ForkRequest, deadline: Deadline
    ) -> list[SandboxRecord]:
        """Empty if the earlier call was given up, and its unused copies are gone now."""
        if not any(copy.claims for copy in earlier) and not self._claims.is_held(earlier[0].uid):
            return await self._claims.keep_all(earlier, deadline)
        lapse_time = self._claims.lapse_time(deadline)

        def extend(_: Connection, copies: Sequence[SandboxRecord], ctx: ChangeContext) -> list[Change]:
            if len(copies) < request.count:
                return []
            return [Change(claims.extend(copy, ctx, lapse_time)) for copy in copies if copy.claims]

        with ExitStack() as stack:
            watches = self._follow(earlier, stack)
            copies = await self._ledger.transact_all(list(watches), extend, deadline)
            if len(copies) == request.count:
                return await self._answer(copies, watches, deadline)
        await self._destroy(copies, EventReason.DEADLINE_EXCEEDED, deadline)
        return []

    def _follow(self, copies: Sequence[SandboxRecord], stack: ExitStack) -> dict[str, Watch]:
        for copy in copies:
            stack.enter_context(self._claims.hold(copy, alone=False))
        return {copy.uid: stack.enter_context(self._ledger.watching(copy.uid)) for copy in copies}

    async def _answer(
        self, copies: list[SandboxRecord], watches: Mapping[str, Watch], deadline: Deadline
    ) -> list[SandboxRecord]:
        try:
            started = [
                require_started(await self._access.outcome(copy, watches[copy.uid], deadline))
                for copy in copies
            ]
            await self._claims.confirm_all(started, deadline)
        except SandkeeperError as error:
            # Unless one has really failed, the copies wait for a retry.
            if deadline.remaining() and error.reason not in (*_NO_VERDICT, Reason.DEADLINE_EXCEEDED):
                with suppress(SandkeeperError):
                    await self._destroy(copies, EventReason.START_FAILED, deadline)
            raise
        return started

    async def _destroy(self, copies: Sequence[SandboxRecord], why: EventReason, deadline: Deadline) -> None:
        """A copy with no claim is spared: a call has used it, or a retry has been answered with it."""

        def if_claimed(copy: SandboxRecord, _: float) -> EventReason | None:
            return why if copy.claims else None

        removals = [
            self._tasks.spawn(
                self._last_notices.destroy(copy.uid, if_claimed, math.inf), f"destroy {copy.uid}"
            )
            for copy in copies
        ]
        if removals:
            async with deadline.phase("terminate", traced=False):
                await asyncio.wait(removals)

    async def _drop_snapshot(self, tenant: str, snapshot_id: str, deadline: Deadline) -> None:
        """If this fails, the snapshot goes when its time is up."""
        if deadline.remaining():
            with suppress(SandkeeperError):
                await self._snapshots.delete(tenant, snapshot_id, deadline)


def _find(request: ForkRequest, connection: Connection) -> list[SandboxRecord]:
    found = sandboxes.find_all(connection, request.tenant, request.ids(MAX_FORKS))
    if any(copy.fingerprint != request.fingerprint for copy in found):
        raise SandkeeperError(
            Reason.FORK_EXISTS, f"the id '{request.fork_id}' was used for a different fork; pick another"
        )
    return found


def _admit(request: ForkRequest, settings: LifecycleSettings, server_id: str, connection: Connection) -> bool:
    """False if another call has made the copies, which may be what took the room."""
    try:
        quotas.admit_copies(connection, settings, request.tenant, server_id, request.count)
    except SandkeeperError:
        if not _find(request, connection):
            raise
        return False
    return not _find(request, connection)


def _require_room_for_labels(source: SandboxRecord, request: ForkRequest, limit: int) -> None:
    if (count := len({*source.labels, *request.labels})) > limit:
        problem = f"would give each copy {count} labels, with the source's; the limit is {limit}"
        raise InvalidArgument("labels", problem, Reason.LIMIT_EXCEEDED)


def _draft(
    source: SandboxRecord, request: ForkRequest, sandbox_id: str, claim: Mapping[str, float]
) -> SandboxRecord:
    return SandboxRecord(
        uid=uuid.uuid4().hex,
        tenant=source.tenant,
        sandbox_id=sandbox_id,
        fingerprint=request.fingerprint,
        spec=source.spec,
        labels={**source.labels, **request.labels},
        sealed_secrets=source.sealed_secrets,
        ports={source.spec.port: new_token()} if source.spec.port else {},
        claims=claim,
        host=source.host,
        volumes=source.volumes,
        inherits=True,
        create_time=0,
    )


def _insert(
    request: ForkRequest,
    drafts: Sequence[SandboxRecord],
    snapshot_id: str,
    connection: Connection,
    _: Sequence[SandboxRecord],
    ctx: ChangeContext,
) -> list[Change]:
    sandboxes.lock_admission(connection)
    if not _admit(request, ctx.settings, ctx.server_id, connection):
        return []
    require_volumes_of(connection, drafts[0])
    snapshot = usable_snapshot(connection, request.tenant, snapshot_id, ctx)
    # From here the copies hold its files, and the last to let go has them removed.
    snapshots.delete(connection, snapshot)
    return [_create(draft, snapshot, ctx) for draft in drafts]


def _create(draft: SandboxRecord, snapshot: SnapshotRecord, ctx: ChangeContext) -> Change:
    record = replace(
        draft,
        base=snapshot.files,
        defaults=snapshot.defaults,
        create_time=ctx.now,
        created_by=ctx.actor,
        expire_time=ctx.now + draft.spec.ttl if draft.spec.ttl else None,
    )
    change = changes.request_start(record, ctx, EventReason.REQUESTED)
    assert change is not None
    assert change.record is not None
    message = f"a fork of '{snapshot.sandbox_id}'"
    created = changes.event(
        change.record, ctx, EventType.SANDBOX_CREATED, EventReason.REQUESTED, message=message
    )
    return replace(change, events=(created,))
