import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.needs import without_host_warning
from tests.harness.server import clean_environment

EXAMPLES = Path(__file__).parents[3] / "clients/examples/python"


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("hello.py", "42\n\n"),
        ("forks.py", "a - b: fails\na * b: fails\na + b: passes\n"),
        (
            "workspace.py",
            "compile release\nlink release\nthe build exited with code 0\nrelease\napple\npear\n",
        ),
    ],
)
def test_an_example_runs(server, name, printed):
    environment = clean_environment(SANDKEEPER_ADDRESS=server.address)
    done = subprocess.run([sys.executable, EXAMPLES / name], env=environment, capture_output=True, text=True)
    assert (done.stdout, without_host_warning(done.stderr, server)) == (printed, "")


def test_inspect_finds_the_entry_point_and_runs_on_a_private_server(tmp_path):
    shutil.copy(EXAMPLES / "inspect_task.py", tmp_path)
    command = [sys.executable, "-m", "inspect_ai", "eval", "inspect_task.py", "--model", "mockllm/model"]
    environment = clean_environment(HOME=str(tmp_path), INSPECT_LOG_FORMAT="json", INSPECT_DISPLAY="plain")
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    (log,) = [json.loads(path.read_text()) for path in tmp_path.glob("logs/*.json")]
    assert log["status"] == "success", done
    assert [sample["scores"]["match"]["value"] for sample in log["samples"]] == ["C", "C"]
