"""What SandboxService accepts, returns and refuses."""

import os
import subprocess
from datetime import timedelta
from pathlib import Path

import grpc
import pytest

from sandkeeper.v1 import sandbox_pb2
from sandkeeper.v1 import sandbox_service_pb2 as pb
from tests.harness.server import fails_with
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.local.conftest import capabilities_of


@pytest.mark.parametrize(
    ("field", "arguments"),
    [
        ("sandbox_id", {"sandbox_id": "-x"}),
        ("sandbox_id", {"sandbox_id": "a\n"}),
        ("sandbox_id", {"sandbox_id": "../a"}),
        ("sandbox_id", {"sandbox_id": "a" * 64}),
        ("labels", {"labels": {"": "x"}}),
        ("labels", {"labels": {"a": "\0"}}),
        ("spec.provider", {"provider": "mainframe"}),
        ("spec.env", {"env": {"A=B": "c"}}),
        ("spec.secret_env['A']", {"secret_env": {"A": "hunter2\0"}}),
        ("spec.workdir", {"workdir": "relative"}),
        ("spec.main_command", {"main_command": [""]}),
        ("spec.port", {"port": 70000}),
        ("spec.restart_policy", {"restart_policy": 99}),
        ("spec.idle_timeout", {"idle_timeout": timedelta(seconds=-1)}),
        ("spec.health_check", {"health_check": {"tcp_port": 1, "command": ["true"]}}),
        ("spec.health_check.http_path", {"health_check": {"http_path": "/"}}),
        ("spec.health_check.http_path", {"port": 1, "health_check": {"http_path": "/\r\nHost: x"}}),
        ("spec.resources.cpus", {"resources": {"cpus": float("nan")}}),
        ("spec.resources.memory_bytes", {"resources": {"memory_bytes": 512}}),
        ("spec.network.allowed_hosts", {"network": {"allowed_hosts": ["example.com"]}}),
    ],
)
def test_a_bad_field_is_named(server, field, arguments):
    with fails_with("INVALID_ARGUMENT") as failure:
        server.create(**arguments)
    assert (failure.code, failure.metadata["field"]) == (grpc.StatusCode.INVALID_ARGUMENT, field)
    assert failure.message.startswith(field)
    assert "hunter2" not in failure.message


def test_what_the_provider_cannot_enforce_is_refused(server):
    with fails_with("SPEC_UNSUPPORTED") as failure:
        server.create(provider="local", resources={"gpu": "H100"})
    assert failure.metadata["field"] == "spec.resources.gpu"


def test_a_spec_comes_back_with_its_provider_and_without_its_secrets(server):
    spec = {
        "env": {"A": "1"},
        "workdir": "/workspace/app",
        "main_command": ["sleep", "999"],
        "port": 8000,
        "health_check": {
            "command": ["true"],
            "interval": {"seconds": 7},
            "timeout": {"seconds": 30},
            "failure_threshold": 2,
        },
        "restart_policy": "RESTART_POLICY_ALWAYS",
        "resources": {},
        "network": {"mode": "NETWORK_MODE_ALLOWLIST", "allowed_hosts": ["*.example.com"]},
        "idle_timeout": {},
        "idle_action": "IDLE_ACTION_DESTROY",
        "ttl": {"seconds": 3600},
    }
    box = server.create(secret_env={"TOKEN": "hunter2"}, **spec)
    assert box.get().spec == sandbox_pb2.SandboxSpec(
        provider="local", sudo=capabilities_of(server).sudo, **spec
    )
    assert box.output("echo $PWD $A ${#TOKEN}") == "/workspace/app 1 7\n"
    box.destroy()


