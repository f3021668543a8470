"""Loading of datasets: listing, merging, validating and splitting their images."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from plateful.bundles.bundle import Bundle
from plateful.domain import names
from plateful.domain.arrays import BoolArray
from plateful.domain.catalog import BACKGROUND_LABEL
from plateful.errors import BadName, BadRequest, BadTable
from plateful.formats import image_directories
from plateful.formats.annotations.layout import Split
from plateful_trainer.datasets.device_exports import (
    list_records_with_origins,
    merge_exported_records,
)
from plateful_trainer.datasets.fingerprints import (
    Fingerprint,
    find_duplicates,
    merge_fingerprints,
    read_training_images,
)
from plateful_trainer.datasets.records import (
    UNLABELLED,
    Dataset,
    Exclusion,
    ImageRecord,
    ImageSet,
    compute_class_key,
)
from plateful_trainer.datasets.scanning import ScannedImage, scan_file
from plateful_trainer.datasets.selection import Selection
from plateful_trainer.datasets.splitting import VALIDATION_FRACTION, select_holdout
from plateful_trainer.reporting.progress import log_message, map_in_parallel

_Splits = dict[Split, list[ScannedImage]]


def load_dataset(
    sources: Sequence[Path],
    work_directory: Path,
    unlabelled_sources: Sequence[Path] = (),
    validation_fraction: float = VALIDATION_FRACTION,
    *,
    bundles: Sequence[Bundle] = (),
    selection: Selection | None = None,
) -> Dataset:
    """Return the merged dataset of `sources`.

    Cropped and downscaled copies are written to `work_directory`. A class without validation
    images gets `validation_fraction` of its training images. No validation or test image
    duplicates an image of an earlier split, or one that any of `bundles` was trained on.
    """
    errors: list[str] = []
    (copy_directory := work_directory / "photos").mkdir(parents=True, exist_ok=True)
    records = [r for source in sources for r in _list_source(source, copy_directory, errors)]
    records = (selection or Selection()).apply(_exclude_background(records))
    images = _scan_records(merge_exported_records(records, errors), copy_directory, errors)
    unlabelled_paths = image_directories.find_images(list(unlabelled_sources)).images
    unlabelled_records = [ImageRecord(path, "") for path in unlabelled_paths]
    unlabelled = _scan_records(unlabelled_records, copy_directory, errors)

    # Reversed, so that the first spelling of each class is the one that is kept.
    label_by_key = {
        compute_class_key(image.record.label): image.record.label
        for image in reversed(images)
        if image.record.split == "train"
    }
    index_by_key = {key: index for index, key in enumerate(sorted(label_by_key))}
    splits: _Splits = {"train": [], "validation": [], "test": []}
    for image in images:
        record = image.record
        if compute_class_key(record.label) in index_by_key:
            splits[record.split].append(image)
        else:
            errors.append(f"{record.path}: class {record.label!r} has no training image")
    for error in errors:
        log_message(f"Skipped {error}")
    if len(index_by_key) < 2:
        raise BadRequest(f"expected training images of at least 2 classes, got {len(index_by_key)}")

    def create_image_set(split: Sequence[ScannedImage]) -> ImageSet:
        labels = [index_by_key[compute_class_key(image.record.label)] for image in split]
        return ImageSet([image.path for image in split], np.array(labels, int))

    for bundle in bundles:
        if bundle.manifest.learner.sharpness and not bundle.read_training_image_digests():
            log_message(f"Warning: {bundle.path} lists no training images, so none is excluded")
    trained_on = read_training_images(bundles)
    exclusions = _exclude_duplicates(splits, trained_on)
    _fill_validation_split(splits, validation_fraction, trained_on)
    held_out = _merge_images(splits["validation"] + splits["test"])
    if (is_held_out := _find_duplicates(unlabelled, held_out)).any():
        log_message(f"Excluded {is_held_out.sum()} unlabelled duplicates of held-out images")
        unlabelled = list(compress(unlabelled, ~is_held_out))
    train, validation, test = map(create_image_set, splits.values())
    log_message(
        f"{len(index_by_key)} classes: {len(train)} training, {len(validation)} validation and "
        f"{len(test)} test images"
    )
    return Dataset(
        [names.normalize_name(label_by_key[key]) for key in index_by_key],
        train,
        validation,
        test,
        ImageSet([image.path for image in unlabelled], np.full(len(unlabelled), UNLABELLED)),
        errors,
        _compute_digest([*splits.values(), unlabelled]),
        _merge_images(splits["train"] + unlabelled),
        _merge_images(splits["validation"]),
        exclusions,
    )


def _scan_records(
    records: Sequence[ImageRecord], copy_directory: Path, errors: list[str]
) -> list[ScannedImage]:
    records_by_path = defaultdict(list)
    for record in records:
        records_by_path[record.path].append(record)
    groups = list(records_by_path.values())
    files = map_in_parallel(lambda g: scan_file(g, copy_directory), groups, "Reading images")
    results = [result for file_results in files for result in file_results]
    errors.extend(result for result in results if isinstance(result, str))
    return [result for result in results if isinstance(result, ScannedImage)]


def _exclude_background(records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return `records` without a device's reserved label, which has whole trays and non-food."""
    kept = [r for r in records if names.compute_name_key(r.label) != BACKGROUND_LABEL]
    if count := len(records) - len(kept):
        image_count = names.format_count(count, "image")
        log_message(f"Excluded {image_count} of {BACKGROUND_LABEL!r}, which is not a class")
    return kept


