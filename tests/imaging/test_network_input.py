"""The scale at which an image is decoded for a network."""

import io

import pytest
from PIL import Image

from plateful.imaging.decode import ImageRegion
from plateful.imaging.preprocess import decode_network_input, encode_stored_image


def encode_blank_jpeg(size):
    Image.new("RGB", size, "orange").save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("size", "expected"),
    [((640, 480), (320, 240)), ((640, 472), (640, 472)), ((1920, 1080), (480, 270))],
)
def test_jpeg_is_decoded_at_most_a_sixteenth_below_min_side(size, expected):
    assert decode_network_input(encode_blank_jpeg(size), 256).size == expected


def test_crops_and_stored_images_keep_their_full_side():
    jpeg = encode_blank_jpeg((1280, 720))
    assert decode_network_input(ImageRegion(jpeg, (0, 0, 700, 700)), 256).size == (256, 256)
    assert Image.open(io.BytesIO(encode_stored_image(jpeg))).height == 384
