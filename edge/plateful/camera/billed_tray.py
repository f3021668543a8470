"""A tray that has a bill: where it is now, and whether a later view shows the same tray.

The constants are heuristics, set on synthetic videos of the `teach` images.
"""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np

from plateful.camera.rest_gate import fill_bystanders
from plateful.camera.views import (
    CENTRE_BOX,
    INNER_BOX,
    View,
    compute_coverage,
    dilate_mask,
    fill_boxes,
    fill_convex_hull,
    touches_border,
    translate_image,
)
from plateful.domain.arrays import BoolArray, FloatArray
from plateful.domain.detections import Box
from plateful.imaging.boxes import compute_iou
from plateful.v1 import kiosk_pb2 as pb

_MIN_CORRELATION = 0.55
_DISTANCE_PENALTY = 0.3
"""Of two identical trays, the one nearer to the last position is followed."""
_MIN_VISIBLE_ENERGY = 0.25
"""The fraction of the template that must be inside the frame for it to be located."""
_MIN_EXIT_DISTANCE, _MIN_JUMP_DISTANCE = 0.2, 0.3
"""In fractions of the frame."""
_MIN_STATIONARY_EDGES = 0.7
_MIN_RETAINED_PART_EDGES, _MIN_PART_PIXELS = 0.75, 30
"""One unchanged part, which is an item or the tray around the items, identifies the tray."""
_MAX_COUNTER_ITEM_CHANGE, _MAX_COUNTER_TRAY_CHANGE, _MAX_COUNTER_NEW_EDGES = 0.1, 0.35, 0.03
_MIN_CHANGED_ITEM_FRACTION = 0.2
_MIN_ARM_COVERAGE, _MAX_PARTIAL_CHANGE = 0.15, 0.35
"""In `kiosk/teach`, erasing an item changed at least 0.53 of its edges, and a hand up to 0.27."""
_MIN_MATCH_IOU = 0.5
_MIN_ITEM_CORRELATION, _MIN_ITEM_PIXELS, _MAX_ITEM_TRAVEL = 0.82, 100, 0.15
"""In `kiosk/teach`, a turned tray had at least 0.88, and another tray at most 0.76."""
_ITEM_ANGLES_DEGREES = range(-32, 33, 4)
_DETAIL_RANGE = -0.1, 0.1
"""Clipping keeps a few strong edges, such as a plate's rim, from dominating the correlation."""
_IMAGE_DEFECT_REASONS = {
    pb.REVIEW_REASON_ITEM_CUT_OFF,
    pb.REVIEW_REASON_DARK_IMAGE,
    pb.REVIEW_REASON_BLURRED_IMAGE,
    pb.REVIEW_REASON_OCCLUDED_IMAGE,
    pb.REVIEW_REASON_OVEREXPOSED_IMAGE,
}


def get_relative_boxes(response: pb.ClassifyItemsResponse) -> list[Box]:
    """Return the items' boxes in fractions of the image."""
    width, height = response.width, response.height
    boxes = (item.box for item in response.items)
    return [(b.left / width, b.top / height, b.right / width, b.bottom / height) for b in boxes]


def count_labels(response: pb.ClassifyItemsResponse) -> Counter[str]:
    """Return the number of items of each label; "" counts the unknown ones."""
    return Counter(item.label for item in response.items)


def have_same_items(first: pb.ClassifyItemsResponse, second: pb.ClassifyItemsResponse) -> bool:
    """Return whether the responses have the same labels at the same positions."""
    is_match = _match_items(first, get_relative_boxes(first), second)
    return count_labels(first) == count_labels(second) and bool(is_match.any(axis=1).all())


def _match_items(
    old: pb.ClassifyItemsResponse, old_boxes: Sequence[Box], new: pb.ClassifyItemsResponse
) -> BoolArray:
    """Return whether each item of `old` has the label and position of each item of `new`."""
    ious = compute_iou(np.reshape(old_boxes, (-1, 4)), np.reshape(get_relative_boxes(new), (-1, 4)))
    labels = (np.array([item.label for item in bill.items], object) for bill in (old, new))
    return cast(BoolArray, (ious >= _MIN_MATCH_IOU) & np.equal.outer(*labels))


