"""Detects a frozen image, also behind an encoder that keeps running.

An encoder does not repeat a frozen image exactly: it refines it slightly, and each keyframe causes
a spike in the difference between frames. A clean live image can look the same, except that its
keyframes differ from each other. The thresholds were measured with x264 and MPEG-4.
"""

from collections import deque

import cv2
import numpy as np

from plateful.camera.frames import Frame
from plateful.domain.arrays import PixelArray

DEFAULT_FROZEN_SECONDS = 5.0
_MAX_EXACT_DIFFERENCE, _MAX_REFINEMENT_DIFFERENCE = 0.002, 0.04
"""The mean absolute difference between thumbnails, in levels."""
_MAX_SPIKE_FRAMES, _SPIKE_HISTORY_LENGTH = 2, 6
_MIN_NOISY_FRACTION, _NOISE_FRAME_COUNT = 0.4, 600


class FreezeDetector:
    """Tracks the current run of frames with no new content."""

    def __init__(self, frozen_seconds: float) -> None:
        self._frozen_seconds = frozen_seconds or float("inf")
        self._previous: PixelArray | None = None
        self._spikes: deque[PixelArray] = deque(maxlen=_SPIKE_HISTORY_LENGTH)
        self._spike_length = self._frame_count = self._exact_surplus = 0
        self._changed_fraction, self._start_time = 0.0, 0.0
        self._was_noisy = False
        """Whether the frames before the run changed widely, so that stillness is a fault."""

    def update(self, frame: Frame) -> bool:
        """Return whether the image is frozen at `frame`."""
        previous, self._previous = self._previous, frame.thumbnail
        if previous is None:
            self._start_time = frame.time
            return False
        self._frame_count = min(self._frame_count + 1, _NOISE_FRAME_COUNT)
        fraction = np.count_nonzero(frame.thumbnail != previous) / previous.size
        self._changed_fraction += float(fraction - self._changed_fraction) / self._frame_count
        difference = _measure_difference(frame.thumbnail, previous)
        self._spike_length = (
            self._spike_length + 1 if difference > _MAX_REFINEMENT_DIFFERENCE else 0
        )
        self._exact_surplus += 1 if difference <= _MAX_EXACT_DIFFERENCE else -1
        if self._spike_length and not self._is_keyframe(frame.thumbnail):
            self._start_time, self._exact_surplus = frame.time, 0
            self._was_noisy = self._changed_fraction >= _MIN_NOISY_FRACTION
        is_repeated = self._was_noisy or self._exact_surplus > 0
        return is_repeated and frame.time - self._start_time >= self._frozen_seconds

    def _is_keyframe(self, thumbnail: PixelArray) -> bool:
        """Return whether a spike can be a keyframe of a frozen image, and remember it."""
        if self._spike_length > _MAX_SPIKE_FRAMES:
            return False
        is_known = any(
            _measure_difference(thumbnail, spike) <= _MAX_REFINEMENT_DIFFERENCE
            for spike in self._spikes
        )
        self._spikes.append(thumbnail)
        return is_known or self._was_noisy


def _measure_difference(first: PixelArray, second: PixelArray) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / first.size
