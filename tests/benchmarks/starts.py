"""From a create or a wake to the first result."""

import time
from contextlib import ExitStack

import pytest

from tests.benchmarks import baselines
from tests.benchmarks.latency import echo
from tests.benchmarks.measuring import Row, interleaved, running_server, timed
from tests.conftest import scratch_directory
from tests.harness import docker_backend, local_image_backend

_GIBIBYTE_IN_20000_FILES = """
for d in $(seq 100); do mkdir $d; head -c $((200 * 53688)) /dev/urandom | split -b 53688 - $d/; done
find . -type f | wc -l
"""


def first_result(server, **spec):
    def run():
        start = time.perf_counter()
        box = server.create(**spec)
        echo(box)()
        taken = time.perf_counter() - start
        box.destroy()
        return taken

    return run


def starts():
    with running_server() as server, ExitStack() as stack:
        sleeper = server.create()
        echo(sleeper)()

        def wake():
            sleeper.call("StopSandbox")
            return echo(sleeper)()

        create, bare, woken = interleaved(100, first_result(server), baselines.bare_bubblewrap, wake)
        yield Row("Create to first result", create, "bare bubblewrap", bare, 4)
        yield Row("Wake to first result", woken, "a create", create, 1)
        try:
            engine = stack.enter_context(
                docker_backend.backend(stack.enter_context(scratch_directory()))
            ).engine
        except pytest.skip.Exception as reason:
            print(f"No Docker baseline: {reason}")
            return
        run = ("run", "--rm", "--network=none", docker_backend.DEBIAN, "bash", "-c", "echo hi")
        create, docker = interleaved(30, first_result(server), lambda: timed(engine.docker, *run))
        yield Row("Create to first result", create, "`docker run --rm`", docker, 1 / 5)


def images():
    with (
        scratch_directory() as directory,
        local_image_backend.backend(directory) as backend,
        running_server(backend=backend) as server,
    ):
        create, bare = interleaved(100, first_result(server), baselines.bare_bubblewrap)
    yield Row("Create from a pulled image to first result", create, "bare bubblewrap", bare, 4)


def forks():
    with running_server() as server:
        source = server.create()
        assert source.output(_GIBIBYTE_IN_20000_FILES) == "20000\n"
        source.call("CreateSnapshot", snapshot_id="large")
        source.destroy()
        fork, create = interleaved(50, first_result(server, snapshot_id="large"), first_result(server))
    yield Row("Fork of 1 GiB in 20,000 files", fork, "a create", create, 2)
