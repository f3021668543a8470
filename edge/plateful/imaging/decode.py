"""The only image decoder, from a file or a raw frame to upright sRGB."""

import io
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from plateful import limits
from plateful.domain.detections import Box
from plateful.errors import BadRequest, DamagedImage, ImageTooLarge, NotAnImage
from plateful.imaging.boxes import crop_box
from plateful.imaging.budget import decode_budget
from plateful.imaging.icc_profiles import get_srgb_transform
from plateful.imaging.jpeg_scans import append_end_marker, pad_last_scan

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP")
"""The allowlist of Pillow formats. No other decoder receives input."""

# With thumbnails enabled, a scaled decode could return a preview instead of the primary image.
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.MAX_IMAGE_PIXELS = None  # `_check_image_size` enforces the limits.

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The operation that makes an image upright, for each value of the EXIF Orientation tag."""
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_MAX_CROP_SOURCE_SIDE_PIXELS = 2000
"""The largest shorter side that is requested for small boxes. A heuristic that bounds memory."""
_JPEG_SEGMENT = re.compile(
    rb"\xff(?P<marker>[\xc0-\xcf\xda-\xfe])(?P<length>..)(?P<component_count>.)", re.DOTALL
)
_PEAK_BYTES_PER_PIXEL: dict[str | None, int] = {"WEBP": 16, "AVIF": 16, "HEIF": 12}
"""The formats whose decoders keep several full-size buffers; the others need at most about 8."""
_LARGE_IMAGE_PIXELS = 16_000_000
"""A larger image is converted in strips, because each step of a conversion copies it."""
_STRIP_PIXELS = 1_000_000
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error)


@dataclass(frozen=True)
class RawFrame:
    """Row-major pixels of 3 bytes. `stride` is the bytes per row, or 0 if rows have no padding."""

    data: bytes
    width: int
    height: int
    bgr: bool = False
    stride: int = 0


@dataclass(frozen=True)
class ImageRegion:
    """The part of an image inside `box`, or the whole image if `box` is None."""

    source: bytes | RawFrame
    box: Box | None = None
    """In pixels of the upright image at its full size."""
    tighten: bool = False
    """Whether to shrink the box to its foreground."""


ImageSource = bytes | RawFrame | ImageRegion


@dataclass(frozen=True)
class DecodedImage:
    """An upright RGB image, possibly downscaled, with its original size."""

    image: Image.Image
    full_size: tuple[int, int]
    """The width and height of the upright image before downscaling."""

    def project_box(self, box: Box | None, tighten: bool = False) -> Box:
        """Return `box`, clipped and converted from full-size pixels to those of `image`."""
        clipped = np.clip(box or (0, 0, *self.full_size), 0, self.full_size * 2)
        if box and not min(clipped[2:] - clipped[:2]) >= limits.MIN_BOX_PIXELS:
            width, height = self.full_size
            raise BadRequest(
                f"the box {', '.join(f'{value:g}' for value in box)} (left, top, right, bottom) "
                f"must cover at least {limits.MIN_BOX_PIXELS}x{limits.MIN_BOX_PIXELS} pixels of "
                f"the upright image, which is {width}x{height}"
            )
        left, top, right, bottom = (clipped / (self.full_size * 2) * (self.image.size * 2)).tolist()
        if not tighten:
            return left, top, right, bottom
        from plateful.imaging.grabcut import tighten_box

        return tighten_box(self.image, (left, top, right, bottom))


def decode_image(source: ImageSource, target_side: int) -> Image.Image:
    """Return the upright RGB image, possibly downscaled to a shorter side >= `target_side`.

    For an `ImageRegion`, return its square crop of at most `target_side` pixels.
    """
    if not isinstance(source, ImageRegion):
        return decode_full_image(source, target_side).image
    decoded = decode_full_image(source.source, target_side, [source.box] if source.box else [])
    return crop_box(decoded.image, decoded.project_box(source.box, source.tighten), target_side)


def decode_full_image(
    source: bytes | RawFrame, target_side: int, boxes: Sequence[Box] = ()
) -> DecodedImage:
    """Return the whole image, possibly downscaled to a shorter side >= `target_side`.

    With `boxes`, the longer side of each keeps `target_side` pixels, as far as memory allows.
    """
    if isinstance(source, RawFrame):
        return DecodedImage(_decode_raw_frame(source), (source.width, source.height))
    limits.check_image_bytes(len(source))
    terminated_jpeg = append_end_marker(source)
    source = terminated_jpeg or source
    with _convert_decoder_errors():
        image = Image.open(io.BytesIO(source), formats=FORMATS)
        is_jpeg = image.format in ("JPEG", "MPO")
        is_scalable = is_jpeg and _is_single_scan(source, image)
        width, height = image.size
        _check_image_size(
            width, height, limits.MAX_IMAGE_PIXELS if is_scalable else limits.MAX_FULL_SCALE_PIXELS
        )
        if boxes:
            min_box_side = max(min(max(box[2] - box[0], box[3] - box[1]) for box in boxes), 1)
            magnification = max(min(width, height) / min_box_side, 1)
            target_side = min(ceil(target_side * magnification), _MAX_CROP_SOURCE_SIDE_PIXELS)
        image.draft("RGB", (target_side, target_side))
        pixel_count = image.width * image.height if is_scalable else width * height
        with decode_budget.reserve(pixel_count * _PEAK_BYTES_PER_PIXEL.get(image.format, 8)):
            image.load()
            may_be_truncated = terminated_jpeg or (is_jpeg and _ends_in_grey(image))
            if may_be_truncated and _is_scan_truncated(source, image, target_side):
                raise EOFError("the scan data ends before the last row")
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            rgb = normalize_image(image, target_side)
            del image  # Frees the full-size buffers before the reservation ends.
        swaps_axes = orientation in _AXIS_SWAPPING_ORIENTATIONS
        return DecodedImage(rgb, (height, width) if swaps_axes else (width, height))


def read_image_geometry(path: Path) -> tuple[tuple[int, int], int]:
    """Return an image file's upright width and height, and its EXIF orientation from 1 to 8."""
    with path.open("rb") as file, _convert_decoder_errors():
        image = Image.open(file, formats=FORMATS)
        width, height = image.size
        is_jpeg = image.format in ("JPEG", "MPO")
        # `getexif` decodes a PNG.
        _check_image_size(
            width, height, limits.MAX_IMAGE_PIXELS if is_jpeg else limits.MAX_FULL_SCALE_PIXELS
        )
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    orientation = int(tag) if tag in _TRANSPOSE_BY_ORIENTATION else 1
    swaps_axes = orientation in _AXIS_SWAPPING_ORIENTATIONS
    return (height, width) if swaps_axes else (width, height), orientation


