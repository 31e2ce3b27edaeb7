"""What building and running the programs of any language needs."""

import atexit
import shutil
import subprocess
import tempfile
from pathlib import Path

CLIENTS = Path(__file__).parents[2] / "clients"


def run(*command, cwd=None, env=None):
    """The stdout of a command that must succeed."""
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def directory_for_this_run():
    """It lies outside the checkout, and is removed when the test process exits."""
    directory = Path(tempfile.mkdtemp(prefix="sk-programs-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
