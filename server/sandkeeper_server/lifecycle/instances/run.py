"""One instance as this server sees it: its latest record, and a link to its guest that callers share."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sandkeeper_guest.protocol.supervision import GuestStatus
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.lifecycle.ledger import Decide, Ledger
from sandkeeper_server.lifecycle.waiting import join
from sandkeeper_server.link.guest import Guest, GuestConfig
from sandkeeper_server.link.replies import LinkLost
from sandkeeper_server.observability.tracing import leave_trace
from sandkeeper_server.providers.contract import Instance, SandboxProvider
from sandkeeper_server.spec import Network, NetworkMode
from sandkeeper_server.store.records import SandboxRecord, State
from sandkeeper_server.store.vault import Vault
from sandkeeper_server.tasks import OwnedTasks

logger = logging.getLogger(__name__)

Attendant = Callable[[Guest, Network], Awaitable[None]]

_NEWS = ("state", "spec", "sealed_secrets", "stop")
_SET_UP_SECONDS = 60
_ATTENDANT_PAUSE = 1


@dataclass(frozen=True)
class Surroundings:
    ledger: Ledger
    vault: Vault
    tasks: OwnedTasks
    attendants: Sequence[Attendant]


class Run:
    def __init__(
        self, record: SandboxRecord, provider: SandboxProvider, around: Surroundings, *, adopted: bool
    ) -> None:
        self.record = record
        self.provider = provider
        self.instance = Instance(record.uid, record.instance_id)
        self.adopted = adopted
        """Another process named the instance, and may have begun to start it."""
        self.deadline = Deadline.after(0)
        """That of the start or stop under way here; its waiters report its phase."""
        self.setback: SandkeeperError | None = None
        """The transient error that the start or stop is trying to get past."""
        self.attention = asyncio.Event()
        """Set when the stage under way should look at the record and the guest now."""
        self.last_activity_time = record.last_activity_time
        self.last_health_check_time = record.last_health_check_time
        self._around = around
        self._guest: Guest | None = None
        self._configured: tuple[str, Network] | None = None
        self._set_up: tuple[asyncio.Task[None], Deadline] | None = None
        self._attending: list[asyncio.Task[None]] = []
        self._retired = False

    @property
    def mine(self) -> bool:
        return self.record.owner == self._around.ledger.server_id

    def holds(self, record: SandboxRecord, *states: State) -> bool:
        """The fence of every change that this run's work commits: a result from an older instance is void."""
        return (
            record.instance_id == self.instance.instance_id
            and record.owner == self._around.ledger.server_id
            and record.state in states
        )

    async def commit(self, decide: Decide, *states: State) -> None:
        """Change the record, if it still holds. A stage that commits its own end is cancelled here."""
        await self._around.ledger.change(
            self.record.uid, lambda record, at: decide(record, at) if self.holds(record, *states) else None
        )

    def update(self, record: SandboxRecord) -> None:
        old, self.record = self.record, record
        if any(getattr(old, name) != getattr(record, name) for name in _NEWS):
            self.attention.set()
        if not self.mine:
            self._stop_attending()
            self._configured = None

    def observe(self, status: GuestStatus) -> None:
        now = self._around.ledger.clock.now()
        self.last_activity_time = max(self.record.create_time, now - status.idle_seconds)
        self.last_health_check_time = min(now, status.health.time) if self.record.spec.health_check else now

    @property
    def linked(self) -> Guest | None:
        return None if self._guest is None or self._guest.closed else self._guest

    @property
    def ready(self) -> Guest | None:
        """The guest, if it is linked and has the record's secrets and network. Only the owner sends those."""
        current = not self.mine or self._configured == (self.record.sealed_secrets, self.record.spec.network)
        return self.linked if current else None

    async def reach(self, deadline: Deadline) -> Guest:
        """Callers share one attempt, which none of them can cancel."""
        while (guest := self.ready) is None:
            if self._retired:
                raise LinkLost("the instance has ended")
            if self._set_up is None or self._set_up[0].done():
                own = deadline.renewed(_SET_UP_SECONDS)
                name = f"link {self.instance.instance_id}"
                self._set_up = self._around.tasks.spawn(self._link_and_configure(own), name), own
            await join(*self._set_up, deadline, LinkLost("the instance has ended"))
        return guest

    def disconnect(self) -> None:
        self._stop_attending()
        if self._set_up is not None:
            self._set_up[0].cancel()
        if (guest := self.linked) is not None:
            guest.link.abort("the sandbox is no longer served here")

    def retire(self) -> None:
        self._retired = True
        self.disconnect()

    async def _link_and_configure(self, deadline: Deadline) -> None:
        if (guest := self.linked) is None:
            self._configured = None
            try:
                async with deadline.phase("connect", traced=False):
                    stream = await self.provider.connect(self.instance, deadline)
                    guest = self._guest = await Guest.connect(stream, self.instance.instance_id, deadline)
            except OSError as error:
                raise LinkLost(str(error)) from None
        if self.mine:
            await self._configure(guest, self.record, deadline)

    async def _configure(self, guest: Guest, record: SandboxRecord, deadline: Deadline) -> None:
        network, can = record.spec.network, self.provider.capabilities
        # Connections that the old policy allowed end before the update is answered.
        if (self._configured is None or self._configured[1] != network) and (old := self._stop_attending()):
            await asyncio.wait(old)
        config = GuestConfig(
            sandbox_uid=record.uid,
            instance_id=record.instance_id,
            generation=record.generation,
            spec=record.spec,
            secret_env=json.loads(self._around.vault.open(record.sealed_secrets))
            if record.sealed_secrets
            else {},
            proxy=can.proxied_egress and network.mode is not NetworkMode.NONE,
            users=can.users,
        )
        await guest.configure(config, deadline)
        if not self.mine:
            return
        self._configured = record.sealed_secrets, network
        if config.proxy and not self._attending:
            self._attending = [
                self._around.tasks.spawn(_attend(attendant, guest, network), f"attend {record.instance_id}")
                for attendant in self._around.attendants
            ]

    def _stop_attending(self) -> list[asyncio.Task[None]]:
        stopped, self._attending = self._attending, []
        if stopped:
            self._configured = None
        for task in stopped:
            task.cancel()
        return stopped


async def _attend(attendant: Attendant, guest: Guest, network: Network) -> None:
    leave_trace()
    while not guest.closed:
        try:
            with suppress(SandkeeperError):
                await attendant(guest, network)
        except Exception:
            logger.exception("an attendant of instance %s failed", guest.instance_id)
        await asyncio.sleep(_ATTENDANT_PAUSE)
