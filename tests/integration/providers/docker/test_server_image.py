"""The server's own image, built from server/Dockerfile and run as docs/providers.md says."""

import re
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from tests.conftest import scratch_directory
from tests.harness import docker_images
from tests.harness.docker_backend import BUSYBOX, running_engine
from tests.harness.server import READY, clean_environment
from tests.harness.waiting import PATIENCE, wait_for

CHECKOUT = Path(__file__).parents[4]
THROUGH_THE_PORTS = """
import http.client, sys, urllib.parse, sandkeeper
site = ["sh", "-c", "echo served >index.html; exec httpd -f -p 8000"]
ready = sandkeeper.HealthCheck(tcp_port=8000)
spec = {"image": sys.argv[1], "main_command": site, "health_check": ready}
with sandkeeper.Client() as client, client.sandbox(**spec) as box:
    url = urllib.parse.urlsplit(box.expose_port(8000))
    gateway = http.client.HTTPConnection("127.0.0.1", url.port)
    gateway.request("GET", "/", headers={"Host": url.netloc})
    print(url.port, gateway.getresponse().read().decode())
"""


def needed_by(name, extras, found):
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras)):
            found[metadata.distribution(requirement.name).name] = metadata.distribution(requirement.name)
            needed_by(requirement.name, requirement.extras, found)
    return found


def repack(distribution, directory):
    """An installed package as a wheel again, so that the build needs no network."""
    tag = re.search(r"^Tag: (py3.*|cp3.*)", distribution.read_text("WHEEL"), re.MULTILINE)[1]
    name = f"{re.sub(r'[-.]', '_', distribution.name)}-{distribution.version}-{tag}.whl"
    with zipfile.ZipFile(directory / name, "w", strict_timestamps=False) as wheel:
        for file in distribution.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                wheel.write(file.locate(), str(file))


def build_image(engine, context):
    context.mkdir()
    for distribution in needed_by("sandkeeper", (), {}).values():
        repack(distribution, context)
    list(WheelBuilder(str(CHECKOUT)).build(directory=str(context), versions=["standard"]))
    shutil.copy(CHECKOUT / "server/Dockerfile", context)
    base = engine.import_image(
        "test/python",
        partial(docker_images.write_debian, more=("python3-venv", "libstdc++6")),
        changes=["ENV PATH=/usr/sbin:/usr/bin PIP_COMPILE=0"],
    )
    arguments = (f"--build-arg=BASE={base}", "--build-arg=PIP_NO_INDEX=1", "--network=none")
    engine.docker("build", "--tag=sandkeeper", *arguments, context, timeout=10 * PATIENCE)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_documented_container_runs_a_sandbox_behind_its_published_ports():
    recipe = re.search(r"```sh\n(socket=.*?)```", (CHECKOUT / "docs/providers.md").read_text(), re.DOTALL)[1]
    with scratch_directory() as directory, running_engine(directory) as engine:
        engine.import_image(BUSYBOX)
        build_image(engine, directory / "context")
        env = clean_environment(DOCKER_HOST=engine.host, DOCKER_CONFIG=str(directory / "cli"))

        subprocess.run(["sh", "-ec", recipe], env=env, check=True, timeout=PATIENCE)

        wait_for(lambda: READY in engine.docker("logs", "sandkeeper"))
        client = engine.beside(sys.executable, "-c", THROUGH_THE_PORTS, BUSYBOX)
        done = subprocess.run(client, env=env, capture_output=True, text=True, timeout=2 * PATIENCE)
        assert done.stdout.split() == ["50052", "served"], done.stderr
