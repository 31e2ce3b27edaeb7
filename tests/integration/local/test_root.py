"""Sandboxes with many ids: what their root can do, and what it cannot."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import pytest

from sandkeeper.v1 import command_pb2
from tests.conftest import scratch_directory
from tests.harness.server import fails_with
from tests.harness.waiting import wait_for
from tests.integration.local.conftest import LEVELS, capabilities_of, shared_server

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="the test users need root")

MIB = 1 << 20
CHANGES = """set -e
mkdir /testbed /opt/tool; echo top > /testbed/file; chown 1234:4321 /testbed/file; chmod 4750 /testbed/file
echo new > /usr/local/bin/new; rm /usr/bin/yes; echo setting >> /etc/hosts; rm /etc/nsswitch.conf
rm -r /usr/share/base-files; mkdir /usr/share/base-files; rmdir /srv
"""
DESCRIBE = """stat -c '%u:%g %a' /testbed/file; cat /testbed/file /usr/local/bin/new; tail -1 /etc/hosts
ls -d /opt/tool /srv /usr/bin/yes /etc/nsswitch.conf 2>&-; ls /usr/share/base-files"""
DESCRIPTION = ["1234:4321", "4750", "top", "new", "setting", "/opt/tool"]


@pytest.fixture(scope="module", params=LEVELS[:2])
def user(request):
    return request.param


@pytest.fixture(scope="module")
def host_server(user):
    """The session's would not notice that `user` is another fixture here, and stay at the wrong level."""
    with shared_server(user) as server:
        yield server


@pytest.fixture
def tools():
    """A tool directory of the test's own. A change to the host's would empty the pools of other tests."""
    with scratch_directory() as directory:
        (directory / "bin").mkdir(mode=0o755)
        yield directory


@pytest.fixture
def server_with_tools(tools, own_server):
    return partial(own_server, local_tool_directories=["/usr", "/bin", "/sbin", "/lib", "/lib64", tools])


def fork(create, box):
    return create(snapshot_id=box.call("CreateSnapshot").snapshot.snapshot_id)


def test_all_of_the_root_is_kept_by_stops_and_snapshots_and_none_of_it_is_the_hosts(create):
    box = create()
    box.output(CHANGES, user="root")

    box.call("StopSandbox")

    assert box.output(DESCRIBE, user="root").split() == DESCRIPTION
    assert fork(create, fork(create, box)).output(DESCRIBE, user="root").split() == DESCRIPTION
    assert create().output("ls -d /testbed /usr/local/bin/new /usr/bin/yes 2>&-; :") == "/usr/bin/yes\n"
    assert os.path.exists("/usr/bin/yes")


def test_a_fork_that_is_a_copy_keeps_what_was_deleted_from_the_hosts_tools(own_server):
    server = own_server(local_overlays=False)
    box = server.create()
    box.output(CHANGES, user="root")

    assert fork(server.create, fork(server.create, box)).output(DESCRIBE, user="root").split() == DESCRIPTION


def test_files_have_the_device_of_their_directory(create):
    script = (
        "touch new /usr/new; stat -c %d . new /etc/hosts | uniq; stat -c %d /usr /usr/new /usr/bin/env | uniq"
    )

    assert len(create().output(script, user="root").split()) == 2


def test_the_default_user_cannot_change_the_system(create):
    script = (
        "for d in / /etc /usr/bin /var/lib /home /root /var/lib/sandkeeper; do ! touch $d/x || echo $d; done"
    )

    assert create().output(f"id -un; {script}") == "sandbox\n"


def test_the_hosts_files_can_be_edited_only_where_doctor_says_so(create, host_server, user):
    edited = create().exec("echo >> /usr/lib/os-release", user="root").result.exit_code == 0

    [check] = (
        each for each in json.loads(host_server.run("doctor", "--json").stdout) if each["name"] == "root"
    )
    assert edited == (user == "root") == ("any package" in check["detail"])


