"""Image decoding, preprocessing and the stored JPEG."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from plateful import limits
from plateful.errors import BadPhoto, DamagedImage, ImageTooLarge, NotAnImage
from plateful.imaging.decode import RawFrame, decode_image
from plateful.imaging.preprocess import Preprocessing, encode_stored_image
from plateful.imaging.synthetic_dishes import draw_dish
from support.helpers import create_jpeg, encode_image

IMAGE = draw_dish("pizza", 1)
IMAGE.paste("blue", (60, 20, 160, 120))
IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP"]


def compute_error(a, b):
    """Return the mean absolute difference of two images, in 8-bit levels."""
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_decode_image_reads_each_format(image_format):
    assert compute_error(decode_image(encode_image(IMAGE, image_format), 999), IMAGE) < 4


@pytest.mark.parametrize("image_format", IMAGE_FORMATS[:-1])
def test_decode_image_applies_exif_orientation(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = encode_image(
        IMAGE.transpose(Image.Transpose.ROTATE_90), image_format, exif=exif.tobytes()
    )
    assert compute_error(decode_image(rotated, 999), IMAGE) < 4


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_decode_image_rejects_truncated_file(image_format):
    complete = encode_image(IMAGE, image_format)
    with pytest.raises(BadPhoto):
        decode_image(complete[: len(complete) * 2 // 3], 256)


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("side", [40, 999])
def test_decode_image_rejects_truncated_jpeg_scan_but_accepts_grey_region(options, mode, side):
    complete = encode_image(IMAGE.convert(mode), **options)
    truncated = complete[: len(complete) // 2]
    for file in truncated + b"\xff\xd9", truncated + bytes(len(truncated)):
        with pytest.raises(DamagedImage):
            decode_image(file, side)
    (half_grey := IMAGE.convert(mode)).paste("#808080", (0, 160, 400, 320))
    assert decode_image(encode_image(half_grey, **options), side).getpixel((-1, -1)) == (
        128,
        128,
        128,
    )


@pytest.mark.parametrize("image_format", IMAGE_FORMATS[:-1])
def test_decode_image_applies_icc_profile(image_format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    bgr = Image.merge("RGB", IMAGE.split()[::-1])
    assert compute_error(bgr, IMAGE) > 20
    for image, profile in (bgr, swapped), (IMAGE, srgb), (IMAGE, b"invalid"):
        assert (
            compute_error(
                decode_image(encode_image(image, image_format, icc_profile=profile), 999), IMAGE
            )
            < 4
        )


@pytest.mark.parametrize(
    "file", [b"", b"hello", encode_image(IMAGE, "PPM"), encode_image(IMAGE, "EPS")[:999]]
)
def test_decode_image_rejects_unsupported_format(file):
    with pytest.raises(NotAnImage):
        decode_image(file, 256)


@given(st.sampled_from(IMAGE_FORMATS[:3]), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_decode_image_returns_rgb_or_raises_bad_photo_for_corrupt_file(
    image_format, offset, replacement
):
    file = encode_image(IMAGE.resize((40, 32)), image_format)
    try:
        image = decode_image(file[:offset] + replacement + file[offset + len(replacement) :], 32)
    except BadPhoto:
        return
    assert image.mode == "RGB"


def test_preprocessing_agrees_for_all_exif_orientations(dataset_directory):
    first, *others = (
        Preprocessing()(f.read_bytes()) for f in sorted(dataset_directory.glob("formats/exif/*"))
    )
    assert len(others) == 7
    assert max(compute_error(first, other) for other in others) < 5


def test_encode_stored_image_reads_every_format_sample(dataset_directory):
    files = list(dataset_directory.glob("formats/*/*"))
    assert len(files) > 50
    for file in files:
        assert Preprocessing()(encode_stored_image(file.read_bytes())).shape == (224, 224, 3), file
    upright, rotated = (
        dataset_directory / f"formats/avif/kimono{x}.avif" for x in ("", ".rotate90")
    )
    assert (
        compute_error(
            decode_image(upright.read_bytes(), 999), decode_image(rotated.read_bytes(), 999)
        )
        < 6
    )


def test_decode_image_scales_16_bit_grey_and_composites_over_white():
    grey = Image.fromarray(np.full((8, 8), 0x8000, np.uint16))
    assert decode_image(encode_image(grey, "PNG"), 8).getpixel((0, 0)) == (128, 128, 128)
    transparent = Image.new("RGBA", (8, 8), (9, 9, 9, 0))
    assert decode_image(encode_image(transparent, "PNG"), 8).getpixel((0, 0)) == (255, 255, 255)


def test_decode_image_downscales_large_jpeg_without_changing_network_input():
    large = encode_image(IMAGE.resize((4000, 3200)), quality=95)
    assert decode_image(large, 256).size == (500, 400)
    assert compute_error(Preprocessing()(large), Preprocessing().preprocess_image(IMAGE)) < 3


def test_decode_image_enforces_pixel_and_byte_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FULL_SCALE_PIXELS", 1000)
    for file in (encode_image(IMAGE, "PNG"), encode_image(IMAGE, progressive=True)):
        with pytest.raises(ImageTooLarge, match="400x320"):
            decode_image(file, 256)
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 1000)
    with pytest.raises(ImageTooLarge):
        decode_image(create_jpeg("rice"), 256)


def test_decode_image_applies_raw_frame_channel_order_and_stride():
    padded = np.zeros((320, 1216), np.uint8)
    padded[:, :1200] = np.asarray(IMAGE)[..., ::-1].reshape(320, -1)
    for raw in (padded.tobytes(), padded.tobytes()[:-16]):
        assert (
            compute_error(decode_image(RawFrame(raw, 400, 320, bgr=True, stride=1216), 256), IMAGE)
            == 0
        )


@pytest.mark.parametrize(
    "frame",
    [
        RawFrame(bytes(11), 2, 2),
        RawFrame(bytes(16), 2, 2),
        RawFrame(b"", 0, 0),
        RawFrame(bytes(12), 2, 2, stride=5),
    ],
)
def test_decode_image_rejects_raw_frame_with_inconsistent_size(frame):
    with pytest.raises(DamagedImage):
        decode_image(frame, 256)


def test_encode_stored_image_strips_metadata():
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "SECRET"
    exif[ExifTags.Base.GPSInfo] = {1: "N", 2: (59.0, 19.0, 0.0)}
    file = encode_image(IMAGE.resize((1600, 1200)), exif=exif, comment="SECRET", xmp=b"SECRET")
    stored = encode_stored_image(file)
    assert b"SECRET" not in stored
    assert not Image.open(io.BytesIO(stored)).getexif()
    assert Image.open(io.BytesIO(stored)).size == (512, 384)
