"""Lets a call wait for the detector to load without occupying a worker that Classify needs."""

import asyncio
import math
import time

from plateful import limits
from plateful.errors import DetectorUnavailable, Overloaded
from plateful.inference.detector_loader import DetectorState
from plateful.recognition.recognizer import Recognizer

_POLL_INTERVAL_SECONDS = 0.02
"""A heuristic."""
_WAIT_FRACTION = 0.8
"""Of the time until a call's deadline. A heuristic that leaves time for the response."""


async def wait_for_detector(recognizer: Recognizer, remaining_seconds: float | None = None) -> None:
    """Return once the detector is loaded, and a missing head is fitted or the wait times out.

    `remaining_seconds` is the time until the call's deadline, if it has one.
    Raise `Overloaded` if a later call may succeed, and `DetectorUnavailable` if loading failed.
    """
    detector = recognizer.snapshot.extractor.detector
    available_seconds = math.inf if remaining_seconds is None else remaining_seconds
    deadline = time.monotonic() + min(
        limits.DETECTOR_WAIT_SECONDS, _WAIT_FRACTION * available_seconds
    )
    detector.start()
    while (state := detector.state) is DetectorState.LOADING:
        if time.monotonic() > deadline:
            raise Overloaded("the detector is still loading; a first start can take minutes")
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    if state is DetectorState.DOWNLOADING:
        raise Overloaded(detector.warnings[0])
    if state is DetectorState.FAILED:
        raise DetectorUnavailable(detector.warnings[0])
    while recognizer.snapshot.is_head_missing and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
