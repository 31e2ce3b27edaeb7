import asyncio
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandkeeper_server.clock import Clock
from sandkeeper_server.providers.contract import Instance
from sandkeeper_server.providers.local.cgroups import Cgroup
from sandkeeper_server.providers.local.disk import DiskGuard
from sandkeeper_server.providers.local.instances import Record
from sandkeeper_server.providers.local.volumes import VolumeGuard
from sandkeeper_server.spec import ProviderVolume

MIB = 1 << 20


class Disk(Clock):
    """A disk of 1,000 MiB, 100 of them reserved, with sandboxes limited to 100; and the guard's clock."""

    def __init__(self):
        self.sizes, self.records, self.killed, self.measured = {}, {}, [], []
        self.others, self.time = 0, 0
        self._asleep, self._ticks = asyncio.Queue(), asyncio.Queue()
        self.volumes = VolumeGuard(SimpleNamespace(files=lambda uid: Path(uid, "files")), self, self, self)
        self.guard = DiskGuard(self, SimpleNamespace(sandbox=Path), self, self, 100 * MIB, self, self.volumes)
        self.guard._free_bytes = lambda: (1000 - self.others - sum(self.sizes.values())) * MIB

    def start(self, uid, size=0):
        instance = Instance(uid, f"started-at-{self.time}")
        self.sizes[uid], self.records[uid] = size, Record(instance, Cgroup({}), 100 * MIB)
        if not size:
            self.guard.began_empty(instance)

    def start_writer(self, uid):
        """Of the volume, whose limit is 50."""
        volumes = {"data": ProviderVolume(uid="volume", size_bytes=50 * MIB)}
        self.start(uid)
        self.records[uid] = replace(self.records[uid], written_volumes=volumes)

    async def tick(self, seconds=0.25):
        self.time += seconds
        self._ticks.put_nowait(None)
        await self._asleep.get()

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self._asleep.put_nowait(None)
        await self._ticks.get()

    async def run(self, step, *arguments):
        return step(*arguments)

    async def measure(self, trees):
        self.measured += map(str, trees)
        return [self.sizes[str(tree)] * MIB for tree in trees]

    def guest_pids(self, uids):
        return {}

    async def held_open(self, guests):
        return []

    def kill_for_disk(self, record, why):
        self.killed.append(self.records.pop(record.instance.sandbox_uid).instance.sandbox_uid)


@pytest.fixture
async def disk():
    disk = Disk()
    task = asyncio.create_task(disk.guard.run())
    await disk._asleep.get()
    await disk.tick()
    yield disk
    task.cancel()


async def test_nothing_is_measured_until_a_sandbox_could_be_over(disk):
    disk.start("writer")
    disk.start("idle")
    disk.sizes["writer"] = 90
    await disk.tick()
    assert disk.measured == []

    disk.sizes["writer"] = 110
    await disk.tick()

    assert disk.killed == ["writer"]


async def test_growth_that_a_deletion_hides_is_found_by_the_next_round(disk):
    disk.others = 200
    await disk.tick()
    disk.start("writer")

    disk.others, disk.sizes["writer"] = 0, 200
    await disk.tick()
    await disk.tick(60)

    assert disk.killed == ["writer"]


async def test_a_sandbox_that_wakes_over_its_limit_may_shrink_but_not_grow(disk):
    disk.start("full", 300)
    await disk.tick()
    disk.sizes["full"] = 200
    await disk.tick(60)
    assert disk.killed == []

    disk.sizes["full"] = 250
    await disk.tick()

    assert disk.killed == ["full"]


async def test_a_new_instance_is_not_held_to_what_the_last_began_with(disk):
    disk.start("writer")
    await disk.tick()

    disk.start("writer", 300)
    await disk.tick()

    assert (disk.measured, disk.killed) == (["writer"], [])


async def test_below_the_reserve_only_sandboxes_that_go_on_growing_are_killed(disk):
    disk.start("writer")
    disk.start("done")
    disk.sizes["done"] = 50
    await disk.tick()
    disk.others = 860
    await disk.tick()

    disk.sizes["writer"] = 10
    await disk.tick()

    assert disk.killed == ["writer"]
    with pytest.raises(OSError, match="local_disk_reserve"):
        disk.guard.require_room()


async def test_a_volume_that_grows_past_its_limit_ends_its_writers_and_not_those_who_come_later(disk):
    disk.volumes.began_empty("volume")
    disk.start("bystander")
    for name in ("first", "second"):
        disk.start_writer(name)
    disk.sizes["volume"] = 45
    await disk.tick()
    assert not disk.measured
    disk.sizes["volume"] = 60
    await disk.tick()
    assert disk.killed == ["first", "second"]

    disk.sizes["volume"] = 70
    disk.start_writer("later")
    await disk.tick()
    await disk.tick(61)
    assert "later" in disk.records
    disk.sizes["volume"] = 80
    await disk.tick()
    assert disk.killed[-1] == "later"

    await disk.tick()
    disk.measured.clear()
    await disk.tick(61)
    assert disk.measured == ["bystander"]


async def test_a_writer_that_is_let_into_a_full_volume_is_not_blamed_for_one_that_was_never_seen(disk):
    disk.volumes.began_empty("volume")
    disk.sizes["volume"] = 70
    disk.volumes.admit_writer({"volume": 70 * MIB})
    disk.start_writer("cleaner")
    await disk.tick()
    assert not disk.killed

    disk.sizes["volume"] = 80
    await disk.tick()

    assert disk.killed == ["cleaner"]
