"""Pascal VOC, and the XML of the original LabelMe, which differs only in its shapes.

Everingham et al., "The PASCAL Visual Object Classes (VOC) Challenge", IJCV 2010.
"""

from pathlib import Path
from xml.etree.ElementTree import Element

from plateful.errors import BadTable
from plateful.formats.annotations.entries import ImageEntry, parse_box, parse_numbers, parse_size
from plateful.formats.annotations.xml_documents import get_text

BOX_FIELDS = ("xmin", "ymin", "xmax", "ymax")


def parse_voc(file: Path, root: Element) -> ImageEntry:
    """Return the entry of the `<annotation>` element `root`."""
    size = parse_size(get_text(root, f"size/{tag}") for tag in ("width", "height")) or parse_size(
        get_text(root, f"imagesize/{tag}") for tag in ("ncols", "nrows")
    )
    entry = ImageEntry(file, get_text(root, "filename"), size)
    elements = root.findall("object") + root.findall("objects/object")
    if not elements and root.find(".//bndbox") is not None:
        raise BadTable("expected each <bndbox> in an <object> directly below <annotation>")
    for element in elements:
        if get_text(element, "deleted") == "1":
            continue
        label = get_text(element, "name")
        if element.find("bndbox") is None and (points := element.findall("polygon/pt")):
            values = [get_text(point, axis) for point in points for axis in "xy"]
            entry.add_shape(label, parse_numbers(values))
            continue
        if not (boxes := element.findall("bndbox") or element.findall("segm/box")):
            raise BadTable(f"the object {label[:100]!r} has no <bndbox>")
        for box in boxes:
            entry.add_shape(label, parse_box([get_text(box, tag) for tag in BOX_FIELDS]))
    return entry
