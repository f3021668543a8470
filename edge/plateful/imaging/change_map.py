"""Where two images of one scene differ, apart from camera motion, lighting and noise.

The constants are heuristics, chosen on synthetic pairs from coolers/teach.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product

import cv2
import numpy as np
from PIL import Image

from plateful.domain.arrays import BoolArray, FloatArray
from plateful.imaging import alignment

_WORKING_AREA_PIXELS = 416 * 416
_MIN_WORKING_SIDE, _MAX_WORKING_SIDE = 64, 1024
_WINDOW_SIDE = 9
_MAX_SHIFT_PIXELS = 3
"""A window may match anywhere within this distance, which absorbs errors of the alignment."""
_BORDER_PIXELS = 3
_BLACK_OFFSET = 30
_MIN_VARIANCE, _SHADING_VARIANCE = 0.0005, 0.004
"""In log levels: the variance in a window that is ignored, and that of a soft shadow's edge."""
_NOISE_QUANTILE, _NOISE_MARGIN = 0.25, 6
_SHADING_SIGMA_PIXELS, _SHADING_MARGIN = 5, 2
_SHADOW_TOLERANCE, _COLOUR_SCALE = 0.3, 0.2
"""In log levels: the luminance difference that is ignored, and the one that then costs 1."""
_OPPONENT_AXES = np.array([[1, 1, 1], [1.5, -1.5, 0], [0.87, 0.87, -1.73]], np.float32) / 3


@dataclass(frozen=True)
class ChangeMap:
    """Two aligned RGB images and their dissimilarity, all in a resized frame of the first."""

    before: FloatArray
    after: FloatArray
    """It has the colours of `before`, and also its pixels outside `is_visible`."""
    is_visible: BoolArray
    """Which pixels both images show."""
    dissimilarity: FloatArray
    """For each pixel, from 0 for the same content to 1 for unrelated content."""
    coarse_dissimilarity: FloatArray
    """The same without faint changes, such as those of shadows and of transparent items."""
    offsets: FloatArray
    """For each pixel, the (x, y) offset to its position in the resized second image."""

    def project_boxes(self, boxes: FloatArray, is_after: bool) -> FloatArray:
        """Return `boxes`, which are in fractions of one image's size, in pixels of this frame."""
        boxes = boxes * (self.before.shape[1::-1] * 2)
        if not is_after or not len(boxes):
            return boxes
        points = corners = boxes.reshape(-1, 2, 2)
        for _ in range(5):  # Fixed-point iteration inverts the mapping.
            points = corners - alignment.sample_image(self.offsets, points)
        return points.reshape(-1, 4)


def convert_to_log_opponent(image: FloatArray) -> FloatArray:
    """Return the smoothed luminance and two chrominances, in which a gain is an offset."""
    levels = np.log(cv2.GaussianBlur(image, (0, 0), 1) + _BLACK_OFFSET)
    return np.asarray(cv2.transform(levels, _OPPONENT_AXES))


def _sum_channels(image: FloatArray) -> FloatArray:
    return np.asarray(cv2.transform(image, np.ones((1, 3))))


def _average_windows(image: FloatArray) -> FloatArray:
    return np.asarray(cv2.blur(image, (_WINDOW_SIDE, _WINDOW_SIDE)))


def _compute_moments(image: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each window's mean colour, and its variance summed over the channels."""
    mean = _average_windows(image)
    return mean, _average_windows(_sum_channels(image * image)) - _sum_channels(mean * mean)


def compute_colour_cost(differences: FloatArray) -> FloatArray:
    """Return the cost of an image of log-opponent `differences`; a shadow costs nothing."""
    return _compute_planar_colour_cost(np.moveaxis(differences, 2, 0))


def _compute_planar_colour_cost(differences: FloatArray) -> FloatArray:
    excess = np.maximum(np.abs(differences[0]) - _SHADOW_TOLERANCE, 0)
    cost: FloatArray = (
        excess * excess + differences[1] ** 2 + differences[2] ** 2
    ) / _COLOUR_SCALE**2
    return cost


def _compute_dissimilarities(before: FloatArray, after: FloatArray) -> FloatArray:
    """Return the fine and the coarse dissimilarity of each window.

    Each is the least difference in structure and colour over small shifts.
    The structure term is 1 minus the contrast and structure terms of SSIM (Wang et al., 2004).
    """
    a, b = convert_to_log_opponent(before), convert_to_log_opponent(after)
    # Noise is constant in levels, so in log levels it is larger where the image is darker.
    noise_gain = np.exp(-2 * _average_windows(a[..., 0]))
    noise = noise_gain * np.quantile(_compute_moments(a - b)[1] / noise_gain, _NOISE_QUANTILE)
    blurred = np.asarray(cv2.GaussianBlur(a - b, (0, 0), _SHADING_SIGMA_PIXELS), np.float32)
    shading = _compute_moments(blurred)[1]
    fine_variance = np.minimum(_MIN_VARIANCE + _SHADING_MARGIN * shading, _SHADING_VARIANCE)
    ignored_variances = _NOISE_MARGIN * noise + np.stack(
        [fine_variance, np.full_like(noise, _SHADING_VARIANCE)]
    )
    b = np.pad(b, [(_MAX_SHIFT_PIXELS,) * 2] * 2 + [(0, 0)], "edge")
    (mean_a, variance_a), (mean_b, variance_b) = _compute_moments(a), _compute_moments(b)
    height, width = before.shape[:2]
    costs = np.ones((2, height, width), np.float32)
    # The loop is much faster with a contiguous plane for each channel.
    a, b, mean_a, mean_b = (np.moveaxis(x, 2, 0).copy() for x in (a, b, mean_a, mean_b))
    sum_products = partial(np.einsum, "cij,cij->ij")
    for top, left in product(range(2 * _MAX_SHIFT_PIXELS + 1), repeat=2):
        window = np.s_[..., top : top + height, left : left + width]
        covariance = _average_windows(sum_products(a, b[window]))
        covariance -= sum_products(mean_a, mean_b[window])
        variance = variance_a + variance_b[window]
        shift_costs = (variance - 2 * covariance) / (variance + ignored_variances)
        shift_costs += _compute_planar_colour_cost(mean_a - mean_b[window])
        np.minimum(costs, shift_costs, out=costs)
    return costs.clip(0)


def compute_change_map(before_image: Image.Image, after_image: Image.Image) -> ChangeMap:
    """Return the change map of two RGB images, which may differ in size."""
    scale = (_WORKING_AREA_PIXELS / before_image.width / before_image.height) ** 0.5
    size = (np.array(before_image.size) * scale).round().clip(_MIN_WORKING_SIDE, _MAX_WORKING_SIDE)
    before_pixels, after_pixels = (
        np.asarray(image.resize((int(size[0]), int(size[1])), Image.Resampling.BICUBIC))
        for image in (before_image, after_image)
    )
    homography = alignment.estimate_homography(before_pixels, after_pixels)
    before, after = before_pixels.astype(np.float32), after_pixels.astype(np.float32)
    points = alignment.refine_alignment(before, after, homography)
    kernel = np.ones((2 * _BORDER_PIXELS + 1,) * 2)
    is_visible = cv2.erode(alignment.find_visible_pixels(points).view(np.uint8), kernel) > 0
    after = alignment.match_colours(before, alignment.sample_image(after, points), is_visible)
    after = np.where(is_visible[..., None], after, before)
    offsets = points - alignment.create_pixel_grid(before.shape)
    dissimilarity, coarse_dissimilarity = _compute_dissimilarities(before, after)
    return ChangeMap(before, after, is_visible, dissimilarity, coarse_dissimilarity, offsets)
