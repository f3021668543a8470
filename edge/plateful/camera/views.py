"""Comparison of thumbnails that is invariant to exposure, flicker and soft shadows.

Illumination is multiplicative and smooth, so a band-pass filter of the logarithm removes it
(homomorphic filtering: Oppenheim, Schafer and Stockham, 1968). The constants are heuristics, set on
synthetic videos of the `teach` images.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from plateful.domain.arrays import BoolArray, FloatArray, PixelArray
from plateful.domain.detections import Box

_LOG_LEVELS = np.log(np.arange(256, dtype=np.float32) + 40)
"""The offset bounds the amplification of noise in dark pixels."""
_FINE_SIGMA_PIXELS, _COARSE_SIGMA_PIXELS = 0.8, 2.0
_MIN_RESPONSE, _NOISE_FACTOR = 0.03, 3.0
_RELATIVE_TOLERANCE, _RELATIVE_MOTION_TOLERANCE = 0.3, 0.25
"""These absorb the clipping of highlights at a higher exposure."""
_VIBRATION_PIXELS = 0.6
_MAX_GAIN_CHANGE, _MAX_CHROMA_CHANGE = 0.55, 0.15
"""In units of the logarithm."""
_MAX_CENTRE_CHANGE = 0.03
_BORDER_MARGIN = 0.03
CENTRE_BOX = 0.25, 0.25, 0.75, 0.75
"""A tray overlaps this part of the image, and a customer beside the counter does not."""
INNER_BOX = 0.1, 0.1, 0.9, 0.9
"""Excludes the border, where a camera may draw a timestamp."""
MIN_OBJECT_PIXELS = 20
"""The smallest change that can be an item."""


@dataclass(frozen=True, eq=False)
class View:
    """The illumination-invariant features of a thumbnail."""

    levels: FloatArray
    """The smoothed logarithm of each colour channel."""
    detail: FloatArray
    """Its band-pass response."""
    noise: float = 0
    """The median magnitude of that response's change between frames, in levels of 0 to 255."""

    @classmethod
    def from_thumbnail(cls, thumbnail: PixelArray, noise: float = 0) -> "View":
        """Return the features of an RGB `thumbnail`."""
        levels = _blur(cv2.LUT(thumbnail, _LOG_LEVELS), _FINE_SIGMA_PIXELS)
        return cls(levels, levels - _blur(levels, _COARSE_SIGMA_PIXELS), noise)

    @cached_property
    def threshold(self) -> FloatArray:
        """The smallest response that is not noise. The logarithm amplifies noise in dark pixels."""
        noise_floor = _NOISE_FACTOR * self.noise / self._intensity
        return cast(FloatArray, np.maximum(noise_floor, _MIN_RESPONSE))

    @cached_property
    def _intensity(self) -> FloatArray:
        return cast(FloatArray, np.exp(self.levels[..., 1]))

    @cached_property
    def _envelope(self) -> tuple[FloatArray, FloatArray]:
        """The lowest and highest response within `_VIBRATION_PIXELS` of each pixel."""
        lowest, highest = (
            self.detail
            + _VIBRATION_PIXELS * (operation(self.detail, _create_kernel(1)) - self.detail)
            for operation in (cv2.erode, cv2.dilate)
        )
        return lowest, highest

    @cached_property
    def amplitude(self) -> FloatArray:
        """The strongest response near each pixel."""
        return cast(FloatArray, cv2.dilate(_compute_magnitude(self.detail), _create_kernel(1)))

    @cached_property
    def edges(self) -> BoolArray:
        """The pixels that are on an edge or in a texture."""
        return _compute_magnitude(self.detail) > self.threshold

    def find_changes(self, other: "View") -> BoolArray:
        """Return the pixels at which an edge appeared, vanished or moved."""
        return self._exceeds_tolerance(other, self.detail - other.detail, _RELATIVE_TOLERANCE)

    def find_motion(self, other: "View") -> BoolArray:
        """Return the changes that a vibration of the camera or a trembling hand cannot explain."""
        (lowest, highest), (other_lowest, other_highest) = self._envelope, other._envelope
        excess = np.maximum(
            np.maximum(self.detail - other_highest, other_lowest - self.detail),
            np.maximum(other.detail - highest, lowest - other.detail),
        )
        return self._exceeds_tolerance(other, np.maximum(excess, 0), _RELATIVE_MOTION_TOLERANCE)

    def measure_noise(self, previous: "View") -> float:
        """Return an estimate of `noise`, which is too high if most of the image moved."""
        differences = _compute_magnitude(self.detail - previous.detail) * self._intensity
        return float(np.median(differences[::3, ::3]))

    def _exceeds_tolerance(
        self, other: "View", difference: FloatArray, relative: float
    ) -> BoolArray:
        tolerance = relative * np.maximum(self.amplitude, other.amplitude)
        return _compute_magnitude(difference) > tolerance + np.maximum(
            self.threshold, other.threshold
        )

    def find_colour_changes(self, other: "View") -> BoolArray:
        """Return the pixels whose colour differs by more than a change of exposure explains."""
        difference = self.levels - other.levels
        gain = difference.mean(axis=2)
        chroma = _compute_magnitude(difference - gain[..., None])
        return np.logical_or(np.abs(gain) > _MAX_GAIN_CHANGE, chroma > _MAX_CHROMA_CHANGE)

    def has_same_centre(self, other: "View") -> bool:
        """Return whether the centres of the views show the same scene."""
        centre = fill_boxes(self.edges.shape, [CENTRE_BOX])
        return (
            compute_coverage(self.find_changes(other), centre) < _MAX_CENTRE_CHANGE
            and compute_coverage(self.find_colour_changes(other), centre) < 0.5
        )

    def keep_detail(self, mask: BoolArray) -> "View":
        """Return this view with no edges outside `mask`."""
        return replace(self, detail=self.detail * mask[..., None])

    def merge(self, other: "View", mask: BoolArray) -> "View":
        """Return this view with the pixels of `other` inside `mask`."""
        return View(
            np.where(mask[..., None], other.levels, self.levels),
            np.where(mask[..., None], other.detail, self.detail),
            other.noise,
        )

    def translate(self, offset: tuple[float, float]) -> "View":
        """Return this view, moved by `offset` (x, y) pixels."""
        levels = translate_image(self.levels, offset, cv2.BORDER_REPLICATE)
        return View(levels, translate_image(self.detail, offset), self.noise)


