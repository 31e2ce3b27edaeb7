"""The release's own Python SDK and command line, from its own environment, against today's server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sandkeeper.v1 import volume_service_pb2
from tests.harness import commands
from tests.harness.programs import run
from tests.harness.release import RELEASES
from tests.harness.server import clean_environment
from tests.harness.waiting import PATIENCE, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param].require()


def test_its_settings_flags_reasons_and_signatures_are_all_still_there(release):
    program = Path(__file__).with_name("public_names.py")
    then, now = (
        json.loads(run(python, "-P", program, env=clean_environment()))
        for python in (release.python, sys.executable)
    )
    assert {
        "setting idle_timeout",
        "$ sandkeeper run --image",
        "sandkeeper.Sandbox.exec(timeout)",
    } <= then.keys()
    assert {name: (fact, now.get(name)) for name, fact in then.items() if now.get(name) != fact} == {}


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("forks.py", "a - b: fails\na * b: fails\na + b: passes\n"),
        (
            "workspace.py",
            "compile release\nlink release\nthe build exited with code 0\nrelease\napple\npear\n",
        ),
    ],
    ids=["forks", "workspace"],
)
def test_its_examples_run(release, server, example, expected):
    program = release.directory / "clients/examples/python" / example
    assert run(release.python, program, env=clean_environment(SANDKEEPER_ADDRESS=server.address)) == expected


def test_its_command_line_works_on_a_sandbox_that_uses_what_it_does_not_know(release, start_server):
    server = start_server()

    def sandkeeper(*arguments, **options):
        command = [release.python.with_name("sandkeeper"), "--address", server.address, *arguments]
        return subprocess.run(
            command, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE, **options
        )

    server.volumes.CreateVolume(volume_service_pb2.CreateVolumeRequest(volume_id="data"), timeout=PATIENCE)
    box = server.create("dev", mounts=[{"volume_id": "data", "path": "/data"}])
    commands.start(box, "echo from a service; sleep 1000", service=True)
    box.call("CreateSnapshot", snapshot_id="saved")
    box.call("RestoreSandbox", snapshot_id="saved")
    wait_for(lambda: box.call("GetLogs").entries)

    assert sandkeeper("cp", "-", "dev:/data/note", input="kept\n").returncode == 0
    ran = sandkeeper("exec", "dev", "--", "sh", "-c", "cat /data/note; exit 3", input="")
    assert (ran.returncode, ran.stdout) == (3, "kept\n")
    assert "from a service" in sandkeeper("logs", "dev").stdout
    assert "sandbox.restored" in sandkeeper("events").stdout
    assert [each["sandbox_id"] for each in json.loads(sandkeeper("ls", "--json").stdout)] == ["dev"]
    assert sandkeeper("rm", "dev").returncode == 0
    missing = sandkeeper("get", "dev")
    assert (missing.returncode, "destroyed" in missing.stderr) == (1, True)
