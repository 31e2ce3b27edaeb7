"""Programs for the first release's TypeScript and Go clients, against a real server with TLS and a key.

They are built with today's SDKs, and with the release's own.
"""

import shutil
import subprocess

import pytest

from tests.harness import go, typescript
from tests.harness.programs import directory_for_this_run, run
from tests.harness.release import RELEASES
from tests.harness.server import clean_environment

pytestmark = pytest.mark.timeout(600)


def build_typescript():
    return [typescript.program("examples/hello.ts"), typescript.program("test/scenario.ts")]


def build_go():
    return [go.program("examples/hello"), go.program("internal/scenario")]


def build_released_typescript():
    sdk, directory = RELEASES[1].require().directory / "clients/typescript", directory_for_this_run()
    if not (typescript.TOOLS.exists() and (sdk / "node_modules").exists()):
        pytest.skip("the release's TypeScript client needs Node")
    (directory / "node_modules").symlink_to(sdk / "node_modules")
    options = ("--bundle", "--packages=external", "--platform=node", "--format=esm", "--target=node20")
    places = ("--alias:sandkeeper=./src/index.ts", f"--outdir={directory}", "--out-extension:.js=.mjs")
    run(typescript.TOOLS / "esbuild", "examples/hello.ts", "test/scenario.ts", *options, *places, cwd=sdk)
    return [["node", directory / "examples/hello.mjs"], ["node", directory / "test/scenario.mjs"]]


def build_released_go():
    sdk, directory = RELEASES[1].require().directory / "clients/go", directory_for_this_run()
    if not shutil.which("go"):
        pytest.skip("the release's Go client needs Go")
    build = ("go", "build", "-buildvcs=false", "-ldflags=-w", "-o", directory)
    run(*build, "./examples/hello", "./internal/scenario", cwd=sdk, env=clean_environment(GOPROXY="off"))
    return [[directory / "hello"], [directory / "scenario"]]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(build_typescript, id="typescript"),
        pytest.param(build_go, id="go"),
        pytest.param(build_released_typescript, id="released_typescript", marks=pytest.mark.slow),
        pytest.param(build_released_go, id="released_go", marks=pytest.mark.slow),
    ],
)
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
