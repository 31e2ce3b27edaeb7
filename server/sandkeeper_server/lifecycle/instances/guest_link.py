"""This server's link to one guest, which all callers share, and the egress proxy that runs over it."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle.concurrency import join
from sandkeeper_server.lifecycle.instances.egress import EgressService, SandboxEgress, policy_of
from sandkeeper_server.lifecycle.instances.refusals import Refusals
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.link.actors import ActorStamps
from sandkeeper_server.link.guest import Guest, GuestConfig
from sandkeeper_server.link.replies import LinkLost
from sandkeeper_server.net.authority import Authority
from sandkeeper_server.observability.tracing import leave_trace
from sandkeeper_server.providers.contract import Instance, SandboxProvider
from sandkeeper_server.spec import Network, NetworkMode
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.store.sandbox_secrets import SandboxSecrets
from sandkeeper_server.store.vault import Vault
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)

_SET_UP_SECONDS = 60
_EGRESS_RETRY_SECONDS = 1


@dataclass
class GuestLink:
    _name: Instance
    _provider: SandboxProvider
    _vault: Vault
    _actors: ActorStamps
    _egress_service: EgressService
    _ledger: Ledger
    _refusals: Refusals
    _tasks: OwnedTasks
    history: bytes = b""
    """The launch of a restored instance sets it, for the guest's first configuration."""
    _owned_record: SandboxRecord | None = None
    _guest: Guest | None = None
    _configured: tuple[str, Network] | None = None
    """The sealed secrets and the network that the guest has been sent."""
    _set_up: tuple[asyncio.Task[None], Deadline] | None = None
    _egress: asyncio.Task[None] | None = None
    _served: SandboxEgress | None = None
    """What the `_egress` task serves."""
    _authority: Authority | None = None
    _closed: bool = False

    def configure_from(self, record: SandboxRecord | None) -> None:
        """None while another server owns the instance: only the owner configures and proxies a guest."""
        self._owned_record = record
        if record is None:
            self._stop_egress()
            self._configured = None
        elif self._served is not None:
            self._served.record = record

    @property
    def connected(self) -> Guest | None:
        return None if self._guest is None or self._guest.closed else self._guest

    @property
    def ready(self) -> Guest | None:
        """The guest, if it is connected and this server has no newer secrets or network to send it."""
        record = self._owned_record
        current = record is None or self._configured == (record.sealed_secrets, record.spec.network)
        return self.connected if current else None

    async def reach(self, deadline: Deadline) -> Guest:
        """Connect and configure the guest if need be. Callers share one attempt, and cannot cancel it."""
        while (guest := self.ready) is None:
            if self._closed:
                raise LinkLost("the instance has ended")
            if self._set_up is None or self._set_up[0].done():
                own = deadline.renewed(_SET_UP_SECONDS)
                self._set_up = self._tasks.spawn(self._connect(own), f"link {self._name.instance_id}"), own
            await join(*self._set_up, deadline, LinkLost("the instance has ended"))
        return guest

    def disconnect(self) -> None:
        self._stop_egress()
        if self._set_up is not None:
            self._set_up[0].cancel()
        if (guest := self.connected) is not None:
            guest.link.abort("the sandbox is no longer served here")

    def close(self) -> None:
        self._closed = True
        self.disconnect()

    async def _connect(self, deadline: Deadline) -> None:
        if (guest := self.connected) is None:
            self._configured = None
            try:
                async with deadline.phase("connect", traced=False):
                    stream = await self._provider.connect(self._name, deadline)
                    guest = self._guest = await Guest.connect(stream, self._name.instance_id, deadline)
                    guest.link.stamp_actor = partial(self._actors.stamp, self._name.sandbox_uid)
            except OSError as error:
                raise LinkLost(str(error)) from None
        if self._configured is None and self._owned_record is not None and not self._owned_record.host:
            # Another replica may have taken it over unknown to this one, and sent it newer secrets.
            await self._ledger.refresh(self._name.sandbox_uid, deadline)
        if self._owned_record is not None:
            await self._configure(guest, self._owned_record, deadline)

    async def _configure(self, guest: Guest, record: SandboxRecord, deadline: Deadline) -> None:
        network, can = record.spec.network, self._provider.capabilities
        # Connections that the old policy allowed end before the update is answered.
        same = self._configured and self._served and self._served.policy == policy_of(record)
        if not same and (old := self._stop_egress()):
            await asyncio.wait([old])
        secrets = SandboxSecrets.open(self._vault, record.sealed_secrets)
        if secrets.credentials and self._authority is None:
            self._authority = Authority(secrets.authority_seed, record.uid)
        own_authority = self._authority.certificate if self._authority and secrets.credentials else ""
        built = record.defaults
        config = GuestConfig(
            sandbox_uid=record.uid,
            instance_id=record.instance_id,
            generation=record.generation,
            spec=record.spec,
            secret_env=secrets.env,
            proxy=can.proxied_egress and network.mode is not NetworkMode.NONE,
            users=self._provider.has_users(record.spec),
            memory_bytes=self._provider.memory_limit(record.spec),
            proxy_reaches_loopback=self._egress_service.reaches_loopback,
            authorities=self._egress_service.authorities + own_authority,
            inherits=record.inherits,
            history=self.history,
            built={"env": dict(built.env), "user": built.user, "workdir": built.workdir} if built else None,
            building=record.building,
        )
        await guest.configure(config, deadline)
        self.history = b""
        if self._owned_record is None:
            return
        self._configured = record.sealed_secrets, network
        if config.proxy and self._egress is None:
            served = self._served = SandboxEgress(
                record, self._authority, self._vault, self._ledger, self._refusals
            )
            served.record = self._owned_record
            self._egress = self._tasks.spawn(self._proxy(guest, served), f"egress {record.instance_id}")

    def _stop_egress(self) -> asyncio.Task[None] | None:
        task, self._egress, self._served = self._egress, None, None
        if task is not None:
            self._configured = None
            task.cancel()
        return task

    async def _proxy(self, guest: Guest, served: SandboxEgress) -> None:
        leave_trace()
        while not guest.closed:
            try:
                await self._egress_service.serve(guest, served)
            except SandkeeperError as error:
                if error.reason is Reason.INTERRUPTED and not served.record.host:
                    # Another replica has configured the guest. If this one owns it, `reach` does so anew.
                    self._stop_egress()
                    return
            except Exception:
                logger.exception("the egress proxy of instance %s failed", guest.instance_id)
            await asyncio.sleep(_EGRESS_RETRY_SECONDS)
