"""The list of sandboxes, and what can be done to one."""

import re

import pytest
from playwright.sync_api import expect

from sandkeeper import HealthCheck, errors
from tests.harness.console import answer, follow, press, row, show, state_of
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.slow


def test_the_list_follows_events_and_its_filters_are_in_its_address(client, page, visit):
    expect(visit("/")).to_contain_text("No sandboxes yet")
    ids = page.locator("tbody a.id")
    red = client.create_sandbox("one", labels={"team": "red"})
    client.create_sandbox("two", labels={"team": "blue"})
    client.create_sandbox("three", labels={"team": "red"})
    # Well before the list would be read again without an event.
    expect(ids).to_have_text(["three", "two", "one"], timeout=20_000)
    red.stop()
    expect(row(page, "one")).to_contain_text("stopped", timeout=20_000)

    page.get_by_role("searchbox").press_sequentially("team=red")
    expect(ids).to_have_text(["three", "one"])
    follow(page, "Stopped 1")
    expect(ids).to_have_text(["one"])
    page.reload()
    expect(ids).to_have_text(["one"])
    expect(page.get_by_role("searchbox")).to_have_value("team=red")
    page.go_back()
    expect(ids).to_have_text(["three", "one"])

    page.get_by_role("searchbox").fill("ONE")
    expect(ids).to_have_text(["one"])
    red.destroy()
    follow(page, "Clear the filters")
    expect(ids).to_have_text(["three", "two"])
    expect(page.get_by_role("searchbox")).to_have_value("")


def test_a_sandbox_is_created_stopped_started_forked_and_destroyed(client, page, visit):
    visit("/sandboxes")
    press(page, "New sandbox")
    answer(page, "Create", id="made", labels="a=1, b=2", memory="256MiB", idle_timeout="soon")
    expect(page.locator("dialog[open]")).to_contain_text("'soon' is not a duration")
    answer(page, "Create", idle_timeout="1h")
    expect(state_of(page)).to_have_text("running")
    made = client.get_sandbox("made")
    assert made.info.labels == {"a": "1", "b": "2"}
    assert (made.info.spec.resources.memory_bytes, made.info.spec.idle_timeout) == (2**28, 3600)
    made.files.write("kept", "yes")

    press(page, "Stop")
    answer(page, "Stop")
    expect(state_of(page)).to_have_text("stopped")
    press(page, "Start")
    expect(state_of(page)).to_have_text("running")

    press(page, "Fork")
    answer(page, "Fork", count="2", labels="copy=yes")
    expect(row(page, "copy=yes")).to_have_count(2)
    assert [copy.files.read_text("kept") for copy in client.list_sandboxes(labels={"copy": "yes"})] == [
        "yes"
    ] * 2

    follow(page, "made")
    press(page, "Destroy")
    answer(page, "Cancel")
    assert made.refresh().state == "running"
    press(page, "Destroy")
    answer(page, "Destroy")
    expect(page.locator("tbody tr")).to_have_count(2)
    with pytest.raises(errors.SandboxNotFoundError):
        made.refresh()

    expect(visit("/sandboxes/made")).to_contain_text("Not found")
    follow(page, "timeline")
    expect(page.locator(".timeline li").first).to_contain_text("Destroyed")


def test_a_confirmation_never_destroys_a_namesake(client, box, page, visit):
    visit("/sandboxes/box")
    press(page, "Destroy")
    box.destroy()
    namesake = client.create_sandbox("box")
    expect(page.locator("dl")).to_contain_text(namesake.info.uid)
    answer(page, "Destroy")
    expect(page.locator("#notices")).to_contain_text("another sandbox")
    assert namesake.refresh().state == "running"


def test_the_timeline_says_why_a_sandbox_failed(client, page, visit):
    with pytest.raises(errors.StartFailedError):
        client.create_sandbox(
            "bad", main_command="echo oops; exit 3", health_check=HealthCheck(tcp_port=8000)
        )
    visit("/sandboxes/bad/timeline")
    expect(page.locator(".timeline li")).to_contain_text(
        [re.compile("Failed.*exited with code 3", re.S), "Created"]
    )
    follow(page, "Log")
    expect(page.get_by_role("region", name="Log")).to_contain_text("oops")


def test_looking_keeps_no_sandbox_awake_and_wakes_none(client, page, visit):
    box = client.create_sandbox("box")
    box.files.write("file", "text")
    daemon = box.spawn("echo up; sleep 1000", daemon=True)
    views = ["", "/commands", f"/command?id={daemon.id}", "/files", "/files?path=file", "/terminal"]
    views += ["/log", "/hosts", "/snapshots", "/timeline"]
    visit("/sandboxes/box")
    box.update(idle_timeout=2)

    def look_at_everything():
        """Far more often than any page would."""
        for view in views:
            script = "async address => (await (await import('/static/api.js')).request(address)).status"
            assert page.evaluate(script, f"/sandboxes/box{view}") == 200 or box.refresh().state != "running"

    wait_for(lambda: look_at_everything() or box.refresh().state == "stopped")
    look_at_everything()
    expect(page.locator(".note")).to_contain_text("Nothing used it for its idle timeout")
    follow(page, "Files")
    expect(page.locator("main")).to_contain_text("Start it to look")
    happened = [event.event_type for event in client.events(sandbox_id="box") if event.uid == box.info.uid]
    assert [kind for kind in happened if kind.startswith("sandbox.")] == [
        f"sandbox.{change}" for change in ("created", "started", "stopped")
    ]
    assert box.refresh().state == "stopped"


def test_it_works_by_keyboard_and_updates_leave_the_focus_alone(client, box, page, visit):
    visit("/sandboxes")
    page.keyboard.press("/")
    page.keyboard.type("box")
    link = page.get_by_role("link", name="box", exact=True)
    while not link.evaluate("link => link === document.activeElement"):
        page.keyboard.press("Tab")
    client.create_sandbox("box-newer")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(link).to_be_focused()

    page.keyboard.press("Enter")
    expect(page.locator("main")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(state_of(page)).to_have_text("stopped")


def test_every_view_fits_a_narrow_window(client, page, visit):
    box = client.create_sandbox("x" * 40, labels={"long": "y" * 60}, port=8000)
    box.exec(f"touch {'z' * 200}")
    page.set_viewport_size({"width": 360, "height": 700})
    main = visit(f"/sandboxes/{box.id}")
    for links in (".tabs a", ".top nav a"):
        for link in page.locator(links).all():
            link.click()
            expect(link).to_have_attribute("aria-current", "page")
            assert page.evaluate("document.documentElement.scrollWidth") == 360, main.inner_text()


def test_the_theme_is_the_systems_until_it_is_switched(console, private_page):
    page = private_page
    light, dark = "rgb(247, 246, 243)", "rgb(18, 19, 22)"
    show(page, console, "/volumes")
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    press(page, "Switch between light and dark")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/nowhere", "no page at this address"),
        ("/webhooks/nothing", "no webhook 'nothing'"),
        ("/sandboxes?page=two", "must be a whole number"),
        ("/sandboxes/box/files?path=/nothing", "Not found"),
        ("/sandboxes/box/command?id=nothing", "Not found"),
        ("/sandboxes/box/timeline?before=nonsense", "could not be shown"),
    ],
)
def test_a_wrong_address_is_explained(box, visit, path, words):
    expect(visit(path)).to_contain_text(words)
