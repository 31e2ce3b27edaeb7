"""What a test needs of the host, which is asked before the test does anything."""

import re
import shutil

import pytest

from sandkeeper.v1 import server_info_pb2
from tests.harness.waiting import PATIENCE

# A local sandbox does not see what lies elsewhere on the developer's PATH.
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name, path=_SYSTEM_PATH), reason=f"{name} is not installed")


needs_curl = needs_program("curl")
needs_users = pytest.mark.usefixtures("several_users")
needs_memory_limit = pytest.mark.usefixtures("memory_limit")


@pytest.fixture(scope="session")
def several_users(server_of):
    require_users(server_of("local"))


@pytest.fixture(scope="session")
def memory_limit(server_of):
    if not _capabilities(server_of("local")).memory_limit:
        pytest.skip("a memory limit needs root, or a delegated cgroup with the memory controller")


def require_users(server):
    if not _capabilities(server).users:
        pytest.skip("several users in a sandbox need root, or newuidmap (Debian's uidmap) and a range of ids")


def strongest_user_of(server):
    """Root where there is one, and otherwise the only user. Either can read the guest's files."""
    return "root" if _capabilities(server).users else ""


def without_host_warning(stderr, server):
    """A private server warns where it cannot limit memory. `server` tells whether this is such a host."""
    if _capabilities(server).memory_limit:
        return stderr
    return re.sub(r"(?m)^local sandboxes have no memory limit, .*\n", "", stderr)


def _capabilities(server):
    """Those of the provider that `server.create` uses."""
    info = server.sandboxes.GetServerInfo(server_info_pb2.GetServerInfoRequest(), timeout=PATIENCE)
    name = server.backend.spec.get("provider")
    return next(
        each for each in info.providers if (each.name == name if name else each.is_default)
    ).capabilities
