"""Collection of the samples for `plateful teach` from class directories and annotation files."""

from dataclasses import dataclass, field
from pathlib import Path

from plateful.cli.output import print_line, report_scan
from plateful.client.photos import LabelledBoxes
from plateful.domain import names
from plateful.domain.detections import Box
from plateful.errors import BadRequest, BadTable
from plateful.formats import image_directories


@dataclass
class SampleCollector:
    """The samples in the input directories, and the skipped files with reason and message."""

    samples: list[tuple[str | LabelledBoxes, Path, Box | None]] = field(default_factory=list)
    skipped_files: list[tuple[Path, str, str]] = field(default_factory=list)

    def add_directory(self, root: Path, boxes_only: bool) -> None:
        """Add the images below `root`, labelled by annotation files or else by directory name."""
        from plateful.formats.annotations import read_annotations

        if not root.is_dir():
            raise BadRequest(f"{root} is not a directory; to teach files, pass --label")
        scan = image_directories.find_images([root])
        directory = read_annotations(root, scan)
        report_scan(scan, [root], are_documents_skipped=not directory.has_annotation_files)
        for path, message in directory.warnings:
            print_line(f"Warning: {names.format_path(path)}: {message}", to_stderr=True)
        labels, unlabelled_images = directory.label_class_directories(root)
        if not (labels or directory.has_annotation_files):
            raise BadRequest(
                f"{root} has no class directories; to teach it as one class, use --label"
            )
        if not (labels or directory.annotations or directory.errors):
            raise BadRequest(f"the annotation files in {root} have no boxes")
        for annotation in directory.annotations:
            image_path, detections = annotation.image_path, annotation.detections
            if boxes_only:
                self.samples += [(label, image_path, box) for label, box in detections]
            else:
                self.samples.append((detections, image_path, None))
        self.samples += [(label, image_path, None) for image_path, label in labels.items()]
        # With no usable file, a line for each image would only hide the cause.
        if labels or directory.annotations:
            self.skipped_files += [
                (path, "NO_LABEL", f"not taught, as {cause}") for path, cause in unlabelled_images
            ]
        self.skipped_files += [
            (file, BadTable.reason(), message) for file, message in directory.errors
        ]
