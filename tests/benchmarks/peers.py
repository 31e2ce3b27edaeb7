"""Beside the daemons that run inside E2B's and OpenSandbox's sandboxes, each through its own Python SDK."""

import os
import subprocess
from contextlib import contextmanager
from functools import partial

import sandkeeper
from tests.benchmarks import baselines, peer_driver
from tests.benchmarks.measuring import Row, empty_call, interleaved, running_server, timed
from tests.conftest import scratch_directory

_SDKS = ("e2b==2.68.0", "opensandbox==1.3.0")
# For each kind of work: its label, its rounds, their length, and the most it may cost beside each baseline.
_ROWS = {
    "echo": ("`echo hi`", 50, 20, {"an empty call": 3.2, "envd": 1, "execd": 1}),
    "pipeline": (r"`cd /tmp && ls \| wc -l`", 25, 20, {"envd": 1, "execd": 0.55}),
    "stat": ("Stat", 50, 20, {"an empty call": 2.2, "envd": 1, "execd": 1}),
    "read": ("Read of 1 KiB", 50, 20, {"an empty call": 2.2, "envd": 1, "execd": 1}),
    "write": ("Write of 1 KiB", 50, 20, {"envd": 1.8, "execd": 1}),
    "read large": ("Read of 64 MiB", 15, 1, {"envd": 1, "execd": 0.8}),
}


def peers(envd=None, execd=None):
    """A peer whose binary is not given is left out."""
    with (
        running_server() as server,
        sandkeeper.Client(server.address) as client,
        client.sandbox() as box,
        _peer("envd", envd) as by_envd,
        _peer("execd", execd) as by_execd,
    ):
        files, empty = box.files, empty_call(server)
        ours = peer_driver.work_of(lambda s: box.exec(s).stdout, files.write, files.read_bytes, files.stat)
        others = {"an empty call": lambda _: empty(), "envd": by_envd, "execd": by_execd}
        for work, (label, rounds, batch, limits) in _ROWS.items():
            if names := [name for name in limits if others[name]]:
                contenders = [partial(timed, ours[work]), *(partial(others[name], work) for name in names)]
                figure, *theirs = interleaved(rounds, *contenders, batch=batch)
                for name, baseline in zip(names, theirs, strict=True):
                    yield Row(label, figure, name, baseline, limits[name])


@contextmanager
def _peer(name, binary):
    """Yields a function that has the peer do some work. It has no network, and cannot write to the host."""
    if binary is None:
        yield None
        return
    python = baselines.environment("peers", *_SDKS) / "bin/python"
    with scratch_directory() as workspace:
        hidden = {"proc", "dev", "run", "tmp", "workspace"}
        shown = [f"/{entry}" for entry in os.listdir("/") if entry not in hidden]
        command = [
            *("bwrap", "--unshare-net", "--unshare-pid", "--unshare-ipc", "--as-pid-1", "--die-with-parent"),
            *(word for path in shown for word in ("--ro-bind-try", path, path)),
            *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/run", "--tmpfs", "/tmp"),
            *("--bind", workspace, "/workspace", "--ro-bind", binary, "/run/daemon"),
            *("--clearenv", "--setenv", "PATH", "/usr/bin:/bin", "--setenv", "LANG", "C.UTF-8"),
            *(python, "-P", peer_driver.__file__, name, "/run/daemon"),
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:

            def seconds_for(work):
                print(work, file=driver.stdin, flush=True)
                return float(driver.stdout.readline())

            yield seconds_for
