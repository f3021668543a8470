"""Reading of all annotation files below a directory, as boxes on upright images."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from plateful import limits
from plateful.domain import names
from plateful.domain.detections import Box, Detections
from plateful.errors import BadTable
from plateful.formats import image_directories
from plateful.formats.annotations import layout, orientation
from plateful.formats.annotations.documents import UnsupportedFormat, parse_document
from plateful.formats.annotations.entries import ImageEntry, Size
from plateful.formats.annotations.image_index import ImageIndex, compute_file_key
from plateful.formats.annotations.yolo import ClassListFinder
from plateful.formats.tables import add_error_location

FileMessage = tuple[Path, str]

_MIN_BOX_FRACTION = 0.005
"""A box whose longer side is below this fraction of the image's is a stray click. A heuristic."""
_MAX_ROUNDING_PIXELS = 2
"""Two formats' boxes of one object differ by rounding, and by VOC's 1-based coordinates."""


@dataclass(frozen=True)
class Annotation:
    """An image file and its labelled boxes, in pixels of the upright image."""

    image_path: Path
    detections: Detections
    file: Path | None = None
    """The annotation file, if the boxes were read from one."""


@dataclass
class AnnotatedDirectory:
    """The result of `read_annotations`."""

    annotations: list[Annotation] = field(default_factory=list)
    errors: list[FileMessage] = field(default_factory=list)
    """The annotation files that are unusable, in whole or for one image."""
    warnings: list[FileMessage] = field(default_factory=list)
    """What was skipped although its image is kept, and listed images without boxes."""
    unannotated_images: list[Path] = field(default_factory=list)
    """The images that no annotation file describes."""
    annotated_directories: set[Path] = field(default_factory=set)
    """The directories with an image that an annotation file describes."""

    @property
    def has_annotation_files(self) -> bool:
        """Whether there is any annotation file, usable or not."""
        return bool(self.annotated_directories or self.errors)

    def label_class_directories(self, root: Path) -> tuple[dict[Path, str], list[FileMessage]]:
        """Return the labels of the unannotated images below `root`, and why the rest have none.

        Beside annotation files, a directory is a class only if all those files are usable, and its
        path does not look like a part of their dataset.
        """
        image_paths = [path for path in self.unannotated_images if root in path.parents]
        candidates, message = image_paths, "it is in no class directory"
        if self.has_annotation_files:
            message = "it has no usable annotation" if self.errors else "it has no annotation"
            candidates = [
                path
                for path in image_paths
                if not self.errors
                and path.parent not in self.annotated_directories
                and not any(map(layout.is_layout_name, path.parent.relative_to(root).parts))
            ]
        labels = image_directories.label_by_directory(root, candidates)
        distinct_labels = sorted(set(labels.values()))
        if (
            labels
            and distinct_labels != ["test"]
            and all(map(layout.is_layout_name, distinct_labels))
        ):
            raise BadTable(
                f"{root} has no annotation files, and its directories ({', '.join(distinct_labels)}"
                ") are parts of a dataset, not classes. Pass the directory that also has the "
                "annotation files, or name the directories after their classes"
            )
        return labels, [(path, message) for path in image_paths if path not in labels]


def read_annotations(
    root: Path, scan: image_directories.ScanResult | None = None
) -> AnnotatedDirectory:
    """Return the annotations of the files in `scan`, by default all files below `root`."""
    return _DirectoryReader(root, scan or image_directories.find_images([root])).read_files()


