"""Keeps the fuzzers' targets working as the parsers change. It needs no atheris, and mutates nothing."""

import os
import subprocess
import sys

import pytest

from tests.fuzz import TARGETS, load

# Targets change their directory, and one its root, so they get a process of their own.
REPLAY = """
import sys
from tests.fuzz import load

for name in sys.argv[1:]:
    target = load(name)
    for seed in target.SEEDS:
        assert target.check(seed), (name, seed)
    print(name)
"""


@pytest.mark.parametrize("as_root", [False, True])
def test_each_target_accepts_its_seeds(as_root, pytestconfig):
    if as_root and os.geteuid() != 0:
        pytest.skip("only root can chroot")
    names = [name for name in TARGETS if getattr(load(name), "NEEDS_ROOT", False) == as_root]
    command = [sys.executable, "-c", REPLAY, *names]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.stdout.split() == names, done.stderr
