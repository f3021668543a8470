"""The comparison of each shelf's two images: which items differ, and what is in doubt.

The constants are heuristics, chosen on synthetic pairs from coolers/teach.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import permutations, starmap
from typing import Protocol

import numpy as np
from PIL import Image

from plateful import limits
from plateful.detection.changed_items import (
    CONFIDENT_SCORE,
    ChangeAnalysis,
    ChangedItem,
    has_changes,
)
from plateful.domain.arrays import FloatArray
from plateful.imaging.boxes import compute_areas, compute_intersection_areas
from plateful.imaging.change_map import ChangeMap, compute_change_map
from plateful.learning.calibration import apply_caution
from plateful.recognition.bill import BillItem, ReviewReason
from plateful.recognition.scene_image import find_quality_reasons
from plateful.recognition.shelf_diff import CountedItem, ShelfDiff
from plateful.recognition.shelf_matching import (
    MIN_CORRELATION,
    ShelfItem,
    compute_net_change,
    find_moved_items,
)

_MIN_CONFIDENCE = 0.75
"""Of a result that needs no review, at normal caution."""
_MIN_VISIBLE_FRACTION = 0.7
_MAX_CHANGED_FRACTION = 0.6
"""Of the first image: the part that the second must show, and the part that may differ."""
_SCORE_SHARPNESS = 2.5
"""The factor on a score's log-odds: few changed boxes are on the wrong side of the threshold."""
_SOLE_EXPLANATION_SCORE = 0.025
"""The score with even odds, for a box without which a change would have no explanation."""
_MIN_DETAIL_RATIO, _DETAIL_EXPONENT = 0.85, 7
"""A box with less detail than the other image has there is probably the gap that an item left."""
_CROP_LOG_EVIDENCE = -2.0, 0.5
"""Added to a box's log-odds if its crop is certainly of no known class, or certainly of one."""
_MIN_DUPLICATE_OVERLAP, _MIN_CONTAINMENT = 0.35, 0.8
_MIN_AMBIGUOUS_OVERLAP, _AMBIGUOUS_ODDS = 0.5, 0.6
"""For a box that may be a duplicate, or whose item may be undetected in the other image."""
_MAX_HIDDEN_AREA = 0.7
"""A box inside one of the other image, with at most this part of its area, may have been hidden."""
_MAX_ASPECT_CHANGE = 1.15
_NEXT_IN_ROW_SCALE = 1.2
"""The size of a row's first item in the image, relative to that of the one behind it."""
_MAX_REFLECTION_CONTRAST = 0.5


@dataclass(frozen=True)
class ClassifiedBox:
    """An item, and the probability that its crop shows any known class."""

    item: BillItem
    known_probability: float


class ShelfImage(Protocol):
    """One decoded image. Detection runs on the first use of `boxes` or `scores`."""

    @property
    def image(self) -> Image.Image:
        """The upright RGB image."""

    @property
    def boxes(self) -> FloatArray:
        """The detector's boxes before non-maximum suppression, in fractions of the image's size."""

    @property
    def scores(self) -> FloatArray:
        """For each box, the probability that it is an item."""

    def classify_boxes(self, indices: Sequence[int]) -> list[ClassifiedBox]:
        """Return the item in each of these `boxes`."""


@dataclass(frozen=True)
class ShelfComparison:
    """One shelf's classified boxes that did not merely move, and its reasons for a review."""

    items: list[ShelfItem] = field(default_factory=list)
    reasons: frozenset[ReviewReason] = frozenset()


def compare_shelves(
    shelves: Iterable[tuple[ShelfImage, ShelfImage]], caution: float = 0
) -> ShelfDiff:
    """Return the net change over the (before, after) images of `shelves`.

    `caution` is added to the log-odds of the confidence that needs no review.
    """
    comparisons = [_compare_shelf(index, *images) for index, images in enumerate(shelves)]
    change = compute_net_change([item for shelf in comparisons for item in shelf.items])
    shelf_reasons = [shelf.reasons for shelf in comparisons]
    reasons = set[ReviewReason]().union(*shelf_reasons)
    confidence = change.count_confidence * change.label_confidence
    if confidence < apply_caution(_MIN_CONFIDENCE, caution):
        is_count = change.count_confidence < change.label_confidence
        reasons.add(ReviewReason.UNCERTAIN_COUNT if is_count else ReviewReason.UNCERTAIN_ITEM)
    removed, added = (
        [CountedItem(i.shelf_index, i.item) for i in change.items if i.detection.is_after == side]
        for side in (False, True)
    )
    if any(shelf_reasons) or any(i.item.result.unknown_reason for i in change.items):
        confidence = 0
    return ShelfDiff(removed, added, confidence, frozenset(reasons), shelf_reasons)


