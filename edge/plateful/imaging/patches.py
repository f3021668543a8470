"""Recognition of one object in two images by its pixels, at any rotation.

The constants are heuristics, chosen on synthetic pairs from coolers/teach.
"""

from functools import cached_property

import cv2
import numpy as np

from plateful.domain.arrays import FloatArray
from plateful.imaging.change_map import compute_colour_cost, convert_to_log_opponent

_OBJECT_SIDE_PIXELS = 24
"""The geometric mean of a box's sides, after resampling."""
_TEMPLATE_FRACTION = 0.75
"""The central part of a box's sides that is compared; the rest is often background."""
_SEARCH_PIXELS = 5
_MAX_SIZE_RATIO = 1.5
_ROTATIONS_DEGREES = (-6, 6, *range(0, 360, 12))


class Patch:
    """The pixels in and around one box of an RGB image."""

    def __init__(self, image: FloatArray, box: FloatArray) -> None:
        self._size = np.maximum(box[2:] - box[:2], 1)
        self._side = float(np.sqrt(self._size.prod()))
        scale = min(_OBJECT_SIDE_PIXELS / self._side, 1)
        extent = int(2 * self._size.max()) + 2 * _SEARCH_PIXELS
        x, y = (box[:2] + box[2:]) / 2
        crop = cv2.getRectSubPix(image.astype(np.uint8), (extent, extent), (x, y))
        crop = cv2.resize(crop, None, None, scale, scale, cv2.INTER_AREA)
        self._scale = len(crop) / extent
        self._features = convert_to_log_opponent(crop.astype(np.float32))

    def _resample(self, size: FloatArray, scale: float, degrees: float = 0) -> FloatArray:
        """Return `size` pixels about the centre, at `scale` times the image's resolution."""
        centre = (len(self._features) - 1) / 2
        transform = cv2.getRotationMatrix2D((centre, centre), degrees, scale / self._scale)
        width, height = np.ceil(size).astype(int).tolist()
        transform[:, 2] += (width - 1) / 2 - centre, (height - 1) / 2 - centre
        return np.asarray(
            cv2.warpAffine(
                self._features, transform, (width, height), borderMode=cv2.BORDER_REPLICATE
            )
        )

    @cached_property
    def _template(self) -> FloatArray:
        return self._resample(self._size * self._scale * _TEMPLATE_FRACTION, self._scale)

    @cached_property
    def contrast(self) -> float:
        """The standard deviation of the log-opponent colours inside the box."""
        return float(np.sqrt(self._template.var(axis=(0, 1)).sum()))

    def compute_correlation(self, other: "Patch", scale: float = 1) -> float:
        """Return the best normalised cross-correlation with `other`, over shifts and rotations.

        `other` is magnified by `scale`. The result is 0 if the sizes or the mean colours differ.
        """
        mean, other_mean = (p._template.mean(axis=(0, 1), keepdims=True) for p in (self, other))
        size_ratio = max(self._side / other._side, other._side / self._side)
        if size_ratio > _MAX_SIZE_RATIO or compute_colour_cost(mean - other_mean).item() > 1:
            return 0
        size = np.add(self._template.shape[1::-1], 2.0 * _SEARCH_PIXELS)
        rotations = (
            other._resample(size, self._scale * scale, angle) for angle in _ROTATIONS_DEGREES
        )
        return max(
            float(cv2.matchTemplate(rotation, self._template, cv2.TM_CCOEFF_NORMED).max())
            for rotation in rotations
        )
