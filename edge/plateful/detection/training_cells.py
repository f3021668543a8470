"""`TrainingCells`: what the detection head learns from one stored image, in a cacheable form."""

from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from plateful.detection import prior
from plateful.detection.candidates import suppress_duplicates
from plateful.detection.features import compute_box_scales, compute_cell_features, pool_cells
from plateful.detection.geometry import compute_coverage
from plateful.domain.arrays import FloatArray
from plateful.imaging.boxes import compute_iou
from plateful.inference.detector_network import DetectorOutputs

# Chosen by cross-validation on the `teach` images of the benchmarks' tray data sets.
_MIN_MATCH_IOU, _MAX_NEGATIVE_IOU = 0.4, 0.45
_MIN_POSITIVE_IOU, _MAX_POSITIVE_IOU_GAP = 0.55, 0.15
_MAX_CELLS_PER_BOX = 6
_HARD_NEGATIVE_COUNT, _NEGATIVE_STRIDE = 110, 13
"""The negatives are the cells that the prior scores highest, and a regular sample of the rest."""
_UNBOXED_WEIGHT, _MAX_UNBOXED_COVERAGE = 0.3, 0.2
"""The weight of a negative that looks like an item and is apart from every box."""
_MIN_DISTRACTOR_LOGIT, _MAX_DISTRACTOR_COUNT = -2.5, 16


@dataclass(frozen=True, eq=False)
class TrainingCells:
    """A sample of an image's cells with their targets, and the features of its regions."""

    quantized_features: FloatArray
    feature_ranges: FloatArray
    """The offset and the step of each column of `quantized_features`."""
    prior_features: FloatArray
    labels: FloatArray
    """1 for a cell whose box is an item's, else 0."""
    label_weights: FloatArray
    box_offsets: FloatArray
    """From the cell's box to the annotated one, in units of `compute_box_scales`."""
    offset_weights: FloatArray
    region_features: FloatArray
    """For each annotated box; in an image with none, for each box that resembles an item."""

    @property
    def features(self) -> FloatArray:
        """The cell features."""
        offsets, steps = self.feature_ranges
        features: FloatArray = offsets + steps * self.quantized_features
        return features

    def to_bytes(self) -> bytes:
        """Return the cells as safetensors. A change needs a new `HEAD_CACHE_VERSION`."""
        return safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in vars(self).items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "TrainingCells":
        """Return the cells that `to_bytes` serialised."""
        return cls(**safetensors.numpy.load(data))


def sample_training_cells(outputs: DetectorOutputs, item_boxes: FloatArray) -> TrainingCells:
    """Return the training cells of an image whose items have `item_boxes`, in fractions."""
    boxes, features = outputs.boxes.clip(0, 1), compute_cell_features(outputs)
    prior_features = prior.compute_prior_features(outputs)
    prior_logits = prior_features @ prior.PRIOR_WEIGHTS
    ious = compute_iou(item_boxes, boxes)
    labels, label_weights, offset_weights = np.zeros((3, len(boxes)), np.float32)
    box_offsets = np.zeros_like(boxes)

    negatives = np.flatnonzero(ious.max(axis=0, initial=0) < _MAX_NEGATIVE_IOU)
    negatives = negatives[np.argsort(-prior_logits[negatives], kind="stable")]
    label_weights[negatives[:_HARD_NEGATIVE_COUNT]] = 1
    label_weights[negatives[_HARD_NEGATIVE_COUNT::_NEGATIVE_STRIDE]] = 1
    if len(item_boxes):
        # Annotators leave items unboxed. A part or a group of boxed items is a reliable negative.
        is_apart = compute_coverage(boxes, item_boxes).max(axis=1) < _MAX_UNBOXED_COVERAGE
        is_apart &= compute_coverage(item_boxes, boxes).max(axis=0) < _MAX_UNBOXED_COVERAGE
        label_weights[is_apart & (prior_logits > 0)] *= _UNBOXED_WEIGHT
        region_boxes = item_boxes
    else:
        kept = suppress_duplicates(boxes, prior_logits)[:_MAX_DISTRACTOR_COUNT]
        region_boxes = boxes[kept[prior_logits[kept] > _MIN_DISTRACTOR_LOGIT]]

    for item_box, item_ious in zip(item_boxes, ious, strict=True):
        cells = np.argsort(-item_ious, kind="stable")[:_MAX_CELLS_PER_BOX]
        cells, best_iou = cells[item_ious[cells] > _MIN_MATCH_IOU], item_ious.max()
        box_offsets[cells] = (item_box - boxes[cells]) / compute_box_scales(boxes[cells])
        offset_weights[cells] = item_ious[cells]
        min_iou = max(min(_MIN_POSITIVE_IOU, best_iou), best_iou - _MAX_POSITIVE_IOU_GAP)
        positives = cells[item_ious[cells] >= min_iou]
        labels[positives], label_weights[positives] = 1, max(len(positives), 1) ** -0.5

    rows = (label_weights > 0) | (offset_weights > 0)
    offsets, steps = features.min(axis=0), np.maximum(np.ptp(features, axis=0), 1e-6) / 255
    return TrainingCells(
        np.rint((features[rows] - offsets) / steps).astype(np.uint8),
        np.stack([offsets, steps]),
        prior_features[rows],
        labels[rows],
        label_weights[rows],
        box_offsets[rows],
        offset_weights[rows],
        pool_cells(features, region_boxes).astype(np.float16),
    )
