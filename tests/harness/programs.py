"""What building and running the programs of any language needs."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.server import clean_environment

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


def environment_with_server_on_path(**extra):
    return clean_environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **extra)
