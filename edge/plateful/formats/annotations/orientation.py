"""Conversion of annotated boxes to pixels of the upright image.

Some tools apply an image's EXIF orientation, some annotate the stored pixels, and some show the
upright image but record the stored size. An image may also be resized after it was annotated.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from plateful.domain.detections import Box
from plateful.errors import BadTable
from plateful.formats.annotations.entries import ImageEntry, Size, decode_document
from plateful.formats.tables import read_file
from plateful.limits import MIB

ORIENTATION_FILE_NAME = "box-orientation.txt"
"""A file in which the user states `upright` or `stored` for the annotations below its directory."""
_TOLERANCE = 0.02
"""Relative; a heuristic that allows for rounding in a resized image and a box past the edge."""


def read_stated_orientation(file: Path) -> str:
    """Return the content of an `ORIENTATION_FILE_NAME` file."""
    value = decode_document(read_file(file, MIB)).strip().lower()
    if value not in ("upright", "stored"):
        raise BadTable(f"expected 'upright' or 'stored', got {value[:30]!r}")
    return value


def transform_boxes(
    entry: ImageEntry, upright_size: Size, exif_orientation: int, stated_orientation: str = ""
) -> list[Box]:
    """Return the boxes of `entry` in pixels of the upright image, which has `upright_size`.

    Raise `BadTable` if neither `entry` nor `stated_orientation` determines their orientation.
    """
    boxes, swaps_axes = [box for _, box in entry.labelled_boxes], exif_orientation >= 5
    size = (1.0, 1.0) if entry.is_normalized else entry.size or upright_size
    is_size_upright = entry.is_normalized or _has_aspect_ratio(size, upright_size)
    if not is_size_upright and not (swaps_axes and _has_aspect_ratio(size[::-1], upright_size)):
        raise BadTable(
            f"its boxes are for {size[0]:g}x{size[1]:g} pixels, but the image is "
            f"{upright_size[0]}x{upright_size[1]}. Annotate the image again, or correct the size "
            "in the file"
        )
    upright_extent = size if is_size_upright else size[::-1]
    stored_extent = upright_extent[::-1] if swaps_axes else upright_extent
    upright_boxes = [_transform_box(box, upright_extent, 1, upright_size) for box in boxes]
    rotated_boxes = [
        _transform_box(box, stored_extent, exif_orientation, upright_size) for box in boxes
    ]
    if are_boxes_close(upright_boxes, rotated_boxes, 1):
        return upright_boxes
    fits_upright, fits_stored = (
        all(box[2 + axis] <= extent[axis] * (1 + _TOLERANCE) for box in boxes for axis in (0, 1))
        for extent in (upright_extent, stored_extent)
    )
    if stated_orientation == "stored" and (fits_stored or not fits_upright):
        return rotated_boxes
    # A tool that records the upright size has applied the orientation.
    proves_upright = (
        entry.size is not None and is_size_upright and not _has_aspect_ratio(size, stored_extent)
    )
    if fits_stored and not fits_upright:
        if not proves_upright:
            return rotated_boxes
    elif proves_upright or (fits_upright and not fits_stored):
        return upright_boxes
    if stated_orientation:
        return upright_boxes
    raise BadTable(
        f"the orientation of its boxes is ambiguous: the image has EXIF orientation "
        f"{exif_orientation}, and the file does not show whether the tool applied it. Beside "
        f"this file, create {ORIENTATION_FILE_NAME} with the word 'upright' if the tool "
        "showed the image upright, or 'stored' if it ignored the orientation"
    )


def are_boxes_close(first: Sequence[Box], second: Sequence[Box], max_distance: float) -> bool:
    """Return whether all corresponding coordinates differ by at most `max_distance`."""
    return all(
        abs(a - b) <= max_distance
        for pair in zip(first, second, strict=True)
        for a, b in zip(*pair, strict=True)
    )


def _has_aspect_ratio(size: Size, expected_size: Size) -> bool:
    return math.isclose(size[0] / size[1], expected_size[0] / expected_size[1], rel_tol=_TOLERANCE)


def _transform_box(box: Box, extent: Size, exif_orientation: int, upright_size: Size) -> Box:
    """Return `box`, of an image of size `extent` that `exif_orientation` makes upright."""
    xs, ys = [x / extent[0] for x in box[::2]], [y / extent[1] for y in box[1::2]]
    xs, ys = (ys, xs) if exif_orientation >= 5 else (xs, ys)
    xs = [1 - x for x in xs[::-1]] if exif_orientation in (2, 3, 6, 7) else xs
    ys = [1 - y for y in ys[::-1]] if exif_orientation in (3, 4, 7, 8) else ys
    left, right = (round(x * upright_size[0], 3) for x in xs)
    top, bottom = (round(y * upright_size[1], 3) for y in ys)
    return left, top, right, bottom
