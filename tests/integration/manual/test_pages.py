"""The examples on the reference pages run. The SDKs' and the adapters' own tests run theirs."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("page", "kind", "printed"),
    [
        ("python.md", "python", ["hello from /workspace", "hello world", "['app.py']", "requested"]),
        ("cli.md", "sh", ["42", "hello from /tmp", "100000", "done"]),
        slow("../README.md", "python", ["hello world from /tmp"]),
        slow("forks.md", "python", ["2", "/workspace/repo"]),
        slow("forks.md", "sh", ["clean", "trunk"]),
        slow("code.md", "python", ["42", "timed_out False", "error IndexError"]),
        slow("commands.md", "python", ["running"]),
        slow("files.md", "python", ["created /workspace/tests/new.py"]),
        slow("grading.md", "python", ["fooled: True", "passed: False"]),
        slow("providers.md", "python", ["hello"]),
    ],
)
def test_the_code_on_a_page_runs(follow, server, page, kind, printed):
    assert set(printed) <= set(follow(page, server, kinds=[kind]).splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["errors", "events", "guest", "lifecycle", "load", "local", "machine", "security", "terms"]
)
def test_a_pages_first_example_prints_what_the_page_says(follow, server, page):
    replace = {"127.0.0.1:50051": server.address} if page == "security" else {}
    assert follow(f"{page}.md", server, only_first=True, replace=replace)


@pytest.mark.slow
def test_the_network_page_shows_a_refusal_and_a_url(follow, server):
    printed = follow("network.md", server, only_first=True)
    assert "allowed_hosts" in printed
    assert ".localhost:" in printed


@pytest.mark.slow
def test_the_images_page_runs_an_image(follow, server_of):
    server = server_of("local_image")
    replace = {"debian:12-slim": server.backend.spec["image"]}
    assert follow("images.md", server, only_first=True, replace=replace).endswith("hello from an image\n")


@pytest.mark.slow
def test_the_builds_page_builds_from_the_shell_and_from_python(follow, server_of):
    server = server_of("local_image")
    replace = {"debian:12-slim": server.backend.spec["image"], "--id my-task": "--id my-task 2>&1"}
    assert follow("builds.md", server, replace=replace).splitlines().count("/app") == 2


@pytest.mark.slow
def test_the_modal_page_runs_on_the_stand_in(follow, server_of):
    assert follow("modal.md", server_of("modal"), only_first=True) == "hello from Modal\n\n"