@contextmanager
def _convert_decoder_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise NotAnImage("not a JPEG, PNG, WebP, AVIF, HEIC or BMP image") from None
    except _DECODER_ERRORS as error:
        raise DamagedImage(f"the image is corrupt or truncated ({error})") from None


def _is_single_scan(jpeg: bytes, image: Image.Image) -> bool:
    """Return whether libjpeg streams the file. Otherwise it buffers all DCT coefficients."""
    if image.info.get("progressive"):
        return False
    offset = 2
    while segment := _JPEG_SEGMENT.search(jpeg, offset):
        if segment["marker"] == b"\xda":
            return segment["component_count"][0] == len(image.getbands())
        offset = segment.start("length") + max(int.from_bytes(segment["length"], "big"), 2)
    return False


def _ends_in_grey(image: Image.Image) -> bool:
    last_pixel = np.asarray(image.getpixel((image.width - 1, image.height - 1)))
    return bool(np.isin(last_pixel, (127, 128)).all())


def _is_scan_truncated(jpeg: bytes, image: Image.Image, target_side: int) -> bool:
    """Return whether the scan data of `jpeg`, which decoded to `image`, is incomplete.

    A camera that drops data may still write the EOI marker, and libjpeg then fills the rest with
    mid-grey. Unlike a grey region of the scene, that fill changes when scan data is appended.
    """
    padded = Image.open(io.BytesIO(pad_last_scan(jpeg)), formats=["JPEG"])
    padded.draft("RGB", (target_side, target_side))
    return padded.tobytes() != image.tobytes()