@pytest.mark.parametrize("settings", [{}, {"local_uid": 65534}], ids=["default", "nobody"])
def test_root_reads_none_of_the_hosts_private_files_among_its_tools(tools, server_with_tools, settings):
    (tools / "shut").mkdir(0o700)
    for name, mode, owner in [
        ("public", 0o644, 0),
        ("key", 0o600, 0),
        ("theirs", 0o600, 1000),
        ("group", 0o640, 0),
    ]:
        (tools / name).write_text(f"{name}\n")
        (tools / name).chmod(mode)
        os.chown(tools / name, owner, owner)
    (tools / "shut/inside").write_text("inside\n")
    script = f"""cd {tools}; chmod -R a+rX .; chown -R 0 .; ln key link; mv group moved
    cat public key theirs group link moved shut/inside; ls shut; :"""

    assert server_with_tools(**settings).create().output(script, user="root") == "public\n"


@pytest.mark.parametrize("user", ["root"], indirect=True)
def test_a_file_that_is_mounted_among_the_tools_hides_the_one_beneath(tools, server_with_tools):
    for name in ("beneath", "mounted"):
        (tools / name).write_text(f"{name}\n")
    point = tools / "beneath"
    server = server_with_tools()
    box = server.create()
    box.output(f"ln -sf /etc/hostname {point}", user="root")
    box.call("StopSandbox")
    server.stop()

    mount = f'mount --bind {tools}/mounted {point} && exec "$@"'
    server.command = ("unshare", "-m", "sh", "-c", mount, "sh", sys.executable, "-m", "sandkeeper_server")
    server.start()

    assert server.create().output(f"rm {point}; cat {point}", user="root") == "mounted\n"
    assert box.output(f"cat {point}") == "sandbox\n"


def test_a_sandbox_started_after_the_host_installs_a_program_has_it(tools, server_with_tools):
    server, program = server_with_tools(), tools / "bin/newcomer"
    server.create().output("! type newcomer")

    program.touch(0o755)

    assert server.create().output("type -p newcomer") == f"{program}\n"


def test_root_is_nobody_on_the_host_and_cannot_reach_past_its_namespaces(create, host_server):
    box = create()
    program = """
import ctypes, os, resource, socket, stat
libc = ctypes.CDLL(None)
attempts = {
    "unmount": lambda: libc.umount2(b"/proc/1", 2),
    "remount": lambda: libc.mount(None, b"/sys", None, 0x20 | 0x1000, None),
    "device": lambda: os.mknod("/disk", stat.S_IFBLK, os.makedev(254, 0)),
    "raw socket": lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, 1),
    "kernel setting": lambda: open("/proc/sys/kernel/core_pattern", "w"),
    "namespace setting": lambda: open("/proc/sys/user/max_user_namespaces", "w"),
    "sysrq": lambda: open("/proc/sysrq-trigger", "w"),
    "host device": lambda: os.chmod("/dev/null", 0o666),
    "overlay mark": lambda: os.setxattr("/tmp", "trusted.overlay.redirect", b"/etc"),
    "file size": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1)),
    "priority": lambda: os.nice(-1),
    "guest": lambda: open("/.sandkeeper/guest/new", "w"),
}
for name, attempt in attempts.items():
    try:
        attempt() == -1 or print(name)
    except (OSError, ValueError):
        pass
"""
    assert box.output(argv=["python3", "-c", program], user="root") == ""
    box.output("touch /owned", user="root")
    owner = (host_server.data_dir / "local/sandboxes" / box.created.uid / "files/owned").stat().st_uid
    assert owner > 65535


def test_a_user_cannot_plant_the_script_that_roots_node_loads(create):
    box = create(sudo=False, network={"mode": "NETWORK_MODE_PUBLIC"})
    plant = "until mkdir /run/sandkeeper; do sleep 0.01; done; echo planted > ${NODE_OPTIONS#*=}; touch done"
    box.output(argv=["sh", "-c", f"({plant}) >/dev/null 2>&1 &"])
    clean_up = "rm -r /run/sandkeeper; until [ -e done ]; do sleep 0.01; done"
    box.output(argv=["sh", "-c", clean_up], user="root")

    assert "use strict" in box.output(argv=["sh", "-c", "cat ${NODE_OPTIONS#*=}"], user="root")


