import asyncio
from types import SimpleNamespace

import pytest

from sandkeeper_server.errors import Reason
from sandkeeper_server.providers import volume_gate
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.spec import Mount, ProviderVolume, SandboxSpec
from sandkeeper_server.tasks import OwnedTasks


class Volume:
    """Its limit is 100."""

    def __init__(self):
        self.used = self.measurements = self.time = self.seconds_to_measure = 0
        self.answers, self.tasks = asyncio.Event(), OwnedTasks()
        self.answers.set()
        self.gate = volume_gate.VolumeGate(self.measure, self.tasks, lambda: self.time)

    async def measure(self, uid):
        await self.answers.wait()
        self.measurements += 1
        self.time += self.seconds_to_measure
        return self.used

    async def admits(self, *, only_collects=False, **options):
        request = SimpleNamespace(
            spec=SandboxSpec(mounts=[Mount(volume_id="data", path="/data", **options)]),
            written_volumes={"data": ProviderVolume(uid="uid", size_bytes=100)},
            only_collects=only_collects,
        )
        try:
            self.measured = await self.gate.admit(request)
        except ProviderError as error:
            if error.reason is not Reason.VOLUME_FULL:
                raise
            return False
        return True


@pytest.mark.parametrize(("allow_full", "most"), [(False, 120), (True, 240)])
async def test_a_series_of_writers_is_bounded(allow_full, most):
    volume = Volume()
    for _ in range(20):
        if await volume.admits(allow_full=allow_full):
            volume.used += 30
    assert volume.used == most
    assert await volume.admits(read_only=True)
    assert await volume.admits(only_collects=True)


async def test_a_volume_can_be_emptied_each_time_that_it_fills():
    volume = Volume()
    for volume.used in (110, 5000):
        assert (await volume.admits(), await volume.admits(allow_full=True)) == (False, True)
        assert volume.measured == {"uid": volume.used}
        volume.used = 100
        assert await volume.admits()


async def test_starts_share_a_measurement_and_a_slow_one_stands_only_if_it_found_room():
    volume = Volume()
    volume.seconds_to_measure = 2
    assert all(await asyncio.gather(*(volume.admits() for _ in range(5))))
    volume.used = 101
    assert (await volume.admits(), volume.measurements) == (True, 1)
    volume.time = 20
    assert not await volume.admits()
    volume.used = 0
    assert await volume.admits()


async def test_a_measurement_that_outlasts_a_start_serves_the_next(monkeypatch):
    monkeypatch.setattr(volume_gate, "_WAIT_SECONDS", 0)
    volume = Volume()
    volume.used = 101
    volume.answers.clear()
    assert await volume.admits()
    assert not volume.measured
    volume.answers.set()
    await asyncio.sleep(0)
    volume.answers.clear()
    assert not await volume.admits()
    await volume.tasks.close()
