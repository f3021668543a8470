"""Region proposals from a sliding-window detector: a linear model on histograms of each window.

It stands in for the deformable part model of Matsuda, Hoashi and Yanai (2012), and has no parts.
All sizes and thresholds are heuristics.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression

from plateful.domain.arrays import FloatArray
from plateful.errors import BadRequest
from plateful.imaging.boxes import compute_iou
from plateful_trainer.comparison.region_proposals import create_lab_thumbnail

_GRID_SIDE = 32
"""A window's edges lie on a grid of this many cells along each side of the image."""
_CELL_PIXELS = 4
_MAX_WINDOW_SHAPES = 8
_LAB_BIN_EDGES = (64, 128, 192), (120, 128, 136, 148), (120, 130, 142, 158)
_ORIENTATION_COUNT = 8
_CONTEXT_CELLS = 2
_MIN_POSITIVE_IOU, _MAX_NEGATIVE_IOU, _MAX_OUTPUT_IOU = 0.6, 0.4, 0.3
_NEGATIVES_PER_IMAGE, _MAX_PROPOSALS = 300, 12


class SlidingWindowDetector:
    """A window classifier, fitted to images with their boxes as fractions of the image."""

    def __init__(self, images: Sequence[Image.Image], boxes: Sequence[FloatArray]) -> None:
        self._windows = _enumerate_windows(np.vstack(boxes))
        rng, features, labels = np.random.default_rng(0), [], []
        for image, image_boxes in zip(images, boxes, strict=True):
            ious = compute_iou(self._windows / _GRID_SIDE, image_boxes).max(axis=1, initial=0)
            negatives = rng.permutation(np.flatnonzero(ious < _MAX_NEGATIVE_IOU))
            rows = np.r_[np.flatnonzero(ious > _MIN_POSITIVE_IOU), negatives[:_NEGATIVES_PER_IMAGE]]
            features.append(_describe_windows(image, self._windows[rows]))
            labels.append(ious[rows] > _MIN_POSITIVE_IOU)
        if len(set(np.concatenate(labels))) < 2:
            raise BadRequest("the boxes are too small or too large for sliding windows")
        self._model = LogisticRegression(alpha=0.1, class_weight="balanced", max_iter=1000)
        self._model.fit(np.vstack(features), np.concatenate(labels))

    def propose_boxes(self, image: Image.Image) -> FloatArray:
        """Return the normalised boxes of the best windows, after non-maximum suppression."""
        scores = self._model.decision_function(_describe_windows(image, self._windows))
        rectangles = np.hstack([self._windows[:, :2], self._windows[:, 2:] - self._windows[:, :2]])
        rows = cv2.dnn.NMSBoxes(rectangles.tolist(), scores.tolist(), 0, _MAX_OUTPUT_IOU)
        boxes: FloatArray = self._windows[np.array(rows, int)[:_MAX_PROPOSALS]] / _GRID_SIDE
        return boxes


def _enumerate_windows(boxes: FloatArray) -> FloatArray:
    """Return every position, in cells, of a few window shapes that are typical of `boxes`."""
    sizes = (boxes[:, 2:] - boxes[:, :2]) * _GRID_SIDE
    shape_count = min(_MAX_WINDOW_SHAPES, len(np.unique(sizes, axis=0)))
    centers = KMeans(shape_count, random_state=0).fit(sizes).cluster_centers_
    windows = [
        (left, top, left + width, top + height)
        for width, height in np.unique(centers.round().clip(1, _GRID_SIDE).astype(int), axis=0)
        for left, top in np.ndindex(_GRID_SIDE + 1 - width, _GRID_SIDE + 1 - height)
    ]
    return np.array(windows, np.float32)


def _describe_windows(image: Image.Image, windows: FloatArray) -> FloatArray:
    """Return the square-rooted histograms of each window's centre, its border and its context."""
    integral = np.pad(_compute_cell_histograms(image).cumsum(0).cumsum(1), ((1, 0), (1, 0), (0, 0)))

    def sum_histograms(margin: FloatArray) -> FloatArray:
        boxes = (windows + np.hstack([-margin, margin])).round().clip(0, _GRID_SIDE).astype(int)
        x0, y0, x1, y1 = boxes.T
        return np.asarray(integral[y1, x1] - integral[y0, x1] - integral[y1, x0] + integral[y0, x0])

    sizes = windows[:, 2:] - windows[:, :2]
    center, whole, extended = map(
        sum_histograms, (-sizes / 4, 0 * sizes, 0 * sizes + _CONTEXT_CELLS)
    )
    parts = (part.clip(0) for part in (center, whole - center, extended - whole))
    return np.hstack([np.sqrt(p / np.maximum(p.sum(axis=1, keepdims=True), 1)) for p in parts])


def _compute_cell_histograms(image: Image.Image) -> FloatArray:
    """Return each cell's histogram of CIELAB colours and of gradient orientations."""
    lab = cv2.resize(create_lab_thumbnail(image), (_GRID_SIDE * _CELL_PIXELS,) * 2)
    bins = [np.digitize(lab[..., channel], edges) for channel, edges in enumerate(_LAB_BIN_EDGES)]
    bin_counts = [len(edges) + 1 for edges in _LAB_BIN_EDGES]
    colours = np.eye(np.prod(bin_counts))[np.ravel_multi_index(bins, bin_counts)]
    dy, dx = np.gradient(lab[..., 0].astype(np.float32))
    orientations = np.floor(np.arctan2(dy, dx) / np.pi * _ORIENTATION_COUNT).astype(int)
    gradients = np.eye(_ORIENTATION_COUNT)[orientations % _ORIENTATION_COUNT]
    pixels = np.dstack([colours, gradients * np.tanh(np.hypot(dx, dy) / 16)[..., None]])
    return np.asarray(pixels.reshape(*(_GRID_SIDE, _CELL_PIXELS) * 2, -1).sum(axis=(1, 3)))
