"""Measures of whether an image is badly exposed, blurred or occluded, with no reference image.

Each measure is an extreme quantile, so it describes the best part of the image: a kiosk's camera
also sees a dark floor and a plain table. The thresholds lie outside the range of the `teach` images
of the benchmarks' tray data sets.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from plateful.domain.arrays import FloatArray

_ANALYSIS_SIDE_PIXELS = 256
"""The shorter side at which a larger image is measured, so that its resolution has no effect."""
_BRIGHTNESS_QUANTILE, _EDGE_QUANTILE = 0.99, 0.998
_REBLUR_SIGMA_PIXELS = 2
_MIN_BRIGHTNESS, _MAX_BLACK_LEVEL = 0.25, 0.85
_MIN_SHARPNESS = 1.35
_MIN_EDGE_CONTRAST = 0.02


@dataclass(frozen=True)
class ImageQuality:
    """The measures of one image."""

    brightness: float
    """The value (as in HSV) of the brightest pixels, from 0 to 1."""
    black_level: float
    """The value of the darkest pixels."""
    sharpness: float
    """The factor by which a further blur weakens the strongest edges: 1 if they are already wide.

    After Crete et al., "The Blur Effect", SPIE Human Vision and Electronic Imaging, 2007.
    """
    edge_contrast: float
    """The luminance gradient of the strongest edges after that blur, which removes sensor noise."""

    @property
    def is_dark(self) -> bool:
        """Whether no part of the image is lit."""
        return self.brightness < _MIN_BRIGHTNESS

    @property
    def is_overexposed(self) -> bool:
        """Whether every part of the image is close to saturation."""
        return self.black_level > _MAX_BLACK_LEVEL

    @property
    def is_occluded(self) -> bool:
        """Whether a well exposed image has no edges, as with a covered or fogged lens."""
        return not (self.is_dark or self.is_overexposed) and self.edge_contrast < _MIN_EDGE_CONTRAST

    @property
    def is_blurred(self) -> bool:
        """Whether a lit image has edges, but none that is sharp."""
        has_edges = not self.is_dark and self.edge_contrast >= _MIN_EDGE_CONTRAST
        return has_edges and self.sharpness < _MIN_SHARPNESS


def measure_image_quality(image: Image.Image) -> ImageQuality:
    """Return the measures of an RGB `image`."""
    scale = min(
        _ANALYSIS_SIDE_PIXELS / min(image.size), 4 * _ANALYSIS_SIDE_PIXELS / max(image.size)
    )
    if scale < 1:
        size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        image = image.resize(size, Image.Resampling.BOX)
    values = reduce(ImageChops.lighter, image.split())
    brightness = _compute_quantile(values, _BRIGHTNESS_QUANTILE)
    black_level = _compute_quantile(values, 1 - _BRIGHTNESS_QUANTILE)
    luminance = image.convert("L")
    edges = _measure_edge_gradients(luminance)
    blurred_edges = _measure_edge_gradients(
        luminance.filter(ImageFilter.GaussianBlur(_REBLUR_SIGMA_PIXELS))
    )
    # The minimum over the directions detects motion blur, which spares the edges along the motion.
    has_edges = blurred_edges >= blurred_edges.max() / 4
    sharpness = (edges / np.maximum(blurred_edges, 1 / 255))[has_edges].min()
    return ImageQuality(brightness, black_level, float(sharpness), float(blurred_edges.max()))


def _measure_edge_gradients(luminance: Image.Image) -> FloatArray:
    """Return the strongest edges' change over two pixels, vertically and horizontally."""
    levels = np.pad(np.asarray(luminance, np.int16), 1, "edge")
    differences = levels[2:] - levels[:-2], levels[:, 2:] - levels[:, :-2]
    images = (Image.fromarray(np.abs(values).astype(np.uint8)) for values in differences)
    return np.array([_compute_quantile(image, _EDGE_QUANTILE) for image in images])


def _compute_quantile(levels: Image.Image, fraction: float) -> float:
    """Return a quantile of an 8-bit greyscale image, from 0 to 1. Sorting would be 10x slower."""
    cumulative_counts = np.cumsum(levels.histogram())
    return int(np.searchsorted(cumulative_counts, fraction * cumulative_counts[-1])) / 255
