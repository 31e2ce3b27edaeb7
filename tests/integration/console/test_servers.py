"""The console beside servers that are private, absent, or ask for keys."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from sandkeeper import Client
from tests.harness.console import COMMAND, answer, follow, press, row, running_console, show, state_of
from tests.harness.receiver import Receiver
from tests.harness.server import clean_environment
from tests.harness.waiting import PATIENCE, wait_for

pytestmark = pytest.mark.slow


def complaint(*command, address):
    result = subprocess.run(
        command, env=clean_environment(SANDKEEPER_ADDRESS=address), capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
    return result.stderr


def test_what_keeps_it_from_starting_is_said_in_one_line(console, server, tmp_path):
    assert "nothing" in complaint(*COMMAND, address=f"unix:{tmp_path}/nothing")
    taken = str(urlsplit(console.origin).port)
    assert f"cannot listen on port {taken}" in complaint(*COMMAND, "--port", taken, address=server.address)
    without_extra = "import sys, sandkeeper.cli; sys.modules['nicegui'] = None; sandkeeper.cli.main()"
    said = complaint(sys.executable, "-c", without_extra, "console", address=server.address)
    assert "pip install 'sandkeeper[console]'" in said


def test_the_browser_is_opened_with_no_token_in_its_arguments(server, page, tmp_path):
    """The stand-in for a browser writes down its argument, and lasts as long as the console."""
    noted, browser = tmp_path / "argument", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" >{noted}\nwhile kill -0 $PPID; do sleep 0.1; done\n')
    browser.chmod(0o700)
    environment = clean_environment(SANDKEEPER_ADDRESS=server.address, BROWSER=str(browser), DISPLAY="none")
    reader, terminal = os.openpty()
    with open(reader), open(terminal), subprocess.Popen(COMMAND, env=environment, stdout=terminal) as process:
        try:
            argument = wait_for(lambda: noted.exists() and noted.read_text().strip())
            assert "token" not in argument
            with closing(page.context.new_page()) as opened:
                opened.goto(argument, wait_until="commit")
                expect(opened.locator("main")).to_contain_text("No sandboxes yet")
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0


def test_local_starts_a_server_and_the_page_says_when_the_console_has_ended(page):
    with running_console("--local") as console:
        page.goto(console.url("/"))
        press(page, "New sandbox")
        answer(page, "Create")
        expect(state_of(page)).to_have_text("running")
        follow(page, "Terminal")
        press(page, "Open a terminal")
        expect(page.locator(".xterm-rows")).to_contain_text("$")
    expect(page.locator("#outage")).to_contain_text("The console does not answer")


def test_the_page_says_when_the_console_is_silent_and_recovers_by_itself(console, private_page):
    page = private_page
    page.clock.install()
    show(page, console, "/volumes")
    unanswered = []
    page.route("**/api/volumes", lambda route: unanswered.append(route))
    wait_for(lambda: page.clock.fast_forward(30_000) or page.locator("#outage").is_visible())
    expect(page.locator("#outage")).to_contain_text("The console does not answer")
    page.unroute("**/api/volumes")
    wait_for(lambda: page.clock.fast_forward(1000) or page.locator("#outage").is_hidden())


def test_the_page_says_that_the_server_is_away_and_recovers_by_itself(start_server, page):
    server = start_server()
    server.create("before")
    with running_console(address=server.address) as console:
        page.goto(console.url("/"))
        expect(row(page, "before")).to_be_visible()
        with closing(page.context.new_page()) as other:
            press(show(other, console, "/sandboxes/before/terminal"), "Open a terminal")
            expect(other.locator(".xterm-rows")).to_contain_text("$")
            server.kill()
            expect(other.get_by_role("status")).to_have_text(
                "The terminal closed. The console has lost its connection to the server."
            )
        expect(page.locator("#outage")).to_contain_text("The server is not available")
        expect(row(page, "before")).to_be_visible()
        server.start().create("after")
        expect(page.locator("#outage")).to_be_hidden()
        expect(row(page, "after")).to_contain_text("running", timeout=20_000)


def test_a_read_only_key_sees_everything_and_no_button_that_it_cannot_use(make_server, page):
    server = make_server(webhook_allowed_networks="127.0.0.0/8", ephemeral=True)
    full, reader = (
        server.run("keys", "create", "--role", role).stdout.strip() for role in ("full", "read-only")
    )
    with (
        Receiver() as receiver,
        Client(server.start().address, api_key=full) as client,
        running_console(address=server.address, key=reader) as console,
    ):
        client.webhooks.create(receiver.url, webhook_id="hook")
        client.volumes.create("cache")
        client.create_sandbox("asleep").stop()
        box = client.create_sandbox("box", port=8000)
        box.files.write("file", "content")
        box.create_snapshot("saved")
        command = box.spawn("echo working; sleep 1000")
        for path, words in {
            "/sandboxes": "asleep",
            "/sandboxes/asleep/files": "must be started",
            "/sandboxes/box": "8000",
            f"/sandboxes/box/command?id={command.id}": "8 B of output",
            "/sandboxes/box/terminal": "cannot open a terminal",
            "/sandboxes/box/files": "Permissions",
            "/sandboxes/box/files?path=file": "content",
            "/sandboxes/box/snapshots": "saved",
            "/snapshots": "saved",
            "/volumes": "cache",
            "/webhooks": "hook",
            "/webhooks/hook": "delivered",
        }.items():
            expect(show(page, console, path)).to_contain_text(words)
            assert set(page.locator("main button").all_text_contents()) <= {"Download", "Download as tar"}, (
                path
            )
        expect(page.locator(".top")).to_contain_text("Read-only key")
