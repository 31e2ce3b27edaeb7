"""What Sandkeeper is measured against."""

import http.client
import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import grpc

from tests.benchmarks.measuring import timed
from tests.harness.release import TOOLS, UV
from tests.harness.waiting import wait_for

SWE_REX = "swe-rex==1.4.0"
_BUBBLEWRAP = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp bash -c true"


def environment(name, *requirements):
    """A Python environment of their own, which is kept for the next run."""
    directory = TOOLS / name
    subprocess.check_call([UV, "venv", "--quiet", "--allow-existing", "--python", sys.executable, directory])
    subprocess.check_call([UV, "pip", "install", "--quiet", "--python", directory, *requirements])
    return directory


def bare_bubblewrap():
    return timed(subprocess.check_call, _BUBBLEWRAP.split())


@contextmanager
def swe_rex_session():
    """Yields a contender that runs `echo hi` in a SWE-ReX session, over a connection that stays open."""
    program = environment("swe-rex", SWE_REX, "aiohttp") / "bin/swerex-remote"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(path, **body):
        headers = {"X-API-Key": "bench", "Content-Type": "application/json"}
        connection.request("POST", path, json.dumps(body | {"session": "bench"}).encode(), headers)
        return json.load(connection.getresponse())

    def echo():
        assert post("/run_in_session", action_type="bash", command="echo hi")["output"].strip() == "hi"

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [program, "--host=127.0.0.1", f"--port={port}", "--auth-token=bench"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(listening)
            post("/create_session", session_type="bash")
            yield lambda: timed(echo)
            post("/close")
        finally:
            process.terminate()


@contextmanager
def bare_grpc():
    """Yields a channel to `bare_server.py`."""
    command = [sys.executable, "-m", "tests.benchmarks.bare_server"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with grpc.insecure_channel(process.stdout.readline().strip()) as channel:
                yield channel
        finally:
            process.kill()
