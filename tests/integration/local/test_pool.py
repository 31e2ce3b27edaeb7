"""Sandboxes whose guests were launched before anyone asked for them."""

import os
import signal
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from sandkeeper.v1 import command_pb2, sandbox_service_pb2, volume_service_pb2
from sandkeeper_server.clock import Clock
from sandkeeper_server.providers.local import pool
from tests.conftest import scratch_directory
from tests.harness import ordinary_user
from tests.harness.collector import Collector
from tests.harness.pool import cgroup_name, pooled_guests
from tests.harness.provider_driver import ProviderDriver, patience
from tests.harness.server import Backend
from tests.harness.waiting import PATIENCE, eventually, wait_for
from tests.integration.local.conftest import LEVELS, capabilities_of, server_run_by
from tests.integration.local.test_recovery import parent_of

MIB = 1 << 20
# It leaves out a command's tag, which is a limit on locks, and what differs between any two overlays.
DESCRIBE = r"""
hostname; id; umask; pwd; env | sort; cat /proc/self/{uid_map,gid_map,cgroup}; grep -v locks /proc/self/limits
grep -E '^(Cap|Seccomp|NoNewPrivs|Sig[IB])' /proc/self/status
cut -d: -f1 /proc/net/dev; ls /proc/self/fd; ls -A / /run /tmp /dev /workspace
cut -d' ' -f2- /proc/mounts | sed -E 's/(lower|upper|work)dir=[^,]*|uuid=on,//g'
cd /sys/fs/cgroup 2>/dev/null &&
  cat {,memory/}memory.{max,limit_in_bytes,memsw.limit_in_bytes} {,pids/}pids.max cpu.max cpu/cpu.cfs_quota_us
true
"""


@pytest.fixture(scope="module", params=LEVELS)
def level(request):
    return request.param


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def tools():
    """A tool directory, whose time tells the server that the host's tools have changed."""
    with scratch_directory() as directory:
        (directory / "bin").mkdir(mode=0o755)
        yield directory


@pytest.fixture(scope="module")
def server(level, collector, tools, bash_image):
    backend = Backend(bash_image.settings, bash_image.env | collector.env())
    directories = ["/usr", "/bin", "/sbin", "/lib", "/lib64", tools]
    with (
        scratch_directory() as directory,
        server_run_by(level, directory, backend, local_pool=1, local_tool_directories=directories) as server,
    ):
        yield server.start()


@pytest.fixture
def create(server):
    """Its sandboxes say whether they came from the pool. It first waits for `ready` guests there."""
    with ExitStack() as stack:

        def create(ready=1, **spec):
            before = filled(server, ready)
            box = server.create(**spec)
            stack.callback(box.destroy)
            box.is_pooled = box.created.pid in {guest.pid for guest in before.values()}
            return box

        yield create


def filled(server, count):
    """The pool's guests, once the server has heard from at least so many."""

    def waiting():
        guests = pooled_guests(server.data_dir)
        is_settled = len(guests) == len(os.listdir(server.data_dir / "local/pool"))
        return [guests] if is_settled and len(guests) >= count else None

    wait_for(waiting)
    server.sandboxes.ListSandboxes(sandbox_service_pb2.ListSandboxesRequest(), timeout=PATIENCE)
    return wait_for(waiting)[0]


def cgroups_named(names):
    return [path for path, _, _ in os.walk("/sys/fs/cgroup") if path.endswith(tuple(names))]


def delete_snapshot(server, snapshot_id):
    request = sandbox_service_pb2.DeleteSnapshotRequest(snapshot_id=snapshot_id)
    server.sandboxes.DeleteSnapshot(request, timeout=PATIENCE)


def test_a_pooled_sandbox_has_its_specs_limits_and_is_like_a_cold_one(server, create):
    can = capabilities_of(server)
    small = {"memory_bytes": 64 * MIB, "cpus": 0.5, "max_processes": 50} if can.memory_limit else {}
    large = {"memory_bytes": 8192 * MIB} if can.memory_limit else {}
    for resources in ({}, small | {"disk_bytes": 32 * MIB}, large):
        box = create(resources=resources, env={"A": "b"})
        pooled = box.output(argv=["bash", "-c", DESCRIBE])
        label = Path(f"/proc/{box.created.pid}/cmdline").read_text().split("\0")[1]
        box.call("StopSandbox")

        assert box.is_pooled
        assert label == f"-Xsandkeeper={box.created.uid}/{box.created.instance_id}"
        assert box.output(argv=["bash", "-c", DESCRIBE]) == pooled  # A wake is always cold.
    if can.memory_limit:
        hog = create(resources=small).exec(argv=["dd", "if=/dev/zero", "of=/dev/null", "bs=256M", "count=1"])
        assert hog.result.outcome == command_pb2.COMMAND_OUTCOME_OUT_OF_MEMORY


