"""The real `sandkeeper console` in a subprocess, and a Chromium to look at it with."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.harness.server import clean_environment
from tests.harness.waiting import PATIENCE

COMMAND = (sys.executable, "-m", "sandkeeper", "console")
_READY = "The console is at "
_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost, EXCLUDE *.localhost",
]


@dataclass(frozen=True)
class Console:
    process: subprocess.Popen
    origin: str
    token: str

    def url(self, path):
        return f"{self.origin}{path}#token={self.token}"

    def resident_bytes(self):
        """The most that it has had."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@contextmanager
def running_console(*arguments, address="", key=""):
    """It must end cleanly, having logged no exception."""
    environment = clean_environment(SANDKEEPER_ADDRESS=address, SANDKEEPER_API_KEY=key)
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(
            [*COMMAND, *arguments], env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            if line.startswith(_READY):
                yield Console(process, *line.removeprefix(_READY).strip().split("/#token="))
        finally:
            process.terminate()
            process.wait(PATIENCE)
            log.seek(0)
            said = log.read()
            assert "Traceback" not in said, said
            assert process.returncode == 0, said


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE * 1000 / 2)
    path = shutil.which("chromium")
    assert path, "these tests need Debian's package chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)
        yield browser
        browser.close()


def show(page, console, path):
    """Loading the page is costly, so once it is loaded this moves within it, as a link does."""
    if page.url.startswith(console.origin):
        page.evaluate("async path => (await import('/static/page.js')).go(path)", path)
    else:
        page.goto(console.url(path))
        page.locator(".top").wait_for()
    return page.locator("main")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).click()


def answer(page, button, **fields):
    """Fills in the dialog that is open, by the names of its fields, and presses one of its buttons."""
    dialog = page.locator("dialog[open]")
    for name, value in fields.items():
        dialog.locator(f"[name={name}]").fill(value)
    press(dialog, button)


def row(page, text):
    return page.locator("tbody tr").filter(has_text=text)


def state_of(page):
    return page.locator("h1 .badge")
