"""Snapshots, volumes and webhooks."""

import pytest
from playwright.sync_api import expect

from tests.harness.console import answer, follow, press, row, state_of
from tests.harness.receiver import Receiver
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.slow


def test_a_snapshot_is_taken_restored_used_and_deleted(client, box, page, visit):
    box.files.write("file", "before")
    visit("/sandboxes/box/snapshots")
    press(page, "Take a snapshot")
    answer(page, "Take", id="saved")
    expect(row(page, "saved")).to_be_visible()
    box.files.write("file", "after")
    press(row(page, "saved"), "Restore")
    answer(page, "Restore")
    expect(page.locator("#notices")).to_contain_text("Restored box to saved")
    assert box.files.read_text("file") == "before"

    visit("/snapshots")
    press(page, "New sandbox")
    expect(state_of(page)).to_have_text("running")
    assert client.get_sandbox(page.url.rpartition("/")[2]).files.read_text("file") == "before"
    page.go_back()
    press(page, "Delete")
    answer(page, "Delete")
    expect(page.locator("main")).to_contain_text("No snapshots yet")
    assert client.list_snapshots() == []


def test_a_volume_is_created_and_deleted_once_nothing_mounts_it(client, page, visit):
    main = visit("/volumes")
    press(page, "New volume")
    answer(page, "Create", id="cache", size="64MiB")
    expect(row(page, "cache")).to_contain_text("64 MiB")
    user = client.create_sandbox("user", mounts=["cache:/cache"])
    expect(row(page, "cache").get_by_role("link")).to_have_text("user")
    press(page, "Delete")
    answer(page, "Delete")
    expect(page.locator("#notices .bad")).to_contain_text("cache")

    user.destroy()
    press(page, "Delete")
    answer(page, "Delete")
    expect(main).to_contain_text("No volumes yet")


def test_a_webhook_shows_its_secret_once_and_its_deliveries_can_be_sent_again(client, page, visit):
    with Receiver(lambda _: 500) as receiver:
        visit("/webhooks")
        press(page, "New webhook")
        answer(
            page, "Create", id="hook", url=receiver.url, event_types="sandbox.created", labels="hooked=yes"
        )
        expect(page.get_by_label("Secret", exact=True)).to_be_visible()
        secret = page.get_by_label("Secret", exact=True).input_value()
        answer(page, "Done")
        for name in ("first", "second", "third"):
            client.create_sandbox(name, labels={"hooked": "yes"})
        expect(page.locator("tbody .badge")).to_have_text(["failed"] * 3)
        expect(row(page, "second")).to_contain_text("HTTP 500")
        follow(page, "Failed, oldest first")
        expect(page.locator("tbody a")).to_have_count(0)
        expect(page.locator("tbody .badge")).to_have_text(["failed"] * 3)
        follow(page, "Newest")

        receiver.answer = lambda _: 204
        press(row(page, "second"), "Redeliver")
        answer(page, "Redeliver")
        expect(page.locator("tbody .badge")).to_have_text(["delivered", "delivered", "failed"])
        press(page, "Redeliver all")
        answer(page, "Redeliver all")
        wait_for(lambda: len(receiver.accepted()) == 5)
        assert all(posted.verifies(secret) for posted in receiver.accepted())

    press(page, "Delete")
    answer(page, "Delete")
    expect(page.locator("main")).to_contain_text("No webhooks yet")


def test_a_list_of_failed_deliveries_says_when_it_is_cut_short(client, page, visit):
    with Receiver(lambda _: 500) as receiver:
        client.webhooks.create(receiver.url, webhook_id="hook", labels={"many": "yes"})
        for _ in range(51):
            client.volumes.delete(client.volumes.create(labels={"many": "yes"}).volume_id)
        wait_for(lambda: len(list(client.webhooks.deliveries("hook", state="failed"))) > 100)
    expect(visit("/webhooks/hook?state=failed")).to_contain_text("Only the oldest 100")
    expect(page.locator("tbody tr")).to_have_count(100)
    client.webhooks.delete("hook")
