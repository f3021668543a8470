"""Look-alike packages through the daemon: barcodes decide, and one product's labels add up."""

import pytest

from plateful.v1 import common_pb2, kiosk_pb2
from plateful.v1.technician_pb2 import AttributesUpdate
from support.helpers import create_samples, encode_image
from support.packages import draw_barcode, draw_scene

BARCODES = {"whole milk": "036000291452", "skimmed milk": "4006381333931"}
UNKNOWN_BARCODE = "7310865004703"
CARTON = (340, 100, 660, 700), (230, 40, 40)


def draw_carton(barcode=UNKNOWN_BARCODE, center=(500, 500), seed=99, color=CARTON[1]):
    return encode_image(draw_scene([(CARTON[0], color)], [(center, draw_barcode(barcode))], seed))


def set_attributes(client, label, **values):
    client.update_attributes([AttributesUpdate(label=label, attributes=values)])


def get_label(client, *arguments, **options):
    return client.classify(draw_carton(*arguments, **options)).label


@pytest.fixture
def milk_client(empty_client):
    """A client of a daemon with two cartons that look the same, and two dishes."""
    cartons = [
        (label, draw_carton(seed=2 * seed + index))
        for index, label in enumerate(BARCODES)
        for seed in range(6)
    ]
    empty_client.learn(cartons + create_samples("rice", "salad"))
    return empty_client


def test_barcode_on_the_item_decides_between_look_alikes(milk_client):
    client = milk_client
    whole, skimmed = BARCODES["whole milk"].zfill(13), BARCODES["skimmed milk"]
    assert get_label(client, whole) == ""
    for label, barcode in BARCODES.items():
        set_attributes(client, label, barcodes=[barcode])
    response = client.classify(draw_carton(whole), matches=2)
    assert (response.label, response.candidates[0].confidence) == ("whole milk", 1)
    assert get_label(client, skimmed) == "skimmed milk"
    assert get_label(client, UNKNOWN_BARCODE) == ""
    assert get_label(client, whole, center=(850, 400)) == ""

    client.set_menu("lunch", ["skimmed milk", "rice"])
    response = client.classify(draw_carton(whole), menu="lunch")
    assert (response.label, response.unknown_reason) == ("", kiosk_pb2.OFF_MENU)

    client.create_class("oat milk", common_pb2.Attributes(barcodes=[UNKNOWN_BARCODE]))
    assert get_label(client, UNKNOWN_BARCODE) == "oat milk"


def test_barcode_of_a_dissimilar_class_does_not_decide(milk_client):
    set_attributes(milk_client, "whole milk", sku="1")
    set_attributes(milk_client, "skimmed milk", sku="1")
    set_attributes(milk_client, "salad", barcodes=[UNKNOWN_BARCODE])
    assert get_label(milk_client) in BARCODES


def test_labels_with_the_same_sku_and_price_sum_their_probabilities(milk_client):
    client = milk_client
    set_attributes(client, "whole milk", sku="M1", price="1.50")
    set_attributes(client, "skimmed milk", sku="M1", price="1.40")
    separate = client.classify(draw_carton())
    assert separate.unknown_reason == kiosk_pb2.TOO_CLOSE
    set_attributes(client, "skimmed milk", price="1.5")
    grouped = client.classify(draw_carton())
    assert grouped.label in BARCODES
    expected = sum(candidate.confidence for candidate in separate.candidates[:2])
    assert grouped.candidates[0].confidence == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seeds", [[20], range(20, 24)], ids=["one image", "several"])
def test_learn_report_predicts_charges_rather_than_top_1(milk_client, seeds):
    client = milk_client
    (report,) = client.learn([("whole milk", draw_carton(seed=seed)) for seed in seeds]).classes
    assert report.expected_recall < 0.3
    if len(seeds) == 1:  # The stored cross-validation ranks many of them first.
        assert sum(confusion.share for confusion in report.confused_with) < 0.7
    assert get_label(client) == ""
    for label in BARCODES:
        set_attributes(client, label, sku="M1", price="1.50")
    response = client.learn([("whole milk", draw_carton(seed=seed + 10)) for seed in seeds])
    assert (response.classes[0].expected_recall, list(response.classes[0].confused_with)) == (1, [])
    assert get_label(client) in BARCODES
