"""CVAT's XML 1.1, for images and for video: https://docs.cvat.ai/docs/other/xml_format."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from plateful.formats.annotations.entries import ImageEntry, parse_numbers, parse_size
from plateful.formats.annotations.xml_documents import get_text
from plateful.formats.tables import add_error_location


def parse_cvat(file: Path, root: Element) -> list[ImageEntry]:
    """Return an entry for each image or annotated frame of the `<annotations>` element `root`."""
    entries = []
    for image in root.findall("image"):
        size = parse_size([image.get("width"), image.get("height")])
        entry = ImageEntry(file, image.get("name", ""), size, False, subset=image.get("subset", ""))
        for shape in image:
            _add_shape(entry, shape, shape.get("label", ""))
        entries.append(entry)
    size = parse_size(
        get_text(root, f"meta//original_size/{dimension}") for dimension in ("width", "height")
    )
    entry_by_frame: dict[tuple[str, str], ImageEntry] = {}
    for track in root.findall("track"):
        for shape in track:
            if "frame" in shape.attrib and shape.get("outside") != "1":
                name, subset = f"frame_{shape.attrib['frame']:0>6}", track.get("subset", "")
                entry = entry_by_frame.setdefault(
                    (name, subset), ImageEntry(file, name, size, False, subset=subset)
                )
                _add_shape(entry, shape, track.get("label", ""))
    return [*entries, *entry_by_frame.values()]


def _add_shape(entry: ImageEntry, shape: Element, label: str) -> None:
    def parse_attributes(*attribute_names: str) -> list[float]:
        return parse_numbers([shape.get(name, "") for name in attribute_names])

    with add_error_location(f"<{shape.tag}> of {entry.image_name!r}"):
        angle = math.radians(parse_numbers([shape.get("rotation", "0")])[0])
        cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
        if shape.tag == "box":
            left, top, right, bottom = parse_attributes("xtl", "ytl", "xbr", "ybr")
            x, y = (left + right) / 2, (top + bottom) / 2
            rx, ry = abs(right - left) / 2, abs(bottom - top) / 2
            dx, dy = rx * cosine + ry * sine, rx * sine + ry * cosine
            entry.add_shape(label, [x - dx, y - dy, x + dx, y + dy])
        elif shape.tag == "ellipse":
            x, y, rx, ry = parse_attributes("cx", "cy", "rx", "ry")
            dx, dy = math.hypot(rx * cosine, ry * sine), math.hypot(rx * sine, ry * cosine)
            entry.add_shape(label, [x - dx, y - dy, x + dx, y + dy])
        elif shape.tag == "mask":
            left, top, width, height = parse_attributes("left", "top", "width", "height")
            entry.add_shape(label, [left, top, left + width, top + height])
        elif shape.tag == "polygon":
            coordinates = parse_numbers(re.split("[,;]", shape.get("points", "")))
            group = shape.get("group_id", "0")
            entry.add_shape(label, coordinates, None if group == "0" else group)
        elif shape.tag != "tag":  # A tag describes the whole image.
            entry.skipped_shapes.add(shape.tag)
