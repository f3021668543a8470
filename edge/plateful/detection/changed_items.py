"""Selection of the detections that explain a change map.

The constants are heuristics, chosen on synthetic pairs from coolers/teach.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from plateful.detection.candidates import suppress_in_order
from plateful.domain.arrays import BoolArray, FloatArray
from plateful.imaging.boxes import compute_areas, compute_intersection_areas, compute_iou
from plateful.imaging.change_map import ChangeMap
from plateful.imaging.patches import Patch

MIN_SCORE, CONFIDENT_SCORE = 0.03, 0.5
_MAX_IOU, _MAX_CONTAINMENT = 0.35, 0.7
"""Non-maximum suppression: the overlap beyond which two boxes of one image are one item."""
_SAME_POSITION_IOU = 0.45
_CORE_SCALE, _NEIGHBOUR_SCALE, _EXPLAINED_SCALE = 0.75, 1.1, 1.35
"""The multiples of a box's sides in which a change is measured, hides others', and is explained."""
_MIN_CHANGE = 0.25
"""The mean dissimilarity in a box below which its item is untouched."""
_MIN_SOLE_CHANGE = 0.38
"""The one above which the box must be an item, if nothing else explains it."""
_MIN_EXCLUSIVE_FRACTION = 0.3
"""The part of an item that must be seen unchanged, if a neighbour's change covers the rest."""
_CHANGED_PIXEL = 0.5
_MIN_REGION_PIXELS = 30
_MIN_REGION_FRACTION = 0.2
"""A changed region that is smaller, relative to the median item's box, is not an item."""
_DETAIL_SIGMAS_PIXELS, _MIN_DETAIL = (1, 2), 0.5
_MAX_REFLECTANCE = 0.7
_MAX_REFLECTION_DISTANCE, _MAX_REFLECTION_AREA = 2.5, 1.4
"""In longer sides, and in areas, of the reflected item's box."""

Window = tuple[slice, slice]


@dataclass(frozen=True, eq=False)
class ChangedItem:
    """A box whose pixels differ between the images. It may be an item that only moved."""

    is_after: bool
    """Whether it was detected in the second image."""
    index: int
    """Its index among that image's scored boxes."""
    box: FloatArray
    """In the frame of the change map."""
    score: float
    change: float
    """The mean dissimilarity in the box."""
    patch: Patch


def _get_window(box: FloatArray, scale: float) -> Window:
    centre, half_size = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2 * scale
    left, top = np.floor(centre - half_size).clip(0).astype(int)
    right, bottom = np.ceil(centre + half_size).clip(0).astype(int)
    return np.s_[top:bottom, left:right]


def _compute_mean(values: FloatArray | BoolArray) -> float:
    return float(values.mean()) if values.size else 0


def _measure_detail(image: FloatArray) -> FloatArray:
    """Return the magnitude of a difference of Gaussians, which passes neither noise nor shading."""
    fine, coarse = (cv2.GaussianBlur(image, (0, 0), sigma) for sigma in _DETAIL_SIGMAS_PIXELS)
    return np.asarray(np.abs(fine - coarse).mean(axis=2))


def _find_regions(mask: BoolArray, min_area: float) -> list[BoolArray]:
    """Return the mask of each connected region of at least `min_area`, without thin lines."""
    labels, _ = ndimage.label(ndimage.binary_opening(mask, np.ones((3, 3))))
    areas = np.bincount(labels.ravel())[1:]
    return [labels == label for label in np.flatnonzero(areas >= min_area) + 1]


def has_changes(change_map: ChangeMap) -> bool:
    """Return whether any changed region is large enough to be a part of an item."""
    return bool(_find_regions(change_map.dissimilarity > _CHANGED_PIXEL, _MIN_REGION_PIXELS))


def _are_at_same_position(item: ChangedItem, other: ChangedItem) -> bool:
    """Return whether two boxes of different images coincide."""
    return (
        item.is_after != other.is_after
        and compute_iou(item.box[None], other.box[None]).item() > _SAME_POSITION_IOU
    )


def _suppress_duplicates(boxes: FloatArray, scores: FloatArray) -> list[int]:
    """Return the indices that non-maximum suppression keeps, by descending score."""
    order = np.argsort(-scores)[: np.count_nonzero(scores >= MIN_SCORE)]
    boxes = boxes[order]
    areas = compute_areas(boxes)
    intersections = compute_intersection_areas(boxes, boxes)
    is_duplicate = (compute_iou(boxes, boxes) > _MAX_IOU) | (
        intersections > _MAX_CONTAINMENT * np.minimum.outer(areas, areas)
    ) & (scores[order] < CONFIDENT_SCORE)
    kept = suppress_in_order(np.flatnonzero(areas >= _MIN_REGION_PIXELS), is_duplicate)
    return list(order[kept].tolist())


