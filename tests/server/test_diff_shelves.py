"""DiffShelves, its command and its example, through a daemon with `support.colour_detector`."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from plateful import limits
from plateful.client import boxed
from plateful.client.aio import AsyncClient
from plateful.errors import BadRequest, MenuNotFound, NotAnImage
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.testing.daemon_process import launch_daemon
from plateful.v1 import kiosk_pb2
from support.colour_detector import PROGRAM
from support.helpers import encode_image, run_cli, wait_until
from support.trays import create_trays, draw_tray, get_box


def draw_shelf(*dishes):
    return encode_image(draw_tray(*dishes, seed=7)[0])


def get_counts(entries):
    return [(entry.label, entry.count, entry.total_price) for entry in entries]


@pytest.fixture(scope="module")
def client(tmp_path_factory, bundle):
    """Yield a client of a daemon on which pizza and rice have prices, and salad has none."""
    data_directory = tmp_path_factory.mktemp("fridge")
    with launch_daemon(data_directory, "--bundle", bundle.path, program=PROGRAM) as daemon:
        daemon.client.learn(create_trays())
        daemon.client.update_attributes(
            parse_attributes_update(label, {"price": price, "currency": "EUR"})
            for label, price in (("pizza", "0.10"), ("rice", "2.20"))
        )
        yield daemon.client


@pytest.fixture
def image_paths(tmp_path):
    """The paths of a shelf's images before and after two pizzas were taken."""
    (tmp_path / "before.jpg").write_bytes(draw_shelf("salad", "pizza", "pizza"))
    (tmp_path / "after.jpg").write_bytes(draw_shelf("salad"))
    return tmp_path / "before.jpg", tmp_path / "after.jpg"


def test_diff_shelves_nets_all_shelves_and_logs_decision(client):
    upper = draw_shelf("salad", "pizza", "pizza", "pizza"), draw_shelf("salad")
    lower = draw_shelf("salad"), draw_shelf("salad", "pizza", "rice")
    diff = client.diff_shelves([upper, lower], transaction_id="door 7")
    assert get_counts(diff.removed) == [("pizza", 2, "0.20")]
    assert get_counts(diff.added) == [("rice", 1, "2.20")]
    assert (diff.removed_totals.price, diff.added_totals.price) == ("0.20", "2.20")
    assert (diff.needs_review, diff.removed_totals.price_incomplete) == (False, False)
    assert [(len(shelf.removed), len(shelf.added)) for shelf in diff.shelves] == [(2, 0), (0, 1)]
    assert diff.revision == client.status().revision
    wait_until(lambda: list(client.list_decisions(transaction_id="door 7")))
    (decision,) = client.list_decisions(transaction_id="door 7")
    assert (decision.id, decision.price) == (diff.decision_id, "0.20")
    assert [item.quantity for item in decision.items] == [1, 1, -1]


def test_diff_shelves_returns_boxes_of_region_in_pixels_of_full_image(client):
    images = draw_shelf("salad", "pizza"), draw_shelf("salad")
    diff = client.diff_shelves([[boxed(image, (400, 20, 960, 720)) for image in images]])
    expected = draw_tray("salad", "pizza", seed=7)[1][1][1]
    assert get_box(diff.shelves[0].removed[0]) == pytest.approx(expected, abs=25)


def test_diff_shelves_is_empty_and_complete_for_identical_images(client):
    async def diff_shelves():
        async with AsyncClient(client.target) as async_client:
            return await async_client.diff_shelves([[draw_shelf("salad", "rice")] * 2])

    diff = asyncio.run(diff_shelves())
    assert (list(diff.removed), list(diff.added), diff.needs_review) == ([], [], False)
    assert (diff.removed_totals.price, diff.confidence) == ("0", 1)


def test_diff_shelves_flags_both_totals_for_missing_price(client):
    diff = client.diff_shelves([(draw_shelf("rice"), draw_shelf("rice", "salad"))])
    assert get_counts(diff.added) == [("salad", 1, "")]
    assert diff.review_reasons == [kiosk_pb2.REVIEW_REASON_MISSING_PRICE]
    assert (diff.needs_review, diff.removed_totals.price_incomplete) == (True, True)


def test_diff_shelves_flags_item_that_menu_lacks(client, image_paths):
    client.set_menu("rice only", ["rice"])
    diff = client.diff_shelves([image_paths], menu="rice only")
    assert not diff.removed
    assert (diff.needs_review, diff.removed_totals.unknown) == (True, 2)


def test_diff_shelves_names_shelf_with_dark_image(client):
    image = draw_shelf("rice")
    diff = client.diff_shelves([(image, image), (image, Image.new("RGB", (64, 48)))])
    reasons = [list(shelf.review_reasons) for shelf in diff.shelves]
    assert (diff.needs_review, reasons) == (True, [[], [kiosk_pb2.REVIEW_REASON_DARK_IMAGE]])


def test_diff_shelves_rejects_invalid_request(client):
    image = draw_shelf("rice")
    for shelves in [], [(image, image)] * (limits.MAX_SHELVES + 1), (image, image):
        with pytest.raises(BadRequest, match="shelves"):
            client.diff_shelves(shelves)
    with pytest.raises(NotAnImage, match=r"shelves\[0\]\.after"):
        client.diff_shelves([(image, b"text")])
    with pytest.raises(MenuNotFound):
        client.diff_shelves([(image, image)], menu="absent")


def test_shelf_diff_command_prints_text_and_json(client, image_paths):
    command = "shelf", "diff", "--server", client.target
    lines = run_cli(*command, *image_paths).stdout.splitlines()
    assert lines == ["Removed: 2 x pizza, 0.20 EUR", "Removed in total: 0.20 EUR"]
    record = json.loads(run_cli(*command, "--json", *image_paths).stdout)
    assert [(entry["label"], entry["count"]) for entry in record["removed"]] == [("pizza", 2)]
    assert (record["added"], record["needs_review"]) == ([], False)
    assert "BEFORE and an AFTER" in run_cli(*command, image_paths[0]).stderr


def test_fridge_example_charges_for_removed_items(client, image_paths):
    command = sys.executable, Path(__file__).parents[2] / "examples/fridge.py", *image_paths
    environment = os.environ | {"PLATEFUL_SERVER": client.target}
    output = subprocess.check_output(command, env=environment, text=True)
    assert output == "Taken: 2 x pizza\nCharge 0.20 EUR\n"
