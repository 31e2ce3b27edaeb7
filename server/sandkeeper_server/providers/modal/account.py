"""A signed-in Modal client, and the two token fetches that the SDK hides inside its other calls.

The SDK gives those fetches no deadline. Doing them first, as phases of their own, bounds them and lets an
error name them. That takes three private names, which is one reason why the SDK is pinned exactly.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

import modal
from modal._utils.async_utils import synchronizer
from modal.config import config

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.modal.failures import classified

_LONGEST_THROTTLE_WAIT = "3"
# Builders up to 2024.10 run pip inside the image, which may have no Python. A workspace may still have one.
_IMAGE_BUILDER = "2025.06"


# These run on the SDK's own event loop, and are handed its inner objects.
async def _auth_token(client: Any) -> None:
    await client._auth_token_manager.get_token()


async def _scheduled(sandbox: Any) -> None:
    await sandbox._get_task_id(raise_if_task_complete=True)


async def _router_token(sandbox: Any) -> None:
    await sandbox._get_command_router_client(await sandbox._get_task_id(raise_if_task_complete=True))


_fetch_auth_token = synchronizer.create_blocking(_auth_token).aio
_wait_until_scheduled = synchronizer.create_blocking(_scheduled).aio
_fetch_router_token = synchronizer.create_blocking(_router_token).aio


@dataclass(frozen=True)
class Account:
    client: modal.Client
    app: modal.App

    @classmethod
    async def sign_in(cls, app_name: str) -> Self:
        with classified():
            # Left alone, the SDK waits out throttling for ever, which would look like a start that hangs.
            if config.get("max_throttle_wait") is None:
                config.override_locally("max_throttle_wait", _LONGEST_THROTTLE_WAIT)
            if not config.get("image_builder_version"):
                config.override_locally("image_builder_version", _IMAGE_BUILDER)
            token = config.get("token_id"), config.get("token_secret")
            client = await (
                modal.Client.from_credentials.aio(*token) if all(token) else modal.Client.from_env.aio()
            )
            try:
                app = await modal.App.lookup.aio(app_name, client=client, create_if_missing=True)
            except BaseException:
                await client.close.aio()
                raise
        return cls(client, app)

    @asynccontextmanager
    async def control(self, phase: str, deadline: Deadline) -> AsyncIterator[None]:
        """Bound calls to Modal's control plane. Callers share one token fetch, and none can cancel it."""
        with classified():
            async with deadline.phase("auth_token"):
                await _fetch_auth_token(self.client)
            async with deadline.phase(phase):
                yield

    @asynccontextmanager
    async def router(self, sandbox: modal.Sandbox, phase: str, deadline: Deadline) -> AsyncIterator[None]:
        """Bound calls to the worker that runs a sandbox."""
        # Not found means that the sandbox has just ended, which is no fault of its spec.
        with classified(not_found=Reason.PROVIDER_UNAVAILABLE):
            async with deadline.phase("auth_token"):
                await _fetch_auth_token(self.client)
            async with deadline.phase("router_token"):
                await _fetch_router_token(sandbox)
            async with deadline.phase(phase):
                yield

    async def wait_until_scheduled(self, sandbox: modal.Sandbox) -> None:
        await _wait_until_scheduled(sandbox)

    async def close(self) -> None:
        await self.client.close.aio()
