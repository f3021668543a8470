"""Identification of an annotation file's format by its content, and dispatch to its parser."""

import re
from pathlib import Path

import msgspec

from plateful import limits
from plateful.errors import BadTable
from plateful.formats.annotations import coco, cvat, labelme, voc, yolo
from plateful.formats.annotations.entries import ImageEntry, decode_document
from plateful.formats.annotations.xml_documents import parse_xml
from plateful.formats.tables import read_file

MAX_SIDECAR_BYTES, MAX_CVAT_BYTES, MAX_JSON_BYTES = (
    4 * limits.MIB,
    32 * limits.MIB,
    256 * limits.MIB,
)
"""Heuristics that bound the parsers' memory."""
_PREFIX_BYTES = 64 * 1024
"""The part of a file that is searched to identify it. A heuristic."""

_XML_ROOT_TAG = re.compile(r"<(?![?!])(?:[\w.-]+:)?([\w.-]+)")
_XML_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_GEOMETRY_KEY = re.compile(
    r"""(?:^|["'<,;\t])(?:b(?:ounding|nd)?[-_ ]?box(?:es|_\w+)?|x_?min|xtl|rectanglelabels"""
    r"""|polygon(?:labels|s)?|(?:region_)?shape_attributes|exterior|segmentation|image_id"""
    r"""|imagePath)(?:["'/>,;\t ]|$)""",
    re.IGNORECASE | re.MULTILINE,
)
"""A key, tag or column heading that annotation formats have, and photo metadata does not."""
_ANNOTATION_FILE_STEM = re.compile(r"annotation|^instances_|coco$", re.IGNORECASE)
_ANNOTATION_DIRECTORY_NAME = re.compile(r"annotations?|anns?|labels?", re.IGNORECASE)
_TEXT_SUFFIXES = {".xml", ".json", ".jsonl", ".ndjson", ".txt", ".csv", ".tsv"}
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)


class UnsupportedFormat(Exception):
    """A file has annotations in a format that has no parser."""


def parse_document(file: Path, has_image: bool, finder: yolo.ClassListFinder) -> list[ImageEntry]:
    """Return the entries of `file`, or none if it is not an annotation file.

    `has_image` is whether an image has its stem. Raise `BadTable` if it is a malformed annotation.
    """
    if (suffix := file.suffix.lower()) == ".tfrecord":
        raise UnsupportedFormat
    if suffix not in _TEXT_SUFFIXES or yolo.is_class_list_name(file.name):
        return []
    if file.name.endswith(".manifest.json"):  # Of Plateful's own exported class directories.
        return []
    with file.open("rb") as stream:
        # Without NUL bytes, the ASCII characters of UTF-16 are searchable too.
        prefix = stream.read(_PREFIX_BYTES).replace(b"\0", b"").decode("ascii", "ignore")
    is_annotation = bool(
        _ANNOTATION_FILE_STEM.search(file.stem)
        or (has_image and any(map(_ANNOTATION_DIRECTORY_NAME.fullmatch, file.parent.parts[-2:])))
        or (suffix != ".txt" and _GEOMETRY_KEY.search(prefix))
    )
    entries = None
    if suffix == ".xml":
        entries = _parse_xml_document(file, prefix)
    elif suffix == ".json":
        entries = _parse_json_document(file, is_annotation or has_image)
    elif suffix == ".txt":
        entries = _parse_text_document(file, prefix, has_image, finder)
    if entries is None and is_annotation:
        raise UnsupportedFormat
    return entries or []


def _parse_xml_document(file: Path, prefix: str) -> list[ImageEntry] | None:
    match = _XML_ROOT_TAG.search(_XML_COMMENT.sub("", prefix))
    root_tag = match[1].lower() if match else ""
    if root_tag == "annotation":
        return [voc.parse_voc(file, parse_xml(read_file(file, MAX_SIDECAR_BYTES)))]
    if root_tag == "annotations":
        if entries := cvat.parse_cvat(file, parse_xml(read_file(file, MAX_CVAT_BYTES))):
            return entries
        raise UnsupportedFormat
    if not root_tag:
        raise BadTable("it is empty, or not XML")
    return None


def _parse_json_document(file: Path, is_suspected: bool) -> list[ImageEntry] | None:
    """Return the entries of COCO or LabelMe. Malformed JSON is an error if it `is_suspected`."""
    if not is_suspected and file.stat().st_size > MAX_JSON_BYTES:
        return None
    data = read_file(file, MAX_JSON_BYTES)
    try:
        text = decode_document(data)
        document = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except msgspec.ValidationError:  # It is not an object.
        return None
    except (BadTable, msgspec.DecodeError, RecursionError) as error:
        if is_suspected or b'"images"' in data or not data.strip():
            raise BadTable(f"it is not valid JSON: {error}") from None
        return None
    try:
        if "shapes" in document:
            return [labelme.parse_labelme(file, text)]
        if "images" in document and document.keys() & {"annotations", "categories"}:
            return coco.parse_coco(file, text)
    except msgspec.DecodeError as error:
        raise BadTable(str(error)) from None
    return None


def _parse_text_document(
    file: Path, prefix: str, has_image: bool, finder: yolo.ClassListFinder
) -> list[ImageEntry] | None:
    rows = [row for line in prefix.splitlines() if (row := line.partition("#")[0].split())]
    geometry_rows = [row for row in rows if _is_geometry_row(row)]
    if not geometry_rows and not (has_image and all(map(_starts_with_number, rows))):
        return None
    if not has_image and 2 * len(geometry_rows) < len(rows):  # Notes that include some figures.
        return None
    if geometry_rows and not any(map(_starts_with_number, geometry_rows)):
        raise UnsupportedFormat
    if class_list := finder.find_class_list(file):
        text = decode_document(read_file(file, MAX_SIDECAR_BYTES))
        return [yolo.parse_yolo(file, text, class_list)]
    if geometry_rows:
        raise BadTable(
            "it has rows of YOLO coordinates, but no data.yaml, classes.txt or obj.names lists "
            "the class names"
        )
    return None


def _starts_with_number(row: list[str]) -> bool:
    return bool(_NUMBER.fullmatch(row[0][:30]))


def _is_geometry_row(row: list[str]) -> bool:
    """Return whether `row` has at least four numbers, and at most two words such as a label."""
    tokens = [token for value in row for token in re.split("[,;]", value) if token]
    number_count = sum(bool(_NUMBER.fullmatch(token[:30])) for token in tokens)
    return number_count >= 4 and len(tokens) - number_count <= 2
