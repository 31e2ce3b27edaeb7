"""The first release, installed from this repository's history, as a baseline."""

import subprocess
import sys

from tests.benchmarks.baselines import TOOLS, UV

COMMIT = "e48976a"
_CHECKOUT = TOOLS.parent


def release_python():
    """The Python of an environment with the release and its own lock. None if this clone lacks the commit."""
    directory = TOOLS / f"release-{COMMIT}"
    archive = subprocess.run(["git", "-C", _CHECKOUT, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        print(f"No release to compare with: this clone lacks {COMMIT}. Try `git fetch --unshallow`.")
        return None
    if not directory.exists():
        directory.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    options = ("--quiet", "--frozen", "--no-dev", "--compile-bytecode", "--python", sys.executable)
    subprocess.check_call([UV, "sync", *options], cwd=directory)
    return compiled(directory / ".venv/bin/python", directory)


def our_python():
    return compiled(sys.executable, _CHECKOUT)


def compiled(python, checkout):
    """Without bytecode, a start would measure the compiler. A first round caches that of the libraries."""
    subprocess.check_call(
        [python, "-m", "compileall", "-q", checkout / "server", checkout / "clients/python"]
    )
    return python
