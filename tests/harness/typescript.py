"""Packs the TypeScript SDK, and builds programs as a user does: in a project outside the checkout."""

import json
import shutil
from functools import cache

import pytest

from tests.harness.programs import CLIENTS, directory_for_this_run, run

SDK = CLIENTS / "typescript"
TOOLS = SDK / "node_modules/.bin"


@cache
def package():
    """It is packed from a copy, since packing writes `dist`, and several test processes may pack at once."""
    if not (shutil.which("npm") and TOOLS.exists()):
        pytest.skip("the TypeScript SDK needs Node, and the packages that `make test` installs with it")
    copy = shutil.copytree(
        SDK, directory_for_this_run() / "sdk", ignore=shutil.ignore_patterns("node_modules", "dist")
    )
    (copy / "node_modules").symlink_to(SDK / "node_modules")
    run("npm", "pack", "--offline", "--no-update-notifier", cwd=copy)
    return next(copy.glob("*.tgz"))


@cache
def project(*extras):
    """It has the package, its declared dependencies and `extras`, in the checkout's locked versions."""
    directory = directory_for_this_run()
    (directory / "package.json").write_text('{"type": "module"}')
    (installed := directory / "node_modules/sandkeeper").mkdir(parents=True)
    run("tar", "xf", package(), "--strip-components=1", cwd=installed)
    for name in (*json.loads((installed / "package.json").read_text())["dependencies"], *extras):
        (link := directory / "node_modules" / name).parent.mkdir(exist_ok=True)
        link.symlink_to(SDK / "node_modules" / name)
    for programs in ("examples", "test"):
        shutil.copytree(SDK / programs, directory / programs)
    return directory


def program(path, *extras):
    """The command line of a TypeScript file in that project. Node 20 runs neither types nor `await using`."""
    source = project(*extras) / path
    built = source.with_suffix(".js")
    options = ("--bundle", "--packages=external", "--platform=node", "--format=esm", "--target=node20")
    run(TOOLS / "esbuild", source, *options, "--sourcemap=inline", f"--outfile={built}")
    return ["node", "--enable-source-maps", built]
