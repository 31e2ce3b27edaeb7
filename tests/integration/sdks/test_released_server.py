"""Today's Go and TypeScript SDKs against the first release's server, which skips fields that are new."""

import re

import pytest

import sandkeeper
from tests.harness import go, typescript
from tests.harness.programs import run
from tests.harness.release import RELEASES
from tests.harness.server import clean_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# In the order of the programs' attempts. The last attempt is a call that the server lacks.
OPTIONS = [
    "mounts",
    "sudo",
    *["credentials"] * 2,
    *["cleanEnv"] * 4,
    "service",
    "depth",
    *["noWake"] * 2,
]


@pytest.mark.parametrize(
    ("build", "spelled"),
    [
        pytest.param(lambda: go.program("internal/outdated"), lambda n: n[0].upper() + n[1:], id="go"),
        pytest.param(lambda: typescript.program("test/outdated.ts"), str, id="typescript"),
    ],
)
def test_what_the_server_would_ignore_is_refused_and_never_done(start_server, build, spelled):
    program = build()
    server = start_server(command=RELEASES[1].require().server_command)

    output = run(*program, env=clean_environment(SANDKEEPER_ADDRESS=server.address))

    assert re.findall(r"(?m)^outdated: .* would ignore (\w+);", output) == [*map(spelled, OPTIONS)], output
    assert re.match(r"outdated: .* lacks this call", output.splitlines()[-1])
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client:
        (box,) = client.list_sandboxes()
        assert [entry.name for entry in box.files.list()] == ["plain"]
        assert [event.event_type for event in client.events()].count("sandbox.created") == 1
