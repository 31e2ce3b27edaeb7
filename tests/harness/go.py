"""Builds Go programs as a user does: in a module of their own, outside the checkout."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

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
    requirements = f"require sandkeeper v0.2.0\n\nreplace sandkeeper => {SDK}\n"
    (directory / "go.mod").write_text(f"module example.test/user\n\ngo 1.26.0\n\n{requirements}")
    shutil.copy(SDK / "go.sum", directory)
    return directory


@cache
def program(package):
    """The command line of a copy of the SDK's directory `package`. There it can import nothing internal."""
    return _compile(_copy(package), "build")


def tests(package):
    """As `program`, for a directory of tests."""
    return _compile(_copy(package), "test", "-c", "-vet=off")


def program_from(source):
    directory = Path(tempfile.mkdtemp(prefix="source", dir=module()))
    (directory / "main.go").write_text(source)
    return _compile(directory, "build")


def _copy(package):
    return shutil.copytree(SDK / package, module() / (SDK / package).name)


def _compile(directory, *command):
    """Leaving out the debugger's tables makes linking quicker."""
    go(*command, "-ldflags=-w", "-o", directory / "program", f"./{directory.name}")
    return [directory / "program"]
