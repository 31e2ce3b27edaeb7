"""Sandboxes that outlive a block of code, so that a later run can go on in them.

Nobody may be left to destroy one, so it has a ttl. Each run that returns to it starts the ttl again.
"""

from collections.abc import Mapping
from contextlib import suppress

from sandkeeper import AsyncClient, AsyncSandbox, SandboxOptions, errors
from sandkeeper._wire.deadlines import cleanup_deadline
from sandkeeper._wire.encoding import new_id
from sandkeeper._wire.transport import finish_task
from sandkeeper.options import sandbox_spec

DEFAULT_TTL_SECONDS = 24 * 3600


class Leases:
    """Makes and finds one framework's sandboxes, which have the label `owner`."""

    def __init__(
        self, client: AsyncClient, owner: str, labels: Mapping[str, str] | None, options: SandboxOptions
    ) -> None:
        if not isinstance(client, AsyncClient):
            raise TypeError(f"client must be a sandkeeper.AsyncClient, not {type(client).__name__}")
        # A mistake in the options is better found now than at the agent's first tool call.
        sandbox_spec(options)
        self._client = client
        self._labels = {"owner": owner, **(labels or {})}
        self._options = options.copy()
        if options.get("ttl") is None:
            self._options["ttl"] = DEFAULT_TTL_SECONDS

    async def create(self, labels: Mapping[str, str] | None = None, workdir: str = "") -> AsyncSandbox:
        """Leaves nothing behind if it fails or is cancelled."""
        sandbox_id, options = new_id(), self._options.copy()
        if workdir:
            options["workdir"] = workdir
        try:
            return await self._client.create_sandbox(
                sandbox_id, labels={**self._labels, **(labels or {})}, **options
            )
        except BaseException:
            with suppress(errors.SandkeeperError), cleanup_deadline():
                await finish_task(self._client.destroy_sandbox(sandbox_id))
            raise

    async def find(self, sandbox_id: str) -> AsyncSandbox:
        return await self._client.get_sandbox(sandbox_id)

    async def renew(self, sandbox: AsyncSandbox) -> None:
        """One that somebody else made, or that has been set never to expire, is left as it is."""
        if sandbox.info.expire_time and sandbox.info.labels.get("owner") == self._labels["owner"]:
            await sandbox.update(ttl=self._options["ttl"])
