"""Who may use the console, and that nothing from a sandbox runs in it."""

import http.client
import json
import socket
from contextlib import closing
from urllib.parse import quote, urlsplit

import pytest
from playwright.sync_api import expect

from sandkeeper.console.guard import Guard
from sandkeeper.console.routes import application
from tests.harness.console import answer, follow, press

pytestmark = pytest.mark.slow

OWN_FILES = ("/static", "/xterm/{file}", "/{address}")
MARKUP = "\"'><img src=x onerror=alert(1)><b id=injected>"
WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


def ask(console, method, path, **headers):
    with closing(http.client.HTTPConnection(urlsplit(console.origin).netloc)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.body = response.read()
        return response


def test_every_route_but_the_consoles_own_files_needs_the_token(console, box):
    routes = {
        (route.method, route.resource.canonical) for route in application(None, Guard(0)).router.routes()
    }
    guarded = {(method, path) for method, path in routes if path not in OWN_FILES}
    assert len(guarded) > 40
    for method, pattern in guarded:
        path = pattern.format(
            sandbox_id="box", snapshot_id="x", volume_id="x", webhook_id="x", ticket="x", unknown="x"
        )
        for token in ("", "wrong", "é", console.token[:-1]):
            assert ask(console, method, path, Authorization=f"Bearer {token}").status == 401, (method, path)
    assert box.refresh().state == "running"


def test_another_host_or_origin_is_refused_even_with_the_token(console):
    port, token = urlsplit(console.origin).port, {"Authorization": f"Bearer {console.token}"}
    for path in ("/", "/api/volumes"):
        for host in ("127.0.0.1", "localhost"):
            same = {"Host": f"{host}:{port}", "Origin": f"http://{host}:{port}"}
            assert ask(console, "GET", path, **same, **token).status == 200
        for host in (
            f"made-up.invalid:{port}",
            f"box.localhost:{port}",
            "127.0.0.1",
            f"127.0.0.1:{port + 1}",
        ):
            assert ask(console, "GET", path, Host=host, **token).status == 403
            assert ask(console, "GET", path, Origin=f"http://{host}", **token).status == 403
        assert ask(console, "GET", path, Origin="null", **token).status == 403


def test_a_terminals_socket_needs_the_token_and_the_origin(console, box):
    def status(token, origin):
        headers = {**WEBSOCKET, "Origin": origin, "Sec-WebSocket-Protocol": f"terminal, {token}"}
        return ask(console, "GET", "/api/sandboxes/box/shell", **headers).status

    assert status("wrong", console.origin) == 401
    assert status(console.token, "http://box.localhost") == 403
    assert box.list_commands() == []
    assert status(console.token, console.origin) == 101


def test_it_listens_on_one_loopback_address(console):
    with socket.socket() as other:
        # This fails beside a wildcard listener. No other test has ports on this address.
        other.bind(("127.0.0.77", urlsplit(console.origin).port))


def test_a_download_works_once_and_is_not_a_page(console, box):
    box.files.write("page.html", "<script>alert(1)</script>")
    token = {"Authorization": f"Bearer {console.token}"}
    ticket = json.loads(ask(console, "POST", "/api/sandboxes/box/download?path=page.html", **token).body)
    response = ask(console, "GET", ticket["download"])
    assert response.body == b"<script>alert(1)</script>"
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert response.headers["Content-Disposition"].startswith("attachment")
    assert response.headers["Content-Security-Policy"].startswith("sandbox")
    assert ask(console, "GET", ticket["download"]).status == 401


def test_the_token_leaves_the_address_and_a_page_without_it_shows_nothing(console, box, private_page):
    page = private_page
    page.goto(f"{console.origin}/sandboxes")
    expect(page.get_by_role("alert")).to_contain_text("needs its token")
    expect(page.locator("#page")).to_be_empty()
    page.goto(console.url("/sandboxes"))
    expect(page.get_by_role("link", name="box", exact=True)).to_be_visible()
    assert page.url == f"{console.origin}/sandboxes"
    assert page.context.cookies() == []

    page.goto(f"{console.origin}/volumes#token=of-an-earlier-console")
    expect(page.locator("h1")).to_have_text("Volumes")
    assert page.evaluate("localStorage.token") == console.token


def test_a_port_is_a_link_to_a_page_that_learns_nothing_of_the_console(console, box, page, visit):
    box.files.write("index.html", "<h1>Preview</h1>")
    box.spawn("python3 -m http.server 8000", daemon=True)
    box.wait_for_port(8000)
    visit("/sandboxes/box")
    press(page, "Expose a port")
    answer(page, "Expose", port="8000")
    with page.context.expect_page() as opened:
        page.locator(".port a").click()
    preview = opened.value
    expect(preview.locator("h1")).to_have_text("Preview")
    assert preview.evaluate("[opener, document.referrer, document.cookie, localStorage.length]") == [
        None,
        "",
        "",
        0,
    ]
    reads = "address => fetch(address).then(() => true, () => false)"
    assert not preview.evaluate(reads, f"{console.origin}/api/sandboxes")

    preview.close()
    press(page, "Close")
    answer(page, "Close")
    expect(page.locator("main")).to_contain_text("No port is exposed")


def test_markup_from_a_sandbox_stays_text_in_every_view(client, page, visit):
    box = client.create_sandbox("box", labels={"note": MARKUP}, env={"TEXT": MARKUP})
    box.files.write(f"{MARKUP}/{MARKUP}.html", MARKUP)
    box.exec(["ln", "-s", MARKUP, "link\u202e\n"]).check()
    box.create_snapshot("marked", labels={"note": MARKUP})
    missing = box.spawn([MARKUP])
    printed = box.exec(["printf", r"\033]0;title\a\033]8;;javascript:alert(1)\a%s\033]8;;\a\n", MARKUP])
    views = ["", "/commands", f"/command?id={printed.command_id}", f"/command?id={missing.id}", "/log"]
    views += ["/files", f"/files?path={quote(MARKUP)}", f"/files?path={quote(f'{MARKUP}/{MARKUP}.html')}"]
    views += [f"/files?path=/{quote(MARKUP)}", "/snapshots", "/timeline"]
    for view in views:
        visit(f"/sandboxes/box{view}")
        expect(page.locator("[data-key=content]")).to_contain_text("<b id=injected>")
        assert page.locator("#injected, main img, a[href^=javascript]").count() == 0, view
    expect(visit(f"/sandboxes?q={quote('onerror')}")).to_contain_text(MARKUP)
    page.locator("a.label").click()
    expect(page.get_by_role("searchbox")).to_have_value('note="' + MARKUP.replace('"', '""') + '"')
    expect(page.locator("tbody a.id")).to_have_text(["box"])
    expect(visit("/sandboxes/box/files")).to_contain_text(r"link\u202e\n")
    client.delete_snapshot("marked")


def test_an_svg_is_shown_as_an_image_that_cannot_run(box, page, visit):
    box.files.write(
        "plot.svg",
        '<svg xmlns="http://www.w3.org/2000/svg" width="30" height="20" onload="alert(1)">'
        '<script>alert(2)</script><image href="http://made-up.invalid/x.png"/></svg>',
    )
    box.files.write("broken.png", "<script>alert(3)</script>")
    visit("/sandboxes/box/files?path=plot.svg")
    image = page.locator("sandbox-image img")
    expect(image).to_have_js_property("naturalWidth", 30)
    assert image.get_attribute("src").startswith("data:image/svg+xml")
    follow(page, "workspace/")
    follow(page, "broken.png")
    expect(page.locator("sandbox-image")).to_contain_text("cannot be shown")


def test_a_terminals_escapes_change_no_title_and_open_no_link(box, page, visit):
    box.files.write("text", f"\x1b]0;title\a\x1b]8;;http://made-up.invalid/\aclick me\x1b]8;;\a\n{MARKUP}\n")
    visit("/sandboxes/box/terminal")
    title, tabs = page.title(), len(page.context.pages)
    press(page, "Open a terminal")
    expect(page.locator(".xterm-rows")).to_contain_text("$")
    page.keyboard.type("cat text\n")
    expect(page.locator(".xterm-rows")).to_contain_text(MARKUP)
    page.get_by_text("click me").click(force=True)
    assert (page.title(), len(page.context.pages), page.locator("#injected").count()) == (title, tabs, 0)
