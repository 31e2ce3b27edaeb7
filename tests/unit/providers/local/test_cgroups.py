"""Version 2, on plain files in its layout. The limit tests use whichever version the host really has."""

import os
from pathlib import Path

import pytest

from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.local.cgroups import Cgroup
from sandkeeper_server.providers.local.limits import Limits


def make_group(path, **files):
    path.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (path / name.replace("_", ".", 1)).write_text(text)
    return path


def delegating(path, processes="", controllers="cpuset cpu io memory pids"):
    return make_group(
        path,
        cgroup_controllers=controllers,
        cgroup_subtree_control="",
        cgroup_procs=processes,
        cgroup_type="",
    )


def discover(tmp_path, membership, mounts=None, **options):
    mounts = mounts or f"30 25 0:26 / {tmp_path}/top rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
    return Cgroup.for_sandboxes(
        None, make_group(tmp_path / "proc", cgroup=membership, mountinfo=mounts), **options
    )


def test_a_server_in_a_delegated_units_subgroup_uses_the_unit(tmp_path):
    unit = delegating(tmp_path / "top/sandkeeper.service")

    found = discover(tmp_path, "0::/sandkeeper.service/server\n")

    assert (found.unified, found.directories["memory"]) == (True, unit)
    assert (unit / "cgroup.subtree_control").read_text() == "+memory +pids +cpu"


def test_a_server_alone_in_its_group_moves_out_of_the_way(tmp_path):
    unit = delegating(tmp_path / "top/unit", f"{os.getpid()}\n")
    make_group(unit / "server", cgroup_procs="")

    discover(tmp_path, "0::/unit\n")

    assert (unit / "server/cgroup.procs").read_text() == "0"


def test_a_group_shared_with_other_processes_is_left_alone(tmp_path):
    session = delegating(tmp_path / "top/session.scope", f"1\n{os.getpid()}\n")

    assert discover(tmp_path, "0::/session.scope\n").directories == {}
    assert (session / "cgroup.subtree_control").read_text() == ""
    assert not (session / "server").exists()


def test_only_delegated_controllers_are_offered(tmp_path):
    chosen = delegating(tmp_path / "chosen", controllers="memory pids")

    assert "cpu" not in Cgroup.for_sandboxes(chosen).directories


def test_a_chosen_group_that_cannot_be_used_stops_the_server(tmp_path):
    with pytest.raises(StartupError, match="local_cgroup"):
        Cgroup.for_sandboxes(tmp_path)


def test_version_1_is_found_in_a_container_with_joint_hierarchies(tmp_path):
    joint = make_group(tmp_path / "cpu, cpuacct")
    mounts = f"31 25 0:27 /docker/abc {tmp_path}/cpu,\\040cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"

    found = discover(tmp_path, "3:cpu,cpuacct:/docker/abc\n0::/\n", mounts)

    assert found == Cgroup({"cpu": joint, "cpuacct": joint})
    assert found.child("box").entrances == [joint / "box/tasks"]


def test_version_2_limits_are_written_and_counters_read(tmp_path):
    box = make_group(
        tmp_path / "parent/box",
        **dict.fromkeys(("memory_max", "memory_swap.max", "pids_max", "cpu_max", "cgroup_freeze"), "max"),
        memory_current="5000\n",
        memory_stat="anon 3000\ninactive_file 2000\n",
        memory_events="oom 3\noom_kill 2\n",
        cpu_stat="usage_usec 1500000\nuser_usec 1\n",
    )
    group = Cgroup.for_sandboxes(delegating(tmp_path / "parent")).child("box")

    group.create(Limits(memory_bytes=1 << 30, cpus=0.5, processes=10, supervisors=2, disk_bytes=0))
    group.set_frozen(True)

    names = ("memory.max", "memory.swap.max", "pids.max", "cpu.max", "cgroup.freeze")
    assert [(box / name).read_text() for name in names] == ["1073741824", "0", "12", "50000 100000", "1"]
    assert (group.memory_bytes(), group.oom_kills(), group.cpu_seconds()) == (3000, 2, 1.5)
    assert (group.entrances, group.shown_inside) == ([box / "cgroup.procs"], {Path("/sys/fs/cgroup"): box})


def test_everything_in_a_container_moves_out_of_the_way(tmp_path):
    top = delegating(tmp_path / "top", "1\n")
    make_group(top / "server", cgroup_procs="")

    discover(tmp_path, "0::/\n")

    assert (top / "server/cgroup.procs").read_text() == "1"


@pytest.mark.skipif(os.geteuid() != 0, reason="an ordinary user can write only to what was delegated")
def test_a_unit_that_systemd_did_not_delegate_is_left_alone(tmp_path):
    unit = delegating(tmp_path / "top/unit.service", f"{os.getpid()}\n")
    make_group(tmp_path / "top", cgroup_controllers="cpu memory pids", cgroup_subtree_control="")
    own = delegating(tmp_path / "top/sandkeeper")

    found = discover(tmp_path, "0::/unit.service\n", under_systemd=True)

    assert found.directories["memory"] == own
    assert not (unit / "server").exists()
