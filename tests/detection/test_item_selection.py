"""The selection of items among overlapping and numerous candidates, in process."""

from contextlib import closing

import pytest

from plateful import limits
from plateful.inference.detector_network import DetectorNetwork
from plateful.inference.extractor import open_extractor
from plateful.recognition.bill import ReviewReason
from plateful.recognition.billing import compute_bill
from plateful.recognition.classification import ClassifyOptions
from plateful.recognition.snapshot import Snapshot
from support.colour_detector import create_outputs
from support.helpers import create_jpeg

DISH, PART, DRINK = (0.1, 0.1, 0.6, 0.6), (0.2, 0.2, 0.4, 0.4), (0.7, 0.6, 0.9, 0.9)


@pytest.fixture(scope="module")
def snapshot(bundle, tmp_path_factory):
    """Yield the snapshot of a device with no classes."""
    extractor = open_extractor(bundle, tmp_path_factory.mktemp("engines"))
    with closing(extractor.engine):
        yield Snapshot(extractor)


def compute_scene_bill(snapshot, monkeypatch, objects):
    monkeypatch.setattr(DetectorNetwork, "compute_outputs", lambda *_: create_outputs(objects))
    return compute_bill(snapshot, create_jpeg("rice"), ClassifyOptions())


def test_part_of_dish_is_not_an_item(snapshot, monkeypatch):
    objects = [("food", 0, DISH), ("meat", -1, PART), ("drink", 0, DRINK)]
    bill = compute_scene_bill(snapshot, monkeypatch, objects)
    assert len(bill.items) == 2
    assert bill.totals.review_reasons == [ReviewReason.UNKNOWN_ITEM]


def test_item_beyond_limit_makes_count_uncertain(snapshot, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DETECTIONS", 1)
    bill = compute_scene_bill(snapshot, monkeypatch, [("food", 0, DISH), ("drink", 0, DRINK)])
    assert len(bill.items) == 1
    assert ReviewReason.UNCERTAIN_COUNT in bill.detection_reasons


@pytest.mark.parametrize(
    ("query", "expected"), [("tray", []), ("person", [ReviewReason.EMPTY_TRAY_UNCONFIRMED])]
)
def test_empty_bill_is_complete_only_with_visible_tray(snapshot, monkeypatch, query, expected):
    bill = compute_scene_bill(snapshot, monkeypatch, [(query, -1, (0.1, 0.1, 0.9, 0.9))])
    assert (bill.items, bill.totals.review_reasons) == ([], expected)
