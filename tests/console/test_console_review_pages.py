"""Tests of the Review, Decisions and Worst first pages, in Chromium with a daemon."""

from datetime import datetime

import pytest
from console_helpers import click_dialog_button, get_button, wait_for_change
from playwright.sync_api import expect

from plateful.client import Client
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.testing.daemon_process import launch_daemon
from support import colour_detector
from support.helpers import create_jpeg, create_samples, encode_image, get_sample_counts, wait_until
from support.trays import draw_tray


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory, bundle):
    """A client of a daemon that queues unknown items, and retains the images of decisions."""
    options = "--bundle", bundle.path, "--review-queue", "items", "--decision-image-days", "1"
    directory = tmp_path_factory.mktemp("data")
    with launch_daemon(directory, *options, program=colour_detector.PROGRAM) as daemon:
        yield daemon.client


@pytest.fixture
def client(client):
    """The shared client, with prices and an empty review queue."""
    client.purge()
    prices = {"pizza": "8 EUR", "rice": "2.50 EUR", "salad": "4 EUR"}
    client.update_attributes(parse_attributes_update(k, {"price": v}) for k, v in prices.items())
    return client


def list_entry_ids(client):
    return [entry.id for entry in client.list_review_entries()]


def test_corrections_are_accepted_rejected_and_relabelled(client, open_page):
    for seed in range(90, 94):
        client.correct(create_jpeg("pizza", seed), "rice")
    entry_ids = list_entry_ids(client)
    page = open_page("review", detects_double_taps=True)
    cards = page.locator("main .card")
    expect(page.locator("#review-count")).to_have_text("4")
    expect(cards.first).to_contain_text("The customer's version costs 5.50 EUR less")
    expect(cards.first.locator("img[src]")).to_be_visible()

    button_box = get_button(cards.first, "Reject").bounding_box()
    page.mouse.click(button_box["x"] + 9, button_box["y"] + 9)
    expect(cards).to_have_count(3)
    page.mouse.down(click_count=2)  # The second click of a double tap is now on the next entry.
    page.mouse.up(click_count=2)
    get_button(cards.first, "Accept").tap()
    wait_for_change(page, f"Accepted review entry {entry_ids[1]}")
    expect(cards).to_have_count(2)
    get_button(cards.first, "Label").tap()
    page.get_by_role("dialog").get_by_role("button", name="salad").click()
    expect(cards).to_have_count(1)
    assert get_sample_counts(client) == {"pizza": 4, "rice": 5, "salad": 5}

    client.reject_review_entries(entry_ids[3:])
    get_button(cards.first, "Accept").tap()
    expect(page.locator("#toast .error")).to_be_visible()
    expect(page.locator("main")).to_contain_text("Nothing waits for review")


def test_cluster_is_labelled_without_its_unticked_items(client, open_page):
    for seed in range(3):
        assert not client.classify(create_jpeg("blueberries", seed)).label
    wait_until(lambda: len(list_entry_ids(client)) == 3)
    page = open_page("review")
    expect(page.locator("main h2")).to_have_text("3 similar items")
    page.get_by_role("checkbox").last.tap()
    get_button(page, "Label").tap()
    page.get_by_label("Search").fill("blueberries")
    click_dialog_button(page, "New class “blueberries”")
    wait_for_change(page, "Accepted 2 review entries")
    assert get_sample_counts(client)["blueberries"] == 2

    expect(page.get_by_role("checkbox")).to_have_count(1)
    get_button(page, "Reject").tap()
    wait_for_change(page, "Rejected")
    assert not list_entry_ids(client)
    get_button(page, "Undo").tap()
    expect(page.get_by_role("checkbox")).to_have_count(1)


def test_corrected_tray_is_accepted_from_tray_editor(client, open_page):
    image, items = draw_tray("pizza", "rice")
    client.correct(encode_image(image), items[:1])
    page = open_page("review")
    expect(page.locator(".review-box")).to_have_text(["pizza"])
    get_button(page, "Edit tray").tap()
    click_dialog_button(page, "Accept tray")
    wait_for_change(page, "Accepted")
    (tray,) = client.samples("background")
    assert [box.label for box in tray.boxes] == ["pizza"]


def test_decision_is_found_by_time_price_and_id(client, open_page):
    client.classify(create_jpeg("salad"), transaction_id="T1")
    decision_id = client.classify(create_jpeg("pizza"), transaction_id="T2").decision_id
    client.correct(create_jpeg("pizza"), "rice", decision_id=decision_id)
    client.correct(create_jpeg("salad"), "background", transaction_id="T1")
    client.update_attributes([parse_attributes_update("pizza", {"price": "9"})])
    time = datetime.fromtimestamp(next(client.list_decisions(decision_id)).time.seconds)
    page = open_page("decisions")

    def search(values):
        for search_input in page.get_by_role("search").locator("input").all():
            search_input.fill(values.get(search_input.get_attribute("name"), ""))
        get_button(page, "Search").click()

    search({"date": f"{time:%F}", "time": f"{time:%R}", "price": "8,00"})
    expect(page.locator("summary", has_text="T1")).to_have_count(0)
    page.locator("summary", has_text="T2 · corrected").tap()
    for expected in "Corrected to rice", "queued for review", "now 9.00", decision_id:
        expect(page.locator("details[open]")).to_contain_text(expected)
    expect(page.locator("details[open] img[src]")).to_be_visible()
    for values, expected in [
        ({"id": "T1"}, "Not food"),
        ({"date": "2020-01-01"}, "No decision matches"),
        ({"id": decision_id}, "pizza"),
        ({"price": "cheap"}, "cheap"),
    ]:
        search(values)
        expect(page.locator("main")).to_contain_text(expected)


def test_console_call_is_logged_without_its_image_and_is_not_counted(client):
    decision_id = client.classify(create_jpeg("rice")).decision_id
    assert next(client.list_decisions(decision_id)).image_count == 1
    initial_count = client.status().recent_items
    with Client(client.target, role="technician") as console_client:
        decision_id = console_client.classify(create_jpeg("blueberries")).decision_id
    assert next(client.list_decisions(decision_id)).image_count == 0
    assert client.status().recent_items == initial_count


def test_classes_are_listed_worst_first_with_link_to_remedy(client, open_page):
    for seed in range(90, 96):
        client.classify(create_jpeg("rice", seed))
        decision_id = client.classify(create_jpeg("salad", seed)).decision_id
        client.correct(create_jpeg("salad", seed), "pizza", decision_id=decision_id)
    client.learn(create_samples("blueberries"))
    for _ in range(9):
        client.classify_items(create_jpeg("blueberries"))  # Flagged, as it has no price.
    client.forget("blueberries")
    page = open_page("classes")
    page.get_by_role("link", name="Worst first").tap()
    worst_card = page.locator("main .card").first
    for expected in "salad", "6 corrected", "100%", "Confused with 'pizza': check its photos":
        expect(worst_card).to_contain_text(expected)
    worst_card.get_by_role("link", name="Add photos", exact=True).tap()
    expect(page.get_by_label("Name of the dish")).to_have_value("salad")
