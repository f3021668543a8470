"""Conversion of an image to a network's input, or to the JPEG that a device stores."""

import hashlib
import io
import re
from dataclasses import dataclass
from math import ceil

import numpy as np
from PIL import Image

from plateful.domain import names
from plateful.domain.arrays import PixelArray
from plateful.domain.catalog import BACKGROUND_LABEL, TrayBox
from plateful.domain.detections import Detections
from plateful.errors import BadRequest
from plateful.imaging.boxes import REDUCING_GAP, crop_box
from plateful.imaging.decode import (
    ImageRegion,
    ImageSource,
    decode_full_image,
    decode_image,
)
from plateful.imaging.jpeg_scans import END_OF_IMAGE
from plateful.imaging.tray_annotations import embed_annotations, extract_annotations

SAMPLE_SIDE_PIXELS = 384
"""A sample's maximum shorter side. A heuristic: enough to embed it again with a later network."""
TRAY_SIDE_PIXELS = 768
"""The maximum shorter side of a tray or a background image, which a detector is trained on."""
_MAX_ASPECT_RATIO = 2048 / 384
"""The longer side's limit relative to the shorter side's. A heuristic that bounds a panorama."""
_MIN_DECODED_FRACTION = 15 / 16
"""A JPEG may be decoded this much smaller than a network needs, so that VGA decodes at half scale.

On VGA photos of food, that moves DenseNet's embedding by a cosine distance of 0.0009. Storing the
photo moves it by 0.0005, and the spread within a class is 0.037.
"""
# Heuristics. With other values, images that are already stored would be encoded again.
_SAMPLE_JPEG_OPTIONS = {"quality": 92, "subsampling": "4:4:4"}
_TRAY_JPEG_OPTIONS = {"quality": 88, "subsampling": "4:2:0"}
"""For images larger than a sample. They keep a tray's correction under 1 MB of writes."""
_START_OF_SCAN = b"\xff\xda\x00\x0c"
"""The SOS marker, with the segment length for three components (ITU-T T.81)."""
_JPEG_MARKER = re.compile(rb"\xff[^\x00]")


@dataclass(frozen=True)
class Preprocessing:
    """A square centre crop of `crop` times the shorter side, resized to `size` pixels.

    The defaults are the ImageNet convention, 224 of 256. The field names are manifest keys.
    """

    size: int = 224
    crop: float = 0.875

    def __post_init__(self) -> None:
        if not (32 <= self.size <= 1024 and 0.25 <= self.crop <= 1):
            raise ValueError(
                "expected 32 <= size <= 1024 and 0.25 <= crop <= 1, "
                f"got size={self.size}, crop={self.crop}"
            )

    def __call__(self, source: ImageSource) -> PixelArray:
        """Decode `source` and return the network's input."""
        return self.preprocess_image(decode_network_input(source, ceil(self.size / self.crop)))

    def preprocess_image(self, image: Image.Image) -> PixelArray:
        """Return the network's input, with shape (size, size, 3), for an upright RGB `image`."""
        x, y, half_side = image.width / 2, image.height / 2, min(image.size) * self.crop / 2
        box = (x - half_side, y - half_side, x + half_side, y + half_side)
        size = (self.size, self.size)
        return np.asarray(image.resize(size, Image.Resampling.BICUBIC, box, REDUCING_GAP))


def decode_network_input(source: ImageSource, min_side: int) -> Image.Image:
    """Return `source` at the cheapest scale for networks that need a shorter side of `min_side`."""
    if isinstance(source, ImageRegion):
        return decode_image(source, min_side)
    return decode_image(source, ceil(min_side * _MIN_DECODED_FRACTION))


def encode_stored_image(source: ImageSource, max_side: int = SAMPLE_SIDE_PIXELS) -> bytes:
    """Return `source` as an upright, downscaled JPEG with no metadata except box annotations.

    This is idempotent, so a stored image moves between devices with no generation loss.
    """
    source, annotations = extract_annotations(source) if isinstance(source, bytes) else (source, [])
    max_side = TRAY_SIDE_PIXELS if annotations else max_side
    jpeg = encode_jpeg(decode_image(source, max_side), max_side)
    # A file has no metadata if its headers equal ours and its first scan runs to a final EOI.
    header_size = jpeg.index(_START_OF_SCAN) + 2
    if isinstance(source, bytes) and source[:header_size] == jpeg[:header_size]:
        next_marker = _JPEG_MARKER.search(source, header_size)
        if next_marker and source[next_marker.start() :] == END_OF_IMAGE:
            jpeg = source
    return embed_annotations(jpeg, annotations)


def encode_stored_tray(
    source: ImageSource, detections: Detections
) -> tuple[bytes, list[bytes], list[TrayBox]]:
    """Return the stored JPEGs of a tray and of each crop, and the boxes that are not background."""
    region = source if isinstance(source, ImageRegion) else ImageRegion(source)
    if region.box:
        raise BadRequest(
            f"an image with items must not have a box of its own, got box={region.box}; "
            "set a box on each item only"
        )
    decoded = decode_full_image(region.source, SAMPLE_SIDE_PIXELS, detections.boxes)
    image, crops, boxes = decoded.image, [], []
    width, height = image.size
    for label, box in detections:
        left, top, right, bottom = box = decoded.project_box(box, region.tighten)
        crops.append(encode_jpeg(crop_box(image, box, SAMPLE_SIDE_PIXELS), SAMPLE_SIDE_PIXELS))
        if names.compute_name_key(label) != BACKGROUND_LABEL:
            fractions = left / width, top / height, right / width, bottom / height
            digest = hashlib.sha256(crops[-1]).digest()
            boxes.append(TrayBox(fractions, digest, label=names.normalize_name(label)))
    if min(image.size) < min(TRAY_SIDE_PIXELS, *decoded.full_size):  # Large boxes need less.
        image = decode_image(region.source, TRAY_SIDE_PIXELS)
    return encode_jpeg(image, TRAY_SIDE_PIXELS), crops, boxes


def downscale_image(image: Image.Image, max_side: int) -> Image.Image:
    """Return a copy of `image` whose shorter side is at most `max_side` pixels."""
    scale = min(1, max_side / min(image.size), max_side * _MAX_ASPECT_RATIO / max(image.size))
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=REDUCING_GAP)


def encode_jpeg(image: Image.Image, max_side: int) -> bytes:
    """Return `image` as a JPEG with no metadata, whose shorter side is at most `max_side`."""
    image = downscale_image(image, max_side)
    image.info = {}  # Pillow would otherwise copy the source's comment.
    buffer = io.BytesIO()
    is_tray_size = min(image.size) > SAMPLE_SIDE_PIXELS
    image.save(buffer, "JPEG", **(_TRAY_JPEG_OPTIONS if is_tray_size else _SAMPLE_JPEG_OPTIONS))
    return buffer.getvalue()
