"""The real server in a subprocess, and plain gRPC stubs to call it."""

import itertools
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from sandkeeper.v1 import (
    file_service_pb2_grpc,
    sandbox_service_pb2,
    sandbox_service_pb2_grpc,
    session_service_pb2,
    session_service_pb2_grpc,
    volume_service_pb2_grpc,
    webhook_service_pb2_grpc,
)
from tests.harness.waiting import PATIENCE

READY = "Sandkeeper is listening on "
SERVER_COMMAND = (sys.executable, "-m", "sandkeeper_server")


@dataclass(frozen=True)
class Backend:
    """What a server needs in order to use one provider, and the spec that picks it."""

    settings: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    spec: dict = field(default_factory=dict)


def clean_environment(**extra):
    """Without whatever would send a test's traffic to the developer's own services."""
    foreign = ("SANDKEEPER_", "MODAL_", "DOCKER_", "OTEL_", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return kept | {"MODAL_CONFIG_PATH": os.devnull, "DOCKER_HOST": "none"} | extra


_port_numbers = itertools.count(os.getpid())


def free_port():
    """A port that the kernel picked could go to an outgoing connection while its server is down.

    These lie below the kernel's range, and each test process has its own.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while True:
        port = 19000 + 1000 * (worker % 13) + next(_port_numbers) % 1000
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            return port


class Server:
    """It keeps its address and data across `kill`, `stop` and `start`. Settings go in as variables."""

    def __init__(self, directory, backend=None, *, env=None, command=SERVER_COMMAND, popen=None, **settings):
        self.backend = backend or Backend()
        self.directory = Path(directory)
        self.data_dir = self.directory / "data"
        self.log_path = self.directory / "server.log"
        self.settings = (
            {"listen": "127.0.0.1:0", "data_dir": self.data_dir} | self.backend.settings | settings
        )
        self.env = self.backend.env | (env or {})
        self.command, self.popen = command, popen or {}
        self.process = self.channel = None

    def environment(self):
        def as_text(value):
            return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

        settings = {f"SANDKEEPER_{name.upper()}": as_text(value) for name, value in self.settings.items()}
        return clean_environment(**self.env, **settings)

    def start(self, *arguments):
        self.directory.mkdir(parents=True, exist_ok=True)
        if self.settings["listen"] == "127.0.0.1:0":
            self.settings["listen"] = f"127.0.0.1:{free_port()}"
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.command, *arguments],
                env=self.environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                **self.popen,
            )
        line = self.process.stdout.readline()
        assert line.startswith(READY), f"the server did not start:\n{line}{self.log()}"
        self.address = self.settings["listen"] = line.removeprefix(READY).strip()
        self.connect(grpc.insecure_channel(self.address, [("grpc.use_local_subchannel_pool", 1)]))
        return self

    def connect(self, channel):
        self.channel = channel
        self.sandboxes = sandbox_service_pb2_grpc.SandboxServiceStub(channel)
        self.sessions = session_service_pb2_grpc.SessionServiceStub(channel)
        self.files = file_service_pb2_grpc.FileServiceStub(channel)
        self.volumes = volume_service_pb2_grpc.VolumeServiceStub(channel)
        self.webhooks = webhook_service_pb2_grpc.WebhookServiceStub(channel)

    def run(self, *arguments):
        """Run another `sandkeeper-server` command with the same settings."""
        return subprocess.run(
            [*self.command, *arguments],
            env=self.environment(),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            **self.popen,
        )

    def log(self):
        return self.log_path.read_text(errors="replace")

    def stop(self, how=signal.SIGTERM):
        """Sandboxes go on running. Returns the exit code."""
        self.process.send_signal(how)
        self.process.communicate(timeout=PATIENCE)
        return self.process.returncode

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        """End the server and every sandbox that it has."""
        if self.process is None:
            return
        if self.process.poll() is None:
            try:
                self._destroy_sandboxes()
                self.stop()
                return
            except grpc.RpcError:
                self.kill()
            finally:
                self.channel.close()
        if self.settings.get("database_url") is None:
            self.settings["listen"] = "127.0.0.1:0"
            self.start("--ephemeral").stop()

    def _destroy_sandboxes(self):
        request = sandbox_service_pb2.ListSandboxesRequest(page_size=1000)
        while sandboxes := self.sandboxes.ListSandboxes(request, timeout=PATIENCE).sandboxes:
            for sandbox in sandboxes:
                Box(self, sandbox).destroy()

    def create(self, sandbox_id="", *, labels=None, no_wait=False, **spec):
        request = sandbox_service_pb2.CreateSandboxRequest(
            sandbox_id=sandbox_id, spec=self.backend.spec | spec, labels=labels, no_wait=no_wait
        )
        return Box(self, self.sandboxes.CreateSandbox(request, timeout=2 * PATIENCE).sandbox)


class Box:
    def __init__(self, server, sandbox):
        self.server = server
        self.created = sandbox
        self.id = sandbox.sandbox_id

    def exec(self, script=None, *, session_id="", command_id="", max_output_bytes=0, **command):
        """Returns the ExecResponse. Other keywords are CommandSpec's; `timeout` is in seconds."""
        if isinstance(command.get("timeout"), int | float):
            command["timeout"] = timedelta(seconds=command["timeout"])
        request = session_service_pb2.ExecRequest(
            sandbox_id=self.id,
            session_id=session_id,
            command_id=command_id,
            command={"script": script, **command},
            max_output_bytes=max_output_bytes,
        )
        return self.server.sessions.Exec(request, timeout=2 * PATIENCE)

    def output(self, script=None, **options):
        """The stdout of a command that must succeed."""
        response = self.exec(script, **options)
        assert response.result.exit_code == 0, response
        return response.stdout.text

    def call(self, method, **fields):
        """Any RPC of SandboxService that takes this sandbox's id."""
        request = getattr(sandbox_service_pb2, f"{method}Request")(sandbox_id=self.id, **fields)
        return getattr(self.server.sandboxes, method)(request, timeout=PATIENCE)

    def get(self):
        return self.call("GetSandbox").sandbox

    def destroy(self):
        return self.call("DestroySandbox")


@dataclass
class Failure:
    code: grpc.StatusCode | None = None
    reason: str = ""
    message: str = ""
    metadata: dict = field(default_factory=dict)
    retry_after: float | None = None


def failure_of(error):
    failure = Failure(error.code(), message=error.details())
    try:
        status = rpc_status.from_call(error)
    except ValueError:  # The client's own deadline overtook the server's answer as that arrived.
        return failure
    for detail in status.details if status else ():
        if detail.Unpack(info := error_details_pb2.ErrorInfo()):
            failure.reason, failure.metadata = info.reason, dict(info.metadata)
        elif detail.Unpack(retry := error_details_pb2.RetryInfo()):
            failure.retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    return failure


@contextmanager
def fails_with(reason):
    """`with fails_with("FILE_NOT_FOUND") as failure:`; the failure is filled in after the block."""
    failure = Failure()
    with pytest.raises(grpc.RpcError) as caught:
        yield failure
    vars(failure).update(vars(failure_of(caught.value)))
    assert failure.reason == reason, failure
