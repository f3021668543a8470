"""Detects that a camera has moved, from the edges that stay in place while the items change.

One image cannot tell a moved camera from another tray. The mean edge map of several different
scenes keeps only the counter and its surroundings, and those change only with the camera's pose.
`benchmarks.status_warnings` measures the constants' effect on the `teach` images of a kiosk.
"""

from collections import deque

import numpy as np
from PIL import Image, ImageFilter

from plateful.domain.arrays import FloatArray

SCENE_COUNT = 10
"""The number of different scenes that are averaged."""
_MAP_SIDE_PIXELS = 64
EDGE_MAP_SHAPE = 2, _MAP_SIDE_PIXELS, _MAP_SIDE_PIXELS
_SOFT_GRADIENT = 0.06
"""The change in log luminance at which an edge has half its full length."""
_MIN_FIXED_LENGTH = 0.55
"""The length of a mean edge vector from which it is taken for a fixed edge."""
_MIN_FIXED_SHARE = 0.03
"""The share of pixels with fixed edges, below which the images are not from a fixed camera."""
_MIN_CHANGED_SHARE, _MIN_CHANGED_LENGTH = 0.02, 0.8
"""Two scenes differ if this share of their edge vectors differs by this length."""
MIN_RETAINED_SHARE = 0.5
"""The camera has moved if `measure_retained_share` is lower."""


def compute_edge_map(image: Image.Image) -> FloatArray:
    """Return a small map of gradient vectors shorter than 1, which barely depends on the light."""
    small = image.convert("L").resize((_MAP_SIDE_PIXELS,) * 2, Image.Resampling.BOX)
    levels = np.asarray(small.filter(ImageFilter.GaussianBlur(0.7)), np.float32)
    gradients = np.array(np.gradient(np.log(levels + 16)))
    edge_map: FloatArray = gradients / (np.hypot(*gradients) + _SOFT_GRADIENT / 2)
    return edge_map


class SceneWindow:
    """The edge maps of a camera's latest different scenes."""

    def __init__(self) -> None:
        self._edge_maps: deque[FloatArray] = deque(maxlen=SCENE_COUNT)

    @property
    def is_full(self) -> bool:
        """Whether it has `SCENE_COUNT` scenes."""
        return len(self._edge_maps) == SCENE_COUNT

    def add_scene(self, edge_map: FloatArray) -> bool:
        """Add `edge_map` unless it repeats a scene, and return whether it was added."""
        for other in self._edge_maps:
            if np.mean(np.hypot(*(edge_map - other)) > _MIN_CHANGED_LENGTH) < _MIN_CHANGED_SHARE:
                return False
        self._edge_maps.append(edge_map)
        return True

    def compute_mean(self) -> FloatArray:
        """Return the mean edge map."""
        mean: FloatArray = np.mean(self._edge_maps, axis=0)
        return mean


def select_fixed_edges(mean: FloatArray) -> FloatArray | None:
    """Return a mean edge map with only its fixed edges, or None if there are too few."""
    is_fixed = np.hypot(*mean) > _MIN_FIXED_LENGTH
    return mean * is_fixed if is_fixed.mean() >= _MIN_FIXED_SHARE else None


def measure_retained_share(reference: FloatArray, edge_map: FloatArray) -> float:
    """Return how much of the fixed edges `reference` is in `edge_map`: about 1 for one pose."""
    return float(np.vdot(reference, edge_map) / np.vdot(reference, reference))
