"""Decides when a view is at rest: motion over the items blocks a bill, and other motion does not.

The constants are heuristics, set on synthetic videos of the `teach` images.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from plateful.camera.motion import MotionWindow
from plateful.camera.views import (
    CENTRE_BOX,
    MIN_OBJECT_PIXELS,
    View,
    compute_coverage,
    dilate_mask,
    fill_boxes,
    fill_convex_hull,
    touches_border,
)
from plateful.domain.arrays import BoolArray, FloatArray
from plateful.domain.detections import Box

_PERIPHERY_SETTLE_SECONDS = 0.75
"""How much longer a change outside the centre and the items must rest. A customer rarely does."""
_MAX_CALM_MOTION, _MAX_LOCAL_MOTION = 0.02, 0.35
"""The moving fraction of a new object that permits a call at once, and after the timeout."""
_MOTION_TIMEOUT_SECONDS = 1.5
_MAX_ITEM_MOTION, _ITEM_BOX_SCALE = 0.1, 0.8
"""The moving fraction of the inner part of an item's box that blocks a bill."""
_CORE_BOX, _MAX_BYSTANDER_OVERLAP = (0.35, 0.35, 0.65, 0.65), 0.4
"""Motion from the border that stays outside this box is a customer beside the tray."""
_BLOCK_SECONDS = 5.0


def remove_bystanders(edges: BoolArray, box: Box = CENTRE_BOX, gap_pixels: int = 4) -> BoolArray:
    """Return `edges` without the objects that touch the border and stay outside `box`."""
    labels = cv2.connectedComponents(dilate_mask(edges, gap_pixels).view(np.uint8))[1]
    border_labels = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    centre_labels = labels[edges & fill_boxes(edges.shape, [box])]
    return edges & ~np.isin(labels, np.setdiff1d(border_labels, centre_labels))


def fill_bystanders(moving: BoolArray) -> BoolArray:
    """Return `moving` with the plain interiors of people along each border, which seem still."""
    strips = (0, 0, 1, 0.25), (0, 0.75, 1, 1), (0, 0, 0.25, 1), (0.75, 0, 1, 1)
    hulls = [fill_convex_hull(moving & fill_boxes(moving.shape, [strip])) for strip in strips]
    return dilate_mask(np.logical_or.reduce([moving, *hulls]), 2)


class RestGate:
    """Tracks which pixels rest, and which of them have been examined in their current state."""

    def __init__(self, window: MotionWindow) -> None:
        self._window, self._time = window, 0.0
        self._motion_times: FloatArray = np.zeros(())
        self._centre = self._tray_motion = self.resting = window.moving
        self._item_boxes: Sequence[Box] = ()
        self._examined_view: View | None = None
        self._waiting_since: float | None = None
        self._blocked_boxes: Sequence[Box] = ()
        self._blocked_until = float("-inf")

    def update(self, time: float, item_boxes: Sequence[Box]) -> None:
        """Advance to the window's newest frame, in which the billed items have `item_boxes`."""
        moving = self._window.moving
        self._time, self._item_boxes = time, item_boxes
        self._motion_times = np.where(moving, time, self._motion_times)
        self._centre = fill_boxes(moving.shape, [CENTRE_BOX])
        self._tray_motion = remove_bystanders(moving, _CORE_BOX, 1) if moving.any() else moving
        has_rested = time - self._motion_times >= _PERIPHERY_SETTLE_SECONDS
        self.resting = ~moving & (self._centre | fill_boxes(moving.shape, item_boxes) | has_rested)

    def reset(self) -> None:
        """Make every pixel unexamined."""
        self._examined_view = None

    def is_centre_still(self) -> bool:
        """Return whether next to nothing moves in the centre."""
        return compute_coverage(self._tray_motion, self._centre) <= _MAX_CALM_MOTION

    def find_unexamined(self, view: View) -> BoolArray | None:
        """Return the resting pixels around those that changed since they were examined, if any."""
        examined = self._examined_view
        changes = self.resting & view.find_motion(examined) if examined else self.resting
        if np.count_nonzero(changes) >= MIN_OBJECT_PIXELS:
            return dilate_mask(changes, 2) & self.resting
        self._waiting_since = None
        return None

    def mark_examined(self, view: View, mask: BoolArray | None = None) -> None:
        """Record the pixels of `view` in `mask`, by default all that do not move, as examined."""
        examined = self._examined_view or view.keep_detail(self.resting)
        self._examined_view = examined.merge(view, ~self._window.moving if mask is None else mask)
        self._waiting_since = None

    def permits_call(self, view: View, new_edges: BoolArray) -> bool:
        """Return whether the object with these motionless edges is ready to be classified.

        The items of a new tray are not known yet, so its central part stands in for them. If
        a small part of that keeps moving, the daemon's boxes decide.
        """
        blocked_boxes = self._blocked_boxes if self._time < self._blocked_until else ()
        region = fill_convex_hull(new_edges)
        if np.count_nonzero(new_edges & self._centre) >= MIN_OBJECT_PIXELS:
            region = region & self._centre
        motion = compute_coverage(self._tray_motion, region)
        # The edges that are parallel to a sliding tray's motion seem still.
        is_sliding = compute_coverage(self._tray_motion, view.edges & self._centre) > 0.5
        if (
            is_sliding
            or motion > _MAX_LOCAL_MOTION
            or self._find_moving([*self._item_boxes, *blocked_boxes])
        ):
            self._waiting_since = None
            return False
        if self._waiting_since is None:
            self._waiting_since = self._time
        return (
            motion <= _MAX_CALM_MOTION
            or self._time - self._waiting_since >= _MOTION_TIMEOUT_SECONDS
        )

    def find_distractors(self, boxes: Sequence[Box]) -> list[Box]:
        """Return the boxes that move at the border: a customer that was detected as an item."""
        moving = self._window.moving
        return [
            box
            for box in boxes
            if touches_border(box)
            and not fill_boxes(moving.shape, [box], 0.3)[self._centre].any()
            and compute_coverage(moving, fill_boxes(moving.shape, [box])) > _MAX_ITEM_MOTION
        ]

    def block_moving_boxes(self, boxes: Sequence[Box]) -> bool:
        """Return whether something moves over `boxes`. If so, calls wait for it to stop."""
        self._blocked_boxes = self._find_moving(boxes)
        self._blocked_until, self._waiting_since = self._time + _BLOCK_SECONDS, None
        return bool(self._blocked_boxes)

    def _find_moving(self, boxes: Sequence[Box]) -> list[Box]:
        masks = (fill_boxes(self._centre.shape, [box], _ITEM_BOX_SCALE) for box in boxes)
        return [
            box
            for box, mask in zip(boxes, masks, strict=True)
            if compute_coverage(self._tray_motion, mask) > _MAX_ITEM_MOTION
            or compute_coverage(self._window.moving, mask) > _MAX_BYSTANDER_OVERLAP
        ]
