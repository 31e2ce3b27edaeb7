"""What a start and a short command line do not import, since imports are most of their time."""

import re
import subprocess
import sys
from contextlib import closing

import pytest

import sandkeeper
from tests.harness.server import Server, clean_environment

pytestmark = pytest.mark.slow

SHOWING_IMPORTS = (sys.executable, "-X", "importtime")


def imported(log):
    modules = set(re.findall(r"^import time:.*\| +(\S+)$", log, re.MULTILINE))
    assert "grpc" in modules
    return modules


def test_a_server_and_ls_import_only_what_they_use(tmp_path):
    with closing(Server(tmp_path, command=(*SHOWING_IMPORTS, "-m", "sandkeeper_server"))) as server:
        box = server.start().create()
        assert box.output("echo hi") == "hi\n"
        ls = subprocess.run(
            [*SHOWING_IMPORTS, "-m", "sandkeeper", "ls"],
            env=clean_environment(SANDKEEPER_ADDRESS=server.address),
            capture_output=True,
            text=True,
        )
        assert box.id in ls.stdout
        assert not imported(ls.stderr) & {"pydantic", "rich.console", "pygments", "importlib.metadata"}
        assert not imported(ls.stderr) & {"sandkeeper.console", "aiohttp", "jinja2"}

        server.stop()
        server.start()  # Now its database is not new.
        assert not imported(server.log()) & {
            *("aiohttp", "alembic", "pygments", "psycopg", "sqlalchemy.dialects.postgresql", "opentelemetry"),
            *("sandkeeper.records", "sandkeeper_server.admin.commands"),
            *(f"sandkeeper_server.providers.{name}.provider" for name in ("docker", "kubernetes", "modal")),
        }


@pytest.mark.parametrize(
    "program",
    [
        "import sandkeeper; assert {'Client', 'errors', 'deadline'} <= set(dir(sandkeeper))",
        "from sandkeeper import *; Client, AsyncSandbox, errors.SandboxNotFoundError",
        "import sandkeeper; sandkeeper.records.Usage, sandkeeper.v1.sandbox_pb2.Sandbox",
        "import sandkeeper.aio.client, sandkeeper; sandkeeper.Client",
    ],
)
def test_the_sdk_has_its_names_however_it_is_first_used(program):
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_name_that_the_sdk_lacks_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'sandkeeper' has no attribute 'Clinet'"):
        _ = sandkeeper.Clinet