def normalize_image(image: Image.Image, target_side: int = 0) -> Image.Image:
    """Return `image` as sRGB, with its EXIF orientation applied.

    With a nonzero `target_side`, it may be downscaled to a shorter side >= `target_side`.
    """
    transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    is_large = image.width * image.height > _LARGE_IMAGE_PIXELS
    rgb = (_convert_in_strips if is_large else _convert_to_srgb)(image, target_side)
    return rgb if transpose is None else rgb.transpose(transpose)


def _convert_in_strips(image: Image.Image, target_side: int) -> Image.Image:
    """Return `image` as sRGB, reduced by an integer factor to a shorter side >= `target_side`."""
    factor = max(min(image.size) // target_side, 1) if target_side else 1
    output = Image.new("RGB", (ceil(image.width / factor), ceil(image.height / factor)))
    row_count = ceil(_STRIP_PIXELS / image.width / factor) * factor
    for top in range(0, image.height, row_count):
        strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
        output.paste(_convert_to_srgb(strip, factor=factor), (0, top // factor))
    return output


def _convert_to_srgb(image: Image.Image, target_side: int = 0, factor: int = 1) -> Image.Image:
    """Return `image` as sRGB, reduced by `factor`, or to `target_side` before an ICC transform."""
    profile, mode = image.info.get("icc_profile"), "CMYK" if image.mode == "CMYK" else "RGB"
    transform = (
        profile
        and len(profile) <= limits.MAX_ICC_PROFILE_BYTES
        and get_srgb_transform(profile, mode)
    )
    if transform and target_side:
        factor = max(min(image.size) // target_side, 1)  # Fewer pixels to transform.
    source = image if transform and mode == "CMYK" else _convert_to_rgb_mode(image)
    reduced = source.reduce(factor) if factor > 1 else source
    return transform.apply(reduced) if transform else reduced


def _check_image_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ImageTooLarge(
            f"the image size {width}x{height} exceeds the limit of {max_pixels // 10**6} megapixels"
        )
    if max(width, height) > limits.MAX_IMAGE_SIDE_PIXELS:
        raise ImageTooLarge(
            f"the image size {width}x{height} exceeds the limit of "
            f"{limits.MAX_IMAGE_SIDE_PIXELS} pixels per side"
        )


def _convert_to_rgb_mode(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit RGB, with transparency composited over white."""
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit greyscale at 255 instead of scaling it.
        levels = np.asarray(image)
        greyscale = (levels >> 8).astype(np.uint8)
        greyscale[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(greyscale)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_raw_frame(frame: RawFrame) -> Image.Image:
    width, height, row_bytes = frame.width, frame.height, 3 * frame.width
    _check_image_size(width, height, limits.MAX_FULL_SCALE_PIXELS)
    stride = frame.stride or row_bytes
    is_valid_stride = row_bytes <= stride <= limits.MAX_IMAGE_BYTES
    # The last row's padding is optional.
    is_valid_length = stride * (height - 1) + row_bytes <= len(frame.data) <= stride * height
    if min(width, height) < 1 or not is_valid_stride or not is_valid_length:
        raise DamagedImage(
            f"{len(frame.data)} bytes are not a raw frame with width={width}, height={height}, "
            f"stride={stride} and 3 bytes per pixel"
        )
    channel_order = "BGR" if frame.bgr else "RGB"
    return Image.frombytes("RGB", (width, height), frame.data, "raw", channel_order, stride)
