"""Readers for dataset layouts: class directories, Food-101, UECFOOD, annotations and tables."""

from dataclasses import replace
from pathlib import Path, PureWindowsPath

from plateful.errors import BadRequest, BadTable
from plateful.formats import image_directories
from plateful.formats.annotations import Annotation, read_annotations
from plateful.formats.annotations.entries import parse_box
from plateful.formats.annotations.layout import SPLIT_ALIASES, Split, find_split
from plateful.formats.annotations.voc import BOX_FIELDS
from plateful.formats.tables import add_error_location, read_table
from plateful_trainer.datasets.records import ImageRecord

_PATH_HEADERS = ("file", "path", "image", "photo", "filename")
_LABEL_HEADERS = ("label", "class", "dish", "category", "name")
_BOX_HEADERS = tuple(zip(("left", "top", "right", "bottom"), BOX_FIELDS, strict=True))


def list_records(source: Path, errors: list[str]) -> list[ImageRecord]:
    """Return the records of `source`, detecting its layout. Non-fatal errors go to `errors`."""
    if source.is_file():
        return _list_table(source)
    children = {path.name.casefold(): path for path in source.iterdir() if path.name[0] != "."}
    if (source / "meta/train.txt").exists():
        return _list_food101(source)
    if "category.txt" in children:
        return _list_uecfood(children["category.txt"], errors)
    split_by_directory = {
        path: SPLIT_ALIASES[name]
        for name, path in children.items()
        if name in SPLIT_ALIASES and path.is_dir()
    }
    if "train" not in split_by_directory.values():
        split_by_directory = {}
    files = image_directories.find_images([source])
    for path in files.documents:  # An extracted archive has the dataset root in a subdirectory.
        is_food101 = path.match("meta/train.txt")
        root = path.parent.parent if is_food101 else path.parent
        if root != source and (is_food101 or path.name == "category.txt"):
            return [
                replace(record, split=split)
                for directory, split in sorted(split_by_directory.items())
                for record in list_records(directory, errors)
            ] or list_records(root, errors)
    annotated = read_annotations(source, files)
    records = _list_annotated_images(source, files, annotated.annotations)
    messages = [*annotated.errors, *annotated.warnings]
    messages += [(path, "it is a symlink loop") for path in files.symlink_loops]
    for directory in sorted(split_by_directory) or [source]:
        labels, unlabelled_images = annotated.label_class_directories(directory)
        split = split_by_directory.get(directory, "train")
        records += [ImageRecord(path, label, split=split) for path, label in labels.items()]
        messages += unlabelled_images
    errors += [f"{path}: {message}" for path, message in messages]
    if annotated.errors and not records:
        raise BadTable("{}: {}".format(*annotated.errors[0]))
    if split_by_directory or any(record.split == "train" for record in records):
        return records
    return [replace(record, split="train") for record in records]  # It is only a part of a dataset.


def _read_lines(path: Path) -> list[str]:
    """Return the stripped, non-empty lines of a text file."""
    with add_error_location(path):
        text = path.read_text("utf-8-sig", errors="replace")
    return [line.strip() for line in text.splitlines() if line.strip()]


def _list_food101(root: Path) -> list[ImageRecord]:
    return [
        ImageRecord(
            root / "images" / f"{name}.jpg", name.partition("/")[0], split=SPLIT_ALIASES[split]
        )
        for split in ("train", "test")
        if (index_path := root / f"meta/{split}.txt").exists()
        for name in _read_lines(index_path)
    ]


def _list_uecfood(category_path: Path, errors: list[str]) -> list[ImageRecord]:
    records = []
    for class_id, *label_words in (line.split() for line in _read_lines(category_path)[1:]):
        boxes_path = category_path.parent / class_id / "bb_info.txt"
        try:
            for name, *coordinates in (line.split() for line in _read_lines(boxes_path)[1:]):
                with add_error_location(boxes_path):
                    path = boxes_path.parent / f"{name}.jpg"
                    records.append(ImageRecord(path, " ".join(label_words), parse_box(coordinates)))
        except BadTable as error:
            errors.append(str(error))
    return records


def _list_annotated_images(
    root: Path, files: image_directories.ScanResult, annotations: list[Annotation]
) -> list[ImageRecord]:
    """Return a record for each box.

    An image's split is in the name of its directory, of a list such as `val.txt` that has the
    image, or of its annotation file or that file's directory.
    """
    if not annotations:
        return []
    annotation_files = {annotation.file for annotation in annotations}
    split_by_key: dict[tuple[Path, str], Split] = {}
    for path in files.documents:
        if path.suffix == ".txt" and path.stem in SPLIT_ALIASES and path not in annotation_files:
            is_voc_list = path.match("ImageSets/Main/*")
            for line in _read_lines(path):
                key = (
                    (path.parents[2], line)
                    if is_voc_list
                    else (path.parent, PureWindowsPath(line).stem)
                )
                split_by_key[key] = SPLIT_ALIASES[path.stem]

    def find_image_split(annotation: Annotation) -> Split:
        image_path = annotation.image_path
        file = (annotation.file or image_path).relative_to(root)
        listed_splits = (
            split_by_key.get((parent, image_path.stem)) for parent in image_path.parents
        )
        return (
            find_split(image_path.parent.relative_to(root).parts)
            or next(filter(None, listed_splits), None)
            or find_split([*file.parent.parts, "" if file.stem == image_path.stem else file.stem])
            or "train"
        )

    splits = list(map(find_image_split, annotations))
    return [
        ImageRecord(annotation.image_path, label, box, split)
        for annotation, split in zip(annotations, splits, strict=True)
        for label, box in annotation.detections
    ]


def _list_table(table_path: Path) -> list[ImageRecord]:
    with add_error_location(table_path):
        table = read_table(table_path, _PATH_HEADERS, _LABEL_HEADERS)
        if (label_column := table.find_column(_LABEL_HEADERS)) is None:
            raise BadTable(f"no label column: expected one of {', '.join(_LABEL_HEADERS)}")
        path_column, split_column = (
            table.find_column(_PATH_HEADERS) or 0,
            table.find_column(["split", "set"]),
        )
        box_columns = [
            c for headers in _BOX_HEADERS if (c := table.find_column(headers)) is not None
        ]
        records = []
        for row_number, cells in table.rows.items():
            with add_error_location(f"row {row_number}"):
                row = [str(cell) for cell in cells]
                split = "train" if split_column is None else row[split_column].lower() or "train"
                if split not in SPLIT_ALIASES:
                    raise BadRequest(f"expected split train, validation or test, got {split!r}")
                coordinates = [row[column] for column in box_columns]
                box = parse_box(coordinates) if any(coordinates) else None
                path = table_path.parent / row[path_column].replace("\\", "/")
                records.append(ImageRecord(path, row[label_column], box, SPLIT_ALIASES[split]))
        return records
