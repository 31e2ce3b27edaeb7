"""The Go SDK, from a module outside the checkout, against a real server with a key."""

import re
import socket

import pytest

from sandkeeper_server.errors import Reason
from tests.conftest import scratch_directory
from tests.harness import go
from tests.harness.programs import CLIENTS, environment_with_server_on_path, run
from tests.harness.receiver import Receiver
from tests.harness.server import Backend, Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def server(backend_of):
    go.module()
    images = backend_of("local_image")
    with scratch_directory() as directory, scratch_directory() as shared:
        server = Server(
            directory,
            Backend(images.settings, images.env),
            host_mount_roots=shared,
            webhook_allowed_networks="127.0.0.0/8",
        )
        server.key = server.run("keys", "create").stdout.strip()
        server.image, server.shared = images.spec["image"], shared
        server.start("--ephemeral")
        yield server
        server.stop()


def test_the_suite_passes(server):
    suite = go.tests("internal/suite")
    with Receiver() as receiver, socket.socket() as unlistening, scratch_directory() as temporary:
        unlistening.bind(("127.0.0.1", 0))
        env = environment_with_server_on_path(
            ADDRESS=server.address,
            KEY=server.key,
            IMAGE=server.image,
            HOOK=receiver.url,
            ABSENT=f"127.0.0.1:{unlistening.getsockname()[1]}",
            TMPDIR=str(temporary),
        )
        report = run(*suite, "-test.v", "-test.timeout=5m", cwd=server.shared, env=env)
    assert report.count("--- PASS") > 30, report


def test_the_examples_print_what_their_page_says(server, tmp_path):
    """The first is a whole program. The others follow its last statement, each in a block of its own."""
    whole, *rest = re.findall(r"```go\n(.*?)```", (CLIENTS.parent / "docs/go.md").read_text(), re.DOTALL)
    blocks = "".join(f"{{\n{block}}}\n" for block in rest)
    imports = "".join(f'"{name}"\n' for name in ("errors", "io", "os", "strings", "time"))
    before, end, after = whole.replace("import (\n", f"import (\n{imports}").rpartition("\treturn nil\n")
    source = before + blocks + end + after
    promised = re.findall(r"fmt\.Print.*\) // (.*)", source)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/Dockerfile").write_text(f"FROM {server.image}\n")
    env = environment_with_server_on_path(SANDKEEPER_ADDRESS=server.address, SANDKEEPER_API_KEY=server.key)

    printed = iter(run(*go.program_from(source), cwd=tmp_path, env=env).splitlines())

    assert promised
    assert [line for line in promised if line not in printed] == []


def test_each_reason_and_each_of_their_status_codes_has_a_constant():
    def constants(file):
        return dict(re.findall(r'(Err\w+) +Reason = "(\w+)"', (go.SDK / file).read_text()))

    def name_for(reason):
        return "Err" + reason.title().replace("_", "").replace("Uid", "UID")

    assert constants("reasons.go") == {name_for(reason.name): reason.name for reason in Reason}
    codes = {name_for(reason.code.name): reason.code.name for reason in Reason}
    assert codes.items() <= (constants("reasons.go") | constants("errors.go")).items()
