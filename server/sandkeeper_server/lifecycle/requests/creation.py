"""Creates sandboxes. A repeated request with the same id gets the same sandbox."""

import asyncio
import hashlib
import json
import secrets
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from sqlalchemy import Connection

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError
from sandkeeper_server.lifecycle import claims, quotas
from sandkeeper_server.lifecycle.claims import Claims
from sandkeeper_server.lifecycle.ledger import Ledger, Watch
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.lifecycle.requests.access import Access, require_started
from sandkeeper_server.lifecycle.requests.ports import new_token
from sandkeeper_server.lifecycle.requests.removal import Remover
from sandkeeper_server.lifecycle.requests.snapshots import usable_snapshot
from sandkeeper_server.lifecycle.requests.views import NewSandbox
from sandkeeper_server.lifecycle.requests.volumes import named_volumes
from sandkeeper_server.lifecycle.rules import changes
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.spec import IdleAction, ProviderVolume
from sandkeeper_server.store import sandboxes, snapshots
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.event_model import EventReason, EventType
from sandkeeper_server.store.records import SandboxRecord, State
from sandkeeper_server.store.sandbox_secrets import SandboxSecrets
from sandkeeper_server.store.vault import Vault


def _fingerprint(new: NewSandbox) -> str:
    """It is stored, so it must not change. Leaving defaults out keeps it the same when the spec grows."""
    request = [new.spec.model_dump(mode="json", exclude_defaults=True), dict(new.labels)]
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def _secrets_digest(new: NewSandbox) -> str:
    """It is stored encrypted. Unlike an HMAC, that can be moved to a new key without knowing the secrets."""
    env, values = dict(new.secret_env), [credential.value for credential in new.credentials]
    return hashlib.sha256(json.dumps([env, values] if values else env, sort_keys=True).encode()).hexdigest()


