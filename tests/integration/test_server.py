"""Starting, stopping and finding one's way around the server."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from sandkeeper.v1 import sandbox_service_pb2 as pb
from sandkeeper.v1 import server_info_pb2
from tests.harness.server import fails_with
from tests.harness.waiting import PATIENCE, wait_for


def test_health_and_reflection_cover_every_service(server):
    services = [f"sandkeeper.v1.{name}Service" for name in ("Sandbox", "Session", "File", "Webhook")]
    assert set(services) < set(ProtoReflectionDescriptorDatabase(server.channel).get_services())
    for service in ["", *services]:
        response = health_pb2_grpc.HealthStub(server.channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert response.status == health_pb2.HealthCheckResponse.SERVING


def test_server_info_names_the_providers_and_limits(server):
    info = server.sandboxes.GetServerInfo(server_info_pb2.GetServerInfoRequest())
    assert [(provider.name, provider.is_default) for provider in info.providers] == [("local", True)]
    assert info.version in server.run("--version").stdout
    assert len(info.limits.ListFields()) == len(info.limits.DESCRIPTOR.fields)
    assert min(info.limits.max_script_bytes, info.limits.max_argv_bytes) >= 1 << 20


def test_a_burst_of_calls_waits_its_turn(start_server):
    server = start_server()
    request = server_info_pb2.GetServerInfoRequest()
    server.sandboxes.GetServerInfo(request)
    server.process.send_signal(signal.SIGSTOP)
    calls = [server.sandboxes.GetServerInfo.future(request, timeout=PATIENCE) for _ in range(2500)]
    server.process.send_signal(signal.SIGCONT)
    assert {call.code() for call in calls} == {grpc.StatusCode.OK}


def test_a_second_server_on_the_data_directory_is_refused(server):
    result = server.run("--listen", "127.0.0.1:0")
    assert result.returncode == 1
    assert f"another server is using the data directory {server.data_dir}" in result.stderr


def test_a_second_server_on_the_port_is_refused(server, tmp_path):
    result = server.run("--data-dir", str(tmp_path))
    assert result.returncode == 1
    assert f"cannot listen on {server.address}" in result.stderr


def test_a_bad_setting_names_itself_without_a_traceback(server):
    result = server.run("--idle-timeout", "soon")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "--idle-timeout = 'soon'" in result.stderr


def test_sigterm_ends_calls_and_leaves_commands_running(start_server):
    server = start_server()
    box = server.create()
    script = "mkfifo gate; touch started; cat gate"
    logs = server.sandboxes.StreamLogs(pb.StreamLogsRequest(sandbox_id=box.id))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(box.exec, script, command_id="once")
        wait_for(lambda: box.exec(argv=["test", "-e", "started"]).result.exit_code == 0)
        assert server.stop(signal.SIGTERM) == 0
        assert running.exception().code() == grpc.StatusCode.UNAVAILABLE
    with fails_with("SHUTTING_DOWN") as failure:
        list(logs)
    assert failure.retry_after
    assert "Traceback" not in server.log()
    assert '"error"' not in server.log()

    server.start()
    box.output(argv=["sh", "-c", "echo survived > gate"])
    assert box.output(script, command_id="once") == "survived\n"


def test_it_serves_on_a_private_unix_socket(make_server):
    server = make_server()
    socket = server.directory / "server.sock"
    server.settings["listen"] = f"unix:{socket}"
    assert server.start().create().output("echo hi") == "hi\n"
    assert socket.stat().st_mode & 0o777 == 0o600
    assert "another server is there" in server.run("--data-dir", str(server.directory / "other")).stderr


def test_an_ephemeral_server_leaves_nothing_when_its_parent_goes(start_server):
    server = start_server(ephemeral=True)
    box = server.create()
    box.call("CreateSnapshot")
    server.process.stdin.close()
    assert server.process.wait(PATIENCE) == 0
    server.process = None
    assert not server.data_dir.exists()
    assert not Path(f"/proc/{box.created.pid}/root").exists()


def test_a_silent_stream_sends_keep_alives(start_server):
    box = start_server(keep_alive_interval="50ms").create()
    logs = box.server.sandboxes.StreamLogs(pb.StreamLogsRequest(sandbox_id=box.id, tail=0), timeout=PATIENCE)
    assert [next(logs).WhichOneof("message") for _ in range(2)] == ["keep_alive"] * 2
    logs.cancel()


def test_doctor_reports_on_the_host(server):
    result = server.run("doctor", "--json")
    checks = {check["name"]: check for check in json.loads(result.stdout)}
    assert (result.returncode, checks["local provider"]["ok"], checks["modal provider"]["ok"]) == (
        0,
        True,
        False,
    )


@pytest.mark.parametrize("command", [[], ["doctor"]])
def test_a_host_that_needs_bubblewrap_and_lacks_it_is_told_so(make_server, command):
    result = make_server(env={"PATH": os.devnull}, local_launcher="bubblewrap").run(*command)
    assert result.returncode == 1
    assert "bubblewrap" in result.stdout + result.stderr


def test_an_unknown_method_is_unimplemented(server):
    with pytest.raises(grpc.RpcError) as caught:
        server.channel.unary_unary("/sandkeeper.v1.SandboxService/FromTheFuture")(b"", timeout=PATIENCE)
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED
