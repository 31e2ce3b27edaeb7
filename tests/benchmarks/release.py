"""The first release, installed from this repository's history, as a baseline."""

import subprocess
import sys

from tests.harness.release import CHECKOUT, RELEASES


def release_python():
    """The Python of an environment with the release and its own lock. None if this clone lacks the commit."""
    release = RELEASES[1]
    if not release.is_in_history():
        print("No release to compare with: this clone lacks its commit. Try `git fetch --unshallow`.")
        return None
    release.install_python()
    return compiled(release.python, release.directory)


def our_python():
    return compiled(sys.executable, CHECKOUT)


def compiled(python, checkout):
    """Without bytecode, a start would measure the compiler. A first round caches that of the libraries."""
    subprocess.check_call(
        [python, "-m", "compileall", "-q", checkout / "server", checkout / "clients/python"]
    )
    return python
