"""Each release, installed from this repository's history with its own locked dependencies.

`python -m tests.harness.release` installs them all under .tools. Tests never do, since it needs a network.
"""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
TOOLS = CHECKOUT / ".tools"
UV = shutil.which("uv") or TOOLS / "uv/bin/uv"


@dataclass(frozen=True)
class Release:
    commit: str

    @property
    def directory(self):
        return TOOLS / f"release-{self.commit[:7]}"

    @property
    def python(self):
        return self.directory / ".venv/bin/python"

    @property
    def server_command(self):
        return (self.python, "-P", "-m", "sandkeeper_server")

    @property
    def _mark(self):
        """Written last, so an installation that was cut short does not count."""
        return self.directory / ".installed"

    def is_in_history(self):
        return _git("cat-file", "-e", self.commit, stderr=subprocess.DEVNULL).returncode == 0

    def install_python(self):
        if not self.directory.exists():
            partial = self.directory.with_suffix(".partial")
            partial.mkdir(parents=True, exist_ok=True)
            archive = _git("archive", self.commit, stdout=subprocess.PIPE, check=True).stdout
            subprocess.run(["tar", "-x", "-C", partial], input=archive, check=True)
            partial.rename(self.directory)
        options = ("--quiet", "--frozen", "--no-dev", "--compile-bytecode", "--python", sys.executable)
        subprocess.check_call([UV, "sync", *options], cwd=self.directory)

    def install(self):
        self.install_python()
        clients = self.directory / "clients"
        if shutil.which("npm"):
            npm = ["npm", "ci", "--silent", "--omit=dev", "--ignore-scripts"]
            subprocess.check_call(npm, cwd=clients / "typescript")
        if shutil.which("go"):
            subprocess.check_call(["go", "mod", "download"], cwd=clients / "go")
        self._mark.touch()

    def require(self):
        """Skips the calling test unless the release is installed."""
        if not self._mark.exists():
            pytest.skip(f"the release {self.commit[:7]} is not installed; `make releases` installs it")
        return self


RELEASES = {1: Release("e48976aa15a0a04c4fda99d41dbdebc6756734d9")}
"""By the number of their set in tests/compatibility. A set that is named here is never saved again."""


def _git(*arguments, **options):
    return subprocess.run(["git", "-C", CHECKOUT, *arguments], **options)


def _install_all():
    for release in RELEASES.values():
        if not release.is_in_history():
            _git("fetch", "--quiet", "origin", release.commit)
        if not release.is_in_history():
            sys.exit(
                f"This clone lacks the release {release.commit[:7]}, and its origin did not supply it. "
                "Use a clone with the whole history, or run `git fetch --unshallow`."
            )
        release.install()


if __name__ == "__main__":
    _install_all()
