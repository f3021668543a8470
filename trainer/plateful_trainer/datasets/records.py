"""The dataset types: listed records, labelled image sets and splits."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from plateful.domain import names
from plateful.domain.arrays import IntArray
from plateful.domain.detections import Box
from plateful.errors import BadRequest
from plateful.formats.annotations.layout import Split
from plateful_trainer.datasets.fingerprints import Fingerprint

UNLABELLED = -1
"""The label of an image that is used for distillation only."""


def compute_class_key(label: str) -> str:
    """Return a key that is equal for `apple_pie`, `Apple pie` and `Apple-Pie`."""
    return re.sub(r"[-_ ]+", " ", names.compute_name_key(label))


@dataclass(frozen=True)
class Origin:
    """What a pack or an export's manifest records about one sample."""

    device_name: str
    device_id: str
    export_order: tuple[int, int]
    """The export's time and revision."""
    sha256: str
    class_id: str
    time: int | None
    source: str | None
    unreviewed: bool


@dataclass(frozen=True)
class ImageRecord:
    """One image, or one box of an image, as a dataset lists it."""

    path: Path
    label: str
    """Empty for an image that is used for distillation only."""
    box: Box | None = None
    """Left, top, right and bottom, in pixels after applying the EXIF orientation."""
    split: Split = "train"
    tray_digest: bytes = b""
    """The SHA-256 of the stored tray from which a device cropped this image, if any."""
    origin: Origin | None = None


@dataclass(frozen=True)
class ImageSet:
    """Image paths with their class indices."""

    paths: list[Path]
    labels: IntArray

    def __len__(self) -> int:
        return len(self.paths)

    def __add__(self, other: "ImageSet") -> "ImageSet":
        return ImageSet(self.paths + other.paths, np.append(self.labels, other.labels))

    def __getitem__(self, indices: IntArray) -> "ImageSet":
        return ImageSet([self.paths[index] for index in indices], self.labels[indices])

    def rank_within_class(self) -> IntArray:
        """Return each image's index within its class, in a fixed pseudo-random order."""
        order = np.lexsort((np.random.default_rng(0).random(len(self)), self.labels))
        sorted_labels, ranks = self.labels[order], np.empty(len(self), int)
        ranks[order] = np.arange(len(self)) - np.searchsorted(sorted_labels, sorted_labels)
        return ranks

    def sample_balanced(self, max_count: int) -> "ImageSet":
        """Return at most `max_count` images, as evenly distributed over classes as possible."""
        return self[np.sort(np.argsort(self.rank_within_class(), kind="stable")[:max_count])]


@dataclass(frozen=True)
class Exclusion:
    """The images that were removed from a split, because results on them would be optimistic."""

    split: Split
    count: int
    duplicate_of: str
    """Where the duplicates are, as a noun phrase."""

    def __str__(self) -> str:
        images = names.format_count(self.count, f"{self.split} image")
        return f"Excluded {images} with a duplicate in {self.duplicate_of}"


@dataclass(frozen=True)
class Dataset:
    """Class names and the images of each split."""

    classes: list[str]
    train: ImageSet
    validation: ImageSet
    test: ImageSet
    """Empty unless the dataset has an official test split."""
    unlabelled: ImageSet
    errors: list[str]
    """One message for each skipped file."""
    digest: str = ""
    """The hex SHA-256 of each split's files, boxes and labels. It does not depend on any path."""
    training_images: Fingerprint = field(default_factory=Fingerprint)
    """That of `train` and `unlabelled`."""
    validation_images: Fingerprint = field(default_factory=Fingerprint)
    exclusions: list[Exclusion] = field(default_factory=list)

    @property
    def evaluation_split(self) -> Split:
        """The split to evaluate on: test, or validation if there are no test images."""
        return "test" if self.test else "validation"

    def split_for_evaluation(self) -> tuple[ImageSet, ImageSet]:
        """Return the images to learn from, and the images of `evaluation_split`."""
        if self.test:
            return self.train + self.validation, self.test
        if reasons := [str(excluded) for excluded in self.exclusions if excluded.split == "test"]:
            raise BadRequest(f"no test image is left to evaluate on. {'. '.join(reasons)}")
        return self.train, self.validation