def _compare_shelf(shelf_index: int, before: ShelfImage, after: ShelfImage) -> ShelfComparison:
    """Return what differs. The networks run only if, and the encoders only where, pixels differ."""
    reasons = find_quality_reasons(before.image) | find_quality_reasons(after.image)
    if reasons - {ReviewReason.BLURRED_IMAGE}:
        return ShelfComparison([], frozenset(reasons))
    change_map = compute_change_map(before.image, after.image)
    if _is_other_scene(change_map):
        reasons.add(ReviewReason.SHELF_MISMATCH)
    if not has_changes(change_map):
        return ShelfComparison([], frozenset(reasons))

    analysis = ChangeAnalysis(change_map, [(i.boxes, i.scores) for i in (before, after)])
    moved = find_moved_items(analysis.items)
    odds = _estimate_odds(analysis, moved)
    items = []
    for is_after, image in (False, before), (True, after):
        detections = [item for item in odds if item.is_after == is_after]
        if len(detections) > limits.MAX_DETECTIONS:
            reasons.add(ReviewReason.UNCERTAIN_COUNT)
            del detections[limits.MAX_DETECTIONS :]
        boxes = image.classify_boxes([detection.index for detection in detections])
        for detection, box in zip(detections, boxes, strict=True):
            evidence = np.exp(np.interp(box.known_probability, (0, 1), _CROP_LOG_EVIDENCE))
            items.append(ShelfItem(shelf_index, detection, box.item, odds[detection] * evidence))

    accepted = [item.detection for item in items if item.odds > 1]
    if analysis.find_unexplained_regions(moved + accepted):
        reasons.add(ReviewReason.UNEXPLAINED_CHANGE)
    if analysis.has_item_outside_view():
        reasons.add(ReviewReason.ITEM_CUT_OFF)
    net_items = compute_net_change(items).items
    counted = [item.detection for item in net_items]
    if any(_may_hide(a, b, b in counted) for a, b in permutations(moved + accepted, 2)) or any(
        starmap(_may_reflect, permutations(net_items, 2))
    ):
        reasons.add(ReviewReason.UNCERTAIN_COUNT)
    changes = Counter(item.is_after for item in counted)
    if min(changes[False], changes[True]) > max(analysis.untouched_count + len(moved) / 2, 1):
        reasons.add(ReviewReason.SHELF_MISMATCH)
    return ShelfComparison(items, frozenset(reasons))


def _is_other_scene(change_map: ChangeMap) -> bool:
    return bool(
        change_map.is_visible.mean() < _MIN_VISIBLE_FRACTION
        or change_map.dissimilarity.mean() > _MAX_CHANGED_FRACTION
    )


def _compute_containment(item: ChangedItem, other: ChangedItem) -> float:
    """Return the fraction of the box of `item` that is inside that of `other`."""
    intersection = compute_intersection_areas(item.box[None], other.box[None])
    return float(intersection.item() / compute_areas(item.box))


def _estimate_odds(analysis: ChangeAnalysis, moved: list[ChangedItem]) -> dict[ChangedItem, float]:
    """Return, for each box that is worth classifying, the odds that it is an item."""
    odds: dict[ChangedItem, float] = {}
    accepted = list(moved)
    for item in sorted(analysis.items, key=lambda item: -item.score):
        if item in moved:
            continue
        overlap = max(
            (
                max(_compute_containment(item, other), _compute_containment(other, item))
                for other in [*moved, *odds]
                if other.is_after == item.is_after
            ),
            default=0,
        )
        item_odds = (item.score / (1.001 - item.score)) ** _SCORE_SHARPNESS
        if overlap <= _MIN_CONTAINMENT and analysis.is_sole_explanation(item, accepted):
            item_odds = max(item_odds, (item.score / _SOLE_EXPLANATION_SCORE) ** 2)
        elif overlap > _MIN_DUPLICATE_OVERLAP and item.score < CONFIDENT_SCORE:
            continue
        elif overlap > _MIN_AMBIGUOUS_OVERLAP:
            item_odds = _AMBIGUOUS_ODDS
        if analysis.compute_undetected_correlation(item) >= MIN_CORRELATION:
            item_odds = min(item_odds, _AMBIGUOUS_ODDS)
        detail = min(analysis.compute_detail_ratio(item) / _MIN_DETAIL_RATIO, 1)
        odds[item] = item_odds * detail**_DETAIL_EXPONENT
        if odds[item] > 1:
            accepted.append(item)
    return odds


def _may_hide(front: ChangedItem, back: ChangedItem, is_back_counted: bool) -> bool:
    """Return whether `back` may be in both images, and hidden by `front` in one of them."""
    if front.is_after == back.is_after or _compute_containment(back, front) < _MIN_CONTAINMENT:
        return False
    correlation = front.patch.compute_correlation(back.patch)
    scaled_correlation = front.patch.compute_correlation(back.patch, _NEXT_IN_ROW_SCALE)
    if scaled_correlation > max(correlation, MIN_CORRELATION):
        return True
    ratios = (back.box[2:] - back.box[:2]) / (front.box[2:] - front.box[:2])
    if correlation >= MIN_CORRELATION or ratios.prod() > _MAX_HIDDEN_AREA:
        return False
    # Rotation also changes the area of a box, but not without its aspect ratio.
    is_smaller_copy = scaled_correlation > 0 and ratios.max() / ratios.min() < _MAX_ASPECT_CHANGE
    return bool(is_back_counted or is_smaller_copy)


def _may_reflect(item: ShelfItem, other: ShelfItem) -> bool:
    """Return whether `other` looks like a faint copy of `item` in the same image."""
    a, b = item.detection, other.detection
    return (
        a.is_after == b.is_after
        and list(item.probabilities)[:1] == list(other.probabilities)[:1]
        and b.patch.contrast < _MAX_REFLECTION_CONTRAST * a.patch.contrast
    )