class ChangeAnalysis:
    """The changed items of one shelf.

    `detections` has the boxes, in fractions of the image's size, and the scores of each image.
    """

    def __init__(
        self, change_map: ChangeMap, detections: list[tuple[FloatArray, FloatArray]]
    ) -> None:
        self._map = change_map
        self._differences = np.abs(change_map.before - change_map.after).mean(axis=2)
        self._details = [_measure_detail(image) for image in (change_map.before, change_map.after)]
        candidates, confident_boxes = [], []
        for is_after, (fractions, scores) in zip((False, True), detections, strict=True):
            boxes = change_map.project_boxes(fractions, is_after)
            image = change_map.after if is_after else change_map.before
            for index in _suppress_duplicates(boxes, scores):
                box, score = boxes[index], float(scores[index])
                change = self._average_visible(change_map.dissimilarity, box)
                candidates.append(
                    ChangedItem(is_after, index, box, score, change, Patch(image, box))
                )
                if score >= CONFIDENT_SCORE:
                    confident_boxes.append(box)
        self._confident_boxes = np.reshape(confident_boxes, (-1, 4))
        self.items = self._select_items(candidates)
        self.untouched_count = sum(
            not item.is_after and item.score >= CONFIDENT_SCORE and item not in self.items
            for item in candidates
        )

    def _average_visible(self, values: FloatArray, box: FloatArray) -> float:
        window = _get_window(box, _CORE_SCALE)
        return _compute_mean(values[window][self._map.is_visible[window]])

    def _select_items(self, candidates: list[ChangedItem]) -> list[ChangedItem]:
        """Return the changed candidates, except those whose change is that of a neighbour.

        Such a candidate was partly hidden by the neighbour, or its box overlaps the neighbour's.
        """
        selected: list[ChangedItem] = []
        for item in sorted(candidates, key=lambda item: -item.change * item.score):
            if item.change < _MIN_CHANGE:
                continue
            window = _get_window(item.box, _CORE_SCALE)
            is_exclusive = ~self._draw_boxes(selected, _NEIGHBOUR_SCALE)[window]
            if (
                _compute_mean(is_exclusive) < _MIN_EXCLUSIVE_FRACTION
                or _compute_mean(self._map.dissimilarity[window][is_exclusive]) >= _MIN_CHANGE
            ):
                selected.append(item)
        # The two images' boxes at one position are selected together, so that they can cancel.
        return [
            item
            for item in candidates
            if item in selected or any(_are_at_same_position(item, other) for other in selected)
        ]

    def _draw_boxes(self, items: list[ChangedItem], scale: float) -> BoolArray:
        mask = np.zeros_like(self._map.is_visible)
        for item in items:
            mask[_get_window(item.box, scale)] = True
        return mask

    def compute_detail_ratio(self, item: ChangedItem) -> float:
        """Return the fine detail in the box of `item`, relative to the other image's there."""
        details = [
            self._average_visible(detail, item.box) + _MIN_DETAIL for detail in self._details
        ]
        return details[item.is_after] / details[not item.is_after]

    def compute_undetected_correlation(self, item: ChangedItem) -> float:
        """Return the correlation of `item` with the same box of the other image.

        It is 0 if that image has a confident detection there.
        """
        if any(o.score >= CONFIDENT_SCORE and _are_at_same_position(item, o) for o in self.items):
            return 0
        other_image = self._map.before if item.is_after else self._map.after
        return item.patch.compute_correlation(Patch(other_image, item.box))

    def has_item_outside_view(self) -> bool:
        """Return whether the camera moved so far that only one image shows some item."""
        return any(
            self._map.is_visible[_get_window(box, 1)].sum()
            < _MIN_EXCLUSIVE_FRACTION * compute_areas(box)
            for box in self._confident_boxes
        )

    def find_unexplained_regions(self, items: list[ChangedItem]) -> list[BoolArray]:
        """Return the changed regions that are neither `items` nor their reflections."""
        is_changed = self._map.coarse_dissimilarity > _CHANGED_PIXEL
        areas = compute_areas(self._confident_boxes)
        min_area = _MIN_REGION_FRACTION * float(np.median(areas)) if len(areas) else 0
        regions = _find_regions(
            is_changed & ~self._draw_boxes(items, _EXPLAINED_SCALE),
            max(min_area, _MIN_REGION_PIXELS),
        )
        return [region for region in regions if not self._is_reflection(region, items)]

    def is_sole_explanation(self, item: ChangedItem, others: list[ChangedItem]) -> bool:
        """Return whether the box of `item` has a change that `others` do not explain."""
        region = self._draw_boxes([item], _CORE_SCALE) & self._map.is_visible
        core_area = region.sum()
        region &= ~self._draw_boxes(others, _NEIGHBOUR_SCALE)
        return bool(
            region.sum() > _MIN_EXCLUSIVE_FRACTION * core_area
            and self._map.dissimilarity[region].mean() > _MIN_SOLE_CHANGE
            and not self._is_reflection(region, others)
        )

    def _is_reflection(self, region: BoolArray, items: list[ChangedItem]) -> bool:
        """Return whether `region` is beyond all items, and fainter than a change next to it."""
        if not len(self._confident_boxes):
            return False
        corners = self._confident_boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
        y, x = ndimage.center_of_mass(region)
        if cv2.pointPolygonTest(cv2.convexHull(corners.astype(np.float32)), (x, y), False) >= 0:
            return False
        difference = self._differences[region].mean()
        return any(
            np.linalg.norm((item.box[:2] + item.box[2:]) / 2 - (x, y))
            < _MAX_REFLECTION_DISTANCE * max(item.box[2:] - item.box[:2])
            and region.sum() < _MAX_REFLECTION_AREA * compute_areas(item.box)
            and difference < _MAX_REFLECTANCE * self._average_visible(self._differences, item.box)
            for item in items
        )
