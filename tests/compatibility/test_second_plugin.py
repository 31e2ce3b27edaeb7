"""A plug-in that uses what the second release added to the provider contract."""

import signal
from contextlib import closing
from pathlib import Path

import pytest

from sandkeeper.v1 import sandbox_pb2, volume_service_pb2
from tests.conftest import scratch_directory
from tests.harness import commands
from tests.harness.server import Backend, Box, Server, fails_with
from tests.harness.waiting import PATIENCE, wait_for

pytestmark = pytest.mark.slow

BACKEND = Backend(env={"PYTHONPATH": str(Path(__file__).parent / "plugins/2")}, spec={"provider": "crated"})


@pytest.fixture(scope="module")
def server():
    with scratch_directory() as directory:
        (shared := directory / "shared").mkdir()
        settings = {"crated_host_directory": shared, "reconcile_interval": 0.5, "local_pool": 0}
        with closing(Server(directory, BACKEND, **settings)) as server:
            yield server.start()


def test_its_mounts_are_shared_by_forks_and_spared_by_restores(server):
    request = volume_service_pb2.CreateVolumeRequest(volume_id="data", provider="crated")
    volume = server.volumes.CreateVolume(request, timeout=PATIENCE).volume
    (server.directory / "shared/note").write_text("host\n")
    shared = {"host_path": str(server.directory / "shared"), "path": "/shared", "read_only": True}
    box = server.create(mounts=[{"volume_id": "data", "path": "/data"}, shared])
    box.output("echo old > file")
    box.call("CreateSnapshot", snapshot_id="saved")
    fork = Box(server, box.call("ForkSandbox").sandboxes[0])
    fork.output("echo fork > /data/note")
    box.output("echo new > file; touch later")

    box.call("RestoreSandbox", snapshot_id="saved")

    assert box.output("cat * /data/note /shared/note") == "old\nfork\nhost\n"
    box.destroy()
    fork.destroy()
    server.volumes.DeleteVolume(volume_service_pb2.DeleteVolumeRequest(volume_id="data"), timeout=PATIENCE)
    wait_for(lambda: not (server.data_dir / "crated/volumes" / volume.uid).exists())


def test_its_refusals_and_findings_reach_the_user(server):
    with fails_with("SPEC_UNSUPPORTED") as failure:
        server.create(image="debian")
    assert "crates have the host's tools" in failure.message
    with fails_with("SPEC_UNSUPPORTED") as failure:
        server.create(mounts=[{"host_path": str(server.directory / "other"), "path": "/other"}])
    assert "crated_host_directory" in failure.message
    with fails_with("INVALID_ARGUMENT"):
        server.create(resources={"memory_bytes": 63 << 20})
    assert "not shared" in server.run("doctor").stdout


def test_an_instance_is_pending_or_evicted_when_it_says_so(server):
    waiting = server.create(labels={"room": "none"}, no_wait=True)
    wait_for(lambda: waiting.get().state_message == "no room")
    waiting.destroy()

    box = server.create()
    box.output("echo kept > file")
    server.process.send_signal(signal.SIGUSR1)
    (stopped,) = wait_for(lambda: commands.events(box, "sandbox.stopped"))
    assert (stopped.reason, box.get().state) == ("evicted", sandbox_pb2.SANDBOX_STATE_STOPPED)
    assert box.output("cat file") == "kept\n"


def test_what_it_keeps_without_a_record_is_removed(server):
    orphans = [
        server.data_dir / "crated" / kind / ("f" * 32) for kind in ("sandboxes", "snapshots", "volumes")
    ]
    for orphan in orphans:
        orphan.mkdir()
    wait_for(lambda: not any(orphan.exists() for orphan in orphans))
