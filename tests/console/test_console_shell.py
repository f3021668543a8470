"""Tests of what all pages share: login, lost and late responses, focus, toasts and TLS."""

import re
import signal
from urllib.parse import urlsplit

from console_helpers import (
    activate_by_keyboard,
    click_dialog_button,
    get_button,
    remove_fragment,
    wait_for_change,
)
from console_network import hold_next_request, lose_next_response, wait_for_held_request
from playwright.sync_api import expect

from benchmarks.browser import launch_console
from plateful.formats.attribute_tables import parse_attributes_update
from support.helpers import find_free_port, get_sample_counts


def test_login_dialog_validates_and_stores_token(client, open_page, console):
    page = open_page(login_url=remove_fragment(console.login_url))
    expect(page.get_by_label("Link or token")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("body")).not_to_contain_text("pizza")
    page.get_by_label("Link or token").fill("invalid")
    click_dialog_button(page, "Log in")
    expect(page.get_by_role("dialog")).to_contain_text("not this console's token")
    page.get_by_label("Link or token").fill(console.login_url)
    click_dialog_button(page, "Log in")
    expect(page.locator("h1")).to_contain_text("Teach")
    page.reload()
    expect(page.locator("h1")).to_contain_text("Teach")
    assert "token" not in page.url

    page.goto(f"{remove_fragment(page.url)}#token=expired")
    expect(page.locator("#toast .error")).to_contain_text("not this console's token")
    page.reload()
    expect(page.locator("h1")).to_contain_text("Teach")


def test_login_after_restart_over_tls_keeps_dialog_and_resumes_save(
    client, open_page, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    options = "--listen", f"0.0.0.0:{find_free_port()}", "--host", "127.0.0.1"
    with launch_console(client.target, *options) as console:
        page = open_page("class?label=rice", login_url=console.login_url)
        expect(page).to_have_url(re.compile("^https://"))
        page.get_by_label("SKU").fill("007")
        get_button(page, "Rename").tap()
        page.get_by_label("New name").fill("risotto")
    click_dialog_button(page, "Rename")
    expect(page.get_by_role("dialog")).to_contain_text("that plateful console is running")

    with launch_console(client.target, *options) as console:
        click_dialog_button(page, "Rename")
        expect(page.get_by_role("dialog", name="Log in")).to_be_visible()
        page.context.new_page().goto(console.login_url)  # As a scan of the QR code does.
        expect(page.locator("h1")).to_have_text("risotto")
        expect(page.get_by_label("SKU")).to_have_value("007")

        get_button(page, "Forget").click()
        expect(page.get_by_role("dialog")).to_be_visible()
        page.evaluate("hash => location.hash = hash", urlsplit(console.login_url).fragment)
        expect(page).to_have_url(re.compile("#class"))
        expect(page.get_by_role("dialog")).to_contain_text("4 photos")


def test_retry_after_lost_response_applies_change_once(client, open_page):
    page = open_page("class?label=rice")
    revision = client.status().revision
    page.get_by_label("Price", exact=True).fill("3,5")
    lose_next_response(page, "UpdateAttributes")
    get_button(page, "Save").click()
    expect(page.locator("#toast .error")).to_contain_text("may have been saved")
    get_button(page, "Save").click()
    wait_for_change(page, "attributes")
    expect(page.get_by_label("Price", exact=True)).to_have_value("3.50")
    assert client.status().revision == revision + 1

    page.get_by_role("checkbox").first.check()
    lose_next_response(page, "DeleteSamples")
    get_button(page, "Delete").click()
    expect(page.locator("#toast .error")).to_be_visible()
    client.undo()
    get_button(page, "Delete").click()
    wait_for_change(page, "Deleted 1 photo")
    assert get_sample_counts(client)["rice"] == 3


def test_late_result_is_shown_on_another_page_without_navigation(client, open_page):
    page = open_page("menu?name=today")
    page.get_by_role("checkbox", name="rice").check()
    held_requests = hold_next_request(page, "SetMenu")
    get_button(page, "Save menu").click()
    held_request = wait_for_held_request(page, held_requests)
    page.get_by_role("link", name="History").click()
    expect(page.locator("h1")).to_have_text("History")
    held_request.continue_()
    wait_for_change(page, "today")
    expect(page.locator(".history li").first).to_contain_text("Set the menu 'today'")

    page.goto(f"{remove_fragment(page.url)}#class?label=rice")
    page.get_by_label("Price", exact=True).fill("cheap")
    held_requests = hold_next_request(page, "UpdateAttributes")
    get_button(page, "Save").click()
    held_request = wait_for_held_request(page, held_requests)
    page.get_by_role("link", name="Menus").click()
    expect(page.locator("h1")).to_have_text("Menus")
    held_request.continue_()
    expect(page.locator("#toast .error")).to_contain_text("“Save” failed on “rice”")
    page.go_back()
    expect(page.get_by_label("Price", exact=True)).to_have_value("cheap")


def test_focus_stays_in_place_and_undo_is_next_tab_stop(client, open_page):
    client.update_attributes([parse_attributes_update("rice", {"custom.shelf": "4"})])
    page = open_page("class?label=rice")
    activate_by_keyboard(page, get_button(page, "Remove this attribute"))
    expect(get_button(page, "Add an attribute")).to_be_focused()
    page.get_by_label("SKU").fill("7")
    page.keyboard.press("Enter")
    wait_for_change(page, "attributes")
    expect(get_button(page, "Discard changes")).to_be_hidden()
    expect(page.get_by_label("SKU")).to_be_focused()

    page.keyboard.press("Tab")
    expect(get_button(page, "Undo")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_label("SKU")).to_have_value("")
    expect(page.get_by_label("SKU")).to_be_focused()
    get_button(page, "Dismiss").press("Enter")
    expect(page.get_by_label("SKU")).to_be_focused()

    get_button(page, "Rename").press("Enter")
    page.keyboard.type("risotto\n")
    expect(page.locator("h1")).to_have_text("risotto")
    expect(get_button(page, "Rename")).to_be_focused()


def test_history_focuses_first_new_row_of_last_page(client, open_page):
    while client.status().revision < 51:
        client.set_menu(f"menu {client.status().revision}", ["rice"])
    page = open_page("history")
    for first_new_index in range(50, client.status().revision, 50):
        get_button(page, "Show older changes").press("Enter")
        expect(page.locator(".history li").nth(first_new_index)).to_be_focused()
    expect(get_button(page, "Show older changes")).to_be_hidden()


def test_long_toast_does_not_cover_save(client, open_page):
    page = open_page("class?label=rice")
    page.get_by_label("Barcodes").fill("no barcode " * 20)
    get_button(page, "Save").tap()
    expect(page.locator("#toast .error")).to_be_visible()
    page.wait_for_function(
        "() => document.querySelector('form .primary').getBoundingClientRect().bottom"
        " < document.querySelector('#toast').getBoundingClientRect().top"
    )


def test_status_reports_frozen_and_stopped_daemon(start_daemon, open_page):
    daemon = start_daemon()
    with launch_console(daemon.client.target) as console:
        page = open_page("status", login_url=console.login_url)
        expect(page.locator(".status-grid")).to_be_visible()
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.get_by_role("alert")).to_contain_text("is not responding")
            expect(page.locator("main .success, .status-grid")).to_have_count(0)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        expect(page.locator(".status-grid")).to_be_visible()
        daemon.kill()
        expect(page.get_by_role("alert")).to_contain_text("Start one with plateful serve,")
        expect(page.get_by_role("alert")).not_to_contain_text("`")
