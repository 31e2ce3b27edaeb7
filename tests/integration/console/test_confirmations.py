"""A button acts on what its page showed, and an answer counts for the question that was asked."""

import pytest
from playwright.sync_api import expect

from tests.harness.console import answer, press
from tests.harness.receiver import Receiver

pytestmark = pytest.mark.slow


@pytest.fixture
def kinds(client, box):
    """For each kind of thing, how to create and to delete one that is called twin."""
    with Receiver() as receiver:
        yield {
            "snapshot": (lambda: box.create_snapshot("twin"), lambda: client.delete_snapshot("twin")),
            "volume": (lambda: client.volumes.create("twin"), lambda: client.volumes.delete("twin")),
            "webhook": (
                lambda: client.webhooks.create(receiver.url, webhook_id="twin"),
                lambda: client.webhooks.delete("twin"),
            ),
        }


def test_a_confirmation_never_acts_on_a_later_thing_with_the_same_id(kinds, page, visit):
    for kind, path, button in [
        ("snapshot", "/snapshots", "Delete"),
        ("snapshot", "/sandboxes/box/snapshots", "Restore"),
        ("volume", "/volumes", "Delete"),
        ("webhook", "/webhooks/twin", "Delete"),
        ("webhook", "/webhooks/twin", "Redeliver all"),
    ]:
        create, delete = kinds[kind]
        create()
        press(visit(path), button)
        delete()
        create()
        with page.expect_response(lambda response: response.request.method == "POST") as refusal:
            answer(page, button)
        assert f"is now another {kind}" in refusal.value.text(), (path, button)
        delete()


def test_an_id_that_is_taken_is_refused_and_not_reported_as_created(kinds, page, visit):
    for create, _ in kinds.values():
        create()
    for path, opener, button, fields in [
        ("/sandboxes/box/snapshots", "Take a snapshot", "Take", {"id": "twin"}),
        ("/volumes", "New volume", "Create", {"id": "twin"}),
        ("/webhooks", "New webhook", "Create", {"id": "twin", "url": "http://127.0.0.1/"}),
        ("/sandboxes", "New sandbox", "Create", {"id": "box"}),
    ]:
        press(visit(path), opener)
        answer(page, button, **fields)
        expect(page.locator("dialog[open] .complaint")).to_contain_text("choose another id")
    answer(page, "Cancel")
    press(page, "New sandbox")
    assert page.locator("dialog[open] .complaint").text_content() == ""
    for _, delete in kinds.values():
        delete()


def test_an_uploads_question_does_not_take_the_place_of_another(box, page, visit):
    box.files.write("file", "old")
    visit("/sandboxes/box/files")
    press(page, "Destroy")
    # As when an upload of several files reaches one that exists.
    with page.expect_request_finished(lambda request: "/exists" in request.url):
        page.locator("[type=file]").set_input_files({"name": "file", "mimeType": "", "buffer": b"new"})
    visit("/sandboxes/box/files")  # By the end of this, the page has read that answer.
    expect(page.locator("#question")).to_have_text("Destroy box?")
    answer(page, "Cancel")
    answer(page, "Replace")
    expect(page.locator("#notices")).to_contain_text("Uploaded file")
    assert box.files.read_text("file") == "new"
