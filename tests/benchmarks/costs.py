"""What a start, a command line and a sandbox's life cost."""

import os
import statistics
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.benchmarks import sdk_driver
from tests.benchmarks.measuring import Figure, Row, cpu_seconds, interleaved, running_server, timed
from tests.benchmarks.release import our_python, release_python
from tests.harness.server import clean_environment
from tests.harness.waiting import wait_for

_ACCOUNTING = Path("/sys/fs/cgroup/cpuacct")
_ROUNDS, _LIVES_IN_A_ROUND = 15, 10


def _output(*command):
    return subprocess.check_output(command, env=clean_environment())


def private_server():
    if release := release_python():

        def first_result(python):
            return lambda: float(_output(python, "-P", sdk_driver.__file__, "local"))

        ours, theirs = interleaved(10, first_result(our_python()), first_result(release))
        yield Row("`Client.local()` to first result", ours, "the release", theirs, 0.5)


def command_line():
    python = Path(our_python())
    with running_server() as server:
        for _ in range(3):
            server.create()
        ls = partial(timed, _output, python.with_name("sandkeeper"), "--address", server.address, "ls")
        ours, bare = interleaved(40, ls, partial(timed, _output, python, "-c", "import grpc"))
    yield Row("`sandkeeper ls`", ours, "`python -c 'import grpc'`", bare, 2.2)


def lives():
    if not (release := release_python()):
        return
    if _ACCOUNTING.is_symlink() or not os.access(_ACCOUNTING, os.W_OK):
        print("No CPU for a life: it is counted by cgroup v1's cpuacct, mounted by itself, which needs root.")
        return
    with _living(our_python(), "ours") as ours, _living(release, "release") as theirs:
        rounds = [(*ours(), *theirs()) for _ in range(_ROUNDS + 1)][1:]
    whole, server, old_whole, old_server = (
        Figure(1000 * statistics.median(column)) for column in zip(*rounds, strict=True)
    )
    yield Row("CPU for a life", whole, "the release", old_whole, 0.5)
    yield Row("The server's share of that", server, "the release", old_server, 0.5)


@contextmanager
def _living(python, name):
    """Yields a function that runs some lives, and returns the CPU for each: in all, and in the server."""
    with _accounting(name) as group:
        joining = ("sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs")
        with running_server(command=(*joining, python, "-P", "-m", "sandkeeper_server")) as server:
            command = (python, "-P", sdk_driver.__file__, "lives", server.address)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with subprocess.Popen(command, env=clean_environment(), **pipes) as driver:

                def used():
                    return int((group / "cpuacct.usage").read_text()) / 1e9, cpu_seconds([server.process.pid])

                marks = [used()]

                def run():
                    """What a round leaves to be done in the background is counted with the next."""
                    print(_LIVES_IN_A_ROUND, file=driver.stdin, flush=True)
                    assert driver.stdout.readline() == "done\n"
                    marks.append(used())
                    return [(now - then) / _LIVES_IN_A_ROUND for then, now in zip(*marks[-2:], strict=True)]

                yield run


@contextmanager
def _accounting(name):
    """A cgroup, which counts processes that have ended too. Sandboxes stay in it, as it limits nothing."""
    group = _ACCOUNTING / f"sandkeeper-bench-{os.getpid()}-{name}"
    group.mkdir()
    try:
        yield group
    finally:
        wait_for(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
