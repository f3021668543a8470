"""The shipped text queries with the default detector, on a real kiosk's trays."""

import numpy as np
import pytest
from PIL import Image

from plateful.detection.candidates import compute_candidates
from plateful.detection.geometry import touches_frame
from plateful.imaging.boxes import compute_iou
from plateful.inference.detector_network import open_network

TRAY_BOX = (190, 200, 880, 768)


@pytest.fixture(scope="module")
def find_boxes(pretrained_detector, tmp_path_factory):
    """Yield a function that returns the boxes that the prior takes for items."""
    network = open_network(pretrained_detector, tmp_path_factory.mktemp("engines"))

    def find_item_boxes(image):
        candidates = compute_candidates(network.compute_outputs(image), None)
        return candidates.boxes[candidates.logits > 0]

    yield find_item_boxes
    network.engine.close()


def open_tray(dataset_directory, name):
    return Image.open(dataset_directory / f"kiosk/teach/{name}.jpg").convert("RGB")


def test_prior_finds_plate_but_no_hand_or_cutlery(dataset_directory, find_boxes):
    boxes = find_boxes(open_tray(dataset_directory, "03"))
    plate = np.array([[0.29, 0.39, 0.68, 0.92]])
    assert compute_iou(plate, boxes).max() > 0.5
    assert (boxes[:, 2] < 0.72).all()


def test_prior_ignores_food_on_neighbouring_tray(dataset_directory, find_boxes):
    image = open_tray(dataset_directory, "03").crop((190, 200, 1290, 768))
    image.paste(open_tray(dataset_directory, "09").crop(TRAY_BOX), (700, 0))
    centers = find_boxes(image)[:, ::2].mean(axis=1)
    assert len(centers) > 0
    assert (centers < 0.6).all()


def test_box_of_cut_off_plate_touches_frame(dataset_directory, find_boxes):
    image = open_tray(dataset_directory, "03").crop((0, 0, 520, 768))
    assert touches_frame(find_boxes(image)).any()
