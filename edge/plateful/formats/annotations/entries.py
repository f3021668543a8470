"""What each format's parser returns, and the parsing that the formats share."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from plateful.domain.detections import Box
from plateful.errors import BadInput, BadTable
from plateful.formats.text import decode_text

Size = tuple[float, float]
"""A width and a height."""

MAX_OBJECTS = 10_000
"""For one image. A heuristic."""
MAX_COORDINATE = 2**31
"""In pixels, so that a coordinate fits in 32 bits."""


@dataclass
class ImageEntry:
    """One image's boxes as an annotation file states them, before the image is located."""

    file: Path
    image_name: str = ""
    """The image's name or path according to `file`, or "" if it has none."""
    size: Size | None = None
    """The image's size according to `file`."""
    is_sidecar: bool = True
    """Whether `file` describes this image alone, and so usually has its stem."""
    is_normalized: bool = False
    """Whether coordinates are fractions of the image's size, and not pixels."""
    subset: str = ""
    """The name of a directory that probably contains the image."""
    labelled_boxes: list[tuple[str, Box]] = field(default_factory=list)
    skipped_shapes: set[str] = field(default_factory=set)
    """The types of the shapes that have no area, such as points."""
    _index_by_group: dict[Hashable, int] = field(default_factory=dict)

    def add_shape(self, label: str, coordinates: Sequence[float], group: Hashable = None) -> None:
        """Add the bounding box of `coordinates`, which are x, y, x, y and so on, in any order.

        Shapes with the same `label` and `group`, unless it is None, are parts of one object.
        """
        if len(coordinates) < 2 or len(coordinates) % 2:
            raise BadTable(f"expected pairs of coordinates for {label!r}, got {len(coordinates)}")
        if not all(abs(value) < MAX_COORDINATE for value in coordinates):
            raise BadTable(f"a coordinate of {label!r} is not between -2^31 and 2^31")
        index = len(self.labelled_boxes)
        if index == MAX_OBJECTS:
            raise BadTable(f"an image has over {MAX_OBJECTS:,} objects")
        if group is not None:
            index = self._index_by_group.setdefault((label, group), index)
        if index < len(self.labelled_boxes):
            coordinates = [*coordinates, *self.labelled_boxes[index][1]]
        xs, ys = coordinates[::2], coordinates[1::2]
        self.labelled_boxes[index : index + 1] = [(label, (min(xs), min(ys), max(xs), max(ys)))]


def parse_numbers(values: Sequence[str]) -> list[float]:
    """Return `values`, each with a decimal point or comma, as finite numbers."""
    with suppress(ValueError):
        numbers = [float(value.replace(",", ".")) for value in values]
        if all(abs(number) < MAX_COORDINATE for number in numbers):
            return numbers
    raise BadTable(f"expected numbers as coordinates, got {' '.join(values)[:100]!r}")


def parse_box(coordinates: Sequence[str]) -> Box:
    """Return the box between the two corners that four `coordinates` give, in any order."""
    try:
        x1, y1, x2, y2 = parse_numbers(coordinates)
    except (BadTable, ValueError):
        raise BadTable(f"the box {' '.join(coordinates)[:100]!r} is not four numbers") from None
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def parse_size(values: Iterable[str | float | None]) -> Size | None:
    """Return a declared width and height, or None if one is missing, zero or not a number."""
    try:
        width, height = (float(str(value).replace(",", ".")) for value in values)
    except ValueError:
        return None
    if max(width, height) >= MAX_COORDINATE:
        raise BadTable(f"its size of {width:g}x{height:g} pixels is impossible; correct it")
    return (width, height) if width >= 1 and height >= 1 else None


def decode_document(data: bytes, encoding: str = "utf-8") -> str:
    """Return `data` decoded as UTF-16 if it has NUL bytes, and otherwise with `encoding`.

    A code page is never detected: a few labels are too little text, and would be garbled.
    """
    try:
        return decode_text(data, None if b"\0" in data else encoding)
    except BadInput as error:
        raise BadTable(f"{error}. Save it as UTF-8") from None
