"""The fridge state machine: frames and door events in, pairs of images out. It has no I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from plateful.camera import faults
from plateful.camera.events import Event, MissedSale
from plateful.camera.frames import Frame, aggregate_frames
from plateful.camera.freezing import DEFAULT_FROZEN_SECONDS
from plateful.camera.motion import DEFAULT_SETTLE_SECONDS, MotionWindow
from plateful.domain.arrays import PixelArray

# These are heuristics.
_DOOR_LATENCY_SECONDS = 0.5
"""A sensor reports late, so the `before` image is this much older than the event, if one is."""
_CLOSE_SECONDS = 0.5
"""After the door closes, the time for the shelf and the exposure to settle."""
_AFTER_TIMEOUT_SECONDS = 10.0
"""Then any frame serves as `after`, and a defect in it flags the result."""
_MAX_STILL_MOTION = 0.02
_CANDIDATE_INTERVAL_SECONDS, _CANDIDATE_COUNT = 0.5, 3


@dataclass(frozen=True)
class ShelfPair:
    """The images from before a door opened and after it closed."""

    time: float
    before: PixelArray
    after: PixelArray
    is_frozen: bool
    """Whether `after` may be older than the closing of the door."""


class FridgeTracker:
    """Selects a `before` and an `after` image for each opening of the door.

    If the door opens again before the `after` image was taken, both openings are one sale.
    """

    def __init__(
        self,
        settle_seconds: float = DEFAULT_SETTLE_SECONDS,
        frozen_seconds: float = DEFAULT_FROZEN_SECONDS,
    ) -> None:
        self.window = MotionWindow(settle_seconds)
        self._alarms = faults.ImageAlarms(frozen_seconds)
        self._candidates: deque[list[Frame]] = deque(maxlen=_CANDIDATE_COUNT)
        """The latest good windows with the door closed. They are frozen during a sale."""
        self._is_open = False
        self._open_time: float | None = None
        self._close_time: float | None = None

    @property
    def has_open_sale(self) -> bool:
        """Whether the door has opened since the last pair."""
        return self._open_time is not None

    def process_door_event(self, is_open: bool, time: float) -> None:
        """Record the door's state. A repeated state has no effect."""
        if is_open != self._is_open:
            self._is_open, self._close_time = is_open, None if is_open else time
            if self._open_time is None:
                self._open_time = time

    def process_frame(self, frame: Frame) -> Iterator[Event | ShelfPair]:
        """Yield the alarms that `frame` causes, and the pair that it completes."""
        view = self.window.add_frame(frame)
        defect = faults.find_defect(frame, view)
        yield from self._alarms.update(frame, defect)
        frames = list(self.window.frames)
        is_good = not defect and self.window.moving.mean() <= _MAX_STILL_MOTION
        if self._open_time is None:
            last_time = self._candidates[-1][-1].time if self._candidates else float("-inf")
            if is_good and frame.time - last_time >= _CANDIDATE_INTERVAL_SECONDS:
                self._candidates.append(frames)
        elif self._close_time is not None:
            elapsed = frames[0].time - self._close_time
            is_current = is_good and not self._alarms.is_frozen
            if elapsed >= (_CLOSE_SECONDS if is_current else _AFTER_TIMEOUT_SECONDS):
                yield self._create_pair(self._open_time, frames)
                self._open_time = self._close_time = None
                self._candidates.clear()
                self._candidates.append(frames)

    def _create_pair(self, open_time: float, after_frames: list[Frame]) -> ShelfPair | MissedSale:
        early = [c for c in self._candidates if c[-1].time <= open_time - _DOOR_LATENCY_SECONDS]
        before_frames = early[-1] if early else next(iter(self._candidates), [])
        before, after = aggregate_frames(before_frames), aggregate_frames(after_frames)
        time = after_frames[-1].time
        if before is None or after is None:
            return MissedSale(time, "no usable image from before the door opened")
        return ShelfPair(time, before, after, self._alarms.is_frozen)
