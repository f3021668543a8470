"""Frames as the trackers receive them, and their temporal aggregation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np

from plateful.domain.arrays import BoolArray, PixelArray

THUMBNAIL_PIXEL_COUNT = 16_000
"""An item of a twenty-fourth of the width, the detector's limit, spans 6 pixels at this area."""
MIN_FRAME_INTERVAL_SECONDS = 0.09
"""Frames are analysed at about 10 Hz. A heuristic."""


@dataclass
class Frame:
    """The region of interest of one video frame."""

    time: float
    """Seconds on the source's clock, which never goes back."""
    thumbnail: PixelArray
    """RGB, of the same size for all frames of a source."""
    load_pixels: Callable[[], PixelArray] | None
    """Returns RGB at full resolution. None if a live source's backlog released the pixels."""


def compute_thumbnail_size(width: int, height: int) -> tuple[int, int]:
    """Return the width and height of an image's thumbnail."""
    scale = (THUMBNAIL_PIXEL_COUNT / (width * height)) ** 0.5
    return max(round(width * scale), 16), max(round(height * scale), 16)


def aggregate_frames(frames: Iterable[Frame]) -> PixelArray | None:
    """Return the temporal median of the last three frames that have pixels; None if none has.

    It reduces noise and flicker for the cost of one call, where voting would cost one per frame.
    """
    loaders = [loader for frame in frames if (loader := frame.load_pixels)][-3:]
    images = [load_pixels() for load_pixels in loaders]
    images = [image for image in images if image.shape == images[-1].shape]
    if len(images) < 2:
        return images[0] if images else None
    first, second, *others = images
    if not others:
        return cast(PixelArray, cv2.addWeighted(first, 0.5, second, 0.5, 0))
    return np.clip(others[0], np.minimum(first, second), np.maximum(first, second))


def erase_pixels(pixels: PixelArray, mask: BoolArray) -> PixelArray:
    """Return `pixels` with the thumbnail-sized `mask` inpainted from its surroundings."""
    size, reduced_mask = (pixels.shape[1], pixels.shape[0]), mask.view(np.uint8)
    reduced = cv2.resize(pixels, (mask.shape[1], mask.shape[0]), interpolation=cv2.INTER_AREA)
    filling = cv2.resize(cv2.inpaint(reduced, reduced_mask, 3, cv2.INPAINT_TELEA), size)
    return np.where(cv2.resize(reduced_mask, size)[..., None], filling, pixels).astype(np.uint8)
