"""A scored box for each cell of the detector network, from the prior and the detection head."""

from dataclasses import dataclass

import numpy as np

from plateful.detection import prior
from plateful.detection.features import compute_box_scales, compute_cell_features, pool_cells
from plateful.domain.arrays import BoolArray, FloatArray, IntArray, compute_sigmoid
from plateful.imaging.boxes import compute_iou
from plateful.inference.detector_network import DetectorOutputs

OBJECTNESS_CHANNEL, BOX_CHANNELS, REGION_CHANNELS = 0, slice(1, 5), slice(5, None)
"""The columns of a head's weights. The region channels are the background and then the classes.

The rows are the cell features, the prior features and a constant.
"""

# Chosen by cross-validation on the `teach` images of the benchmarks' tray data sets.
_MAX_DUPLICATE_IOU = 0.4
_MIN_VOTING_IOU = 0.5


@dataclass(frozen=True, eq=False)
class Candidates:
    """The candidate items of one image, one for each cell. Most are duplicates or background."""

    boxes: FloatArray
    """In fractions of the image."""
    logits: FloatArray
    """The log-odds that the box is an item."""
    prior_logits: FloatArray
    """The same, without the detection head."""
    cell_scores: FloatArray
    """The head's region channels; no columns without a head."""

    @property
    def scores(self) -> FloatArray:
        """The probability that each box is an item."""
        return compute_sigmoid(self.logits)

    def compute_region_scores(self, boxes: FloatArray) -> FloatArray:
        """Return the region channels of each box: near 1 for a match, and otherwise near 0."""
        return pool_cells(self.cell_scores, boxes)


def compute_candidates(outputs: DetectorOutputs, head_weights: FloatArray | None) -> Candidates:
    """Return the candidates of an image; from the prior alone if `head_weights` is None."""
    prior_features, boxes = prior.compute_prior_features(outputs), outputs.boxes.clip(0, 1)
    logits = prior_logits = prior_features @ prior.PRIOR_WEIGHTS
    cell_scores = np.zeros((len(boxes), 0), np.float32)
    if head_weights is not None:
        features = np.hstack([compute_cell_features(outputs), prior_features])
        channels = features @ head_weights[:-1] + head_weights[-1]
        logits = prior_logits + channels[:, OBJECTNESS_CHANNEL]
        offsets = channels[:, BOX_CHANNELS].clip(-0.45, 0.45)  # So that no box is inverted.
        boxes = (boxes + offsets * compute_box_scales(boxes)).clip(0, 1)
        cell_scores = channels[:, REGION_CHANNELS]
    return Candidates(_vote_boxes(boxes, logits), logits, prior_logits, cell_scores)


def suppress_duplicates(
    boxes: FloatArray, scores: FloatArray, max_iou: float = _MAX_DUPLICATE_IOU
) -> IntArray:
    """Return the indices that greedy non-maximum suppression keeps, the highest score first."""
    order = np.argsort(-scores, kind="stable")
    return suppress_in_order(order, compute_iou(boxes, boxes) > max_iou)


def suppress_in_order(order: IntArray, is_duplicate: BoolArray) -> IntArray:
    """Return `order` without each index j for which a kept earlier i has `is_duplicate[i, j]`."""
    kept, is_suppressed = [], np.zeros(len(is_duplicate), bool)
    for index in order:
        if not is_suppressed[index]:
            kept.append(index)
            is_suppressed |= is_duplicate[index]
    return np.array(kept, int)


def _vote_boxes(boxes: FloatArray, logits: FloatArray) -> FloatArray:
    """Return each box averaged with its duplicates (Gidaris and Komodakis, ICCV 2015)."""
    ious = compute_iou(boxes, boxes)
    np.fill_diagonal(ious, 1)
    weights = (ious > _MIN_VOTING_IOU) * ious**2 * compute_sigmoid(logits).astype(np.float32)
    voted_boxes: FloatArray = weights @ boxes / weights.sum(axis=1, keepdims=True)
    return voted_boxes.clip(0, 1)
