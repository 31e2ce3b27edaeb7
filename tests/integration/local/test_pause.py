"""A snapshot's pause ends by itself, whatever becomes of the server."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness.waiting import wait_for


@pytest.mark.skipif(os.geteuid() != 0, reason="only root is sure to have a cgroup")
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_sandbox_thaws_without_its_server(start_server, how):
    server = start_server()
    box = server.create()
    box.output("seq 5000 | xargs touch")
    record = (server.data_dir / "local/running" / box.created.uid).read_text().splitlines()[-1]
    group = Path(json.loads(record)["cgroup"]["directories"]["freezer"])
    [state] = (file for name in ("freezer.state", "cgroup.freeze") if (file := group / name).exists())

    def is_thawed():
        return state.read_text().strip() in ("THAWED", "0")

    def snapshot_until_the_server_ends():
        """A single pause could pass between two looks."""
        while True:
            box.call("CreateSnapshot")

    with ThreadPoolExecutor() as pool:
        pool.submit(snapshot_until_the_server_ends)
        try:
            wait_for(lambda: not is_thawed())
            server.process.send_signal(how)
            wait_for(is_thawed, timeout=30)
        finally:
            server.kill()

    server.start()
    assert box.exec("true").instance_id == box.created.instance_id
