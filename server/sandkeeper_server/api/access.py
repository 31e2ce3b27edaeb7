"""Who a call is from. Keys are checked in memory, so that no call waits for the database."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.store import keys
from sandkeeper_server.store.database import Database

DEFAULT_TENANT = "default"
# The command line changes keys from another process, and SQLite cannot announce that.
_REREAD_SECONDS = 1.0
# A flood of unknown keys costs the database one query in this time.
_SHORTEST_REREAD_SECONDS = 0.05
_STORE_SECONDS = 30

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Identity:
    tenant: str
    read_only: bool = False
    key_digest: str | None = None
    key_id: str = ""


_ANYONE = Identity(DEFAULT_TENANT)


class Keyring:
    """Until the first key is made, every caller belongs to the default tenant."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._identities: dict[str, Identity] = {}
        self._missed = asyncio.Event()
        self._next_read: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.keys_required = False
        self.tenants = {DEFAULT_TENANT}

    async def identify(self, authorization: str | None, deadline: Deadline) -> Identity:
        if authorization is None:
            if self.keys_required:
                raise _refusal("this server needs an API key: send `authorization: Bearer KEY`")
            return _ANYONE
        scheme, _, secret = authorization.strip().partition(" ")
        if scheme.lower() != "bearer" or not secret.isascii():
            raise _refusal("the authorization header must be `Bearer KEY`")
        digest = keys.digest(secret.strip())
        if digest not in self._identities:
            # The key may have been made a moment ago, so wait for the next read.
            self._missed.set()
            async with deadline.phase("store"):
                await asyncio.shield(self._next_read)
        if digest in self._identities:
            return self._identities[digest]
        if not self.keys_required:
            raise _refusal("this server has no API keys; send none")
        raise _refusal("the API key is unknown or revoked; `sandkeeper-server keys create` makes one")

    async def read(self) -> None:
        records = await self._database.read(keys.list_all, Deadline.after(_STORE_SECONDS))
        self.keys_required = bool(records)
        self.tenants |= {key.tenant for key in records}
        self._identities = {
            key.digest: Identity(key.tenant, key.role is keys.Role.READ_ONLY, key.digest, key.key_id)
            for key in records
            if key.revoke_time is None
        }

    async def follow(self, end_calls: Callable[[SandkeeperError, Callable[[Identity], bool]], None]) -> None:
        """Keep the keys fresh until cancelled, and end the open calls of whoever has lost access."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REREAD_SECONDS):
                    await self._missed.wait()
            self._missed.clear()
            this_read, self._next_read = self._next_read, asyncio.get_running_loop().create_future()
            before = (self.keys_required, self._identities)
            try:
                await self.read()
            except SandkeeperError as error:
                logger.warning("could not read the API keys: %s", error.reason.name)
            except Exception:
                # If this loop ended, revoked keys would go on working.
                logger.exception("could not read the API keys")
            finally:
                this_read.set_result(None)
            if before != (self.keys_required, self._identities):
                end_calls(_refusal("this call's access was revoked; use a valid API key"), self._has_lapsed)
            await asyncio.sleep(_SHORTEST_REREAD_SECONDS)

    def _has_lapsed(self, identity: Identity) -> bool:
        return self.keys_required and identity.key_digest not in self._identities


def _refusal(message: str) -> SandkeeperError:
    return SandkeeperError(Reason.UNAUTHENTICATED, message)
