import importlib
import os
import shutil
import signal
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import hypothesis
import pytest

from tests.cluster import running_cluster
from tests.harness.server import Backend, Server

pytest_plugins = [
    "tests.harness.needs",
    "tests.harness.postgres",
    "tests.harness.registry",
    "tests.harness.scheduling",
]

PROVIDERS = ("local", "local_image", "docker", "modal", "kubernetes")
"""Each has a backend in `tests/harness`. What follows an underscore is a variant of that provider."""

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"]
)
hypothesis.settings.load_profile("seeded")


# A run in the background ignores SIGINT, and so would every program that a test sends it to.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption("--everything", action="store_true", help="also run the slow tests, and every variant")
    parser.addoption("--on-cluster", action="store_true", help="repeat all `any_server` tests on Kubernetes")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--on-cluster"):
        items[:] = [item for item in items if not _is_left_to_the_tour(item)]
    if not (config.getoption("--everything") or config.getoption("keyword")):
        config.hook.pytest_deselected(items=[item for item in items if _is_extra(item)])
        items[:] = [item for item in items if not _is_extra(item)]


def _is_left_to_the_tour(item):
    """A Pod costs seconds, so one tour stands for these on Kubernetes. The shell cases share a Pod."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "kubernetes" in (parameters.get("any_server"), parameters.get("box"))


def _is_extra(item):
    """Whether it is slow, or repeats a test on another provider or level of host."""
    variants = {*PROVIDERS[1:], "ranged", "bubblewrap"} | ({"ordinary"} if os.geteuid() == 0 else set())
    parameters = item.name.partition("[")[2].rstrip("]").split("-")
    return item.get_closest_marker("slow") is not None or not variants.isdisjoint(parameters)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped, which --no-skips forbids: {report.longrepr}"
    return report


@contextmanager
def scratch_directory():
    """Its path is short enough for Unix sockets, and a server that is another user can reach it."""
    path = Path(tempfile.mkdtemp(prefix="sk-"))
    os.chmod(path, 0o755)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@pytest.fixture(scope="session")
def cluster(batch_end):
    """Two nodes that enforce NetworkPolicy, for tests with "kubernetes" in their ids. Leave it as it was."""
    return batch_end.enter_context(running_cluster())


@pytest.fixture(scope="session")
def backend_of(request):
    """`backend_of("docker")` sets the provider up once for the run, or skips the test with the reason."""
    backends = {"local": Backend()}
    with ExitStack() as stack:

        def get(provider):
            if provider not in backends:
                module = importlib.import_module(f"tests.harness.{provider}_backend")
                directory = stack.enter_context(scratch_directory())
                needs = [request.getfixturevalue("cluster")] if provider == "kubernetes" else []
                backends[provider] = stack.enter_context(module.backend(directory, *needs))
            return backends[provider]

        yield get


@pytest.fixture(scope="session")
def server_of(backend_of):
    """One server for each provider, shared by the run. Tests must not stop it or count its sandboxes."""
    servers = {}
    with ExitStack() as stack:

        def get(provider):
            assert threading.current_thread() is threading.main_thread(), "each thread would start a server"
            if provider not in servers:
                server = Server(stack.enter_context(scratch_directory()), backend_of(provider))
                servers[provider] = stack.enter_context(closing(server)).start()
            return servers[provider]

        yield get


@pytest.fixture(scope="session")
def server(server_of):
    return server_of("local")


@pytest.fixture(params=PROVIDERS)
def any_server(request, server_of):
    return server_of(request.param)


@pytest.fixture
def make_server():
    """A server of the test's own that is not started yet. It takes `Server`'s arguments after the first."""
    with ExitStack() as stack:
        yield lambda *backend, **settings: stack.enter_context(
            closing(Server(stack.enter_context(scratch_directory()), *backend, **settings))
        )


@pytest.fixture
def start_server(make_server):
    return lambda *backend, **settings: make_server(*backend, **settings).start()


@pytest.fixture
def box(server):
    box = server.create()
    yield box
    box.destroy()


@pytest.fixture
def any_box(any_server):
    box = any_server.create()
    yield box
    box.destroy()


@pytest.fixture(scope="session")
def one_id_server():
    """Its sandboxes' user is the guest's own, and so can read and damage the guest's files."""
    with scratch_directory() as directory, closing(Server(directory, local_root=False)) as server:
        yield server.start()


@pytest.fixture
def one_id_box(one_id_server):
    box = one_id_server.create()
    yield box
    box.destroy()
