"""Tests of the normalization of uploaded images."""

import io

from PIL import Image

from plateful.console.images import normalize_image
from support.helpers import encode_image


def test_normalize_image_converts_large_transparent_png_to_downscaled_jpeg():
    png = encode_image(Image.new("RGBA", (3200, 800)), "PNG")
    image = Image.open(io.BytesIO(normalize_image(png)))
    assert (image.format, image.size, image.getpixel((0, 0))) == ("JPEG", (1600, 400), (255,) * 3)
