"""What a local sandbox is depends on who runs the server, so its tests run against each kind of server."""

import os
from contextlib import ExitStack, closing, contextmanager

import pytest

from sandkeeper.v1 import server_info_pb2
from tests.conftest import scratch_directory
from tests.harness import ordinary_user
from tests.harness.needs import strongest_user_of
from tests.harness.server import Server

# A run that is not root has only its own user to test with.
USERS = ("root", "ordinary") if os.geteuid() == 0 else ("ordinary",)
LEVELS = ("root", "ranged", "ordinary") if os.geteuid() == 0 else ("ordinary",)
"""An ordinary user is "ranged" with a subordinate id range, and has one id without."""
_OTHER_USERS = {
    "ordinary": (ordinary_user.UID, ordinary_user.PYTHON),
    "ranged": (ordinary_user.UID_WITH_RANGE, ordinary_user.PYTHON_WITH_RANGE),
}


def server_run_by(user, directory, backend=None, **settings):
    """`user` is one of `LEVELS`, or that followed by "-bubblewrap"."""
    user, _, launcher = user.partition("-")
    if launcher:
        settings["local_launcher"] = launcher
    if user in _OTHER_USERS and os.geteuid() == 0:
        uid, python = _OTHER_USERS[user]
        os.chown(directory, uid, uid)
        settings["command"] = (*python, "-m", "sandkeeper_server")
    return closing(Server(directory, backend, **settings))


def capabilities_of(server):
    info = server.sandboxes.GetServerInfo(server_info_pb2.GetServerInfoRequest(), timeout=60)
    return next(provider.capabilities for provider in info.providers if provider.name == "local")


@pytest.fixture(scope="session", params=(*LEVELS, *(f"{user}-bubblewrap" for user in USERS)))
def user(request):
    return request.param


@contextmanager
def shared_server(user):
    """Its directory is a tool directory, so the data directory lies under one."""
    with scratch_directory() as directory:
        tools = ["/usr", "/bin", "/sbin", "/lib", "/lib64", directory]
        environment = {"SERVER_ONLY_VARIABLE": "server-only-value"}
        with (
            scratch_directory() as mountable,
            server_run_by(
                user,
                directory,
                local_tool_directories=tools,
                host_mount_roots=[mountable, directory],
                env=environment,
            ) as server,
        ):
            server.mountable = mountable
            yield server.start()


@pytest.fixture(scope="session")
def host_server(user):
    with shared_server(user) as server:
        yield server


@pytest.fixture(scope="session")
def strongest_user(host_server):
    return strongest_user_of(host_server)


@pytest.fixture
def create(host_server):
    """Makes sandboxes that go at the end of the test."""
    with ExitStack() as stack:

        def create(**spec):
            box = host_server.create(**spec)
            stack.callback(box.destroy)
            return box

        yield create


@pytest.fixture
def own_server(user):
    with ExitStack() as stack:

        def start(**settings):
            directory = stack.enter_context(scratch_directory())
            return stack.enter_context(server_run_by(user, directory, **settings)).start()

        yield start
