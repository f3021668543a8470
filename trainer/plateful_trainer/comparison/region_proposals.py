"""Region proposals with no network: plates by Hough circles, and colour segmentation.

They follow Matsuda, Hoashi and Yanai, "Recognition of Multiple-Food Images by Detecting Candidate
Regions", ICME 2012. All sizes and thresholds are heuristics.
"""

import cv2
import numpy as np
from PIL import Image

from plateful.domain.arrays import BoolArray, FloatArray, PixelArray
from plateful.imaging.grabcut import find_components

_PROPOSAL_SIDE_PIXELS = 160
_LAB_WEIGHTS = (0.25, 1, 1)
"""Lightness has a low weight in colour distances, because shading changes it."""
_MIN_AREA_FRACTION, _MAX_BOX_FRACTION = 0.004, 0.5
"""The bounds on a proposed component's area and on its box's, as fractions of the image's."""
_MIN_EXTENT, _MAX_ASPECT_RATIO = 0.4, 5
"""The extent is the fraction of its box that a component covers."""
_MAX_PLATE_COUNT = 4
_HOUGH_INVERSE_RESOLUTION, _CANNY_THRESHOLD, _MIN_HOUGH_VOTES = 1.5, 60, 30
_RIM_INNER_RADIUS, _RIM_OUTER_RADIUS, _FOOD_RADIUS = 0.8, 0.95, 0.9
"""As fractions of a plate's radius."""
_MIN_RIM_COLOUR_DISTANCE = 16
"""In weighted 8-bit CIELAB units."""
_COLOUR_CLUSTER_COUNT, _KMEANS_ITERATIONS = 5, 6


def propose_by_hough_circles(image: Image.Image) -> FloatArray:
    """Return normalised boxes of the regions on a plate whose colour differs from its rim's.

    Plates are found by the circle Hough transform on Canny edges.
    """
    lab = create_lab_thumbnail(image)
    side, lightness = min(lab.shape[:2]), cv2.GaussianBlur(lab[..., 0], (0, 0), 1)
    circles = cv2.HoughCircles(
        lightness,
        cv2.HOUGH_GRADIENT,
        dp=_HOUGH_INVERSE_RESOLUTION,
        minDist=side / 4 + 1,
        param1=_CANNY_THRESHOLD,
        param2=_MIN_HOUGH_VOTES,
        minRadius=side // 8,
        maxRadius=side // 2,
    )
    y, x = np.indices(lightness.shape)
    boxes = [np.zeros((0, 4), np.float32)]
    for centre_x, centre_y, radius in () if circles is None else circles[0, :_MAX_PLATE_COUNT]:
        radii = np.hypot(x - centre_x, y - centre_y) / max(radius, 1)
        if len(rim := lab[(radii > _RIM_INNER_RADIUS) & (radii < _RIM_OUTER_RADIUS)]):
            distances = np.linalg.norm((lab - np.median(rim, axis=0)) * _LAB_WEIGHTS, axis=2)
            is_food = (radii < _FOOD_RADIUS) & (distances > _MIN_RIM_COLOUR_DISTANCE)
            boxes.append(_compute_component_boxes(is_food))
    return np.vstack(boxes)


def propose_by_colour(image: Image.Image) -> FloatArray:
    """Return normalised boxes of the regions of uniform colour, by k-means in CIELAB."""
    lab = cv2.GaussianBlur(create_lab_thumbnail(image), (0, 0), 1.5)
    points = (lab.reshape(-1, 3) * _LAB_WEIGHTS).astype(np.float32)
    cv2.setRNGSeed(0)
    criteria = (cv2.TERM_CRITERIA_MAX_ITER, _KMEANS_ITERATIONS, 0)
    cluster_count = min(_COLOUR_CLUSTER_COUNT, len(points))
    clusters = cv2.kmeans(points, cluster_count, np.zeros(0), criteria, 1, cv2.KMEANS_PP_CENTERS)[1]
    cluster_map = clusters.reshape(lab.shape[:2])
    return np.vstack([_compute_component_boxes(cluster_map == k) for k in range(cluster_count)])


def create_lab_thumbnail(image: Image.Image) -> PixelArray:
    """Return a small copy of `image` in 8-bit CIELAB."""
    thumbnail = image.copy()
    thumbnail.thumbnail((_PROPOSAL_SIDE_PIXELS,) * 2, Image.Resampling.BOX)
    return np.asarray(cv2.cvtColor(np.asarray(thumbnail), cv2.COLOR_RGB2LAB))


def _compute_component_boxes(mask: BoolArray) -> FloatArray:
    """Return the normalised boxes of the components of `mask` with a plausible size and shape."""
    components = find_components(mask).astype(np.float32)
    origins, sizes, areas = components[:, :2], components[:, 2:4], components[:, cv2.CC_STAT_AREA]
    box_areas = sizes.prod(axis=1)
    is_plausible = (
        (areas > _MIN_AREA_FRACTION * mask.size)
        & (box_areas < _MAX_BOX_FRACTION * mask.size)
        & (areas > _MIN_EXTENT * box_areas)
        & (sizes.max(axis=1) < _MAX_ASPECT_RATIO * sizes.min(axis=1))
    )
    boxes: FloatArray = np.hstack([origins, origins + sizes])[is_plausible] / (mask.shape[::-1] * 2)
    return boxes
