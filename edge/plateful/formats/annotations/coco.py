"""COCO's JSON for object detection and instance segmentation.

Lin et al., "Microsoft COCO: Common Objects in Context", ECCV 2014.
"""

from pathlib import Path

import msgspec

from plateful.errors import BadTable
from plateful.formats.annotations.entries import ImageEntry, parse_size

_Id = int | str


class _Image(msgspec.Struct):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct):
    id: _Id
    name: str


class _Object(msgspec.Struct):
    image_id: _Id
    category_id: _Id | None = None
    bbox: list[float] | None = None
    """Left, top, width and height."""
    segmentation: msgspec.Raw = msgspec.Raw()
    """Polygons or a run-length encoding. It is most of a file, and needed only without `bbox`."""


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Object] = []
    categories: list[_Category] = []


def parse_coco(file: Path, text: str) -> list[ImageEntry]:
    """Return an entry for each image that the JSON `text` lists."""
    document = msgspec.json.decode(text, type=_Document, strict=False)
    entry_by_id = {
        str(image.id): ImageEntry(
            file, image.file_name, parse_size([image.width, image.height]), is_sidecar=False
        )
        for image in document.images
    }
    label_by_id = {str(category.id): category.name for category in document.categories}
    if len(entry_by_id) < len(document.images) or len(label_by_id) < len(document.categories):
        raise BadTable("two images or two categories have the same id")
    for index, item in enumerate(document.annotations):
        if item.category_id is None and not item.bbox:  # A caption.
            continue
        if (entry := entry_by_id.get(str(item.image_id))) is None:
            raise BadTable(f"annotations[{index}]: no image has image_id={item.image_id!r}")
        if (label := label_by_id.get(str(item.category_id))) is None:
            raise BadTable(f"annotations[{index}]: no category has category_id={item.category_id}")
        if item.bbox and any(item.bbox):
            if len(item.bbox) != 4:
                raise BadTable(f"annotations[{index}]: expected 4 numbers, got {len(item.bbox)}")
            left, top, width, height = item.bbox
            entry.add_shape(label, [left, top, left + width, top + height])
        elif coordinates := _parse_polygons(item.segmentation):
            entry.add_shape(label, coordinates)
        else:
            entry.skipped_shapes.add("annotation without bbox")
    return list(entry_by_id.values())


def _parse_polygons(segmentation: msgspec.Raw) -> list[float]:
    """Return the coordinates of all polygons in `segmentation`, or none if it is a mask."""
    if not bytes(segmentation).startswith(b"["):
        return []
    polygons = msgspec.json.decode(segmentation, type=list[list[float]])
    return [coordinate for polygon in polygons for coordinate in polygon]
