"""Each way of starting the server gets limits, pauses, restarts and clean-up. Its tests run in order."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from sandkeeper.v1 import command_pb2
from sandkeeper_server.providers.local.processes import Process
from tests.conftest import scratch_directory
from tests.harness import docker_images, layers
from tests.harness.pool import cgroup_name
from tests.harness.registry import running_registry
from tests.harness.waiting import wait_for
from tests.hosts.servers import BARE_UNIT, DOCUMENTED_UNIT, SLOW, LoginServer, UnitServer, run
from tests.integration.local.conftest import capabilities_of

MIB = 1 << 20
LIMITS = {"memory_bytes": 96 * MIB, "cpus": 1, "max_processes": 40}
CGROUPS = Path("/sys/fs/cgroup")
SERVERS = {
    "documented-unit": lambda: UnitServer(DOCUMENTED_UNIT, "root"),
    "bare-unit-of-a-user": lambda: UnitServer(BARE_UNIT, "service"),
    "root-login": lambda: LoginServer("root"),
    "ranged-login": lambda: LoginServer("ranged"),
    "bubblewrap-login": lambda: LoginServer("ordinary", local_launcher="bubblewrap"),
}
once_for_each_systemd = pytest.mark.short_on("documented-unit", "bare-unit-of-a-user")
"""Once a server has its scope, what matters most is whose systemd gave it."""


@pytest.fixture(scope="module", params=SERVERS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def server(kind):
    with closing(SERVERS[kind]()) as server:
        yield server.start()


@pytest.fixture(scope="module")
def box(server):
    return server.create(resources=LIMITS)


@pytest.fixture(scope="session")
def image():
    with scratch_directory() as directory, running_registry(directory, tls=False, auth=None) as registry:
        yield registry.publish(layers.written_by(docker_images.write_busybox))


def scopes():
    """Unlike a glob, a walk passes over the groups that systemd removes meanwhile."""
    groups = (Path(directory) for directory, _, _ in os.walk(CGROUPS))
    return [group for group in groups if group.match("sandkeeper.slice/sandkeeper-*.scope")]


def cgroup_of(box):
    [scope] = scopes()
    return scope / cgroup_name(box.get().pid)


def assert_memory_is_limited(box):
    hog = box.exec(argv=["dd", "if=/dev/zero", "of=/dev/null", "bs=256M", "count=1"])
    assert hog.result.outcome == command_pb2.COMMAND_OUTCOME_OUT_OF_MEMORY, hog


def test_the_memory_limit_ends_the_command_and_not_the_sandbox(server, box):
    assert_memory_is_limited(box)

    assert box.exec("true").instance_id == box.created.instance_id
    assert "no memory limit" not in server.log()


@once_for_each_systemd
def test_forks_fail_at_the_process_limit(box):
    forks = "$n = 0; while ($n < 100 && defined($p = fork)) { $p or sleep, exit; push @p, $p; $n++ }"

    count = box.output(argv=["perl", "-e", forks + "kill 9, @p; 1 while wait > 0; print $n"])

    assert 35 <= int(count) < 40


@once_for_each_systemd
def test_the_kernel_holds_a_busy_sandbox_to_its_cpu_limit(server):
    box = server.create(resources={"cpus": 0.5}, main_command=["sh", "-c", "while :; do :; done"])
    group = cgroup_of(box)

    wait_for(lambda: re.search(r"nr_throttled [1-9]", (group / "cpu.stat").read_text()), SLOW)

    assert (group / "cpu.max").read_text() == "50000 100000\n"
    usage = box.call("GetSandboxUsage")
    assert (usage.cpu_seconds > 0, usage.memory_bytes > 0) == (True, True)
    box.destroy()
    assert not group.exists()


@pytest.mark.short_on("ranged-login", "bubblewrap-login")  # One for each launcher.
def test_java_finds_its_limits_and_cannot_change_them(box):
    shown = box.output("java -Xint -XshowSettings:system -version 2>&1")

    assert "Provider: cgroupv2" in shown
    assert "Memory Limit: 96.00M" in shown
    assert "Effective CPU Count: 1" in shown
    assert "Read-only" in box.exec("echo max >/sys/fs/cgroup/memory.max").stderr.text


def test_root_users_and_a_writable_usr_come_with_many_ids(server, box):
    assert capabilities_of(server).users == (server.user != "ordinary"), server.log()
    if server.user == "ordinary":
        assert box.exec("touch /usr/bin/new").result.exit_code != 0
        return
    script = "useradd second && echo new >/usr/bin/new && chown second /usr/bin/new && su second -c 'id -un'"

    assert box.output(argv=["sh", "-c", script], user="root") == "second\n"
    if server.user == "root":
        box.output(argv=["sh", "-c", "echo edited >>/usr/bin/zcat"], user="root")
    assert not os.path.exists("/usr/bin/new")
    assert "edited" not in Path("/usr/bin/zcat").read_text()


def test_an_image_runs_except_under_bubblewrap(kind, server, image):
    assert capabilities_of(server).images == (kind != "bubblewrap-login"), server.log()
    if capabilities_of(server).images:
        box = server.create(image=image)
        assert box.output(argv=["busybox", "id", "-u"]) == "0\n"
        box.destroy()


@once_for_each_systemd
def test_a_fork_has_its_sources_files(server, box):
    box.output("echo kept >file")

    fork = server.create(snapshot_id=box.call("CreateSnapshot").snapshot.snapshot_id)

    assert fork.output("cat file") == "kept\n"
    fork.destroy()


@once_for_each_systemd
def test_limits_outlast_a_reload_of_systemd(server, box):
    run("systemctl", "daemon-reload")
    if server.user != "root":
        run("systemctl", "--user", f"--machine={server.user}@", "daemon-reload")

    assert (cgroup_of(box) / "memory.max").read_text() == f"{96 * MIB}\n"
    assert (cgroup_of(box) / "cpu.max").read_text() == "100000 100000\n"


@once_for_each_systemd
def test_a_sandbox_outlasts_a_server_that_is_killed_while_it_is_paused(server, box):
    box.output("kept=yes; sleep 10000 &")
    group = cgroup_of(box)

    def is_frozen():
        return "frozen 1" in (group / "cgroup.events").read_text()

    with ThreadPoolExecutor() as pool:
        pool.submit(box.call, "CreateSnapshot")
        wait_for(is_frozen, SLOW)
        server.kill()
    wait_for(lambda: not is_frozen())
    server.start()

    after = box.exec("echo $kept; pgrep -c sleep")
    assert (after.stdout.text, after.instance_id) == ("yes\n1\n", box.created.instance_id)
    assert_memory_is_limited(box)
    new = server.create(resources=LIMITS)
    assert_memory_is_limited(new)
    new.destroy()


@once_for_each_systemd
def test_sandboxes_start_again_after_someone_stops_their_scope(server, box):
    [scope] = scopes()
    manager = () if server.user == "root" else ("--user", f"--machine={server.user}@")

    run("systemctl", *manager, "kill", f"--signal={signal.SIGKILL.name}", scope.name)

    wait_for(lambda: box.get().state_reason == "crashed", SLOW)
    box.call("StartSandbox")
    assert box.output("cat file") == "kept\n"
    assert_memory_is_limited(box)


def test_nothing_is_left_once_the_sandboxes_and_the_server_have_ended(server, box):
    [scope] = scopes()
    pids = [pid for file in scope.glob("*/cgroup.procs") for pid in file.read_text().split()]
    processes = [process for pid in pids if (process := Process.find(int(pid)))]

    box.destroy()
    server.stop()

    wait_for(lambda: not scopes() and not any(process.is_running() for process in processes))
    assert not os.listdir(server.data_dir / "local/sandboxes")
    assert str(server.data_dir) not in Path("/proc/self/mountinfo").read_text()