def test_a_users_own_jdk_stays_theirs_when_it_is_pointed_at_the_proxy(create):
    box = create(network={"mode": "NETWORK_MODE_PUBLIC"}, env={"JAVA_HOME": "/workspace/jdk"})
    box.output("install -D -m 664 /dev/null jdk/conf/net.properties")
    box.call("StopSandbox")

    seen = box.output("cd jdk/conf; grep -c proxyPort net.properties; stat -c '%U %a' net.properties")

    assert seen.split() == ["2", "sandbox", "664"]


def test_the_guests_children_inherit_no_way_to_change_the_hosts_files(create):
    box = create()
    guest = Path(f"/proc/{box.get().pid}")

    assert os.statvfs(guest / "exe").f_flag & os.ST_RDONLY
    assert [path.name for path in guest.glob("fd/*") if path.is_dir()] == []


def test_the_process_limit_counts_all_users_together(create):
    program = """
import os, signal
for count in range(100):
    changed, tell = os.pipe()
    try:
        if not os.fork():
            os.setuid(2000 + count); os.write(tell, b"1"); signal.pause()
    except BlockingIOError:
        break
    os.read(changed, 1)
print(count)
"""
    boxes = [create(resources={"max_processes": 20}) for _ in range(2)]

    assert all(15 <= int(box.output(argv=["python3", "-c", program], user="root")) < 20 for box in boxes)


def test_root_cannot_leave_its_memory_limit(create, host_server):
    if capabilities_of(host_server).memory_limit:
        box = create(resources={"memory_bytes": 64 * MIB})
        raise_it = "echo 1G | tee /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/*limit_in_bytes"

        hog = box.exec(f"{raise_it}; python3 -c 'b\"x\" * (256 << 20)'", user="root")

        assert hog.result.outcome == command_pb2.COMMAND_OUTCOME_OUT_OF_MEMORY
        assert box.exec("true").instance_id == box.created.instance_id
    else:
        assert create().output("ls /sys/fs/cgroup 2>&-; :") == ""


def test_what_root_writes_anywhere_counts_as_disk_use_and_goes_with_the_sandbox(create, host_server):
    box = create()
    script = """for f in /usr/a /etc/b /root/c; do head -c 4M /dev/urandom > $f; done; chmod 0 /root /usr/a
    head -c 4M /dev/urandom > /usr/held; sleep 1000 < /usr/held &
    until [ -f /proc/$!/fd/0 ]; do :; done; rm /usr/held"""
    box.output(script, user="root")

    assert 16 * MIB <= box.call("GetSandboxUsage").disk_bytes < 17 * MIB
    assert not box.destroy().cleanup_pending
    assert not list(host_server.data_dir.glob(f"local/*/{box.created.uid}"))


def test_files_made_with_one_id_gain_root_and_then_need_it(own_server):
    server = own_server(local_root=False)
    box = server.create()
    box.output("echo kept > file; rm /var/run; v=1; sleep 1000 &")
    snapshot_id = box.call("CreateSnapshot").snapshot.snapshot_id
    with fails_with("USER_UNSUPPORTED") as failure:
        server.create(user="root")
    assert "local_root" in failure.message

    def restart(**settings):
        server.stop()
        server.settings |= settings
        server.start()

    restart(local_root=True)
    assert box.exec("true").instance_id == box.created.instance_id
    box.call("StopSandbox")
    for each in (box, server.create(snapshot_id=snapshot_id)):
        assert each.output("cat file; stat -c %U file /etc /usr /var/lib/sandkeeper").split() == [
            *("kept", "sandbox", "root", "root", "root")
        ]
        each.output("touch /usr/new /etc/new /var/run/new", user="root")
    assert box.output("echo $v") == "1\n"
    box.call("StopSandbox")

    restart(local_root=False)
    with fails_with("SPEC_UNSUPPORTED") as failure:
        box.call("StartSandbox")
    assert "set local_root = true" in failure.message
    box.destroy()
    wait_for(lambda: not list(server.data_dir.glob(f"local/*/{box.created.uid}")))
