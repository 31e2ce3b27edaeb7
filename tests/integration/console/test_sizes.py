"""However much there is to show, the console and its page hold a bounded part of it."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from sandkeeper import Client
from tests.benchmarks.scale import server_with
from tests.harness.console import follow, press, row, running_console

pytestmark = pytest.mark.slow

MIB = 2**20


@pytest.fixture
def bounded(console, page):
    before = console.resident_bytes()
    yield
    assert console.resident_bytes() - before < 64 * MIB
    assert page.evaluate("performance.memory.usedJSHeapSize") < 128 * MIB
    assert len(page.content()) < MIB


@pytest.fixture
def crowded_server():
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        # Filling the store needs an event loop, and this thread's is Playwright's.
        yield pool.submit(stack.enter_context, server_with(5000)).result()


def test_five_thousand_sandboxes_are_paged_filtered_and_kept_current(crowded_server, page):
    with (
        Client(crowded_server.address, api_key="") as client,
        running_console(address=crowded_server.address) as console,
    ):
        page.goto(console.url("/"))
        expect(page.locator(".pager")).to_contain_text("Page 1 of 100 · 5,000 in all")
        expect(page.locator("tbody tr")).to_have_count(50)
        follow(page, "Next")
        expect(page.locator(".pager")).to_contain_text("Page 2 of 100")
        page.get_by_role("searchbox").fill("kind=rare")
        expect(page.locator("tbody tr")).to_have_count(20)
        page.get_by_role("searchbox").fill("box-4999")
        expect(row(page, "box-4999")).to_be_visible()

        page.goto("about:blank")  # So the changes pile up, past what is read one by one.
        for number in range(400):
            client.destroy_sandbox(f"box-{number}")
        page.goto(console.url("/"))
        expect(page.locator(".pager")).to_contain_text("4,600 in all", timeout=20_000)
        assert console.resident_bytes() < 200 * MIB


def test_a_command_that_prints_a_gigabyte_is_followed_to_its_end(box, page, visit, bounded):
    command = box.spawn(f"read; yes {'x' * 999} | head -c 1G; echo; echo the end", open_stdin=True)
    visit(f"/sandboxes/box/command?id={command.id}")
    command.write_stdin("\n")
    expect(page.get_by_role("region", name="Output")).to_contain_text("the end", timeout=120_000)
    expect(page.locator(".facts")).to_contain_text("1 GiB of output")
    expect(visit(f"/sandboxes/box/command?id={command.id}&end=1000")).to_contain_text("keeps nothing earlier")


def test_a_terminal_slows_a_flood_to_its_own_pace_and_can_interrupt_it(box, page, visit, bounded):
    visit("/sandboxes/box/terminal")
    press(page, "Open a terminal")
    screen = page.locator(".xterm-rows")
    expect(screen).to_contain_text("$")
    page.keyboard.type("seq 1000000000\n")
    expect(screen).to_contain_text(re.compile(r"(\d{5})\d\1\d"))
    page.keyboard.press("Control+C")
    page.keyboard.type("echo $((6 * 7)) again\n")
    expect(screen).to_contain_text("42 again")


def test_a_huge_directory_and_a_huge_file_are_shown_in_part(box, page, visit, bounded):
    box.exec("mkdir many; (cd many; seq 20000 | xargs touch); seq 100000 >big; truncate -s 200M big").check()
    expect(visit("/sandboxes/box/files?path=many")).to_contain_text("Only the first 2,000 entries")
    expect(page.locator("tbody tr")).to_have_count(50)
    main = visit("/sandboxes/box/files?path=big")
    follow(page, "Next")
    expect(main).to_contain_text("Bytes 131,072 to 262,144")
    with page.expect_download() as download:
        press(page, "Download")
    assert download.value.path().stat().st_size == 200 * MIB
