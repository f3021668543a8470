"""The prior and the detection head, on constructed outputs of the detector network."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from plateful.detection.candidates import compute_candidates, suppress_duplicates
from plateful.detection.detection_head import fit_head
from plateful.detection.occlusion import is_scene_occluded
from plateful.detection.training_cells import TrainingCells, sample_training_cells
from plateful.imaging.boxes import compute_iou
from support.colour_detector import create_outputs

PLATE, LEFT_FOOD, RIGHT_FOOD = (0.1, 0.1, 0.7, 0.7), (0.15, 0.2, 0.38, 0.6), (0.42, 0.2, 0.65, 0.6)
DRINK = (0.75, 0.6, 0.9, 0.9)
MEAL = [("plate of food", -1.5, PLATE), ("rice", -1.5, LEFT_FOOD), ("meat", -1.5, RIGHT_FOOD)]


def create_scene(objects, seed=0):
    """Return outputs whose tokens are a noisy function of each cell's query."""
    outputs = create_outputs(objects)
    tokens = outputs.class_embeddings @ np.random.default_rng(0).normal(size=(512, 32))
    tokens += np.random.default_rng(seed + 1).normal(0, 0.1, tokens.shape)
    return replace(outputs, tokens=tokens.astype(np.float32))


def fit_scenes(objects, boxes, tray_count):
    examples = []
    for seed in range(tray_count):
        cells = sample_training_cells(create_scene(objects, seed), np.reshape(boxes, (-1, 4)))
        examples.append((TrainingCells.from_bytes(cells.to_bytes()), [-1] * len(boxes)))
    return fit_head(examples, 0)


def find_items(objects, head_weights=None):
    candidates = compute_candidates(create_scene(objects, seed=99), head_weights)
    kept = suppress_duplicates(candidates.boxes, candidates.logits)
    return candidates.boxes[kept[candidates.logits[kept] > 0]]


def assert_boxes_match(actual, expected, min_iou=0.8):
    assert len(actual) == len(expected)
    assert compute_iou(np.array(expected), actual).max(axis=1).min() > min_iou


@pytest.mark.parametrize("query", ["hand", "fork", "napkin", "mobile phone", "empty plate"])
def test_prior_finds_food_and_rejects_other_object(query):
    assert_boxes_match(find_items([("food", -1, PLATE), (query, -1, DRINK)]), [PLATE])


def test_prior_rejects_food_on_neighbouring_tray():
    own = [("tray", -1.5, (0.05, 0.05, 0.72, 0.95)), ("food", -1, PLATE), ("drink", -1, DRINK)]
    assert_boxes_match(find_items(own), [PLATE, DRINK])
    assert_boxes_match(find_items([*own, ("tray", -2, (0.73, 0.05, 1, 0.95))]), [PLATE])


@pytest.mark.parametrize("boxes", [[PLATE], [LEFT_FOOD, RIGHT_FOOD]])
def test_head_learns_whether_plate_or_food_is_item(boxes):
    assert_boxes_match(find_items(MEAL, fit_scenes(MEAL, boxes, 4)), boxes)


def test_head_regresses_boxes_towards_annotation():
    objects, annotated_box = [("food", -1, PLATE)], np.add(PLATE, (0.05, 0.05, -0.05, -0.05))
    assert_boxes_match(
        find_items(objects, fit_scenes(objects, [annotated_box], 8)), [annotated_box], 0.9
    )


def test_head_of_background_alone_keeps_prior_and_scores_distractor():
    weights = fit_scenes([("cup of coffee", -1, DRINK)], [], 3)
    outputs = create_scene([("food", -1, PLATE), ("cup of coffee", -1, DRINK)])
    candidates = compute_candidates(outputs, weights)
    assert np.array_equal(candidates.logits, candidates.prior_logits)
    plate_score, drink_score = candidates.compute_region_scores(np.array([PLATE, DRINK]))[:, 0]
    assert plate_score < 0.5 < drink_score


@pytest.mark.parametrize(
    ("objects", "is_half_black", "expected"),
    [
        ([("hand", -1, (0, 0, 0.3, 0.5))], False, False),
        ([("hand", -1, (0.1, 0, 0.8, 0.8))], False, True),
        ([], True, True),
        ([("tray", -1, (0.02, 0.02, 0.98, 0.98))], True, False),
    ],
)
def test_is_scene_occluded_needs_covered_centre(objects, is_half_black, expected):
    image = Image.new("RGB", (400, 300), "grey")
    if is_half_black:
        image.paste("black", (0, 0, 210, 300))
    assert is_scene_occluded(image, create_outputs(objects), np.zeros((0, 4))) is expected
