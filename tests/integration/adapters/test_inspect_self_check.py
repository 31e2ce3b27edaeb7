"""Inspect's own conformance suite, from the installed package."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandkeeper.adapters.inspect import SandkeeperConfig, SandkeeperEnvironment
from tests.harness.needs import require_users


@pytest.fixture(params=["local", "local_image", "docker"])
async def sandbox_env(request, server_of, monkeypatch):
    server = server_of(request.param)
    if request.node.originalname.endswith("_as_user"):
        require_users(server)
    monkeypatch.setenv("SANDKEEPER_ADDRESS", server.address)
    # Root ignores the permissions that several checks rely on.
    config = SandkeeperConfig(**server.backend.spec, user=None if request.param == "local" else "app")
    await SandkeeperEnvironment.task_init("self-check", config)
    try:
        environments = await SandkeeperEnvironment.sample_init("self-check", config, {})
        yield environments["default"]
    finally:
        await SandkeeperEnvironment.task_cleanup("self-check", config, cleanup=True)
