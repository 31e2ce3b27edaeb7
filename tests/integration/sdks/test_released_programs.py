"""Programs for the first release's TypeScript and Go clients, against a real server with TLS and a key."""

import subprocess

import pytest

from tests.harness import go, typescript
from tests.harness.programs import run
from tests.harness.server import clean_environment

pytestmark = pytest.mark.timeout(600)


def build_typescript():
    return [typescript.program("examples/hello.ts"), typescript.program("test/scenario.ts")]


def build_go():
    return [go.program("examples/hello"), go.program("internal/scenario")]


@pytest.fixture(scope="module", params=[build_typescript, build_go], ids=["typescript", "go"])
def programs(request):
    return request.param()


@pytest.mark.parametrize(
    "listen", ["127.0.0.1:0", pytest.param("unix:{directory}/server.sock", marks=pytest.mark.slow)]
)
def test_the_example_runs(programs, make_server, listen):
    server = make_server()
    server.settings["listen"] = listen.format(directory=server.directory)
    output = run(*programs[0], env=clean_environment(SANDKEEPER_ADDRESS=server.start().address))
    assert output == "hello from Linux\nexit code 0\n"


def test_the_scenario_passes_across_a_server_restart(programs, make_server):
    server = make_server()
    certificate, key = server.directory / "sandkeeper.crt", server.directory / "sandkeeper.key"
    server.run("certificate", "127.0.0.1", "--directory", server.directory)
    server.settings |= {"tls_certificate_file": certificate, "tls_key_file": key}
    environment = clean_environment(
        SANDKEEPER_API_KEY=server.run("keys", "create").stdout,
        SANDKEEPER_ADDRESS=server.start().address,
        SANDKEEPER_CA_FILE=str(certificate),
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(programs[1], env=environment, text=True, **pipes) as scenario:
        try:
            assert (line := scenario.stdout.readline()) == "restart\n", line + scenario.stdout.read()
            server.kill()
            server.start()
            output, _ = scenario.communicate("restarted\n", timeout=120)
        finally:
            scenario.kill()
    assert scenario.returncode == 0, output
