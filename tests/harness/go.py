"""Builds Go programs as a user does: in a module of their own, outside the checkout."""

import shutil
from functools import cache

import pytest

from tests.harness.programs import CLIENTS, directory_for_this_run, run
from tests.harness.server import clean_environment

SDK = CLIENTS / "go"


def go(*arguments):
    """Runs `go` in that module, with only the dependencies that `make test` has downloaded."""
    environment = clean_environment(GOPROXY="off", GOFLAGS="-mod=mod -buildvcs=false")
    return run("go", *arguments, cwd=module(), env=environment)


@cache
def module():
    if not shutil.which("go"):
        pytest.skip("the Go SDK needs Go")
    directory = directory_for_this_run()
    requirements = f"require sandkeeper v0.1.0\n\nreplace sandkeeper => {SDK}\n"
    (directory / "go.mod").write_text(f"module example.test/user\n\ngo 1.26.0\n\n{requirements}")
    shutil.copy(SDK / "go.sum", directory)
    return directory


@cache
def program(package):
    """The command line of a copy of the SDK's directory `package`. There it can import nothing internal."""
    copy = shutil.copytree(SDK / package, module() / (SDK / package).name)
    go("build", "-o", copy / "program", f"./{copy.name}")
    return [copy / "program"]
