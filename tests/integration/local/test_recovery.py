"""What a provider finds when the one before it ended badly."""

import asyncio
import errno
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sandkeeper_guest.launcher.forker import FORKS_EACH
from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.local import forks
from sandkeeper_server.providers.local.bubblewrap import Bubblewrap
from sandkeeper_server.providers.local.processes import Process, with_argument
from tests.conftest import scratch_directory
from tests.harness.provider_driver import driving, patience
from tests.harness.server import Backend
from tests.harness.waiting import eventually, wait_for


@pytest.fixture(scope="module")
def directory():
    """As awkward as a path gets for a socket and for a mount's options."""
    with scratch_directory() as directory:
        yield directory / ("a, b:c\\" + "d" * 100)


@pytest.fixture(params=["auto", "bubblewrap"])
def launcher(request):
    return request.param


@pytest.fixture
async def driver(directory, launcher):
    """These tests break cold starts. Those of the pool are in `test_pool.py`."""
    async with driving(
        "local", Backend(), directory / launcher, local_launcher=launcher, local_pool=0
    ) as driver:
        yield driver


def parent_of(process):
    return Process.find(int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[1]))


def rewrite_record(driver, box, change):
    path = driver.context.directory / "running" / box.uid
    record = json.loads(path.read_text().splitlines()[-1])
    change(record)
    path.write_text(json.dumps(record))


def cgroups_of(box):
    return [path for path, _, _ in os.walk("/sys/fs/cgroup") if box.instance.instance_id in path]


async def test_a_killed_guest_is_reported_with_its_exit_code(driver):
    box = await driver.start()

    Process.find(box.info.pid).kill()
    await box.guest.wait_closed()

    info = await driver.provider.get_info(box.instance, patience())
    assert (info.running, info.exit_code, info.out_of_memory) == (False, 137, False)
    assert await driver.listed() == set()


async def test_after_a_reboot_nothing_runs_and_a_fork_wakes_with_its_files(driver):
    source = await driver.start()
    await source.output("echo inherited > first")
    box = await driver.start(snapshot=(await driver.snapshot(source))[1])
    await box.output("echo own > second")
    await driver.close()
    for running in (source, box):
        guest = Process.find(running.info.pid)
        guest.kill()
        await guest.ended()

    await driver.open()

    assert await driver.listed() == set()
    assert cgroups_of(source) == []
    assert await (await driver.start(box.uid, resume=True)).output("cat first second") == "inherited\nown\n"


@pytest.mark.parametrize("difference", [{"start_time": 1}, {"boot_id": "an earlier boot"}])
async def test_a_process_that_reuses_a_recorded_pid_is_never_signalled(driver, difference):
    box = await driver.start()
    Process.find(box.info.pid).kill()
    await driver.provider.get_info(box.instance, patience())
    await driver.close()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        recorded = vars(Process.find(bystander.pid)) | difference
        rewrite_record(driver, box, lambda record: record.update(guest=recorded, monitor=recorded))

        await driver.open()
        assert await driver.listed() == set()
        await driver.provider.destroy(box.uid, patience())

        bystander.communicate(b"\n")
    assert bystander.returncode == 0


async def test_a_launch_whose_processes_were_never_recorded_is_ended(driver, launcher):
    box = await driver.start()
    label = f"-Xsandkeeper={box.uid}/{box.instance.instance_id}"
    assert len(with_argument(label)) == (2 if launcher == "bubblewrap" else 1)
    await driver.close()
    rewrite_record(driver, box, lambda record: record.update(guest=None, monitor=None))

    await driver.open()

    assert with_argument(label) == []
    assert cgroups_of(box) == []


async def test_an_instance_outlives_its_monitor_and_can_still_be_stopped(driver):
    box = await driver.start()
    guest = Process.find(box.info.pid)
    monitor = parent_of(guest)

    monitor.kill()
    await monitor.ended()

    assert await box.output("echo alive") == "alive\n"
    await driver.provider.stop(box.instance, patience())
    assert not guest.is_running()
    assert await (await driver.start()).output("echo another") == "another\n"


async def test_a_sandbox_that_a_dying_server_left_paused_goes_on(driver):
    box = await driver.start()
    driver.provider._instances.records[box.uid].cgroup.set_frozen(True)

    await driver.reopen()

    assert await (await driver.attach(box.request)).output("echo thawed") == "thawed\n"


async def test_a_stopped_guest_can_be_destroyed(driver):
    box = await driver.start()
    guest = Process.find(box.info.pid)
    os.kill(guest.pid, signal.SIGSTOP)

    await driver.provider.destroy(box.uid, patience())

    assert not guest.is_running()


async def test_snapshots_given_up_at_any_point_leave_no_files(driver):
    box = await driver.start()
    await box.output("seq 300 | xargs touch")

    for seconds in (0.002 * 2**n for n in itertools.count()):
        try:
            await asyncio.wait_for(driver.snapshot(box), seconds)
            break
        except TimeoutError:
            continue

    assert await box.output("ls | wc -l") == "300\n"
    await driver.clean_up()
    await driver.open()
    await driver.listed()
    places = [driver.context.directory / name for name in ("trash", "layers", "snapshots")]
    await eventually(lambda: not any(map(os.listdir, places)))


