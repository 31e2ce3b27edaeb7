from functools import partial

import pytest

from sandkeeper.v1 import command_pb2, sandbox_service_pb2
from tests.harness.server import fails_with
from tests.harness.waiting import PATIENCE, wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("link", ["auto", "exec"])
def test_a_sandbox_survives_its_server_a_stop_and_a_fork_and_leaves_nothing(backend_of, start_server, link):
    podman = backend_of("podman")
    server = start_server(podman, docker_link=link)
    list_snapshots = partial(podman.engine.docker, "images", "--quiet", "--filter=label=sandkeeper.snapshot")
    of_other_tests = set(list_snapshots().split())
    box = server.create(resources={"memory_bytes": 64 << 20, "cpus": 1, "max_processes": 50})
    box.output("x=kept; echo written >file")
    assert box.exec("tail /dev/zero").result.outcome == command_pb2.COMMAND_OUTCOME_OUT_OF_MEMORY
    assert 0 < box.call("GetSandboxUsage").memory_bytes <= 64 << 20

    server.kill()
    server.start()
    assert box.exec("true").instance_id == box.created.instance_id
    box.call("StopSandbox")
    assert box.output("echo $x") == "kept\n"
    snapshot_id = box.call("CreateSnapshot").snapshot.snapshot_id
    fork = server.create(snapshot_id=snapshot_id)
    assert fork.output("cat file") == "written\n"

    [image] = set(list_snapshots().split()) - of_other_tests
    with fails_with("IMAGE_NOT_FOUND"):
        server.create(image=image)
    request = sandbox_service_pb2.DeleteSnapshotRequest(snapshot_id=snapshot_id)
    server.sandboxes.DeleteSnapshot(request, timeout=PATIENCE)
    fork.call("StopSandbox")
    assert fork.output("cat file") == "written\n"
    box.destroy()
    fork.destroy()
    wait_for(lambda: not podman.engine.docker("ps", "--all", "--quiet"))
    # Podman fails to list its images while one is being removed.
    list_images = partial(podman.engine.docker, "images", "--all", "--quiet", check=False)
    wait_for(lambda: (listed := list_images()) and image not in listed)


def test_a_sandbox_over_its_disk_limit_is_stopped(server_of):
    box = server_of("podman").create(resources={"disk_bytes": 16 << 20})

    box.output("(head -c 30M /dev/zero >big &)")

    wait_for(lambda: box.get().state_reason == "out_of_disk")
    box.destroy()