@dataclass
class Creator:
    _database: Database
    _vault: Vault
    _ledger: Ledger
    _placement: Placement
    _claims: Claims
    _access: Access
    _remover: Remover

    async def create(self, tenant: str, new: NewSandbox, deadline: Deadline, *, wait: bool) -> SandboxRecord:
        await self._placement.check_host_paths(tenant, new.spec, deadline)
        while True:
            draft = self._draft(tenant, new, deadline if wait else None)
            with self._ledger.watching(draft.uid) as watch, self._claims.hold(draft):
                record = await self._ledger.transact(draft.uid, partial(self._insert, draft), deadline)
                if record is not None:
                    return await self._answer(record, watch, deadline) if wait else record
            if (record := await self._repeat(draft, deadline, wait=wait)) is not None:
                return record

    @asynccontextmanager
    async def throwaway(
        self, tenant: str, new: NewSandbox, deadline: Deadline
    ) -> AsyncIterator[SandboxRecord]:
        await self._placement.check_host_paths(tenant, new.spec, deadline)
        spec = new.spec.model_copy(update={"idle_action": IdleAction.DESTROY})
        new = replace(
            new, sandbox_id=f"{'build' if new.building else 'run'}-{secrets.token_hex(8)}", spec=spec
        )
        # A build may take hours, and its sandbox must not outlast a dead server for that long.
        claimed_until = self._claims.lease() if new.building else deadline
        draft = replace(self._draft(tenant, new, claimed_until), throwaway=True, building=new.building)
        reason = EventReason.FINISHED
        try:
            with self._claims.renewing(draft.uid) if new.building else nullcontext():
                with self._ledger.watching(draft.uid) as watch:
                    record = await self._ledger.transact(draft.uid, partial(self._insert, draft), deadline)
                    assert record is not None
                    record = require_started(await self._access.outcome(record, watch, deadline))
                yield record
        except (asyncio.CancelledError, DeadlineExceeded):
            reason = EventReason.DEADLINE_EXCEEDED
            raise
        finally:
            self._remover.destroy_later(draft.uid, reason)

    def _draft(self, tenant: str, new: NewSandbox, claimed_until: Deadline | None) -> SandboxRecord:
        return SandboxRecord(
            uid=uuid.uuid4().hex,
            tenant=tenant,
            sandbox_id=new.sandbox_id or f"sb-{secrets.token_hex(8)}",
            fingerprint=_fingerprint(new),
            sealed_secrets_digest=self._vault.seal(_secrets_digest(new)),
            spec=new.spec,
            labels=dict(new.labels),
            sealed_secrets=SandboxSecrets(new.secret_env).with_credentials(new.credentials).seal(self._vault),
            ports={new.spec.port: new_token()} if new.spec.port else {},
            claims=self._claims.new(claimed_until) if claimed_until else {},
            create_time=0,
        )

    def _insert(
        self, draft: SandboxRecord, connection: Connection, _: SandboxRecord | None, ctx: ChangeContext
    ) -> Change | None:
        """None if the id is taken."""
        sandboxes.lock_admission(connection)
        if sandboxes.find(connection, draft.tenant, draft.sandbox_id) is not None:
            return None
        snapshot_id = draft.spec.snapshot_id
        snapshot = usable_snapshot(connection, draft.tenant, snapshot_id, ctx) if snapshot_id else None
        volumes = named_volumes(connection, draft.tenant, draft.spec, ctx.server_id)
        spec = self._placement.resolve(draft.spec, snapshot, volumes)
        if snapshots.is_hidden(spec.snapshot_id):
            spec = spec.model_copy(update={"snapshot_id": ""})
        quotas.admit_sandbox(connection, ctx.settings, draft.tenant)
        record = replace(
            draft,
            spec=spec,
            host=self._placement.host_for(spec.provider),
            volumes={
                each.volume_id: ProviderVolume(uid=each.uid, size_bytes=each.size_bytes) for each in volumes
            },
            base=snapshot.files if snapshot else None,
            defaults=snapshot.defaults if snapshot else None,
            create_time=ctx.now,
            created_by=ctx.actor,
            expire_time=ctx.now + spec.ttl if spec.ttl else None,
        )
        change = changes.request_start(record, ctx, EventReason.REQUESTED)
        assert change is not None
        assert change.record is not None
        created = changes.event(
            change.record, ctx, EventType.SANDBOX_CREATED, EventReason.REQUESTED, snapshot_id=spec.snapshot_id
        )
        return replace(change, events=(created,))

    async def _repeat(self, draft: SandboxRecord, deadline: Deadline, *, wait: bool) -> SandboxRecord | None:
        """Handle a create whose id is taken. None if that sandbox has been destroyed meanwhile."""
        record = await self._database.read(
            lambda connection: sandboxes.find(connection, draft.tenant, draft.sandbox_id), deadline
        )
        if record is None:
            return None
        if not self._same_request(record, draft):
            raise SandkeeperError(
                Reason.SANDBOX_EXISTS,
                f"sandbox '{record.sandbox_id}' was created by a different request; "
                "destroy it, or pick another id",
            )
        if not (wait or record.throwaway):
            self._claims.mark_wanted(record.uid)
            await self._claims.confirm(record, deadline)
        here = self._placement.reachable(record) is not None

        def rejoin(record: SandboxRecord, ctx: ChangeContext) -> Change | None:
            if record.claims and draft.claim_time is not None:
                record = claims.extend(record, ctx, draft.claim_time)
            # A transient failure told the caller to retry, so the retry starts it again.
            if here and record.state is State.FAILED and record.failure and record.failure.transient:
                return changes.request_start(record, ctx, EventReason.REQUESTED)
            return Change(record) if record.claims else None

        with self._ledger.watching(record.uid) as watch, self._claims.hold(record) if wait else nullcontext():
            record = await self._ledger.change(record.uid, rejoin, deadline)
            if record is None or not wait:
                return record
            return await self._answer(record, watch, deadline)

    def _same_request(self, record: SandboxRecord, draft: SandboxRecord) -> bool:
        """A record with no digest matches any secrets, since an update may have replaced its first ones."""
        stored = record.sealed_secrets_digest or draft.sealed_secrets_digest
        same_secrets = self._vault.open(stored) == self._vault.open(draft.sealed_secrets_digest)
        return same_secrets and record.fingerprint == draft.fingerprint

    async def _answer(self, record: SandboxRecord, watch: Watch, deadline: Deadline) -> SandboxRecord:
        awaited = record.state is State.STARTING
        if awaited:
            record = await self._access.outcome(record, watch, deadline)
        await self._claims.confirm(record, deadline)
        return require_started(record) if awaited or record.state is State.FAILED else record
