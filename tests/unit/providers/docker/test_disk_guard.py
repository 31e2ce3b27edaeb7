import asyncio
from unittest import mock

from aiodocker import DockerError

from sandkeeper_server.clock import Clock
from sandkeeper_server.providers.contract import Instance
from sandkeeper_server.providers.docker.disk_guard import DiskGuard
from sandkeeper_server.providers.docker.names import DISK_LABEL, Names
from tests.harness.waiting import PATIENCE


async def test_a_container_that_cannot_be_measured_shelters_no_other():
    names, engine, killed = Names("0" * 16), mock.Mock(), asyncio.Event()
    broken, full = (names.container(Instance(digit * 32, digit * 32)) for digit in "12")

    async def inspect(name, size):
        if name == broken:
            raise DockerError(500, "lstat: no such file or directory")
        return {"SizeRw": 1 << 30}

    listed = [{"Names": found, "Labels": {DISK_LABEL: "1"}} for found in ([], [f"/{broken}"], [f"/{full}"])]
    engine.client.containers.list = mock.AsyncMock(return_value=listed)
    engine.inspect, engine.container().kill = inspect, mock.AsyncMock(side_effect=killed.set)
    engine.file_size = mock.AsyncMock(return_value=1 << 30)
    guard = DiskGuard(engine, names, Clock(), 0.001)
    guard.began_empty(full)

    guarding = asyncio.create_task(guard.run())
    await asyncio.wait_for(killed.wait(), PATIENCE)
    guarding.cancel()

    assert "over its limit" in guard.verdict(full)
