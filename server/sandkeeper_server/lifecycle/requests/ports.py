"""The unguessable token of each exposed port."""

import secrets
from dataclasses import dataclass, replace

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument, Reason
from sandkeeper_server.lifecycle.instances.registry import ActiveInstances
from sandkeeper_server.lifecycle.ledger import Ledger
from sandkeeper_server.lifecycle.requests.access import Access
from sandkeeper_server.lifecycle.requests.views import PortTarget
from sandkeeper_server.lifecycle.rules.changes import Change, ChangeContext
from sandkeeper_server.store import sandboxes
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.records import SandboxRecord

MAX_PORTS = 100


def new_token() -> str:
    return secrets.token_hex(16)


@dataclass
class Ports:
    _database: Database
    _ledger: Ledger
    _instances: ActiveInstances
    _access: Access

    async def expose(self, tenant: str, sandbox_id: str, port: int, deadline: Deadline) -> str:
        def add(record: SandboxRecord, _: ChangeContext) -> Change | None:
            if port in record.ports:
                return None
            if len(record.ports) >= MAX_PORTS:
                problem = f"a sandbox may expose {MAX_PORTS} ports; unexpose one"
                raise InvalidArgument("port", problem, Reason.LIMIT_EXCEEDED)
            return Change(replace(record, ports={**record.ports, port: new_token()}))

        record = await self._access.use(tenant, sandbox_id, deadline)
        return (await self._ledger.revise(record, add, deadline)).ports[port]

    async def unexpose(self, tenant: str, sandbox_id: str, port: int, deadline: Deadline) -> None:
        def remove(record: SandboxRecord, _: ChangeContext) -> Change | None:
            kept = {number: token for number, token in record.ports.items() if number != port}
            return Change(replace(record, ports=kept)) if port in record.ports else None

        await self._ledger.revise(await self._access.use(tenant, sandbox_id, deadline), remove, deadline)

    async def resolve(self, token: str, deadline: Deadline) -> PortTarget | None:
        """For a running sandbox, this touches no database."""
        if (instance := self._instances.find_by_port(token)) is not None:
            record: SandboxRecord | None = instance.record
        elif token.isascii() and token.isalnum():
            record = await self._database.read(
                lambda connection: sandboxes.find_by_port(connection, token), deadline
            )
        else:
            record = None
        if record is None:
            return None
        port = next(port for port, its_token in record.ports.items() if its_token == token)
        return PortTarget(record.tenant, record.sandbox_id, record.uid, port)