class BilledTray:
    """The view and the response of a tray's current bill, and the tray's offset since then."""

    def __init__(
        self,
        tray_id: str,
        revision: int,
        response: pb.ClassifyItemsResponse,
        view: View,
        foreground: BoolArray | None,
        moving: BoolArray,
    ) -> None:
        """`foreground` has the edges that the empty counter lacks; None if that is unknown."""
        self.bystanders = fill_bystanders(moving)
        self.id, self.revision, self.response, self.view = tray_id, revision, response, view
        self._boxes = get_relative_boxes(response)
        self._shape = height, width = view.edges.shape
        item_mask = fill_boxes(self._shape, self._boxes)
        if foreground is None:
            self._tray_edges = view.edges & fill_boxes(self._shape, self._boxes or [INNER_BOX], 1.2)
        else:
            self._tray_edges = foreground & (item_mask | fill_boxes(self._shape, [INNER_BOX]))
        self._tray_edges &= item_mask | ~self.bystanders
        self._template_mask = item_mask | dilate_mask(self._tray_edges, 1)
        template = _get_template_detail(view) * self._template_mask
        self._padded_shape = cv2.getOptimalDFTSize(2 * height), cv2.getOptimalDFTSize(2 * width)
        self._template_spectrum = self._transform(template)
        self._mask_spectrum = self._transform(self._template_mask.astype(np.float32))
        self._visible_energy = self._correlate(np.ones_like(template), self._transform(template**2))
        self._min_visible_energy = _MIN_VISIBLE_ENERGY * float(np.sum(template**2))
        self.offset = 0.0, 0.0
        """In pixels, where the tray was last located."""
        self.rest_offset = self.offset
        """Where it last rested."""

    def follow(self, view: View) -> bool:
        """Locate the tray in `view`, and return whether it has slid out.

        It has if it was far from where it rested, and is now either lost or suddenly much further
        back, where an identical tray is following it.
        """
        previous_travel = self._get_travel()
        is_stationary = self._measure_retention(view) >= _MIN_STATIONARY_EDGES
        offset = self.rest_offset if is_stationary else self._locate(view)
        self.offset = offset or self.rest_offset
        if (distance := np.linalg.norm(previous_travel)) < _MIN_EXIT_DISTANCE:
            return False
        retreat = np.dot(previous_travel - self._get_travel(), previous_travel) / distance
        return offset is None or bool(retreat >= _MIN_JUMP_DISTANCE)

    def get_boxes(self) -> list[Box]:
        """Return the items' boxes at the current offset, in fractions of the image."""
        x, y = np.divide(self.offset, self._shape[::-1]).tolist()
        return [(left + x, top + y, right + x, low + y) for left, top, right, low in self._boxes]

    def find_changes(self, view: View) -> BoolArray:
        """Return the pixels of `view` that differ from the billed view at the current offset."""
        return view.find_changes(self.view.translate(self.offset))

    def is_shown_in(self, view: View) -> bool:
        """Return whether `view` shows this tray, possibly turned or with other items."""
        return self.is_aligned_with(view) or any(
            self._correlate_item(box, view) >= _MIN_ITEM_CORRELATION for box in self._boxes
        )

    def is_aligned_with(self, view: View) -> bool:
        """Return whether a part of the tray is unchanged in `view`, at the current offset."""
        retained = ~self.find_changes(view)
        edges = self._translate_mask(self._tray_edges)
        item_masks = [fill_boxes(self._shape, [box]) for box in self.get_boxes()]
        surroundings = ~dilate_mask(fill_boxes(self._shape, self.get_boxes()), 3)
        parts = [edges & mask for mask in (*item_masks, surroundings)]
        return (
            any(
                np.count_nonzero(part) >= _MIN_PART_PIXELS
                and compute_coverage(retained, part) >= _MIN_RETAINED_PART_EDGES
                for part in parts
            )
            or compute_coverage(retained, edges) >= _MIN_STATIONARY_EDGES
        )

    def is_replaced_by(self, background: View, view: View) -> bool:
        """Return whether `view` shows the empty counter `background` where the tray was."""
        edges, changes = self._translate_mask(self._tray_edges), view.find_changes(background)
        item_mask = fill_boxes(self._shape, self.get_boxes() or [CENTRE_BOX])
        region = item_mask | fill_boxes(self._shape, [CENTRE_BOX])
        return (
            compute_coverage(changes, edges & item_mask) < _MAX_COUNTER_ITEM_CHANGE
            and compute_coverage(changes, edges & ~item_mask) < _MAX_COUNTER_TRAY_CHANGE
            and compute_coverage(view.edges & changes, region) < _MAX_COUNTER_NEW_EDGES
            and compute_coverage(view.find_colour_changes(background), region) < 0.5
        )

    def find_revised_boxes(
        self, response: pb.ClassifyItemsResponse, view: View, moving: BoolArray
    ) -> list[Box]:
        """Return the boxes of the items that were added to or removed from the tray.

        A difference between the responses counts only where the pixels changed too, because the
        daemon can decide a marginal item differently in another image of the same tray.
        """
        if count_labels(response) == count_labels(self.response):
            return []
        old_boxes, new_boxes = self.get_boxes(), get_relative_boxes(response)
        is_match = _match_items(self.response, old_boxes, response)
        boxes = [
            *(box for box, row in zip(old_boxes, is_match, strict=True) if not row.any()),
            *(box for box, row in zip(new_boxes, is_match.T, strict=True) if not row.any()),
        ]
        changes, bystanders = self.find_changes(view), self.bystanders | fill_bystanders(moving)
        edges = view.edges | self._translate_mask(self.view.edges)
        return [
            box
            for box in boxes
            if compute_coverage(changes, edges & fill_boxes(self._shape, [box]))
            >= _MIN_CHANGED_ITEM_FRACTION
            and not (
                touches_border(box)
                and compute_coverage(bystanders, fill_boxes(self._shape, [box])) > 0.5
            )
        ]

    def is_confirmed_by(self, response: pb.ClassifyItemsResponse) -> bool:
        """Return whether `response` has the same items, and clears a flag of a defective image."""
        return (
            count_labels(response) == count_labels(self.response)
            and not _IMAGE_DEFECT_REASONS.isdisjoint(self.response.totals.review_reasons)
            and not response.totals.needs_review
        )

    def is_partly_outside(self) -> bool:
        """Return whether the tray has moved so far that the frame cuts off one of its items."""
        overhang = _measure_overhangs(self.get_boxes()) - _measure_overhangs(self._boxes)
        return bool((overhang > 0.25).any())

    def is_reached_into(self, boxes: Sequence[Box], view: View, moving: BoolArray) -> bool:
        """Return whether one of `boxes` is covered, and not taken away.

        It is if only a part of it changed, or if the change extends beyond the tray like an arm.
        """
        billed_view = self.view.translate(self.offset)
        edge_changes = view.find_changes(billed_view)
        changes = edge_changes | view.find_colour_changes(billed_view)
        comparable = self._translate_mask(~self.bystanders) & ~fill_bystanders(moving)
        changes &= comparable
        labels = cv2.connectedComponents(dilate_mask(changes, 1).view(np.uint8))[1]
        tray_mask = fill_convex_hull(self._translate_mask(self._tray_edges))
        outside = dilate_mask(~(tray_mask & comparable), 3)
        outside &= ~dilate_mask(fill_boxes(self._shape, boxes, 1.1), 4)
        arms = np.isin(labels, labels[outside & comparable & edge_changes & view.edges])
        return any(
            compute_coverage(arms, mask) > _MIN_ARM_COVERAGE
            or compute_coverage(edge_changes, mask & (billed_view.edges | view.edges))
            < _MAX_PARTIAL_CHANGE
            for mask in (fill_boxes(self._shape, [box]) for box in boxes)
        )

    def _correlate_item(self, box: Box, view: View) -> float:
        """Return the highest correlation of a billed item with `view`, at any nearby pose."""
        rows, columns = np.nonzero(fill_boxes(self._shape, [box]))
        if len(rows) < _MIN_ITEM_PIXELS:
            return 0
        top, bottom, left, right = rows[0], rows[-1] + 1, columns[0], columns[-1] + 1
        margin = round(_MAX_ITEM_TRAVEL * self._shape[1])
        detail = view.translate((-self.offset[0], -self.offset[1])).detail
        padded = np.pad(detail, ((margin, margin), (margin, margin), (0, 0)))
        area = padded[top : bottom + 2 * margin, left : right + 2 * margin].clip(*_DETAIL_RANGE)
        centre, scores = (float(left + right) / 2, float(top + bottom) / 2), []
        for angle in _ITEM_ANGLES_DEGREES:
            matrix = cv2.getRotationMatrix2D(centre, angle, 1)
            turned = cv2.warpAffine(self.view.detail, matrix, self._shape[::-1])
            template = turned[top:bottom, left:right].clip(*_DETAIL_RANGE)
            scores.append(cv2.matchTemplate(area, template, cv2.TM_CCOEFF_NORMED).max())
        return float(max(scores))

    def _get_travel(self) -> FloatArray:
        """Return the displacement since the tray last rested, in fractions of the image."""
        return cast(FloatArray, np.subtract(self.offset, self.rest_offset) / self._shape[::-1])

    def _measure_retention(self, view: View) -> float:
        """Return the fraction of the tray's edges that `view` has where it last rested."""
        edges = translate_image(self._tray_edges.astype(np.float32), self.rest_offset) > 0.5
        return compute_coverage(~view.find_changes(self.view.translate(self.rest_offset)), edges)

    def _locate(self, view: View) -> tuple[float, float] | None:
        """Return the offset with the highest masked normalised cross-correlation, if it is high.

        After Padfield, "Masked Object Registration in the Fourier Domain", 2012.
        """
        detail = _get_template_detail(view)
        energy = self._correlate(detail**2, self._mask_spectrum) * self._visible_energy
        scores = self._correlate(detail, self._template_spectrum) / np.sqrt(energy.clip(1e-4))
        scores[self._visible_energy < self._min_visible_energy] = 0
        rows, columns = (
            np.abs(np.fft.fftfreq(length, 1 / length) - offset).astype(np.float32) / side
            for length, offset, side in zip(
                scores.shape, self.offset[::-1], self._shape, strict=True
            )
        )
        best_index = np.argmax(scores - _DISTANCE_PENALTY * np.add.outer(rows, columns))
        row, column = map(int, np.unravel_index(best_index, scores.shape))
        if scores[row, column] < _MIN_CORRELATION:
            return None
        return _interpolate_peak(scores[row], column), _interpolate_peak(scores[:, column], row)

    def _transform(self, image: FloatArray) -> FloatArray:
        padded = np.zeros(self._padded_shape, np.float32)
        padded[: image.shape[0], : image.shape[1]] = image
        return cast(FloatArray, cv2.dft(padded))

    def _correlate(self, image: FloatArray, spectrum: FloatArray) -> FloatArray:
        product = cv2.mulSpectrums(self._transform(image), spectrum, 0, conjB=True)
        return cast(FloatArray, cv2.idft(product, flags=cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT))

    def _translate_mask(self, mask: BoolArray) -> BoolArray:
        return translate_image(mask.astype(np.float32), self.offset) > 0.5


def _get_template_detail(view: View) -> FloatArray:
    detail: FloatArray = view.detail.sum(axis=2) / 3
    return detail.clip(*_DETAIL_RANGE)


def _interpolate_peak(scores: FloatArray, index: int) -> float:
    """Return the signed sub-pixel position of the peak at `index` of circular `scores`."""
    before, peak, after = scores.take([index - 1, index, index + 1], mode="wrap").tolist()
    fraction = (after - before) / (2 * max(2 * peak - before - after, 1e-6))
    return float((index + len(scores) // 2) % len(scores) - len(scores) // 2 + fraction)


def _measure_overhangs(boxes: Sequence[Box]) -> FloatArray:
    """Return the fraction of each box that is outside the image."""
    corners = np.reshape(boxes, (-1, 2, 2))
    full, visible = (np.diff(c, axis=1).prod(axis=(1, 2)) for c in (corners, corners.clip(0, 1)))
    return cast(FloatArray, 1 - visible / full)
