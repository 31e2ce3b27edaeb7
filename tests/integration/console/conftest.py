from contextlib import closing, contextmanager
from functools import partial
from urllib.parse import urlsplit

import pytest

from sandkeeper import Client
from tests.conftest import scratch_directory
from tests.harness.console import chromium, running_console, show
from tests.harness.server import Server


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def server():
    settings = {
        "webhook_allowed_networks": "127.0.0.0/8",
        "webhook_retry_period": 0,
        "idle_extension": 1,
        "egress_allowed_networks": "127.0.0.0/30",
    }
    with scratch_directory() as directory, closing(Server(directory, **settings)) as server:
        yield server.start()


@pytest.fixture(scope="package")
def console(server):
    with running_console(address=server.address) as console:
        yield console


@pytest.fixture
def client(server):
    """Each test leaves the server with no sandbox."""
    with Client(server.address, api_key="") as client:
        yield client
        for sandbox in client.list_sandboxes():
            sandbox.destroy()


@pytest.fixture
def box(client):
    return client.create_sandbox("box")


@pytest.fixture(scope="package")
def profile(browser):
    """Tests share it, because a new one costs as much CPU as most tests do."""
    with closing(browser.new_context()) as context:
        context.new_page()  # With its last tab, the window would close too.
        yield context


@pytest.fixture
def page(profile):
    with watched_page(profile) as page:
        yield page


@pytest.fixture
def private_page(browser):
    """For a test that needs empty storage, or changes the storage or the clock."""
    with closing(browser.new_context()) as context, watched_page(context) as page:
        yield page


@contextmanager
def watched_page(context):
    """It fails the test if a script throws, breaks the content policy, or asks another host for anything."""
    problems = []

    def check_host(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            problems.append(request.url)

    def check_policy(message):
        if "Content Security Policy" in message.text:
            problems.append(message.text)

    with closing(context.new_page()) as page:
        page.on("request", check_host)
        page.on("console", check_policy)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        yield page
    assert not problems


@pytest.fixture
def visit(page, console):
    return partial(show, page, console)
