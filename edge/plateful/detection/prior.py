"""What text queries say about an image, with no annotated tray.

The constants were chosen on the `teach` images of the benchmarks' tray data sets.
"""

import numpy as np

from plateful.detection import queries
from plateful.detection.geometry import compute_coverage, touches_frame
from plateful.domain.arrays import BoolArray, FloatArray
from plateful.imaging.boxes import compute_areas
from plateful.inference.detector_network import DetectorOutputs

PRIOR_WEIGHTS = np.array([2, -2, -6], np.float32)
"""The log-odds of an item for each unit of the columns of `compute_prior_features`."""

_THRESHOLD_RANGE, _THRESHOLD_BELOW_BEST = (-3.7, -2.1), 1.2
"""The item logit at even odds follows the image's best, as all logits fall in a crowded scene."""
_NON_ITEM_MARGIN = 0.3
_MIN_SURFACE_LOGIT, _MIN_SURFACE_AREA = -3.0, 0.1
_MIN_MAIN_TRAY_AREA = 0.2
_MAX_SHARED_COVERAGE, _MIN_NEIGHBOUR_COVERAGE = 0.15, 0.7


def compute_prior_features(outputs: DetectorOutputs) -> FloatArray:
    """Return each cell's item logit, the penalty for a non-item, and 1 if it is on another tray."""
    item_logits = compute_max_logits(outputs, queries.ITEM_QUERIES)
    non_item_logits = compute_max_logits(outputs, queries.NON_ITEM_QUERIES)
    non_item_penalties = np.maximum(non_item_logits - item_logits + _NON_ITEM_MARGIN, 0)
    best_logit = (item_logits - non_item_penalties).max()
    threshold = np.clip(best_logit - _THRESHOLD_BELOW_BEST, *_THRESHOLD_RANGE)
    columns = item_logits - threshold, non_item_penalties, _find_neighbour_cells(outputs)
    return np.column_stack(columns).astype(np.float32)


def compute_max_logits(outputs: DetectorOutputs, texts: tuple[str, ...]) -> FloatArray:
    """Return each cell's highest logit for the queries `texts`."""
    logits: FloatArray = outputs.compute_logits(queries.load_query_embeddings(texts)).max(axis=1)
    return logits


def find_surfaces(
    outputs: DetectorOutputs, texts: tuple[str, ...] = queries.SURFACE_QUERIES
) -> FloatArray:
    """Return the large boxes that match one of `texts`, the best match first."""
    logits, boxes = compute_max_logits(outputs, texts), outputs.boxes.clip(0, 1)
    is_surface = (logits > _MIN_SURFACE_LOGIT) & (compute_areas(boxes) > _MIN_SURFACE_AREA)
    is_surface &= logits > compute_max_logits(outputs, queries.ITEM_QUERIES)
    surfaces: FloatArray = boxes[is_surface][np.argsort(-logits[is_surface])]
    return surfaces


def _find_neighbour_cells(outputs: DetectorOutputs) -> BoolArray:
    """Return which boxes lie on a tray that the frame cuts off, beside a tray at the centre."""
    trays, boxes = find_surfaces(outputs, queries.TRAY_QUERIES), outputs.boxes.clip(0, 1)
    is_central = (trays[:, :2] < 0.45).all(axis=1) & (trays[:, 2:] > 0.55).all(axis=1)
    main_tray = trays[is_central & (compute_areas(trays) > _MIN_MAIN_TRAY_AREA)][:1]
    is_separate = (compute_coverage(trays, main_tray) < _MAX_SHARED_COVERAGE).any(axis=1)
    neighbours = trays[is_separate & touches_frame(trays)]
    is_on_neighbour = (compute_coverage(boxes, neighbours) > _MIN_NEIGHBOUR_COVERAGE).any(axis=1)
    is_outside = (compute_coverage(boxes, main_tray) < _MAX_SHARED_COVERAGE).any(axis=1)
    return np.asarray(is_on_neighbour & is_outside)
