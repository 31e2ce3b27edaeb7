import os
import shutil

import pytest

from sandkeeper.v1 import command_pb2
from tests.harness.files import Files
from tests.harness.server import fails_with
from tests.harness.waiting import wait_for
from tests.integration.local.conftest import capabilities_of

MIB = 1 << 20


@pytest.fixture
def limited(create, host_server):
    """A sandbox with the limit on, or None once it is shown that this host refuses the limit."""

    def limited(capability, **resources):
        if getattr(capabilities_of(host_server), capability):
            return create(resources=resources)
        with fails_with("SPEC_UNSUPPORTED") as failure:
            create(resources=resources)
        assert failure.metadata["field"] == f"spec.resources.{next(iter(resources))}"
        assert "cgroups" in failure.message
        return None

    return limited


def test_running_out_of_memory_ends_the_command_and_not_the_sandbox(limited):
    if box := limited("memory_limit", memory_bytes=64 * MIB):
        box.output("kept=yes")

        hog = box.exec("python3 -c 'data = b\"x\" * (256 << 20)'")

        assert hog.result.outcome == command_pb2.COMMAND_OUTCOME_OUT_OF_MEMORY
        after = box.exec("echo $kept")
        assert (after.stdout.text, after.instance_id) == ("yes\n", box.created.instance_id)


def test_full_memory_file_systems_leave_the_sandbox_room_to_work(limited):
    if box := limited("memory_limit", memory_bytes=64 * MIB):
        filled = box.exec("for d in /dev/shm /run; do head -c 100M /dev/zero > $d/fill; done; rm /run/fill")

        assert filled.stderr.text.count("No space left") == 2
        assert box.exec("true").instance_id == box.created.instance_id


def test_every_tmpfs_has_a_size_or_is_read_only(create):
    mounts = [line.split() for line in create().output("cat /proc/mounts").splitlines()]
    options = {point: options for _, point, kind, options, *_ in mounts if kind == "tmpfs"}

    assert {point for point, text in options.items() if text.startswith("rw")} == {"/run", "/dev/shm"}
    assert "size=1048576k" in options["/run"]
    assert "size=1048576k" in options["/dev/shm"]


def test_forks_fail_at_the_limit_which_each_sandbox_has_to_itself(limited):
    program = """
import os, signal
for count in range(100):
    try:
        os.fork() or signal.pause()
    except BlockingIOError:
        break
print(count)
"""
    if first := limited("process_limit", max_processes=20):
        second = limited("process_limit", max_processes=20)
        counts = [int(box.output(argv=["python3", "-c", program])) for box in (first, second)]

        assert all(15 <= count < 20 for count in counts), counts
        assert first.output("kill -9 -1; echo alive") == "alive\n"
        assert first.get().instance_id == first.created.instance_id


@pytest.mark.parametrize(
    ("capability", "resources"),
    [("process_limit", {"max_processes": 8}), ("memory_limit", {"memory_bytes": 32 * MIB})],
)
def test_a_file_call_leaves_no_process_in_a_small_sandbox(limited, capability, resources):
    if box := limited(capability, **resources):
        Files(box).write("file")
        count = ["sh", "-c", "set -- /proc/[0-9]*; echo $#"]

        # The guest and the shell that counts. A worker that rests would stay for ten seconds.
        wait_for(lambda: box.output(argv=count) == "2\n", timeout=5)


def test_a_fork_bomb_ends_with_its_command(limited):
    if box := limited("process_limit", max_processes=16):
        bomb = box.exec("bomb() { bomb | bomb & }; bomb; while :; do read -t 1 <> <(:); done", timeout=1)

        assert bomb.result.exit_code != 0
        after = box.exec("/bin/echo alive")
        assert (after.stdout.text, after.instance_id) == ("alive\n", box.created.instance_id)


def test_a_sandbox_gets_no_more_than_its_share_of_a_cpu(limited):
    program = """
import time
wall, cpu = time.monotonic(), time.process_time()
while time.process_time() - cpu < 0.3: pass
print(0.3 / (time.monotonic() - wall))
"""
    if box := limited("cpu_limit", cpus=0.25):
        assert float(box.output(argv=["python3", "-Sc", program])) < 0.35


@pytest.mark.parametrize("resources", [{"memory_bytes": MIB}, {"disk_bytes": 1000}, {"cpus": 0.0001}])
def test_a_limit_too_small_to_start_under_is_refused_by_name(server, resources):
    [field] = resources

    with fails_with("INVALID_ARGUMENT") as failure:
        server.create(resources=resources)

    assert failure.metadata["field"] == f"spec.resources.{field}"


@pytest.mark.parametrize("disk_bytes", [1000, 15 * MIB])
def test_a_refusal_names_the_least_that_this_provider_takes(server, disk_bytes):
    with fails_with("INVALID_ARGUMENT") as failure:
        server.create(resources={"disk_bytes": disk_bytes})

    assert f"at least {16 * MIB:,}" in failure.message


def test_no_file_grows_past_the_disk_limit(create):
    box = create(resources={"disk_bytes": 16 * MIB})

    assert box.output("truncate -s 16M fits; truncate -s 17M too-big; stat -c %s *").split() == [
        str(16 * MIB),
        "0",
    ]


@pytest.mark.parametrize("afterwards", ["", "exec {fd}<f$n; rm f$n"], ids=["kept", "deleted-but-open"])
def test_a_sandbox_over_its_disk_limit_is_killed_and_can_wake_to_clean_up(create, afterwards):
    # It keeps writing, because others' deletions on this disk can hide a single burst.
    writer = f"""[ -e began ] && exec sleep 1000; touch began
    for n in $(seq 100); do head -c 8M /dev/zero > f$n; {afterwards or ":"}; sleep 0.1; done; sleep 1000"""
    box = create(resources={"disk_bytes": 16 * MIB}, main_command=["bash", "-c", writer])

    wait_for(lambda: box.get().state_reason == "out_of_disk")

    wait_for(lambda: "over its limit of 16777216" in str(box.call("GetLogs")))
    box.call("StartSandbox")
    assert box.output("rm -f f*; ls") == "began\n"


def test_creates_are_refused_while_the_disk_is_below_its_reserve(own_server):
    server = own_server(local_disk_reserve=2 * shutil.disk_usage("/tmp").total)

    box = server.create(no_wait=True)

    wait_for(lambda: "local_disk_reserve" in str(box.get()) + server.log())
    assert not os.listdir(server.data_dir / "local/sandboxes")


def test_usage_follows_what_the_sandbox_does(create):
    box = create()
    box.output("head -c 8M /dev/urandom > data; ln data again")
    before = box.call("GetSandboxUsage")
    program = """
import os, time
data = b"x" * (64 << 20)
while time.process_time() < 0.3: pass
os.mkdir("ready"); time.sleep(1000)"""

    box.output(f"python3 -c '{program}' & until [ -d ready ]; do sleep 0.05; done")

    after = box.call("GetSandboxUsage")
    assert after.processes == before.processes + 1
    assert after.cpu_seconds - before.cpu_seconds >= 0.25
    assert 60 * MIB < after.memory_bytes < 160 * MIB
    assert 8 * MIB <= after.disk_bytes < 9 * MIB
