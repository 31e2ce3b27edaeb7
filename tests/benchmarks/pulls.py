"""Pulling and unpacking an image, beside Docker's engine and from the same registry."""

import io
import subprocess
import tarfile

import pytest

from tests.benchmarks.measuring import Row, interleaved, running_server, timed
from tests.conftest import scratch_directory
from tests.harness import docker_backend, docker_images, layers
from tests.harness.registry import running_registry

_FROM_THE_HOST = ("/usr/include", "/usr/lib/gcc", "/usr/lib/python3", "/usr/lib/postgresql")


def _layer_of(directory):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(directory)
    return archive.getvalue()


def pulls():
    """Both are whole commands, on the private engine's loopback."""
    tars = [layers.written_by(docker_images.write_debian), *map(_layer_of, _FROM_THE_HOST)]
    try:
        with (
            scratch_directory() as directory,
            docker_backend.running_engine(directory) as engine,
            running_registry(directory, tls=False, auth=None, beside=engine.beside) as registry,
            running_server() as server,
        ):
            image = registry.publish(*tars)

            def ours():
                argv = engine.beside(*server.command, "images", "pull", image)
                taken = timed(
                    lambda: subprocess.run(argv, env=server.environment(), capture_output=True, check=True)
                )
                assert "Freed 0.0" not in server.run("images", "prune").stdout
                return taken

            def dockers():
                taken = timed(engine.docker, "pull", image)
                engine.docker("rmi", image)
                return taken

            pulled, baseline = interleaved(5, ours, dockers)
    except pytest.skip.Exception as reason:
        print(f"No pulls: {reason}")
        return
    megabytes = round(sum(map(len, tars)) / 1e6)
    yield Row(f"Pull of {megabytes} MB in {len(tars)} layers", pulled, "`docker pull`", baseline, 1.5)
