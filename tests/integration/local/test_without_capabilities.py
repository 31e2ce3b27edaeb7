"""Ubuntu 25.04's AppArmor profile gives bubblewrap's children no capabilities. Here a wrapper does so."""

import os
import shutil

import pytest

from sandkeeper.v1 import sandbox_service_pb2
from tests.conftest import scratch_directory
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.local.conftest import server_run_by

WRAPPER = f"""#!/bin/bash
for word; do shift; set -- "$@" "${{word/#--cap-add/--cap-drop}}"; done
exec {shutil.which("bwrap")} "$@"
"""


@pytest.fixture(scope="module")
def server():
    with scratch_directory() as directory:
        (directory / "bwrap").write_text(WRAPPER)
        (directory / "bwrap").chmod(0o755)
        with server_run_by("ordinary-bubblewrap", directory, local_bubblewrap=directory / "bwrap") as server:
            yield server.start()


def test_files_are_copied_measured_and_removed_whatever_their_modes(server):
    source = server.create()
    source.output("mkdir fixed; echo kept >fixed/file; chmod -R a-w fixed")
    snapshot_id = source.call("CreateSnapshot").snapshot.snapshot_id
    fork = server.create(snapshot_id=snapshot_id)
    assert fork.output("cat fixed/file") == "kept\n"

    fork.output("mkdir -p shut/inner; head -c 4M /dev/urandom >shut/inner/data; chmod 0 shut/inner shut")
    assert fork.call("GetSandboxUsage").disk_bytes >= 4 << 20
    assert fork.output("stat -c %a shut") == "0\n"

    source.destroy()
    fork.destroy()
    request = sandbox_service_pb2.DeleteSnapshotRequest(snapshot_id=snapshot_id)
    server.sandboxes.DeleteSnapshot(request, timeout=PATIENCE)
    wait_for(lambda: not any(os.listdir(server.data_dir / "local" / name) for name in ("sandboxes", "trash")))
