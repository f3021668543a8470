"""Measures memory pressure: how far the resident set is above its recent minimum."""

import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from plateful import limits
from plateful.imaging.budget import decode_budget

T = TypeVar("T")


class GrowthMonitor:
    """The growth of the resident set over a baseline.

    The baseline is the minimum over `limits.STREAM_TIMEOUT_SECONDS`, the longest that an upload may
    take.
    """

    def __init__(self) -> None:
        self._samples: deque[int] = deque(maxlen=limits.STREAM_TIMEOUT_SECONDS)
        self._sampled_at = self._exempt_until = float("-inf")

    def sample_baseline(self) -> None:
        """Record the resident set, at most once a second."""
        if self._exempt_until > self._sampled_at:
            self._samples.clear()
        if not self._samples or time.monotonic() > self._sampled_at + 1:
            self._samples.append(_get_resident_bytes())
            self._sampled_at = time.monotonic()

    def get_growth_bytes(self) -> int:
        """Return the growth over the baseline, less decodes, which have their own limit."""
        if not self._samples or self._exempt_until > self._sampled_at:
            return 0
        return _get_resident_bytes() - min(self._samples) - decode_budget.reserved_bytes

    def run_exempt(self, function: Callable[..., T], *arguments: object) -> T:
        """Run `function`; its memory, such as an engine's, joins the baseline. Not reentrant."""
        self._exempt_until = float("inf")
        try:
            return function(*arguments)
        finally:
            self._exempt_until = time.monotonic()


def _get_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")


growth_monitor = GrowthMonitor()
