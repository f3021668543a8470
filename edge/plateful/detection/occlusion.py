"""Detects an object that hides part of the scene from the camera. The constants are heuristics."""

import numpy as np
from PIL import Image, ImageFilter

from plateful.detection import prior, queries
from plateful.detection.geometry import compute_coverage
from plateful.domain.arrays import FloatArray
from plateful.inference.detector_network import DetectorOutputs

_CENTRAL_BOX = np.array([[0.2, 0.2, 0.8, 0.8]])
_MIN_HAND_LOGIT, _MAX_HAND_COVERAGE = -2.5, 0.5
_GRID_SIDE, _CELL_PIXELS = 20, 6
_MAX_DARK_LEVEL, _MAX_DARK_RANGE = 20, 10
"""A cell is black if its luminance, of 255, is below the first and varies less than the second."""
_MAX_BLACK_FRACTION = 0.35


def is_scene_occluded(image: Image.Image, outputs: DetectorOutputs, item_boxes: FloatArray) -> bool:
    """Return whether a hand, or a black region that is no tray or item, covers much of the centre.

    An object close to the lens blocks the light, so it appears black and has no detail.
    """
    is_hand = prior.compute_max_logits(outputs, queries.HAND_QUERIES) > _MIN_HAND_LOGIT
    if (compute_coverage(_CENTRAL_BOX, outputs.boxes[is_hand]) > _MAX_HAND_COVERAGE).any():
        return True
    size = (_GRID_SIDE * _CELL_PIXELS,) * 2
    luminance = image.resize(size, Image.Resampling.BOX).convert("L").filter(ImageFilter.BoxBlur(1))
    levels = np.asarray(luminance).reshape(_GRID_SIDE, _CELL_PIXELS, _GRID_SIDE, _CELL_PIXELS)
    is_black = levels.max(axis=(1, 3)) < _MAX_DARK_LEVEL
    is_black &= np.ptp(levels, axis=(1, 3)) < _MAX_DARK_RANGE
    corners = np.indices(is_black.shape)[::-1].reshape(2, -1).T
    cells = np.hstack([corners, corners + 1]) / _GRID_SIDE
    visible_boxes = np.vstack([item_boxes, prior.find_surfaces(outputs)])
    is_hidden = is_black.ravel() & ~(compute_coverage(cells, visible_boxes) > 0.5).any(axis=1)
    is_central = compute_coverage(cells, _CENTRAL_BOX)[:, 0] > 0.5
    return bool(is_hidden[is_central].mean() > _MAX_BLACK_FRACTION)
