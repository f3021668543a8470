"""Normalization of uploaded images to the JPEG that the page displays, annotates and sends."""

import io

from PIL import ExifTags, Image

from plateful import limits
from plateful.errors import NotAnImage
from plateful.imaging.decode import decode_image

# In pixels. static/camera.js applies the same limit to camera frames.
_MAX_LONG_SIDE = 1600
_MIN_SHORT_SIDE = 32
"""In pixels. A smaller image is an icon or a placeholder, and shows no food. A heuristic."""


def normalize_image(encoded_image: bytes) -> bytes:
    """Return `encoded_image` as an upright RGB JPEG of at most `_MAX_LONG_SIDE` pixels a side.

    A file that already is one, and has at most 1 MiB, is returned unchanged. The daemon's decoder
    is used, so the browser needs no HEIC support and cannot orient an image differently from the
    device.
    """
    image = decode_image(encoded_image, _MAX_LONG_SIDE // 2)
    if min(image.size) < _MIN_SHORT_SIDE:
        raise NotAnImage(
            f"it is too small: expected at least {_MIN_SHORT_SIDE}x{_MIN_SHORT_SIDE} pixels, "
            f"got {image.width}x{image.height}"
        )
    with Image.open(io.BytesIO(encoded_image)) as original:
        is_upright = original.getexif().get(ExifTags.Base.Orientation, 1) == 1
        is_within_limits = max(original.size) <= _MAX_LONG_SIDE and len(encoded_image) <= limits.MIB
        if is_upright and is_within_limits and (original.format, original.mode) == ("JPEG", "RGB"):
            return encoded_image
    image.thumbnail((_MAX_LONG_SIDE, _MAX_LONG_SIDE))
    image.info = {}
    image.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling="4:4:4")
    return buffer.getvalue()
