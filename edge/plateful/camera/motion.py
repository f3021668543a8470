"""Per-pixel motion over a short window of frames."""

from collections import deque
from dataclasses import replace

import numpy as np

from plateful.camera.frames import Frame
from plateful.camera.views import View, dilate_mask
from plateful.domain.arrays import BoolArray

DEFAULT_SETTLE_SECONDS = 0.25
"""With the sampling interval, this keeps the delay after a tray stops under 0.5 s."""
_MOTION_RADIUS_PIXELS = 2
"""Closes the gaps at the zero crossings of a moving edge's response."""
_NOISE_FRAME_COUNT, _MAX_NOISE = 100, 2.5
"""Heuristics. The noise is the lower quartile over these frames, as some have motion."""


class MotionWindow:
    """The newest frames that span `settle_seconds`, and what moved in them."""

    def __init__(self, settle_seconds: float) -> None:
        self._settle_seconds = settle_seconds
        self._views: deque[View] = deque()
        self._step_masks: deque[BoolArray] = deque()
        self._noise_estimates: deque[float] = deque(maxlen=_NOISE_FRAME_COUNT)
        self.frames: deque[Frame] = deque()
        self.moving: BoolArray = np.ones((), np.bool_)
        """The pixels that moved in the window; all of them until it is full."""

    def add_frame(self, frame: Frame) -> View:
        """Advance the window to `frame`, and return its features."""
        view = View.from_thumbnail(frame.thumbnail)
        if self._views:
            self._noise_estimates.append(view.measure_noise(self._views[-1]))
            noise = sorted(self._noise_estimates)[len(self._noise_estimates) // 4]
            view = replace(view, noise=min(noise, _MAX_NOISE))
        self._step_masks.append(view.find_motion(self._views[-1] if self._views else view))
        self._views.append(view)
        self.frames.append(frame)
        start_time = frame.time - self._settle_seconds
        while len(self.frames) > 2 and self.frames[1].time <= start_time:
            for entries in (self._views, self._step_masks, self.frames):
                entries.popleft()
        if self.frames[0].time > start_time:
            self.moving = np.ones_like(view.edges)
            return view
        # The oldest frame shows slow drift, and the steps show what passed and has gone.
        masks = [view.find_motion(self._views[0]), *list(self._step_masks)[1:]]
        self.moving = dilate_mask(np.logical_or.reduce(masks), _MOTION_RADIUS_PIXELS)
        return view
