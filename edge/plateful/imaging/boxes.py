"""Geometry and cropping of boxes, which are (left, top, right, bottom) in pixels."""

from math import ceil, floor

import numpy as np
from PIL import Image

from plateful.domain.arrays import FloatArray
from plateful.domain.detections import Box

_BOX_TO_CROP_RATIO = 0.76
"""A box's side relative to its crop's. A heuristic: a centre crop of 0.875 leaves some context."""
REDUCING_GAP = 1.5
"""Pillow's `reducing_gap`: a fast integer reduction first, down to this multiple of the output."""


def compute_areas(boxes: FloatArray) -> FloatArray:
    """Return the area of each box; 0 for an inverted one."""
    areas: FloatArray = np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(axis=-1)
    return areas


def compute_intersection_areas(boxes_a: FloatArray, boxes_b: FloatArray) -> FloatArray:
    """Return the pairwise intersection areas, with a row for each of `boxes_a`."""
    # One coordinate at a time, as NumPy is slow along a short last axis.
    a, b = boxes_a.T[:, :, None], np.ascontiguousarray(boxes_b.T)[:, None]
    widths, heights = (
        np.maximum(np.minimum(a[axis + 2], b[axis + 2]) - np.maximum(a[axis], b[axis]), 0)
        for axis in (0, 1)
    )
    areas: FloatArray = widths * heights
    return areas


def compute_iou(boxes_a: FloatArray, boxes_b: FloatArray) -> FloatArray:
    """Return the pairwise intersection over union, with a row for each of `boxes_a`."""
    intersections = compute_intersection_areas(boxes_a, boxes_b)
    unions = compute_areas(boxes_a)[:, None] + compute_areas(boxes_b) - intersections
    iou: FloatArray = intersections / np.maximum(unions, 1e-9)
    return iou


def crop_box(image: Image.Image, box: Box, max_side: int) -> Image.Image:
    """Return a square crop of at most `max_side` pixels, whose centre crop contains all of `box`.

    The box's shorter side is extended to the geometric mean of both sides, and then stretched to a
    square. Where the crop leaves the image, the edge pixels are replicated.
    """
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    width, height = box[2] - box[0], box[3] - box[1]
    half_width, half_height = (
        (length * max(width, height)) ** 0.5 / _BOX_TO_CROP_RATIO / 2 for length in (width, height)
    )
    left, right = floor(x - half_width), ceil(x + half_width)
    top, bottom = floor(y - half_height), ceil(y + half_height)
    clipped_box = max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)
    side = min(max_side, max(right - left, bottom - top))
    scale = side / np.array([right - left, bottom - top] * 2)
    padding = np.abs(np.subtract(clipped_box, (left, top, right, bottom))) * scale
    pad_left, pad_top, pad_right, pad_bottom = padding.astype(int)
    size = (max(side - pad_left - pad_right, 1), max(side - pad_top - pad_bottom, 1))
    crop = image.resize(size, Image.Resampling.BICUBIC, clipped_box, reducing_gap=REDUCING_GAP)
    if size == (side, side):
        return crop
    pad_widths = (pad_top, pad_bottom), (pad_left, pad_right), (0, 0)
    return Image.fromarray(np.pad(np.asarray(crop), pad_widths, "edge"))
