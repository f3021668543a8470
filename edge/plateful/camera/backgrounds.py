"""The known views of the empty counter. The constants are heuristics."""

from collections import deque

import numpy as np

from plateful.camera.views import View, compute_coverage, dilate_mask
from plateful.domain.arrays import BoolArray

_MAX_VIEW_COUNT = 4
_MIN_HIDDEN_FRACTION, _MIN_TEXTURE = 0.7, 0.1
_EXPOSURE_INTERVAL_SECONDS = 2.0


class Backgrounds:
    """A few views with no items. One that is seen again is kept longest."""

    def __init__(self) -> None:
        self.views: deque[View] = deque(maxlen=_MAX_VIEW_COUNT)
        self._exposure_time = float("-inf")

    def add_view(self, view: View) -> None:
        """Add `view`, in place of the least recently seen one if there are too many."""
        self.views.appendleft(view)

    def contains(self, view: View) -> bool:
        """Return whether the centre of `view` is that of a known view."""
        return self._find_match(view) is not None

    def find_foreground(self, view: View) -> BoolArray:
        """Return the edges of `view` that the most similar known view lacks."""
        masks = [view.edges & view.find_changes(background) for background in self.views]
        return min(masks, key=np.count_nonzero, default=view.edges)

    def is_hidden_in(self, view: View) -> bool:
        """Return whether most of `view` differs from every known view."""
        return all(
            _measure_hidden_fraction(known, view) >= _MIN_HIDDEN_FRACTION for known in self.views
        )

    def track_exposure(self, view: View, time: float) -> None:
        """Follow gradual changes of the light, so that a plain counter never looks like a cover."""
        if time - self._exposure_time >= _EXPOSURE_INTERVAL_SECONDS:
            self._exposure_time = time
            if match := self._find_match(view):
                self.views.remove(match)
                self.views.appendleft(View(view.levels, match.detail, match.noise))

    def _find_match(self, view: View) -> View | None:
        return next(filter(view.has_same_centre, self.views), None)


def _measure_hidden_fraction(background: View, view: View) -> float:
    """Return the fraction of `background` whose edges or colour `view` lacks."""
    changes = dilate_mask(view.find_changes(background), 2) | view.find_colour_changes(background)
    is_textured = background.edges.mean() >= _MIN_TEXTURE
    return compute_coverage(changes, background.edges) if is_textured else float(changes.mean())
