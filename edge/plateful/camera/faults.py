"""Faults of the image: frozen, dark or occluded. The constants are heuristics."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from plateful.camera.events import Alarm
from plateful.camera.frames import Frame
from plateful.camera.freezing import FreezeDetector
from plateful.camera.views import INNER_BOX, View, get_box_slices
from plateful.domain.arrays import PixelArray

ImageDefect = Literal["dark", "occluded"]
_DEFECT_SECONDS = 1.0
"""A shorter defect, such as a sleeve that passes the lens, raises no alarm."""
_BLACK_LEVEL, _DIM_LEVEL = 28, 64
_BRIGHTNESS_QUANTILE = 0.99
_MAX_PLAIN_EDGE_FRACTION = 0.002


def is_black(frame: Frame) -> bool:
    """Return whether `frame` is too dark to be even a dark counter."""
    return _measure_brightness(frame.thumbnail) < _BLACK_LEVEL


def find_defect(frame: Frame, view: View) -> ImageDefect | None:
    """Return the defect that `frame` has, unless it shows a dark or plain counter."""
    inner = get_box_slices(view.edges.shape, INNER_BOX)
    if is_black(frame) or _measure_brightness(frame.thumbnail[inner]) < _DIM_LEVEL:
        return "dark"
    return "occluded" if view.edges[inner].mean() < _MAX_PLAIN_EDGE_FRACTION else None


def _measure_brightness(pixels: PixelArray) -> int:
    counts = np.bincount(pixels.ravel(), minlength=256).cumsum()
    return int(np.searchsorted(counts, _BRIGHTNESS_QUANTILE * counts[-1]))


class ImageAlarms:
    """Debounces the defects of successive frames into alarms."""

    def __init__(self, frozen_seconds: float) -> None:
        self._freeze_detector = FreezeDetector(frozen_seconds)
        self._defect_start_time: float | None = None
        self._active_reason: str | None = None

    @property
    def is_frozen(self) -> bool:
        """Whether the alarm `frozen` is active."""
        return self._active_reason == "frozen"

    def update(self, frame: Frame, defect: ImageDefect | None) -> Iterator[Alarm]:
        """Yield the alarms that `frame` raises or clears."""
        is_frozen = self._freeze_detector.update(frame)
        if not defect or self._defect_start_time is None:
            self._defect_start_time = frame.time if defect else None
        elif frame.time - self._defect_start_time >= _DEFECT_SECONDS:
            yield from self._set_reason(defect, frame.time)
        if not defect:
            yield from self._set_reason("frozen" if is_frozen else None, frame.time)

    def _set_reason(self, reason: str | None, time: float) -> Iterator[Alarm]:
        if reason != self._active_reason:
            if self._active_reason:
                yield Alarm(self._active_reason, False, time)
            if reason:
                yield Alarm(reason, True, time, f"the camera's image is {reason}")
            self._active_reason = reason