def test_a_pooled_guest_has_run_nothing_and_serves_one_sandbox(server, create):
    [(name, guest)] = filled(server, 1).items()
    assert Path(f"/proc/{guest.pid}/task/{guest.pid}/children").read_text() == ""
    first = create()
    first.output("echo secret | tee file /tmp/file /dev/shm/file")

    first.destroy()
    second = create()

    assert (first.created.pid, guest.exists(), cgroups_named([name])) == (guest.pid, False, [])
    assert second.is_pooled
    assert second.output("ls -A . /tmp /dev/shm | grep -c file; true") == "0\n"


@pytest.mark.slow
def test_hits_and_misses_are_counted(server, create, collector):
    def counts():
        return [collector.measured("sandkeeper.pool.requests", outcome=each) for each in ("HIT", "MISS")]

    server.stop()
    server.start()
    create()
    [guest] = filled(server, 1).values()
    guest.kill()
    guest.wait(PATIENCE)

    assert server.create().output("echo cold") == "cold\n"
    assert create().is_pooled
    wait_for(lambda: counts() == [2, 1])


@pytest.mark.slow
def test_a_spec_with_mounts_starts_cold_and_leaves_the_pool_alone(server, create):
    server.volumes.CreateVolume(volume_service_pb2.CreateVolumeRequest(volume_id="data"), timeout=PATIENCE)
    before = filled(server, 1)

    box = create(mounts=[{"volume_id": "data", "path": "/data"}])

    assert box.output("touch /data/file; ls /data") == "file\n"
    assert filled(server, 1) == before


@pytest.mark.slow
def test_a_guest_from_before_a_change_of_the_hosts_tools_is_not_served(server, create, tools):
    [stale] = filled(server, 1).values()
    (tools / "bin/newcomer").symlink_to("/bin/true")

    box = create()

    assert not box.is_pooled
    assert box.exec("newcomer").result.exit_code == 0
    (tools / "bin/newcomer").unlink()
    wait_for(lambda: not stale.exists())
    create()


@pytest.mark.slow
def test_a_guest_whose_launcher_has_died_is_not_served(server, create):
    [orphan] = filled(server, 1).values()
    launcher = parent_of(orphan)
    launcher.kill()
    launcher.wait(PATIENCE)

    assert not create().is_pooled
    wait_for(lambda: not orphan.is_running())


@pytest.mark.slow
def test_a_snapshot_in_use_is_pooled_until_it_is_deleted(server, create):
    source = create()
    source.output("echo first > file")
    source.call("CreateSnapshot", snapshot_id="saved")
    cold, pooled = create(snapshot_id="saved"), create(2, snapshot_id="saved")
    assert (cold.is_pooled, pooled.is_pooled) == (False, True)
    assert pooled.output(DESCRIBE) == cold.output(DESCRIBE)
    cold.destroy()
    filled(server, 2)

    delete_snapshot(server, "saved")

    wait_for(lambda: len(os.listdir(server.data_dir / "local/pool")) == 1)
    pooled.call("StopSandbox")
    assert pooled.output("cat /workspace/file") == "first\n"
    pooled.destroy()
    wait_for(lambda: not os.listdir(server.data_dir / "local/layers"))
    source.output("echo second > file")
    source.call("CreateSnapshot", snapshot_id="saved")
    assert create(snapshot_id="saved").output("cat file") == "second\n"
    delete_snapshot(server, "saved")


