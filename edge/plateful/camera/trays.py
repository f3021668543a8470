"""The tray state machine: frames in, one bill for each tray out. It has no I/O and no clock.

Invariants:
- The daemon is called only for a view at rest that the known views do not explain.
- No bill is emitted while something moves over its items.
- A dark or occluded image neither ends a tray nor becomes the background.

The constants are heuristics, set on synthetic videos of the `teach` images.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from plateful.camera import faults
from plateful.camera.backgrounds import Backgrounds
from plateful.camera.billed_tray import (
    BilledTray,
    count_labels,
    get_relative_boxes,
    have_same_items,
)
from plateful.camera.events import Bill, Departure, Event, MissedSale, flag_as_occluded
from plateful.camera.frames import Frame, aggregate_frames, erase_pixels
from plateful.camera.freezing import DEFAULT_FROZEN_SECONDS
from plateful.camera.motion import DEFAULT_SETTLE_SECONDS, MotionWindow
from plateful.camera.rest_gate import RestGate, fill_bystanders, remove_bystanders
from plateful.camera.views import CENTRE_BOX, MIN_OBJECT_PIXELS, View, fill_boxes, touches_border
from plateful.domain.arrays import PixelArray
from plateful.v1 import kiosk_pb2 as pb

ClassifyFunction = Callable[[PixelArray, str], pb.ClassifyItemsResponse | None]
"""Takes an image and a tray id. Returns None if the daemon is unavailable."""

_ARM_TIMEOUT_SECONDS = 4.0
"""How long a revision waits for an arm that rests over the revised item."""
_UNCHANGED_BACKOFF_SECONDS = 0.7
"""The pause after a call that changed nothing."""
_COVER_REASONS = {pb.REVIEW_REASON_OCCLUDED_IMAGE, pb.REVIEW_REASON_BLURRED_IMAGE}
_REVEAL_SECONDS = 2.0
"""What a tray reveals this soon after it slid out is the counter, even if it is plain or dim."""


@dataclass(frozen=True)
class _Observation:
    """One response of the daemon, with its input."""

    time: float
    view: View
    pixels: PixelArray
    response: pb.ClassifyItemsResponse


class TrayTracker:
    """Turns the frames of a camera above a counter into bills, departures and image alarms."""

    def __init__(
        self,
        classify: ClassifyFunction,
        settle_seconds: float = DEFAULT_SETTLE_SECONDS,
        frozen_seconds: float = DEFAULT_FROZEN_SECONDS,
        previous_bill: tuple[int, pb.ClassifyItemsResponse] | None = None,
    ) -> None:
        """`previous_bill` is the revision and response of a tray that was present at shutdown."""
        self._classify, self._previous_bill = classify, previous_bill
        self.window = MotionWindow(settle_seconds)
        self.tray: BilledTray | None = None
        self._alarms = faults.ImageAlarms(frozen_seconds)
        self._gate, self._backgrounds = RestGate(self.window), Backgrounds()
        self._cover_view: View | None = None
        """A textured object in front of the lens."""
        self._has_unclassified_object = False
        self._deferred_revision: _Observation | None = None
        self._revealed_until = self._next_call_time = float("-inf")

    def process_frames(self, frames: Iterable[Frame]) -> Iterator[Event]:
        """Yield the events of `frames`, each as soon as its frame has been read."""
        for frame in frames:
            yield from self._process_frame(frame)
        yield from self._flush_revision()

    def _process_frame(self, frame: Frame) -> Iterator[Event]:
        view = self.window.add_frame(frame)
        yield from self._detect_departure(frame, view)
        defect = self._find_defect(frame, view)
        yield from self._alarms.update(frame, defect)
        self._gate.update(frame.time, self.tray.get_boxes() if self.tray else ())
        if not defect:
            yield from self._examine_view(frame.time, view)
        deferred = self._deferred_revision
        if deferred and frame.time - deferred.time >= _ARM_TIMEOUT_SECONDS:
            yield from self._flush_revision()

    def _flush_revision(self) -> Iterator[Event]:
        """Yield the revision that waits for an arm to withdraw, if any, flagged as occluded."""
        if self.tray and (observation := self._deferred_revision):
            flag_as_occluded(observation.response.totals)
            yield self._create_bill(self.tray.id, self.tray.revision + 1, observation)

    def _detect_departure(self, frame: Frame, view: View) -> Iterator[Event]:
        if not self.tray or not self.window.moving.any():
            return
        if self.tray.follow(view):
            self._revealed_until = frame.time + _REVEAL_SECONDS
        elif faults.is_black(frame) or not any(
            self.tray.is_replaced_by(background, view) for background in self._backgrounds.views
        ):
            return
        yield from self._end_tray(frame.time)
        self._gate.reset()

    def _end_tray(self, time: float) -> Iterator[Event]:
        yield from self._flush_revision()
        if self.tray:
            yield Departure(self.tray.id, self.tray.revision, time)
        self.tray, self._next_call_time = None, time

    def _find_defect(self, frame: Frame, view: View) -> faults.ImageDefect | None:
        if self._cover_view and not view.has_same_centre(self._cover_view):
            self._cover_view = None
        defect = "occluded" if self._cover_view else faults.find_defect(frame, view)
        if not defect or faults.is_black(frame):
            return defect
        is_counter = (
            not (self._backgrounds.views or self.tray)
            or frame.time < self._revealed_until
            or self._backgrounds.contains(view)
        )
        return None if is_counter else defect

    def _examine_view(self, time: float, view: View) -> Iterator[Event]:
        """Decide what the pixels that have come to rest in a new state mean."""
        tray, gate = self.tray, self._gate
        if not tray and gate.is_centre_still():
            self._backgrounds.track_exposure(view, time)
            if self._has_unclassified_object and self._backgrounds.contains(view):
                self._has_unclassified_object = False
                yield MissedSale(time, "a tray or another object left before it was classified")
        if (unexamined := gate.find_unexamined(view)) is None:
            return
        new_edges = self._backgrounds.find_foreground(view)
        if tray:
            item_mask = fill_boxes(new_edges.shape, tray.get_boxes())
            new_edges = tray.find_changes(view) & (new_edges | (item_mask & ~tray.bystanders))
        else:
            new_edges = remove_bystanders(new_edges)
        new_edges = new_edges & ~self.window.moving
        if np.count_nonzero(new_edges & unexamined) >= MIN_OBJECT_PIXELS:
            if time >= self._next_call_time and gate.permits_call(view, new_edges & gate.resting):
                yield from self._classify_view(time, view)
            return
        if np.count_nonzero(new_edges & gate.resting) < MIN_OBJECT_PIXELS:
            if not gate.is_centre_still():
                return
            if tray:
                tray.rest_offset, self._deferred_revision = tray.offset, None
            elif not self._backgrounds.contains(view):
                self._backgrounds.add_view(view.keep_detail(gate.resting))
        gate.mark_examined(view, unexamined)

    def _classify_view(self, time: float, view: View) -> Iterator[Event]:
        tray = self.tray if self.tray and self.tray.is_shown_in(view) else None
        if tray and tray.is_partly_outside():
            self._gate.mark_examined(view)
            return
        tray_id = tray.id if tray else str(uuid.uuid4())
        if not (observation := self._observe(time, view, tray_id)):
            return
        self._gate.mark_examined(view)
        self._has_unclassified_object = False
        previous_bill = None if self._backgrounds.views else self._previous_bill
        self._previous_bill = None
        response = observation.response
        if tray:
            yield from self._revise_bill(tray, observation)
            if self.tray is tray and not self._deferred_revision:
                self._next_call_time = time + _UNCHANGED_BACKOFF_SECONDS
        elif not self._has_new_items(observation):
            self._record_empty_view(observation)
        elif previous_bill and have_same_items(previous_bill[1], response):
            self._create_bill(previous_bill[1].transaction_id, previous_bill[0], observation)
        else:
            yield from self._end_tray(time)
            yield self._create_bill(tray_id, 1, observation)

    def _observe(self, time: float, view: View, tray_id: str) -> _Observation | None:
        """Return the daemon's response, unless there is none or something moves over an item."""
        pixels = aggregate_frames(self.window.frames)
        response = None if pixels is None else self._classify(pixels, tray_id)
        if pixels is not None and response is not None:
            boxes = get_relative_boxes(response)
            if distractors := self._gate.find_distractors(boxes):
                moving, items = self.window.moving, set(boxes) - set(distractors)
                mask = fill_bystanders(moving) | fill_boxes(moving.shape, distractors, 1.2)
                pixels = erase_pixels(pixels, mask & ~fill_boxes(moving.shape, items, 1.1))
                response = self._classify(pixels, tray_id)
        if pixels is None or response is None:
            self._has_unclassified_object = not self.tray and bool(self._backgrounds.views)
            return None
        boxes = get_relative_boxes(response)
        if distractors := self._gate.find_distractors(boxes):
            flag_as_occluded(response.totals)
        if self._gate.block_moving_boxes([box for box in boxes if box not in distractors]):
            return None
        return _Observation(time, view, pixels, response)

    def _has_new_items(self, observation: _Observation) -> bool:
        """Return whether an item is neither a part of the counter nor on a tray that is outside."""
        view, boxes = observation.view, get_relative_boxes(observation.response)
        is_obscured = not _COVER_REASONS.isdisjoint(observation.response.totals.review_reasons)
        # The detector finds one unknown item on many an empty counter, and on many a cover.
        if count_labels(observation.response) == {"": 1} and (
            not self._backgrounds.views or (is_obscured and self._backgrounds.is_hidden_in(view))
        ):
            return False
        foreground = self._backgrounds.find_foreground(view)
        is_central = (foreground & fill_boxes(foreground.shape, [CENTRE_BOX])).any()
        return any(
            np.count_nonzero(foreground & fill_boxes(foreground.shape, [box])) >= MIN_OBJECT_PIXELS
            and (is_central or not touches_border(box))
            for box in boxes
        )

    def _record_empty_view(self, observation: _Observation) -> None:
        """Keep a view with no items as a background or as a cover. Neither ends the tray."""
        view, totals = observation.view, observation.response.totals
        is_hidden = self._backgrounds.is_hidden_in(view) if self._backgrounds.views else self.tray
        if is_hidden and totals.needs_review and observation.time >= self._revealed_until:
            self._cover_view = view
        elif not self.tray and self._gate.is_centre_still():
            self._backgrounds.add_view(view)

    def _revise_bill(self, tray: BilledTray, observation: _Observation) -> Iterator[Event]:
        response, view = observation.response, observation.view
        tray.rest_offset = tray.offset
        boxes = tray.find_revised_boxes(response, view, self.window.moving)
        is_smaller = len(response.items) <= len(tray.response.items)
        if boxes and is_smaller and tray.is_reached_into(boxes, view, self.window.moving):
            self._deferred_revision = observation
        elif boxes or tray.is_confirmed_by(response):
            yield self._create_bill(tray.id, tray.revision + 1, observation)
        elif count_labels(response) == count_labels(tray.response) and not tray.is_aligned_with(
            view
        ):
            self._create_bill(tray.id, tray.revision, observation)  # The tray was turned.
        else:
            self._deferred_revision = None

    def _create_bill(self, tray_id: str, revision: int, observation: _Observation) -> Bill:
        """Return the bill of `observation`, and make it the current tray's."""
        view, response = observation.view, observation.response
        foreground = self._backgrounds.find_foreground(view) if self._backgrounds.views else None
        self.tray = BilledTray(tray_id, revision, response, view, foreground, self.window.moving)
        self._deferred_revision = None
        return Bill(tray_id, revision, observation.time, response, observation.pixels)
