"""The comparison of shelves, on synthetic images with scripted detections."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFilter

from benchmarks.shelf_pairs import draw_hand
from plateful.recognition.bill import ReviewReason
from plateful.recognition.shelf_comparison import compare_shelves
from support.shelves import Product, ScriptedShelfImage

ROW = [Product("cola", x, 90) for x in (105, 150, 195, 240)]
JUICE, TEA, WATER = Product("juice", 130, 250), Product("tea", 250, 250), Product("water", 400, 90)
STOCK = [*ROW, JUICE, TEA]


def create_shelf(before, after, reflectance=0.0, undrawn=()):
    return ScriptedShelfImage(before, reflectance), ScriptedShelfImage(
        after, reflectance, undrawn, is_disturbed=True
    )


def summarize_diff(*shelves, caution=0):
    diff = compare_shelves(shelves, caution)
    removed, added = (
        sorted(item.item.result.candidates[0][0].label for item in items)
        for items in (diff.removed, diff.added)
    )
    return removed, added, diff.build_bill(diff.removed).totals.review_reasons


@pytest.mark.parametrize(
    ("after", "removed", "added"),
    [
        pytest.param(STOCK[1:], ["cola"], [], id="one of a row"),
        pytest.param([ROW[0], *STOCK[3:]], ["cola", "cola"], [], id="two adjacent"),
        pytest.param([*STOCK, WATER], [], ["water"], id="added"),
        pytest.param(
            [*ROW, JUICE, replace(TEA, label="water")], ["tea"], ["water"], id="exchanged"
        ),
        pytest.param([], ["cola"] * 4 + ["juice", "tea"], [], id="emptied"),
        pytest.param([*ROW, JUICE, replace(TEA, x=390, degrees=70)], [], [], id="moved"),
        pytest.param([*ROW, JUICE, replace(TEA, face=1, degrees=30)], [], [], id="turned"),
        pytest.param(
            [*(replace(cola, x=cola.x + 20) for cola in ROW[1:]), JUICE, TEA],
            ["cola"],
            [],
            id="row slides",
        ),
        pytest.param(
            [replace(p, x=p.x + 130, y=340 - p.y, degrees=180, face=1) for p in STOCK[:-1]],
            ["tea"],
            [],
            id="all moved",
        ),
    ],
)
def test_compare_shelves_reports_net_change(after, removed, added):
    assert summarize_diff(create_shelf(STOCK, after)) == (removed, added, [])


def test_compare_shelves_runs_no_network_if_only_camera_and_lighting_change():
    before, after = create_shelf(STOCK, STOCK)
    del before.boxes, after.boxes
    assert summarize_diff((before, after)) == ([], [], [])


def test_compare_shelves_ignores_detection_errors_on_untouched_items():
    missed, unknown = replace(ROW[1], score=0), replace(JUICE, confidence=0.1)
    before, after = create_shelf(STOCK, [ROW[0], missed, *ROW[2:], unknown], undrawn=[WATER])
    assert summarize_diff((before, after)) == (["tea"], [], [])
    assert (before.classified_count, after.classified_count) == (1, 0)


def test_compare_shelves_accepts_low_score_box_that_alone_explains_change():
    shelf = create_shelf([*ROW, replace(TEA, score=0.15)], ROW)
    assert summarize_diff(shelf) == (["tea"], [], [])


def test_compare_shelves_cancels_unknown_item_that_only_moved():
    unknown = replace(TEA, confidence=0.1)
    shelf = create_shelf([*ROW, unknown], [*ROW, replace(unknown, x=380, degrees=90)])
    assert summarize_diff(shelf) == ([], [], [])


@pytest.mark.parametrize("face", [0, 1])
def test_compare_shelves_cancels_item_that_moved_to_another_shelf(face):
    upper = create_shelf(STOCK, [*ROW[1:], JUICE])
    lower = create_shelf([WATER], [WATER, replace(TEA, face=face, degrees=45)])
    assert summarize_diff(upper, lower) == (["cola"], [], [])


def test_compare_shelves_does_not_add_partly_hidden_item():
    hidden = Product("water", TEA.x + 22, TEA.y - 10)
    shelf = create_shelf([*ROW, replace(hidden, score=0), TEA], [*ROW, hidden])
    assert summarize_diff(shelf) == (["tea"], [], [])


@pytest.mark.parametrize("label", ["tea", "water"])
def test_compare_shelves_flags_item_that_was_fully_hidden(label):
    shelf = create_shelf(STOCK, [*ROW, JUICE, replace(TEA, label=label, scale=0.8, face=1)])
    assert ReviewReason.UNCERTAIN_COUNT in summarize_diff(shelf)[2]


def test_compare_shelves_ignores_reflection_of_removed_item():
    assert summarize_diff(create_shelf(STOCK, STOCK[1:], reflectance=0.45)) == (["cola"], [], [])


def test_compare_shelves_flags_detected_reflection():
    before, after = create_shelf(STOCK, STOCK[1:], reflectance=0.4)
    before = ScriptedShelfImage(STOCK, 0.4, undrawn=[replace(ROW[0], x=35, score=0.8)])
    assert ReviewReason.UNCERTAIN_COUNT in summarize_diff((before, after))[2]


@pytest.mark.parametrize(
    ("taken", "reason"),
    [
        (replace(TEA, score=0), ReviewReason.UNEXPLAINED_CHANGE),
        (replace(TEA, confidence=0.1), ReviewReason.UNKNOWN_ITEM),
        (replace(TEA, confidence=0.52), ReviewReason.UNCERTAIN_ITEM),
    ],
)
def test_compare_shelves_flags_doubtful_removal(taken, reason):
    assert reason in summarize_diff(create_shelf([*ROW, taken], ROW))[2]


def test_compare_shelves_threshold_follows_caution():
    shelf = create_shelf([*ROW, replace(TEA, confidence=0.87)], ROW)
    assert summarize_diff(shelf) == (["tea"], [], [])
    assert summarize_diff(shelf, caution=1.3) == (["tea"], [], [ReviewReason.UNCERTAIN_ITEM])


@pytest.mark.parametrize(
    ("degrade", "reason"),
    [
        (lambda image: image.point(lambda level: level // 12), ReviewReason.DARK_IMAGE),
        (lambda image: image.filter(ImageFilter.GaussianBlur(5)), ReviewReason.BLURRED_IMAGE),
        (lambda image: Image.new("RGB", (1, 1), "#c08070"), ReviewReason.OCCLUDED_IMAGE),
        (
            lambda image: Image.fromarray(draw_hand(np.asarray(image), TEA.x, TEA.y, 45)),
            ReviewReason.UNEXPLAINED_CHANGE,
        ),
    ],
)
def test_compare_shelves_flags_unusable_image(degrade, reason):
    before, after = create_shelf(STOCK, STOCK)
    after.image = degrade(after.image)
    assert reason in summarize_diff((before, after))[2]


def test_compare_shelves_flags_another_shelf_of_same_cabinet():
    other = [replace(WATER, x=x, y=170) for x in (120, 200, 280, 360)]
    assert ReviewReason.SHELF_MISMATCH in summarize_diff(create_shelf(STOCK, other))[2]
