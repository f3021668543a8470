"""The probability that a bill is correct, and the reasons to review it.

The probability is a product of independent events: each item is one, each has the correct label,
and no rejected candidate is one. The constants were chosen by cross-validation on the `teach`
images of the benchmarks' data sets.
"""

import math
from collections.abc import Sequence

import numpy as np

from plateful.detection.geometry import touches_frame
from plateful.detection.occlusion import is_scene_occluded
from plateful.detection.prior import find_surfaces
from plateful.domain.arrays import compute_sigmoid
from plateful.imaging.boxes import compute_areas
from plateful.learning.calibration import apply_caution
from plateful.recognition.bill import ReviewReason
from plateful.recognition.classification import ClassificationResult
from plateful.recognition.item_selection import Selection
from plateful.recognition.regions import Region, RegionClassifier
from plateful.recognition.scene_image import find_quality_reasons
from plateful.recognition.snapshot import Snapshot

_MIN_CONFIDENCE = 0.75
"""Of a bill with no review reason, at zero caution."""
_MAX_CONFIDENCE = 0.99
"""An item can be hidden, or missed with no candidate."""
_DEFECT_FACTOR = 0.3
"""Multiplies the confidence for an image with a defect. A heuristic."""
_OVERRULED_FACTOR = 0.4
"""Multiplies a label's confidence if the image alone shows another class. A heuristic."""
_COUNT_LOGIT_SCALE = 1.75
"""The inverse temperature of the candidates' log-odds, which the regularized head understates."""
_MAX_CUT_OFF_AREA = 0.35
"""A larger item at the frame's edge is a close-up, of which enough is visible."""


def assess_bill(
    classifier: RegionClassifier,
    selection: Selection,
    results: Sequence[ClassificationResult],
    caution: float,
) -> tuple[float, frozenset[ReviewReason]]:
    """Return the `confidence` and the `detection_reasons` of the bill with an item per result."""
    logits = np.array([item.logit for item in selection.items] + selection.rejected_logits)
    count_probability = float(compute_sigmoid(_COUNT_LOGIT_SCALE * np.abs(logits)).prod())
    label_probability = math.prod(
        _compute_label_probability(classifier.snapshot, region, result)
        for region, result in zip(selection.items, results, strict=True)
        if not result.unknown_reason
    )
    confidence = _MAX_CONFIDENCE * count_probability * label_probability
    threshold = apply_caution(_MIN_CONFIDENCE, caution)
    reasons = set()
    if confidence < threshold:
        # A factor is a reason if two such would fail the threshold, as the lower one always does.
        max_factor = math.sqrt(threshold / _MAX_CONFIDENCE)
        factors = {
            ReviewReason.UNCERTAIN_COUNT: count_probability,
            ReviewReason.UNCERTAIN_ITEM: label_probability,
        }
        reasons = {reason for reason, factor in factors.items() if factor <= max_factor}
    if defects := _find_defects(classifier, selection):
        confidence *= _DEFECT_FACTOR
    has_unknown_item = any(result.unknown_reason for result in results)
    return 0.0 if has_unknown_item else confidence, frozenset(reasons | defects)


def _compute_label_probability(
    snapshot: Snapshot, region: Region, result: ClassificationResult
) -> float:
    """Return the label's confidence, which is reduced if a menu overruled a confident class."""
    record, confidence = result.candidates[0]
    if result.barcode or region.class_index is None:
        return confidence
    indices = [region.class_index, snapshot.class_indices[record.id]]
    groups = indices if snapshot.class_groups is None else snapshot.class_groups[indices]
    return confidence if groups[0] == groups[1] else confidence * _OVERRULED_FACTOR


def _find_defects(classifier: RegionClassifier, selection: Selection) -> set[ReviewReason]:
    """Return the reasons that hold at every caution."""
    boxes = np.reshape([item.box for item in selection.items], (-1, 4))
    is_cut_off = touches_frame(boxes) & (compute_areas(boxes) < _MAX_CUT_OFF_AREA)
    conditions = {
        ReviewReason.OCCLUDED_IMAGE: is_scene_occluded(classifier.image, classifier.outputs, boxes),
        ReviewReason.ITEM_CUT_OFF: is_cut_off.any(),
        ReviewReason.UNCERTAIN_COUNT: classifier.snapshot.is_head_missing,
        ReviewReason.BACKGROUND_CONFLICT: selection.has_background_conflict,
        ReviewReason.EMPTY_TRAY_UNCONFIRMED: not (selection.items or _is_tray_visible(classifier)),
    }
    reasons = {reason for reason, is_met in conditions.items() if is_met}
    return reasons | find_quality_reasons(classifier.image)


def _is_tray_visible(classifier: RegionClassifier) -> bool:
    return len(find_surfaces(classifier.outputs)) > 0 or classifier.full_image.is_background
