"""The views of what is inside a sandbox."""

import io
import random
import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests.harness.console import answer, follow, press, row
from tests.harness.site import Site
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.slow


def test_commands_show_their_outcomes_and_output_is_followed(box, page, visit):
    expect(visit("/sandboxes/box/commands")).to_contain_text("No commands yet")
    box.exec("echo wrong >&2; exit 3")
    box.exec("sleep 100", timeout=0.1)
    cat = box.spawn(["cat"], open_stdin=True)
    expect(row(page, "echo wrong")).to_contain_text(re.compile(r"exit 3\s*[\d.]+ m?s"))
    expect(row(page, "sleep 100")).to_contain_text("timed out")

    follow(page, "cat")
    output = page.get_by_role("region", name="Output")
    cat.write_stdin("first \x1b[32mgreen\x1b[0m\n")
    expect(output.locator(".green")).to_have_text("green")
    cat.write_stdin("line\n" * 200 + "last\n")
    expect(output).to_contain_text("last")
    assert output.evaluate("box => box.scrollTop") > 0
    output.evaluate("box => box.scrollTo(0, 0)")
    cat.write_stdin("more\n")
    expect(output).to_contain_text("more")
    assert output.evaluate("box => box.scrollTop") == 0, "it must not move while it is being read"

    press(page, "Kill")
    answer(page, "Kill")
    expect(page.locator(".facts .badge")).to_have_text("cancelled")


def test_long_output_is_paged_and_its_end_outlasts_a_stop(box, page, visit):
    command = box.spawn(["seq", "100000"])
    command.wait()
    visit(f"/sandboxes/box/command?id={command.id}")
    output = page.get_by_role("region", name="Output")
    whole = "".join(f"{number}\n" for number in range(1, 100_001))
    assert output.text_content() == whole[-65536:]
    follow(page, "Earlier")
    expect(page.get_by_role("link", name="Latest")).to_be_visible()
    assert output.text_content() == whole[-131072:-65536]

    box.stop()
    box.start()
    expect(visit(f"/sandboxes/box/command?id={command.id}")).to_contain_text("99999")


def test_a_terminal_takes_keys_and_sizes_and_ends_with_its_page(box, page, visit):
    visit("/sandboxes/box/terminal")
    assert box.list_commands() == []
    press(page, "Open a terminal")
    screen = page.locator(".xterm-rows")
    expect(screen).to_contain_text("$")
    page.keyboard.type("tput cols >before; sh -c 'echo $((6 * 7))é; exec sleep 1000'\n")
    expect(screen).to_contain_text("42é")
    page.set_viewport_size({"width": 600, "height": 700})
    page.keyboard.press("Control+C")
    page.keyboard.type("until [ $(tput cols) -lt $(cat before) ]; do sleep .1; done; exit 7\n")
    expect(page.get_by_role("status")).to_have_text("The shell exited with code 7.")

    press(page, "Open a terminal")
    expect(screen).not_to_contain_text("42é")
    expect(screen).to_contain_text("$")
    page.keyboard.press("Shift+Escape")
    expect(page.get_by_role("link", name="Terminal")).to_be_focused()
    follow(page, "Log")
    wait_for(lambda: [command.info.state for command in box.list_commands()] == ["finished"] * 2)


