import os
import subprocess
import sys
from pathlib import Path

import pytest

import sandkeeper
from sandkeeper import errors
from tests.harness import ordinary_user
from tests.harness.server import clean_environment
from tests.harness.waiting import PATIENCE, wait_for


def test_a_private_server_ignores_the_environment_and_leaves_nothing(monkeypatch):
    monkeypatch.setenv("SANDKEEPER_DATABASE_URL", "not a database")
    with sandkeeper.Client.local(idle_timeout=123) as client:
        box = client.create_sandbox()
        assert box.exec("echo hi").stdout == "hi\n"
    assert not Path(client.address.removeprefix("unix:")).parent.exists()
    wait_for(lambda: not os.path.exists(f"/proc/{box.info.pid}"))
    with pytest.raises(sandkeeper.SandkeeperError, match="closed"):
        box.refresh()


def test_a_private_server_cleans_up_after_a_script_that_is_killed(tmp_path):
    script = (
        "import os, sandkeeper; client = sandkeeper.Client.local();"
        "print(client.create_sandbox().info.pid, client.address, flush=True); os.kill(os.getpid(), 9)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=clean_environment(), capture_output=True, timeout=PATIENCE
    )
    pid, address = done.stdout.decode().split()
    wait_for(lambda: not os.path.exists(f"/proc/{pid}"))
    wait_for(lambda: not Path(address.removeprefix("unix:")).parent.exists())


def test_a_private_server_that_has_no_memory_limits_says_so_with_the_fix():
    python = ordinary_user.PYTHON if os.geteuid() == 0 else [sys.executable]
    script = """import sandkeeper
with sandkeeper.Client.local() as client:
    print(client.server_info().providers[0].capabilities.memory_limit)"""
    done = subprocess.run(
        [*python, "-c", script], env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    warned = "no memory limit, for want of the cgroup controller: " in done.stderr
    assert done.stdout == f"{not warned}\n", done.stderr


async def test_a_private_server_that_cannot_start_says_why():
    with pytest.raises(errors.LocalServerError, match=r"idle.timeout"):
        async with sandkeeper.AsyncClient.local(idle_timeout="soon"):
            pass


def test_a_private_server_opens_no_http_port():
    with pytest.raises(TypeError, match="http_listen"):
        sandkeeper.Client.local(http_listen="127.0.0.1:0")


async def test_a_private_authority_and_a_key_let_both_clients_in(make_server):
    server = make_server(ephemeral=True)
    server.run("certificate", "127.0.0.1", "--directory", server.directory).check_returncode()
    certificate = server.directory / "sandkeeper.crt"
    server.settings |= {"tls_certificate_file": certificate, "tls_key_file": certificate.with_suffix(".key")}
    key = server.run("keys", "create").stdout
    server.start()
    async with sandkeeper.AsyncClient(server.address, api_key=key, ca_file=certificate) as client:
        assert await client.list_sandboxes() == []
    with sandkeeper.Client(server.address, api_key=key, ca_file=certificate) as client:
        assert client.run_once("echo hi").stdout == "hi\n"
    with pytest.raises(errors.UnauthenticatedError):
        sandkeeper.Client(server.address, api_key="wrong", ca_file=certificate).server_info()
    with pytest.raises(errors.ConnectionFailedError, match="SANDKEEPER_CA_FILE"):
        sandkeeper.Client(f"https://{server.address}", api_key=key, ca_file="").server_info()