def translate_image(
    image: FloatArray, offset: tuple[float, float], border: int = cv2.BORDER_CONSTANT
) -> FloatArray:
    """Return `image` moved by `offset` (x, y) pixels. The default `border` is zeros."""
    matrix = np.array([[1, 0, offset[0]], [0, 1, offset[1]]], np.float32)
    return cast(
        FloatArray,
        cv2.warpAffine(image, matrix, (image.shape[1], image.shape[0]), borderMode=border),
    )


def dilate_mask(mask: BoolArray, radius: int) -> BoolArray:
    """Return `mask` grown by `radius` pixels."""
    return cv2.dilate(mask.view(np.uint8), _create_kernel(radius)).view(np.bool_)


def fill_convex_hull(mask: BoolArray) -> BoolArray:
    """Return the convex hull of `mask`."""
    hull = np.zeros(mask.shape, np.uint8)
    if mask.any():
        cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(mask.view(np.uint8))), 1)
    return hull.view(np.bool_)


def fill_boxes(shape: tuple[int, ...], boxes: Iterable[Box], scale: float = 1) -> BoolArray:
    """Return the union of `boxes`, in fractions of the image, each scaled about its centre."""
    mask = np.zeros(shape[:2], np.bool_)
    for box in boxes:
        mask[get_box_slices(shape, box, scale)] = True
    return mask


def get_box_slices(shape: tuple[int, ...], box: Box, scale: float = 1) -> tuple[slice, slice]:
    """Return the rows and columns of `box`, in fractions of the image, scaled about its centre."""

    def get_slice(start: float, stop: float, length: int) -> slice:
        margin = (1 - scale) * (stop - start) / 2
        return slice(*(max(round(edge * length), 0) for edge in (start + margin, stop - margin)))

    return get_slice(box[1], box[3], shape[0]), get_slice(box[0], box[2], shape[1])


def touches_border(box: Box) -> bool:
    """Return whether `box`, in fractions of the image, reaches the image's border."""
    return min(box) < _BORDER_MARGIN or max(box) > 1 - _BORDER_MARGIN


def compute_coverage(mask: BoolArray, region: BoolArray) -> float:
    """Return the fraction of `region` that is in `mask`; 0 for an empty region."""
    return int(np.count_nonzero(mask & region)) / max(int(np.count_nonzero(region)), 1)


def _blur(image: NDArray[Any], sigma: float) -> FloatArray:
    return cast(FloatArray, cv2.GaussianBlur(image, (0, 0), sigma))


def _create_kernel(radius: int) -> NDArray[np.uint8]:
    return np.ones((2 * radius + 1,) * 2, np.uint8)


def _compute_magnitude(image: FloatArray) -> FloatArray:
    """Return the largest absolute value of the channels. `max(axis=2)` is many times slower."""
    image = np.abs(image)
    return cast(FloatArray, np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2]))
