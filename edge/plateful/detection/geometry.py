"""Relations between boxes, and between a box and the frame. Boxes are in fractions of the image."""

import numpy as np

from plateful.domain.arrays import BoolArray, FloatArray
from plateful.imaging.boxes import compute_areas, compute_intersection_areas

_EDGE_DISTANCE = 0.005
"""A heuristic: the network's box for an object that the frame cuts ends this near to the edge."""


def compute_coverage(boxes_a: FloatArray, boxes_b: FloatArray) -> FloatArray:
    """Return the fraction of each of `boxes_a` (rows) that lies inside each of `boxes_b`."""
    areas = np.maximum(compute_areas(boxes_a), 1e-9)
    return compute_intersection_areas(boxes_a, boxes_b) / areas[:, None]


def touches_frame(boxes: FloatArray) -> BoolArray:
    """Return whether each box reaches an edge of the image."""
    distances: FloatArray = np.minimum(boxes[..., :2], 1 - boxes[..., 2:]).min(axis=-1)
    return distances < _EDGE_DISTANCE
