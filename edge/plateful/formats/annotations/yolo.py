"""YOLO's text files, as Darknet and Ultralytics read them, and their lists of class names.

A row is a class index and then fractions of the image's size: a box's centre, width and height, or
a polygon's vertices. https://docs.ultralytics.com/datasets/detect
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import yaml

from plateful import limits
from plateful.errors import BadTable
from plateful.formats.annotations.entries import ImageEntry, decode_document, parse_numbers
from plateful.formats.annotations.layout import is_layout_name
from plateful.formats.tables import add_error_location, read_file

_CLASS_LIST_NAME = re.compile(
    r"(_?classes|labels|class_names|label_list)\.txt|[^.].*\.(names|labels|ya?ml)", re.IGNORECASE
)
_MAX_CLASS_LIST_BYTES = limits.MIB
"""A heuristic that bounds the YAML parser's time."""
_MAX_FRACTION = 1.5
"""A box may cross the image's edge, but a larger value is in pixels. A heuristic."""


@dataclass(frozen=True)
class ClassList:
    """The class names of a YOLO dataset."""

    file: Path
    label_by_index: dict[int, str]
    has_keypoints: bool = False


class _DatasetConfig(msgspec.Struct):
    names: list[str] | dict[int, str]


class ClassListFinder:
    """Finds the class list for each label file of one directory tree, and reads each list once."""

    def __init__(self, root: Path, documents: list[Path]) -> None:
        self._root = Path(os.path.abspath(root))  # noqa: PTH100 - `resolve` would follow symlinks.
        self._files = [file for file in documents if is_class_list_name(file.name)]
        self._list_by_directory: dict[Path, ClassList | None] = {}

    def find_class_list(self, label_file: Path) -> ClassList | None:
        """Return the list in the nearest ancestor of `label_file`, or else the tree's only list."""
        if label_file.parent not in self._list_by_directory:
            candidates = map(_read_class_lists, self._iterate_candidates(label_file.parent))
            self._list_by_directory[label_file.parent] = next(filter(None, candidates), None)
        return self._list_by_directory[label_file.parent]

    def _iterate_candidates(self, directory: Path) -> Iterator[list[Path]]:
        directory = Path(os.path.abspath(directory))  # noqa: PTH100
        for ancestor in (directory, *directory.parents):
            yield sorted(file for file in ancestor.iterdir() if is_class_list_name(file.name))
            # The root may be a part of a dataset, such as `train`, whose list is above it.
            if self._root not in ancestor.parents and not is_layout_name(ancestor.name):
                break
        yield self._files


def is_class_list_name(name: str) -> bool:
    """Return whether a file called `name` may list class names."""
    return bool(_CLASS_LIST_NAME.fullmatch(name))


def _read_class_lists(files: Iterable[Path]) -> ClassList | None:
    """Return the one class list that `files` state, or None if they state none."""
    class_lists = [class_list for file in files if (class_list := _read_class_list(file))]
    for other in class_lists[1:]:
        if other.label_by_index != class_lists[0].label_by_index:
            raise BadTable(f"{class_lists[0].file} and {other.file} list different classes")
    return max(class_lists, key=lambda class_list: class_list.has_keypoints, default=None)


def _read_class_list(file: Path) -> ClassList | None:
    with add_error_location(file):
        text = decode_document(read_file(file, _MAX_CLASS_LIST_BYTES))
        if file.suffix.lower() in (".yaml", ".yml"):
            return _parse_dataset_config(file, text)
        labels = [line.strip() for line in text.rstrip().splitlines()]
        if "" in labels:
            raise BadTable(f"line {labels.index('') + 1} is empty, so class indices are ambiguous")
    numbered = [re.fullmatch(rf"{index}[\s:,]+(.+)", label) for index, label in enumerate(labels)]
    labels = [match[1] for match in numbered if match] if all(numbered) else labels
    return ClassList(file, dict(enumerate(labels))) if labels else None


def _parse_dataset_config(file: Path, text: str) -> ClassList | None:
    if not re.search(r"""\bnames["']?\s*:""", text):
        return None
    try:
        # BaseLoader keeps every scalar as text, such as the labels `no` and `007`.
        config = yaml.load(text, yaml.BaseLoader)
        if not isinstance(config, dict) or "names" not in config:
            return None
        labels = msgspec.convert(config, _DatasetConfig, strict=False, str_keys=True).names
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise BadTable(" ".join(str(error).split())) from None
    label_by_index = labels if isinstance(labels, dict) else dict(enumerate(labels))
    return ClassList(file, label_by_index, "kpt_shape" in config)


def parse_yolo(file: Path, text: str, class_list: ClassList) -> ImageEntry:
    """Return the entry of the label file with `text`."""
    entry = ImageEntry(file, is_normalized=True)
    for line_number, line in enumerate(text.splitlines(), 1):
        if not (values := line.partition("#")[0].split()):
            continue
        with add_error_location(f"line {line_number}"):
            index, *numbers = parse_numbers(values)
            if not index.is_integer() or int(index) not in class_list.label_by_index:
                raise BadTable(f"the class index {index:g} is not in {class_list.file}")
            # A fifth number is a confidence or a track id.
            is_box = len(numbers) in (4, 5) or (class_list.has_keypoints and len(numbers) > 4)
            if not is_box and (len(numbers) < 6 or len(numbers) % 2):
                raise BadTable(f"expected a box or a polygon, got {len(numbers)} coordinates")
            numbers = numbers[:4] if is_box else numbers
            if (largest := max(map(abs, numbers))) > _MAX_FRACTION:
                raise BadTable(f"expected coordinates from 0 to 1, got {largest:g}")
            if is_box:
                x, y, width, height = numbers
                numbers = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            entry.add_shape(class_list.label_by_index[int(index)], numbers)
    return entry
