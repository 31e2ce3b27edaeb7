import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

COOKBOOK = Path(__file__).parents[2] / "docs/grpcurl.md"
pytestmark = pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")


def output_of(command, **env):
    return subprocess.run(
        command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | env
    ).stdout


def test_every_command_shows_what_the_page_says(start_server):
    page = COOKBOOK.read_text().replace("127.0.0.1:50051", start_server().address)
    recipes = re.findall(r"^(grpcurl (?:.*\\\n)*.*)\n# shows: (.*)", page, re.MULTILINE)
    assert len(recipes) == page.count("\ngrpcurl ")
    for command, shown in recipes:
        assert shown in output_of(command), command


def test_the_first_call_that_the_server_prints_works(start_server):
    lines = iter(start_server().process.stdout.readline, "")
    assert "Linux" in output_of(next(line for line in lines if "grpcurl" in line))


@pytest.mark.parametrize(
    ("host", "unix"), [("127.0.0.1", False), ("*.sandboxes.test", False), ("a.test", True)]
)
def test_the_first_call_works_with_tls_and_a_key(make_server, host, unix):
    server = make_server()
    assert server.run("certificate", host, "--directory", server.directory).returncode == 0
    key = re.search(r"sandkeeper_\S+", server.run("keys", "create").stdout)[0]
    server.settings["tls_certificate_file"] = server.directory / "sandkeeper.crt"
    server.settings["tls_key_file"] = server.directory / "sandkeeper.key"
    if unix:
        server.settings["listen"] = f"unix:{server.directory}/api.sock"
    hint = next(line for line in iter(server.start().process.stdout.readline, "") if "grpcurl" in line)
    assert "Linux" in output_of(hint, SANDKEEPER_API_KEY=key)
