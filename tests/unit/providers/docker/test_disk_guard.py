import asyncio
import itertools
import json
from unittest import mock

from aiodocker import DockerError

from sandkeeper_server.clock import Clock
from sandkeeper_server.providers.contract import Instance
from sandkeeper_server.providers.docker.disk_guard import DiskGuard
from sandkeeper_server.providers.docker.names import DISK_LABEL, WRITES_LABEL, Names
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


async def test_a_writer_that_is_let_into_a_full_volume_answers_only_for_later_growth():
    names, engine, killed = Names("0" * 16), mock.Mock(), asyncio.Event()
    cleaner, volume = names.container(Instance("1" * 32, "1" * 32)), names.volume("2" * 32)
    labels = {DISK_LABEL: "0", WRITES_LABEL: json.dumps({volume: ["data", 50 << 20]})}
    engine.client.containers.list = mock.AsyncMock(
        return_value=[{"Names": [f"/{cleaner}"], "Labels": labels}]
    )
    rounds = [[{"Name": volume, "UsageData": {"Size": size << 20}}] for size in (70, 70, 80)]
    engine.measure_volumes = mock.AsyncMock(side_effect=itertools.chain(rounds, itertools.repeat([])))
    engine.container().kill = mock.AsyncMock(side_effect=killed.set)
    guard = DiskGuard(engine, names, Clock(), 0.001)
    guard.volume_began_empty(volume)
    guard.admit_writer({"2" * 32: 70 << 20})

    guarding = asyncio.create_task(guard.run())
    await asyncio.wait_for(killed.wait(), PATIENCE)
    guarding.cancel()

    assert f"has {80 << 20} bytes" in guard.verdict(cleaner)
