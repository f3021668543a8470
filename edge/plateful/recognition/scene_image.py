"""An image that is decoded for detection, and the review reasons that its quality gives."""

from dataclasses import dataclass
from math import ceil, floor

import numpy as np
from PIL import Image

from plateful.domain.arrays import FloatArray
from plateful.imaging.decode import ImageRegion, ImageSource, RawFrame, decode_full_image
from plateful.imaging.preprocess import TRAY_SIDE_PIXELS
from plateful.imaging.quality import measure_image_quality
from plateful.recognition.bill import ReviewReason
from plateful.system import metrics


@dataclass(frozen=True)
class SceneImage:
    """The requested region of an image, upright and in RGB."""

    image: Image.Image
    full_source: bytes | RawFrame
    full_size: tuple[int, int]
    _origin: tuple[int, int]
    _decoded_size: tuple[int, int]

    def project_boxes(self, boxes: FloatArray) -> FloatArray:
        """Return `boxes`, which are in fractions of `image`, in fractions of the full image."""
        pixel_boxes = np.reshape(boxes, (-1, 4)) * (self.image.size * 2) + self._origin * 2
        return np.asarray(pixel_boxes / (self._decoded_size * 2))


def decode_scene(source: ImageSource) -> SceneImage:
    """Return `source` at a resolution that suffices for the detector and for its crops."""
    region = source if isinstance(source, ImageRegion) else ImageRegion(source)
    with metrics.time_stage("decode"):
        boxes = [region.box] if region.box else []
        decoded = decode_full_image(region.source, TRAY_SIDE_PIXELS, boxes)
        box = decoded.project_box(region.box, region.tighten)
        left, top, right, bottom = floor(box[0]), floor(box[1]), ceil(box[2]), ceil(box[3])
        image = decoded.image
        if region is source:
            image = image.crop((left, top, right, bottom))
    return SceneImage(image, region.source, decoded.full_size, (left, top), decoded.image.size)


def find_quality_reasons(image: Image.Image) -> set[ReviewReason]:
    """Return the review reasons for the exposure and the sharpness of an RGB `image`."""
    quality = measure_image_quality(image)
    conditions = {
        ReviewReason.DARK_IMAGE: quality.is_dark,
        ReviewReason.OVEREXPOSED_IMAGE: quality.is_overexposed,
        ReviewReason.BLURRED_IMAGE: quality.is_blurred,
        ReviewReason.OCCLUDED_IMAGE: quality.is_occluded,
    }
    return {reason for reason, is_met in conditions.items() if is_met}