def test_a_long_paste_arrives_whole_and_a_huge_one_is_refused(box, page, visit):
    visit("/sandboxes/box/terminal")
    press(page, "Open a terminal")
    expect(page.locator(".xterm-rows")).to_contain_text("$")
    page.keyboard.type("cat >pasted\n")
    wait_for(lambda: box.files.exists("pasted"))
    paste = """(field, text) => {
        const clipboardData = new DataTransfer();
        clipboardData.setData("text/plain", text);
        field.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    text = ("x" * 99 + "\n") * 5000
    page.locator(".xterm textarea").evaluate(paste, text * 3)
    expect(page.get_by_role("status")).to_contain_text("Nothing was pasted")
    page.locator(".xterm textarea").evaluate(paste, text)
    wait_for(lambda: box.files.read_text("pasted") == text)


def test_a_forgotten_terminal_does_not_keep_its_sandbox_awake(client, box, page, visit):
    main = visit("/sandboxes/box/terminal")
    press(page, "Open a terminal")
    expect(page.locator(".xterm-rows")).to_contain_text("$")
    box.update(idle_timeout=1)
    expect(main).to_contain_text("Nothing used it for its idle timeout")
    starts = client.events(sandbox_id="box", event_types=["sandbox.started"])
    assert [event.reason for event in starts if event.uid == box.info.uid] == ["requested"]


def test_files_are_browsed_viewed_uploaded_and_downloaded(box, page, visit):
    box.files.write("a dir/notes & more?.txt", "\nfirst line\n")
    data = random.Random(1).randbytes(3_000_000)
    main = visit("/sandboxes/box/files")
    follow(page, "a dir")
    follow(page, "notes & more?.txt")
    assert page.get_by_role("region", name="Content").text_content() == "\nfirst line\n"
    follow(page, "a dir/")

    def upload(content):
        with page.expect_file_chooser() as chooser:
            press(page, "Upload")
        chooser.value.set_files({"name": "é #1.bin", "mimeType": "text/plain", "buffer": content})

    upload(b"old")
    expect(row(page, "é #1.bin")).to_contain_text("3 B")
    upload(data)
    answer(page, "Replace")
    expect(row(page, "é #1.bin")).to_contain_text("2.9 MiB")
    assert box.files.read_bytes("a dir/é #1.bin") == data

    with page.expect_download() as download:
        press(page, "Download as tar")
    with tarfile.open(fileobj=io.BytesIO(download.value.path().read_bytes())) as archive:
        assert {"é #1.bin", "notes & more?.txt"} <= {name.removeprefix("./") for name in archive.getnames()}
    follow(page, "é #1.bin")
    expect(main).to_contain_text("This is not text")
    with page.expect_download() as download:
        press(page, "Download")
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == ("é #1.bin", data)

    page.get_by_label("Go to a path").fill("/dev/zero")
    page.keyboard.press("Enter")
    expect(main).to_contain_text("not a regular file")


def test_the_log_follows_and_is_filtered(box, page, visit):
    visit("/sandboxes/box/log")
    box.exec("echo apple; echo pear")
    log = page.get_by_role("region", name="Log")
    expect(log).to_contain_text("pear")
    page.get_by_role("searchbox").fill("APP")
    expect(log).not_to_contain_text("pear")
    expect(log).to_contain_text("apple")


def test_the_charts_show_what_is_used(box, page, visit):
    box.exec("head -c 20M /dev/urandom >file")
    box.spawn(["python3", "-c", "held = b'x' * 100 * 2**20\nwhile True: pass"])
    visit("/sandboxes/box")
    expect(page.locator(".cpu strong")).to_have_text(re.compile(r"^[1-9]\d*%"))
    expect(page.locator(".memory strong")).to_have_text(re.compile(r"^1\d\d(\.\d)? MiB"))
    expect(page.locator(".disk strong")).to_have_text(re.compile(r"^2\d(\.\d)? MiB"))
    assert len(page.locator(".memory polyline").get_attribute("points").split()) > 1


def test_the_hosts_that_were_contacted_and_refused_are_listed(client, page, visit, tmp_path):
    box = client.create_sandbox("box", allowed_hosts=["127.0.0.2"])
    expect(visit("/sandboxes/box/hosts")).to_contain_text("No hosts recorded")
    with Site("127.0.0.2", tmp_path) as site:
        box.exec(f"curl -s {site.url}/hello; curl -s http://made-up.invalid/")
    expect(row(page, "127.0.0.2")).to_contain_text("connected")
    expect(row(page, "made-up.invalid")).to_contain_text("refused")


@pytest.mark.parametrize("moved", [{"status": 404}, {"content_type": "text/javascript", "body": "export {}"}])
def test_a_terminal_says_so_if_nicegui_has_moved_or_changed_its_xterm(box, page, visit, moved):
    page.route("**/xterm/index.js", lambda route: route.fulfill(**moved))
    visit("/sandboxes/box/terminal")
    press(page, "Open a terminal")
    expect(page.get_by_role("status")).to_contain_text("pip install nicegui==")


def test_an_upload_goes_to_the_directory_that_is_shown_whatever_its_name(box, page, visit):
    box.files.write("100%\r/old", "")
    visit("/sandboxes/box/files?path=100%25%0D")
    page.locator("[type=file]").set_input_files({"name": "new", "mimeType": "", "buffer": b"text"})
    expect(page.locator("#notices")).to_contain_text("Uploaded new")
    assert box.files.read_text("100%\r/new") == "text"


def test_a_download_is_never_a_namesakes_file(client, box, page, visit):
    visit("/sandboxes/box/files")
    address = page.locator("form[action*=download]").get_attribute("action")
    box.destroy()
    client.create_sandbox("box")
    post = "async to => (await (await import('/static/api.js')).request(to, { method: 'POST' })).text()"
    assert "another sandbox" in page.evaluate(post, address)
