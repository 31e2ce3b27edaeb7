"""What the egress proxy needs of one sandbox: its policy, its latest credentials, and its journal."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from sandkeeper_server.errors import SandkeeperError, ShuttingDown
from sandkeeper_server.lifecycle.concurrency import backoff
from sandkeeper_server.lifecycle.instances.refusals import Refusals
from sandkeeper_server.lifecycle.ledger import Ledger, not_found
from sandkeeper_server.lifecycle.rules import contacts
from sandkeeper_server.lifecycle.rules.contacts import Contact
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.net.authority import Authority
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.store.sandbox_secrets import Credential, SandboxSecrets
from sandkeeper_server.store.vault import Vault


@dataclass(frozen=True)
class EgressService:
    """The proxy, as the lifecycle sees it."""

    serve: Callable[[Guest, "SandboxEgress"], Awaitable[None]]
    """Proxies a guest's outgoing connections until it is cancelled."""
    reaches_loopback: bool = False
    """The operator has opened part of 127.0.0.0/8."""
    authorities: str = ""
    """Certificates, in PEM, that every sandbox with a network must trust."""


def policy_of(record: SandboxRecord) -> tuple[object, ...]:
    """What is decided once for a connection. When it changes, the open ones must end."""
    return record.spec.network, {credential.host for credential in record.spec.credentials}


class SandboxEgress:
    """It lasts for as long as `policy_of` its record stays the same."""

    def __init__(
        self,
        record: SandboxRecord,
        authority: Authority | None,
        vault: Vault,
        ledger: Ledger,
        refusals: Refusals,
    ) -> None:
        self.record = record
        """The latest. The instance's link keeps it so."""
        self.network = record.spec.network
        self.policy = policy_of(record)
        self._credential_hosts = {credential.host for credential in record.spec.credentials}
        self._authority = authority
        self._vault = vault
        self._ledger = ledger
        self._refusals = refusals
        self._opened = "", SandboxSecrets()
        self._journaling = asyncio.Lock()

    def authority_for(self, host: str) -> Authority | None:
        """None if the host, as `https_host` spells it, has no credentials, and so its TLS stays closed."""
        return self._authority if host in self._credential_hosts else None

    async def credentials(self, host: str) -> Sequence[Credential]:
        """Ask for each request, since an update may have replaced them."""
        # Another replica can update a sandbox that is bound to no host, and its notification may be late.
        record = self.record if self.record.host else await self._ledger.refresh(self.record.uid)
        if record is None:
            raise not_found(self.record.sandbox_id, "has just been destroyed")
        if self._opened[0] != record.sealed_secrets:
            self._opened = record.sealed_secrets, SandboxSecrets.open(self._vault, record.sealed_secrets)
        return [credential for credential in self._opened[1].credentials if credential.host == host]

    async def journal(self, contact: Contact) -> None:
        """Returns once its event is committed, or if it needs none. It waits out a failure of the store."""
        if contact.refusal and contacts.is_news(contact, self.record):
            await self._refusals.journal(self.record.uid, contact)
            return
        for pause in backoff(0.5, 5):
            if not contacts.is_news(contact, self.record):
                return
            # One at a time, or a sandbox could put hundreds of commits in the way of its own stop.
            async with self._journaling:
                if await self._commit(contact):
                    return
            await asyncio.sleep(pause)

    async def _commit(self, contact: Contact) -> bool:
        if not contacts.is_news(contact, self.record):
            return True
        try:
            record = await self._ledger.change(self.record.uid, partial(contacts.journal, contact))
        except ShuttingDown:
            raise
        except SandkeeperError:
            return False
        if record is None:
            raise not_found(self.record.sandbox_id, "has just been destroyed")
        return True