class _DirectoryReader:
    """The state of one `read_annotations` call."""

    def __init__(self, root: Path, scan: image_directories.ScanResult) -> None:
        self._root, self._scan, self._result = root, scan, AnnotatedDirectory()
        self._image_paths = [path for path in scan.images if not layout.is_derived_image(path)]
        self._index = ImageIndex(root, self._image_paths)
        self._orientation_by_directory: dict[Path, str] = {}
        self._unsupported_files: list[Path] = []

    def read_files(self) -> AnnotatedDirectory:
        result, entries = self._result, self._parse_files()
        sidecars = {entry.file: entry for entry in entries if entry.is_sidecar}
        entries_by_image: dict[Path, list[ImageEntry]] = defaultdict(list)
        for entry in entries:
            with self._record_error(entry.file):
                entries_by_image[self._index.find_image(entry, sidecars)].append(entry)
        for image_path, image_entries in entries_by_image.items():
            if image_entries:
                self._add_image(image_path, image_entries)
        failed_files = [file for file, _ in result.errors] + self._unsupported_files
        failed_stems = {compute_file_key(file.stem) for file in failed_files}
        described_images = {path for path, entries in entries_by_image.items() if entries} | {
            path for path in self._image_paths if compute_file_key(path.stem) in failed_stems
        }
        result.annotated_directories = {path.parent for path in described_images}
        # An export may have the same boxes in an additional format.
        is_complete = 0 < len(result.annotations) == len(self._image_paths)
        (result.warnings if is_complete else result.errors).extend(
            (file, "its format is not Pascal VOC, YOLO, COCO, CVAT XML or LabelMe")
            for file in self._unsupported_files
        )
        image_paths = self._image_paths if result.has_annotation_files else self._scan.images
        result.unannotated_images = [path for path in image_paths if path not in described_images]
        return result

    @contextmanager
    def _record_error(self, file: Path, image_name: str = "") -> Iterator[None]:
        """Record an I/O or parse error of the block as an error of `file`, and suppress it."""
        try:
            with add_error_location(image_name):
                yield
        except BadTable as error:
            self._result.errors.append((file, str(error).removeprefix(": ")))

    def _parse_files(self) -> list[ImageEntry]:
        entries, finder = [], ClassListFinder(self._root, self._scan.documents)
        for file in self._scan.documents:
            try:
                with self._record_error(file):
                    if file.name.lower() == orientation.ORIENTATION_FILE_NAME:
                        stated_orientation = orientation.read_stated_orientation(file)
                        self._orientation_by_directory[file.parent] = stated_orientation
                    else:
                        entries += parse_document(file, self._index.has_image(file), finder)
            except UnsupportedFormat:
                self._unsupported_files.append(file)
        return entries

    def _add_image(self, image_path: Path, entries: list[ImageEntry]) -> None:
        """Add the annotation of `image_path`, if all `entries` that have boxes agree."""
        annotations: list[Annotation] = []
        error_count = len(self._result.errors)
        for entry in [entry for entry in entries if entry.labelled_boxes] or entries[:1]:
            image_name = "" if entry.is_sidecar else names.format_path(image_path.name)
            with self._record_error(entry.file, image_name):
                if (detections := self._convert_entry(entry, image_path)) is None:
                    continue
                if annotations and not _are_equivalent(annotations[0].detections, detections):
                    raise BadTable(
                        f"{annotations[0].file} has other boxes for {image_path}; remove one file"
                    )
                annotations.append(Annotation(image_path, detections, entry.file))
        if len(self._result.errors) == error_count:
            self._result.annotations += annotations[:1]

    def _convert_entry(self, entry: ImageEntry, image_path: Path) -> Detections | None:
        """Return the usable boxes of `entry`, or None if its image is not annotated with boxes."""
        from plateful.imaging.decode import read_image_geometry  # It loads NumPy and Pillow.

        def add_warning(message: str) -> None:
            self._result.warnings.append((image_path, message))

        if entry.skipped_shapes:
            add_warning(f"skipped shapes with no box: {', '.join(sorted(entry.skipped_shapes))}")
        # A file for many images also lists those that nobody has annotated yet.
        if not entry.labelled_boxes and (entry.skipped_shapes or not entry.is_sidecar):
            add_warning(f"skipped, as {entry.file.name} has no box for it")
            return None
        if not entry.labelled_boxes:
            add_warning(f"{entry.file.name} has no box, so it is an image of an empty tray")
        coordinates = [value for _, box in entry.labelled_boxes for value in box]
        if not entry.is_normalized and 0 < max(coordinates, default=0) <= 1:
            raise BadTable("expected coordinates in pixels, got only fractions from 0 to 1")
        with add_error_location(image_path):
            size, exif_orientation = read_image_geometry(image_path)
        stated_orientation = next(
            filter(None, map(self._orientation_by_directory.get, entry.file.parents)), ""
        )
        boxes = orientation.transform_boxes(entry, size, exif_orientation, stated_orientation)
        labelled_boxes = []
        for (label, _), box in zip(entry.labelled_boxes, boxes, strict=True):
            width, height = _compute_visible_size(box, size)
            if min(width, height) >= limits.MIN_BOX_PIXELS and max(
                width, height
            ) >= _MIN_BOX_FRACTION * max(size):
                labelled_boxes.append((names.normalize_name(label), box))
            elif (
                min(width, height) < 0
                and min(box[2] - box[0], box[3] - box[1]) >= limits.MIN_BOX_PIXELS
            ):
                raise BadTable(
                    f"the box {', '.join(f'{value:g}' for value in box)} of {label[:100]!r} is "
                    f"outside the image, which is {size[0]}x{size[1]}"
                )
            else:
                add_warning(
                    f"skipped a box of {label[:100]!r} that covers only "
                    f"{max(width, 0)}x{max(height, 0)} pixels"
                )
        return Detections.from_labelled_boxes(labelled_boxes)


def _compute_visible_size(box: Box, image_size: Size) -> Size:
    """Return the whole pixels of `box` inside the image; negative if it is outside."""
    left, top, right, bottom = map(round, box)
    return min(right, image_size[0]) - max(left, 0), min(bottom, image_size[1]) - max(top, 0)


def _are_equivalent(first: Detections, second: Detections) -> bool:
    """Return whether `first` and `second` have the same labelled boxes, up to rounding."""
    if sorted(first.labels) != sorted(second.labels):
        return False
    first_boxes, second_boxes = ([box for _, box in sorted(item)] for item in (first, second))
    return orientation.are_boxes_close(
        first.boxes, second.boxes, _MAX_ROUNDING_PIXELS
    ) or orientation.are_boxes_close(first_boxes, second_boxes, _MAX_ROUNDING_PIXELS)
