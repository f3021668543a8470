"""Images in real-world formats, and images that exceed the limits."""

import io
import resource
import struct
import zlib

import cv2
import numpy as np
import psutil
import pytest
from PIL import Image

from plateful import errors, limits
from plateful.imaging.decode import decode_image
from plateful.imaging.synthetic_dishes import draw_dish
from plateful.v1.common_pb2 import Photo, RawPixels
from support.helpers import create_jpeg, encode_image


def decode_with_opencv(file):
    """Return the RGB pixels of `file`, with any alpha channel composited over white."""
    array = cv2.imread(str(file), cv2.IMREAD_UNCHANGED)
    if array.ndim == 3 and array.shape[2] == 4 and file.suffix != ".jpg":
        array = array / np.iinfo(array.dtype).max
        return 255 * (array[..., 2::-1] * array[..., 3:] + 1 - array[..., 3:])
    return cv2.imread(str(file))[..., ::-1]


def test_decode_image_matches_opencv_on_dataset_files(dataset_directory):
    files = [
        path
        for kind in ("exif", "jpeg", "png", "webp")
        for path in dataset_directory.glob(f"formats/{kind}/*")
    ]
    assert len(files) > 50
    for file in files:
        image = Image.open(file)
        if image.mode == "CMYK" and "icc_profile" in image.info:
            continue  # OpenCV ignores ICC profiles.
        actual = np.asarray(decode_image(file.read_bytes(), 9999), float)
        assert np.abs(actual - decode_with_opencv(file)).mean() < 1, file


def test_classify_uses_first_frame_of_mpo_file(client):
    file = encode_image(
        draw_dish("rice", 99), "MPO", save_all=True, append_images=[draw_dish("pizza", 0)]
    )
    assert Image.open(io.BytesIO(file)).n_frames == 2
    assert client.classify(file).candidates == client.classify(create_jpeg("rice")).candidates


def create_png(width, height):
    """Return a valid 1-bit PNG that compresses to a few kilobytes at any size."""

    def encode_chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    rows = zlib.compress(bytes((width // 8 + 1) * height))
    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", header)
        + encode_chunk(b"IDAT", rows)
        + encode_chunk(b"IEND", b"")
    )


def forge_jpeg_size(jpeg, marker, side_length):
    """Return `jpeg` with `side_length` as the width and height in its SOF `marker`."""
    offset = jpeg.index(marker) + 5
    return jpeg[:offset] + struct.pack(">HH", side_length, side_length) + jpeg[offset + 4 :]


def test_classify_accepts_50_megapixels_and_rejects_decompression_bombs_under_memory_limit(
    start_daemon,
):
    daemon = start_daemon()
    client, rice_image = daemon.client, draw_dish("rice", 99)
    client.learn([("rice", rice_image), ("pizza", draw_dish("pizza", 0))])
    fifty_megapixels = encode_image(rice_image.resize((7920, 6336)))
    for _ in range(8):  # Thread stacks count towards RLIMIT_AS, so start all threads first.
        client.classify(rice_image)
    process = psutil.Process(daemon.process.pid)
    address_space_limit = process.memory_info().vms + 140 * limits.MIB  # A full decode needs 200.
    process.rlimit(resource.RLIMIT_AS, (address_space_limit, address_space_limit))

    assert client.classify(fifty_megapixels).candidates[0].label == "rice"
    for bomb in (
        create_png(20_000, 20_000),
        forge_jpeg_size(create_jpeg("rice"), b"\xff\xc0", 60_000),
        forge_jpeg_size(encode_image(rice_image, progressive=True), b"\xff\xc2", 12_000),
    ):
        with pytest.raises(errors.ImageTooLarge):
            client.classify(bomb)
    with pytest.raises(errors.ImageTooLarge):
        client.classify(Photo(raw=RawPixels(data=b"", width=99999, height=99999, order="RGB")))
    assert client.classify(rice_image).candidates[0].label == "rice"
