"""The active instances that this server can reach, kept in memory so that a command needs no database."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sandkeeper_server.lifecycle.instances.active import ActiveInstance
from sandkeeper_server.lifecycle.instances.egress import EgressService
from sandkeeper_server.lifecycle.instances.guest_link import GuestLink
from sandkeeper_server.lifecycle.instances.refusals import Refusals
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.placement import Placement
from sandkeeper_server.link.actors import ActorStamps
from sandkeeper_server.providers.contract import Instance
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.store.vault import Vault
from sandkeeper_server.tasks import OwnedTasks


@dataclass
class ActiveInstances:
    _server_id: str
    _vault: Vault
    _actors: ActorStamps
    _egress: EgressService
    _ledger: Ledger
    _refusals: Refusals
    _placement: Placement
    _tasks: OwnedTasks
    _by_uid: dict[str, ActiveInstance] = field(default_factory=dict)
    _by_id: dict[tuple[str, str], ActiveInstance] = field(default_factory=dict)
    _by_token: dict[str, ActiveInstance] = field(default_factory=dict)

    def __iter__(self) -> Iterator[ActiveInstance]:
        return iter(self._by_uid.values())

    def get(self, uid: str) -> ActiveInstance | None:
        return self._by_uid.get(uid)

    def find(self, tenant: str, sandbox_id: str) -> ActiveInstance | None:
        return self._by_id.get((tenant, sandbox_id))

    def find_by_port(self, token: str) -> ActiveInstance | None:
        return self._by_token.get(token)

    def update(self, uid: str, record: SandboxRecord | None) -> ActiveInstance | None:
        """Add, update or remove a sandbox's instance to match its published record, and return it."""
        instance = self.get(uid)
        provider = self._placement.reachable(record) if record and record.state.active else None
        if instance and not (provider and record and record.instance_id == instance.name.instance_id):
            self._remove(instance)
            instance = None
        if record is None or provider is None:
            return None
        if instance is None:
            name = Instance(uid, record.instance_id)
            link = GuestLink(
                name,
                provider,
                self._vault,
                self._actors,
                self._egress,
                self._ledger,
                self._refusals,
                self._tasks,
            )
            instance = ActiveInstance(record, provider, link, self._ledger, self._server_id)
            self._by_uid[uid] = self._by_id[record.tenant, record.sandbox_id] = instance
        self._forget_ports(instance.record)
        self._by_token.update(dict.fromkeys(record.ports.values(), instance))
        instance.update(record)
        return instance

    async def close(self) -> None:
        """Close every link. The instances go on running."""
        guests = [guest for instance in self if (guest := instance.link.connected) is not None]
        for instance in list(self):
            self._remove(instance)
        for guest in guests:
            await guest.wait_closed()

    def _remove(self, instance: ActiveInstance) -> None:
        record = instance.record
        del self._by_uid[record.uid]
        if self.find(record.tenant, record.sandbox_id) is instance:
            del self._by_id[record.tenant, record.sandbox_id]
        self._forget_ports(record)
        instance.link.close()

    def _forget_ports(self, record: SandboxRecord) -> None:
        for token in record.ports.values():
            self._by_token.pop(token, None)