@pytest.mark.slow
def test_an_image_in_use_is_pooled_and_can_be_pruned_after_a_crash(server, create, bash_image):
    cold, pooled = create(image=bash_image.reference), create(2, image=bash_image.reference)
    assert (cold.is_pooled, pooled.is_pooled) == (False, True)
    assert pooled.output(DESCRIBE) == cold.output(DESCRIBE)
    if capabilities_of(server).sudo:
        with_sudo = create(2, image=bash_image.reference, user="1000", sudo=True)
        again = create(3, image=bash_image.reference, user="1000", sudo=True)
        assert (with_sudo.is_pooled, again.is_pooled) == (False, True)
        assert again.output("sudo bash -c 'echo $UID'") == "0\n"
        with_sudo.destroy()
        again.destroy()
    cold.destroy()
    pooled.destroy()
    filled(server, 2)

    server.kill()
    server.run("images", "prune")
    server.start()

    assert not list(server.data_dir.glob("local/images/*/images/*"))


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["crash", "stop"])
def test_the_pool_ends_with_its_server_and_its_sandboxes_are_adopted(server, create, how):
    box = create()
    box.output("kept=yes")
    cgroup, guests = cgroup_name(box.created.pid), filled(server, 1)

    server.stop(how)

    wait_for(lambda: not any(guest.is_running() for guest in guests.values()))
    if how == signal.SIGTERM:
        assert os.listdir(server.data_dir / "local/pool") == cgroups_named(guests) == []
    for left in (server.data_dir / "local/pool").iterdir():
        # As after a change of local_cgroup, the next server cannot work out where the cgroup is.
        left.rename(left.with_name(f"renamed-{left.name}"))
    server.start()
    assert guests.keys().isdisjoint(filled(server, 1))
    assert cgroups_named(guests) == []
    after = box.exec("echo $kept")
    assert (box.is_pooled, after.stdout.text, after.instance_id) == (True, "yes\n", box.created.instance_id)
    box.destroy()
    assert not cgroup or cgroups_named([cgroup]) == []


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="it enters another user's namespace")
def test_the_pool_gives_way_when_the_host_has_no_more_namespaces():
    """An ordinary user's launcher has a user namespace of its own, so the limit binds nobody else."""
    with scratch_directory() as directory, server_run_by("ordinary", directory, local_pool=3) as server:
        guests = filled(server.start(), 3)
        launcher = parent_of(next(iter(guests.values())))
        assert os.readlink(f"/proc/{launcher.pid}/ns/user") != os.readlink("/proc/self/ns/user")
        enter = ["nsenter", "--user", f"--target={launcher.pid}", "--preserve-credentials"]
        limit = ["sh", "-c", "echo 3 >/proc/sys/user/max_net_namespaces"]
        subprocess.check_call([*enter, *limit], user=ordinary_user.UID, group=ordinary_user.UID)

        # Without a cgroup, these limits take a cold start.
        boxes = [server.create(resources={"max_processes": 50 + number}) for number in range(3)]

        assert [box.output("echo up") for box in boxes] == ["up\n"] * 3
        assert not any(guest.is_running() for guest in guests.values())


class MovableClock(Clock):
    ahead = 0

    def now(self):
        return super().now() + self.ahead


@pytest.mark.slow
async def test_each_tenant_has_its_own_guests_of_the_kinds_that_were_used_last():
    with scratch_directory() as directory:
        driver, clock = ProviderDriver("local", Backend(), directory, {"local_pool": 1}), MovableClock()
        driver.context = replace(driver.context, clock=clock)
        data_dir = driver.context.directory.parent

        async def holds(count):
            await eventually(
                lambda: len(pooled_guests(data_dir)) == len(os.listdir(data_dir / "local/pool")) == count
            )
            await driver.listed()

        async def is_hit(tenant, snapshot):
            waiting = {guest.pid for guest in pooled_guests(data_dir).values()}
            request = replace(driver.request(snapshot=snapshot), tenant=tenant)
            return (await driver.provider.start(request, patience())).pid in waiting

        await driver.open()
        try:
            _, snapshot = await driver.snapshot(await driver.start())
            for number in range(pool.RECENT_KINDS):
                await holds(1 + number)
                assert not await is_hit(f"tenant-{number}", snapshot)
            await holds(1 + pool.RECENT_KINDS)
            assert await is_hit("tenant-0", snapshot)
            assert not await is_hit("newcomer", snapshot)
            await holds(1 + pool.RECENT_KINDS)
            assert not await is_hit("tenant-1", snapshot)

            clock.ahead = pool.RECENT_SECONDS + 1
            await driver.start()
            await holds(1)
        finally:
            await driver.clean_up()
