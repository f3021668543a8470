"""LabelMe's JSON (https://github.com/wkentaro/labelme): one file of shapes for each image."""

import math
from pathlib import Path

import msgspec

from plateful.formats.annotations.entries import ImageEntry, parse_size

_LINEAR_SHAPES = {"point", "points", "line", "linestrip"}
_RESERVED_LABELS = {"__ignore__", "_background_"}
"""They mark regions of a segmentation mask that belong to no object."""


class _Shape(msgspec.Struct):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    """A polygon, if None."""
    group_id: int | str | None = None


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def parse_labelme(file: Path, text: str) -> ImageEntry:
    """Return the entry of the JSON `text`."""
    document = msgspec.json.decode(text, type=_Document, strict=False)
    size = parse_size([document.image_width, document.image_height])
    entry = ImageEntry(file, document.image_path or "", size)
    for shape in document.shapes:
        shape_type = shape.shape_type or "polygon"
        if shape.label in _RESERVED_LABELS:
            entry.skipped_shapes.add(shape.label)
        elif shape_type in _LINEAR_SHAPES:
            entry.skipped_shapes.add(shape_type)
        elif shape_type == "circle" and len(shape.points) == 2:
            (x, y), radius = shape.points[0], math.dist(*shape.points)
            entry.add_shape(shape.label, [x - radius, y - radius, x + radius, y + radius])
        else:
            coordinates = [coordinate for point in shape.points for coordinate in point]
            group = shape.group_id if shape_type in ("polygon", "mask") else None
            entry.add_shape(shape.label, coordinates, group)
    return entry
