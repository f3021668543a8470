"""JPEG files without an EOI marker."""

import re

import numpy as np
import pytest
from PIL import Image

from plateful.errors import BadPhoto
from plateful.imaging.decode import decode_image
from support.helpers import encode_image

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (96, 128, 3), np.uint8))
THUMBNAIL = encode_image(NOISE.resize((8, 8)))
JPEGS = {
    "baseline": encode_image(NOISE),
    "progressive": encode_image(NOISE, progressive=True),
    "restart markers": encode_image(NOISE, restart_marker_rows=1),
    "greyscale": encode_image(NOISE.convert("L")),
    "CMYK": encode_image(NOISE.convert("CMYK")),
    "embedded thumbnail": encode_image(NOISE, comment=THUMBNAIL),
}
TRAILERS = [b"", b"\xff", bytes(5000), b"\xff" * 5000, b"Image_UTC\xff\xc4\x00\x01SEFT"]


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("target_side", [24, 96])
def test_decode_image_accepts_complete_jpeg_without_end_marker(kind, target_side):
    expected = decode_image(JPEGS[kind], target_side).tobytes()
    for trailer in TRAILERS:
        assert decode_image(JPEGS[kind][:-2] + trailer, target_side).tobytes() == expected


@pytest.mark.parametrize("kind", JPEGS)
def test_decode_image_rejects_incomplete_jpeg_without_end_marker(kind):
    jpeg = JPEGS[kind]
    last_boundary = [*re.finditer(rb"\xff[\xd0-\xd7\xda]", jpeg)][-1].start()
    for length in (len(jpeg) // 2, len(jpeg) - 100, last_boundary):
        for trailer in TRAILERS:
            with pytest.raises(BadPhoto):
                decode_image(jpeg[:length] + trailer, 96)