def test_an_update_changes_what_is_set_or_what_the_mask_names(box):
    box.call("UpdateSandbox", labels={"a": "1"}, idle_timeout={"seconds": 50})
    sandbox = box.call("UpdateSandbox", idle_timeout={"seconds": 70}).sandbox
    assert (dict(sandbox.labels), sandbox.spec.idle_timeout.seconds) == ({"a": "1"}, 70)
    sandbox = box.call(
        "UpdateSandbox", idle_timeout={"seconds": 90}, update_mask={"paths": ["labels"]}
    ).sandbox
    assert (dict(sandbox.labels), sandbox.spec.idle_timeout.seconds) == ({}, 70)
    with fails_with("INVALID_ARGUMENT"):
        box.call("UpdateSandbox", update_mask={"paths": ["image"]})


@pytest.mark.parametrize(
    "script",
    [
        "trap 'echo bye' EXIT; echo hi",
        "trap 'echo bye $?; exit 7' EXIT; false",
        "set -e; trap 'echo bye >&2' 0; false; echo no",
        "f() { trap 'echo bye' EXIT; }; f; exit 3",
        "trap 'echo bye' EXIT",
    ],
)
def test_run_once_ends_its_script_as_bash_does(server, script):
    plain = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    response = server.sandboxes.RunOnce(pb.RunOnceRequest(command={"script": script}), timeout=PATIENCE)
    assert (response.stdout.text, response.stderr.text) == (plain.stdout, plain.stderr)
    assert response.result.exit_code == plain.returncode


@pytest.mark.parametrize(
    ("script", "stdout", "exit_code"),
    [("trap 'echo bye' EXIT; return 4; echo no", "bye\n", 4), ("sh -c 'kill $$'", "", 143)],
)
def test_run_once_takes_return_and_a_killed_program_as_a_session_does(server, script, stdout, exit_code):
    response = server.sandboxes.RunOnce(pb.RunOnceRequest(command={"script": script}), timeout=PATIENCE)
    assert (response.stdout.text, response.result.exit_code, response.result.signal) == (stdout, exit_code, 0)


def test_run_once_writes_files_runs_and_leaves_nothing(start_server):
    server = start_server()
    request = pb.RunOnceRequest(
        files=[{"path": "bin/greet", "data": b"#!/bin/sh\necho hi $WHO; exit 4", "mode": 0o755}],
        spec={"env": {"WHO": "there"}},
        command={"script": "bin/greet"},
    )
    response = server.sandboxes.RunOnce(request, timeout=PATIENCE)
    assert (response.stdout.text, response.result.exit_code) == ("hi there\n", 4)
    with fails_with("INVALID_ARGUMENT") as failure:
        server.sandboxes.RunOnce(pb.RunOnceRequest())
    assert failure.metadata["field"] == "command"
    wait_for(lambda: not server.sandboxes.ListSandboxes(pb.ListSandboxesRequest()).sandboxes)


def test_secrets_are_in_no_file_log_event_or_argument_list(start_server):
    server = start_server(log_level="debug", webhook_allowed_networks="127.0.0.0/8")
    secrets = [os.urandom(12).hex() for _ in range(3)]
    box = server.create(secret_env={"FIRST": secrets[0]}, main_command=["sleep", "999"])
    assert box.output("export COPY=1; echo ${#FIRST} ${#OWN}", secret_env={"OWN": secrets[1]}) == "24 24\n"
    box.call("UpdateSandbox", secret_env={"SECOND": secrets[2]})
    assert box.output("echo ${#FIRST} ${#OWN} ${#SECOND}") == "0 0 24\n"
    box.call("CreateSnapshot")
    seen = [read_if_there(path / "cmdline") for path in Path("/proc").glob("[0-9]*")]
    box.call("StopSandbox")
    # Unlike `rglob`, `walk` passes over a directory that the server removes meanwhile.
    paths = [Path(parent, name) for parent, _, names in os.walk(server.directory) for name in names]
    seen += [read_if_there(path) for path in paths if path.is_file()]
    seen.append(str(box.get()).encode() + str(box.call("GetLogs")).encode())
    assert [secret for secret in secrets if any(secret.encode() in data for data in seen)] == []


def read_if_there(path):
    try:
        return path.read_bytes()
    except OSError:
        return b""
