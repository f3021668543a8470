"""Box refinement by GrabCut, after Kawano and Yanai. Import this lazily: it loads OpenCV.

All sizes and thresholds are heuristics.
"""

import cv2
import numpy as np
from PIL import Image

from plateful.domain.arrays import BoolArray, IntArray
from plateful.domain.detections import Box

cv2.setNumThreads(1)  # The inference engine needs the other cores.

_GRABCUT_SIDE_PIXELS, _GRABCUT_ITERATIONS = 96, 3
_GRABCUT_MODEL_SHAPE = (1, 65)
"""OpenCV's layout of a Gaussian mixture: 5 components of 13 parameters."""
_MIN_FOREGROUND_FRACTION = 0.05
"""Of the box's area. With less foreground, the segmentation counts as failed."""
_MIN_COMPONENT_FRACTION = 0.2
"""Of the largest foreground component's area. Smaller components are ignored."""


def tighten_box(image: Image.Image, box: Box) -> Box:
    """Return the bounding box of the foreground in `box`, or `box` if there is almost none.

    The segmentation is GrabCut (Rother, Kolmogorov and Blake, SIGGRAPH 2004).
    """
    side, margin = _GRABCUT_SIDE_PIXELS, np.subtract(box[2:], box[:2]) / 4
    context = np.clip([box[:2] - margin, box[2:] + margin], 0, image.size)
    scale = side / (context[1] - context[0])
    resized = image.resize((side, side), Image.Resampling.BOX, tuple(context.ravel()))
    # GrabCut needs background pixels, so the rectangle always excludes the border.
    corners = np.clip((np.reshape(box, (2, 2)) - context[0]) * scale, 1, side - 1).round()
    rect = [*corners[0].astype(int).tolist(), *(corners[1] - corners[0]).astype(int).tolist()]
    mask = np.zeros((side, side), np.uint8)
    cv2.setRNGSeed(0)  # The generator is thread-local. The seed makes the result deterministic.
    models = np.zeros(_GRABCUT_MODEL_SHAPE), np.zeros(_GRABCUT_MODEL_SHAPE)
    cv2.grabCut(
        np.asarray(resized), mask, rect, *models, _GRABCUT_ITERATIONS, cv2.GC_INIT_WITH_RECT
    )
    components = find_components((mask & 1) == 1)  # GC_FGD and GC_PR_FGD are the odd values.
    areas = components[:, cv2.CC_STAT_AREA]
    if areas.sum() < _MIN_FOREGROUND_FRACTION * rect[2] * rect[3]:
        return box
    components = components[areas >= _MIN_COMPONENT_FRACTION * areas.max()]
    origins, sizes = components[:, :2], components[:, 2:4]
    bounds = [origins.min(axis=0), (origins + sizes).max(axis=0)]
    left, top, right, bottom = (bounds / scale + context[0]).ravel().tolist()
    return left, top, right, bottom


def find_components(mask: BoolArray) -> IntArray:
    """Return (left, top, width, height, area) of each connected component, after a 3x3 opening."""
    opened = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    return np.asarray(cv2.connectedComponentsWithStats(opened)[2][1:])
