"""Conversion of paths, bytes, Pillow images and arrays to the API's `Photo` message."""

import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Union

from plateful import limits
from plateful.domain import names
from plateful.errors import BadRequest, UnreadableFile
from plateful.v1.common_pb2 import Box, LabelledBox, Photo, RawPixels, Tray

if TYPE_CHECKING:
    from PIL.Image import Image

    from plateful.domain.arrays import PixelArray

PhotoSource = Union[str, os.PathLike[str], bytes, Photo, "Image", "PhotoRegion"]
"""A file's path, a file's bytes, a Pillow image, or the result of `pixels` or `boxed`."""
BoxSource = Sequence[float] | Box
"""Left, top, right and bottom, in pixels of the upright image."""
LabelledBoxes = Iterable[tuple[str, BoxSource]]
"""Every item on a tray, each with its label and its box."""

_JPEG_QUALITY = 95
"""For an image too large to send raw. The highest value that Pillow's documentation recommends."""


def pixels(array: "PixelArray", order: Literal["RGB", "BGR"]) -> Photo:
    """Return a `Photo` for a uint8 `array` of shape (height, width, 3). OpenCV's order is BGR."""
    if array.ndim != 3 or array.shape[2] != 3 or array.dtype != "uint8":
        raise BadRequest(
            "expected array with shape (height, width, 3) and dtype uint8, "
            f"got shape={array.shape}, dtype={array.dtype}"
        )
    if order not in ("RGB", "BGR"):
        raise BadRequest(f"expected order 'RGB' or 'BGR', got order={order!r}")
    height, width, _ = array.shape
    channel_order = RawPixels.Order.Value(order)
    return Photo(
        raw=RawPixels(data=array.tobytes(), width=width, height=height, order=channel_order)
    )


@dataclass(frozen=True)
class PhotoRegion:
    """An image source and a region of it. The source is read only when it is sent."""

    source: PhotoSource
    box: Box | None
    tighten: bool


def boxed(photo: PhotoSource, box: BoxSource | None, tighten: bool = False) -> PhotoRegion:
    """Return the region `box` of `photo`. With `tighten`, the device shrinks it to the food."""
    return PhotoRegion(photo, None if box is None else to_box_message(box), tighten)


def build_label_fields(annotation: str | LabelledBoxes) -> dict[str, Any]:
    """Return the `label` or the `tray` field of a request, as keyword arguments."""
    if isinstance(annotation, str):
        return {"label": annotation}
    return {
        "tray": Tray(
            items=[LabelledBox(label=name, box=to_box_message(box)) for name, box in annotation]
        )
    }


def to_box_message(box: BoxSource) -> Box:
    """Return `box` as a message, rounded to whole pixels."""
    if isinstance(box, Box):
        return box
    try:
        left, top, right, bottom = (round(coordinate) for coordinate in box)
        return Box(left=left, top=top, right=right, bottom=bottom)
    except (TypeError, ValueError, OverflowError):
        raise BadRequest(f"expected box=(left, top, right, bottom) in pixels, got {box}") from None


def get_source_name(source: PhotoSource) -> str:
    """Return the printable path of `source`, or "" if it is not a file."""
    source = source.source if isinstance(source, PhotoRegion) else source
    return names.format_path(source) if isinstance(source, str | os.PathLike) else ""


def to_photo_message(source: PhotoSource) -> Photo:
    """Return `source` as a message; raise BadPhoto if it is unreadable or too large."""
    if isinstance(source, PhotoRegion):
        full_image = to_photo_message(source.source)
        content: dict[str, Any] = (
            {"raw": full_image.raw}
            if full_image.HasField("raw")
            else {"encoded": full_image.encoded}
        )
        return Photo(box=source.box, tighten=source.tighten, **content)
    if isinstance(source, str | os.PathLike):
        try:
            with Path(source).open("rb") as file:
                limits.check_image_bytes(os.fstat(file.fileno()).st_size)
                source = file.read()
        except OSError as error:
            raise UnreadableFile(f"cannot read the file: {error.strerror}") from None
    if isinstance(source, bytes | bytearray | memoryview):
        limits.check_image_bytes(len(source))
        return Photo(encoded=bytes(source))
    photo = source if isinstance(source, Photo) else _convert_pillow_image(source)
    raw = photo.raw
    limits.check_image_bytes(raw.stride * raw.height or 3 * raw.width * raw.height)
    return photo


def _convert_pillow_image(image: "Image") -> Photo:
    if not hasattr(image, "getexif"):
        raise BadRequest(
            f"a {type(image).__name__} is not an image source. Pass a path, bytes, a Pillow "
            "image, or an array as pixels(array, 'RGB') or pixels(array, 'BGR')"
        )
    from plateful.imaging.decode import normalize_image

    rgb_image = normalize_image(image)
    if 3 * rgb_image.width * rgb_image.height > limits.MAX_IMAGE_BYTES:
        rgb_image.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        return Photo(encoded=file.getvalue())
    return Photo(
        raw=RawPixels(
            data=rgb_image.tobytes(),
            width=rgb_image.width,
            height=rgb_image.height,
            order=RawPixels.RGB,
        )
    )