async def test_a_start_that_the_host_had_no_room_for_can_be_repeated(driver, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    request = driver.request()
    with monkeypatch.context() as patched:
        patched.setattr(subprocess, "Popen", refuse)
        patched.setattr(socket, "send_fds", refuse)
        with pytest.raises(ProviderError) as caught:
            await driver.provider.start(request, patience())
    assert caught.value.transient

    assert (await driver.provider.start(request, patience())).running
    assert await (await driver.attach(request)).output("echo up") == "up\n"


async def test_an_earlier_versions_guest_is_kept_for_as_long_as_an_instance_runs_it(driver, monkeypatch):
    def bundles():
        return set(driver.context.directory.glob("guest-*"))

    [earlier] = bundles()
    box = await driver.start()
    upgraded = guest_bundle.sources() | {"sandkeeper_guest/added.py": b""}
    monkeypatch.setattr(guest_bundle, "sources", lambda: upgraded)

    await driver.reopen()
    [current] = bundles() - {earlier}
    assert await (await driver.attach(box.request)).output("echo imported") == "imported\n"

    await driver.provider.stop(box.instance, patience())
    await driver.reopen()
    assert bundles() == {current}


@pytest.mark.parametrize("launcher", ["auto"])
async def test_a_fork_that_is_never_sent_its_plan_ends(driver, monkeypatch):
    monkeypatch.setattr(socket.socket, "sendall", lambda *_: None)
    request = driver.request()

    info = await driver.provider.start(request, patience())

    await eventually(lambda: not Process.find(info.pid))
    assert (await driver.provider.get_info(request.instance, patience())).exit_code == 1


@pytest.mark.parametrize("launcher", ["auto"])
async def test_a_launcher_that_hangs_is_replaced(driver, monkeypatch):
    first, request = await driver.start(), driver.request()
    hung = parent_of(Process.find(first.info.pid))
    os.kill(hung.pid, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(forks, "_ANSWER_PATIENCE", 0.1)
            with pytest.raises(ProviderError, match="did not answer"):
                await driver.provider.start(request, patience())

        assert (await driver.provider.start(request, patience())).running
        assert await first.output("echo first") == "first\n"
    finally:
        hung.kill()


@pytest.mark.parametrize("launcher", ["auto"])
async def test_a_start_whose_launcher_dies_as_it_answers_can_be_tried_again(driver, monkeypatch):
    request, find = driver.request(), Process.find

    def find_once_orphaned(pid, *, parent=None):
        if parent and (launcher := find(parent)):
            launcher.kill()
            wait_for(lambda: not find(pid, parent=parent))
        return find(pid, parent=parent)

    with monkeypatch.context() as patch:
        patch.setattr(Process, "find", find_once_orphaned)
        with pytest.raises(ProviderError, match="ended as it answered"):
            await driver.provider.start(request, patience())

    assert (await driver.provider.start(request, patience())).running


@pytest.mark.parametrize("launcher", ["auto"])
async def test_a_launcher_that_does_not_start_in_time_is_tried_again(driver, monkeypatch):
    driver.provider.host.launcher.close()
    with monkeypatch.context() as patch:
        patch.setattr(forks, "_PATIENCE", 0.01)
        patch.setattr(driver.provider.host.launcher, "_command_prefix", ("sh", "-c", "exec sleep 1000"))
        with pytest.raises(OSError, match="did not start within") as failure:
            driver.provider.host.launcher._start_launcher()
    assert failure.value.errno == errno.EAGAIN
    assert (await driver.start()).info.running


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs many ids")
@pytest.mark.parametrize("launcher", ["auto"])
async def test_a_new_sandboxs_ids_are_recorded_before_it_can_run(driver, monkeypatch):
    """Or after a crash just then, its snapshots would lose what it deletes from the host's tools."""
    host, request, recorded = driver.provider.host, driver.request(), []
    start = host.launcher.start

    def note_and_start(*arguments):
        recorded.append(host.storage.origin(request.instance.sandbox_uid))
        start(*arguments)

    monkeypatch.setattr(host.launcher, "start", note_and_start)
    await driver.provider.start(request, patience())

    assert [origin.many_ids for origin in recorded] == [True]


@pytest.mark.parametrize("launcher", ["auto"])
async def test_a_launcher_is_replaced_after_its_share_of_forks_and_ends_with_its_last_sandbox(driver):
    first = await driver.start()
    earlier = parent_of(Process.find(first.info.pid))
    for _ in range(FORKS_EACH):
        request = driver.request()
        await driver.provider.start(request, patience())
        await driver.provider.stop(request.instance, patience())

    later = await driver.start()

    assert parent_of(Process.find(later.info.pid)) != earlier
    assert await first.output("echo first") + await later.output("echo later") == "first\nlater\n"
    Process.find(first.info.pid).kill()
    await earlier.ended()
    assert (await driver.provider.get_info(first.instance, patience())).exit_code == 137


@pytest.mark.parametrize("launcher", ["bubblewrap"])
async def test_a_launch_that_is_never_sent_its_mounts_runs_nothing(driver, monkeypatch):
    monkeypatch.setattr(Bubblewrap, "_mount_options", lambda *_: [])
    request = driver.request()

    info = await driver.provider.start(request, patience())

    if info.pid and (first := Process.find(info.pid)):
        await first.ended()
    assert not (await driver.provider.get_info(request.instance, patience())).running
    assert b"No such file" in await driver.provider.boot_output(request.instance, patience())