def _merge_images(images: Sequence[ScannedImage]) -> Fingerprint:
    return merge_fingerprints(image.fingerprint for image in images)


def _find_duplicates(images: Sequence[ScannedImage], reference: Fingerprint) -> BoolArray:
    return find_duplicates([image.fingerprint for image in images], reference)


def _exclude_duplicates(splits: _Splits, trained_on: Fingerprint) -> list[Exclusion]:
    """Remove the validation and test images that duplicate an earlier split or `trained_on`."""
    exclusions, earlier_images = [], list(splits["train"])
    for split in ("validation", "test"):
        for reference, description in (
            (_merge_images(earlier_images), "another split"),
            (trained_on, "a bundle's training images"),
        ):
            if (is_duplicate := _find_duplicates(splits[split], reference)).any():
                splits[split] = list(compress(splits[split], ~is_duplicate))
                exclusions.append(Exclusion(split, int(is_duplicate.sum()), description))
                log_message(str(exclusions[-1]))
        earlier_images += splits[split]
    return exclusions


def _fill_validation_split(splits: _Splits, fraction: float, trained_on: Fingerprint) -> None:
    """Move `fraction` of each class that has no validation images there, unless `trained_on`."""
    validated_keys = {compute_class_key(image.record.label) for image in splits["validation"]}
    keys = [compute_class_key(image.record.label) for image in splits["train"]]
    candidates = [index for index, key in enumerate(keys) if key not in validated_keys]
    images = [splits["train"][index] for index in candidates]
    ineligible = set(np.flatnonzero(_find_duplicates(images, trained_on)).tolist())
    if ineligible:
        image_count = names.format_count(len(ineligible), "image")
        log_message(f"Excluded {image_count} from validation: a bundle was trained on them")
    labels, hashes = [keys[index] for index in candidates], [image.dhash for image in images]
    holdout = {candidates[i] for i in select_holdout(labels, hashes, fraction, ineligible)}
    # `select_holdout` groups by one hash of the whole image; a crop can recur in another tray.
    train = [image for index, image in enumerate(splits["train"]) if index not in holdout]
    selected = [splits["train"][index] for index in sorted(holdout)]
    is_duplicate = _find_duplicates(selected, _merge_images(train))
    splits["train"] = train + list(compress(selected, is_duplicate))
    splits["validation"] += compress(selected, ~is_duplicate)
    if not splits["validation"] and not (ineligible and splits["test"]):
        reason = " that no bundle was trained on" if ineligible else ""
        raise BadRequest(
            f"cannot create a validation split: no class has 2 distinct images{reason}"
        )


def _compute_digest(splits: Sequence[Sequence[ScannedImage]]) -> str:
    def describe_image(image: ScannedImage) -> str:
        label = image.record.label and compute_class_key(image.record.label)
        return ascii((image.file_digest.hex(), image.record.box, label))

    entries = [sorted(map(describe_image, split)) for split in splits]
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def _list_source(source: Path, copy_directory: Path, errors: list[str]) -> list[ImageRecord]:
    """Return the records of `source` that have a valid label; report the others in `errors`."""
    try:
        records = list_records_with_origins(source, copy_directory, errors)
    except (OSError, ValueError) as error:  # ValueError: a listed path is not a valid file name.
        raise BadTable(f"cannot list {source} ({error}); save its index files as UTF-8") from None
    if not records:
        raise BadRequest(f"{source} has no labelled images: expected one subdirectory per class")
    valid_records = []
    for record in records:
        try:
            names.normalize_name(record.label)
        except BadName as error:
            errors.append(f"{record.path}: {error}")
        else:
            valid_records.append(record)
    return valid_records
