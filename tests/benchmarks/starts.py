"""From a create or a wake to the first result, through the Python SDK."""

import time
from contextlib import ExitStack, contextmanager

import pytest

import sandkeeper
from tests.benchmarks import baselines
from tests.benchmarks.measuring import Row, interleaved, running_server, timed
from tests.conftest import scratch_directory
from tests.harness import docker_backend, local_image_backend

# Each contender begins on a quiet machine: the last one's mounts are gone, and a pool has been refilled.
_SETTLE_SECONDS = 0.1
_GIBIBYTE_IN_20000_FILES = """
for d in $(seq 100); do mkdir $d; head -c $((200 * 53688)) /dev/urandom | split -b 53688 - $d/; done
find . -type f | wc -l
"""


@contextmanager
def _client(**settings):
    with running_server(**settings) as server, sandkeeper.Client(server.address) as client:
        yield client


def _settled(contender):
    def run():
        time.sleep(_SETTLE_SECONDS)
        return contender()

    return run


def _echo(box):
    assert box.exec("echo hi").stdout == "hi\n"


def _first_result(client, **options):
    def run():
        start = time.perf_counter()
        box = client.create_sandbox(**options)
        _echo(box)
        taken = time.perf_counter() - start
        box.destroy()
        return taken

    return _settled(run)


def _wake(client):
    sleeper = client.create_sandbox()
    _echo(sleeper)

    def run():
        sleeper.stop()
        time.sleep(_SETTLE_SECONDS)
        return timed(_echo, sleeper)

    return run


def starts():
    with _client(local_pool=0) as unpooled, _client() as client, ExitStack() as stack:
        cold, pooled, bare, woken = interleaved(
            100,
            _first_result(unpooled),
            _first_result(client),
            _settled(baselines.bare_bubblewrap),
            _wake(unpooled),
        )
        yield Row("Create to first result, cold", cold, "bare bubblewrap", bare, 3.5)
        yield Row("Create to first result, from the pool", pooled, "bare bubblewrap", bare, 2.2)
        yield Row("Wake to first result", woken, "a cold create", cold, 1)
        try:
            engine = stack.enter_context(
                docker_backend.backend(stack.enter_context(scratch_directory()))
            ).engine
        except pytest.skip.Exception as reason:
            print(f"No Docker baseline: {reason}")
            return
        run = ("run", "--rm", "--network=none", docker_backend.DEBIAN, "bash", "-c", "echo hi")
        cold, docker = interleaved(30, _first_result(unpooled), lambda: timed(engine.docker, *run))
        yield Row("Create to first result, cold", cold, "`docker run --rm`", docker, 1 / 5)


def images():
    with (
        scratch_directory() as directory,
        local_image_backend.backend(directory) as backend,
        _client(backend=backend, local_pool=0) as unpooled,
        _client(backend=backend) as client,
    ):
        cold, pooled, bare = interleaved(
            100,
            _first_result(unpooled, **backend.spec),
            _first_result(client, **backend.spec),
            _settled(baselines.bare_bubblewrap),
        )
    yield Row("Create from a pulled image to first result, cold", cold, "bare bubblewrap", bare, 3.5)
    yield Row(
        "Create from a pulled image to first result, from the pool", pooled, "bare bubblewrap", bare, 2.2
    )


def forks():
    with running_server(local_pool=0) as server, sandkeeper.Client(server.address) as client:
        source = server.create()
        assert source.output(_GIBIBYTE_IN_20000_FILES) == "20000\n"
        source.call("CreateSnapshot", snapshot_id="large")
        source.destroy()
        fork, create = interleaved(50, _first_result(client, snapshot_id="large"), _first_result(client))
    yield Row("Fork of 1 GiB in 20,000 files, cold", fork, "a cold create", create, 2)
