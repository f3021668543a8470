"""The first pass over a dataset: validates, hashes, crops and downscales each image."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from plateful.domain.detections import Detections
from plateful.errors import BadPhoto, BadRequest, UnreadableFile
from plateful.imaging.decode import decode_full_image, decode_image
from plateful.imaging.preprocess import encode_stored_image, encode_stored_tray
from plateful.imaging.tray_annotations import extract_annotations
from plateful.system.files import write_file_atomically
from plateful_trainer.datasets.fingerprints import Fingerprint, compute_perceptual_hash
from plateful_trainer.datasets.records import ImageRecord

_THUMBNAIL_SIDE, _UNSCALED_SIDE = 64, 10**6
"""Decode sizes for hashing plain and annotated images. They determine the validation split."""
_MAX_UNCOPIED_BYTES = 300_000
"""A larger file gets a downscaled copy, which decodes faster in each epoch."""


@dataclass(frozen=True)
class ScannedImage:
    """A record whose image decodes."""

    record: ImageRecord
    path: Path
    """The original file, or its cropped or downscaled copy."""
    dhash: int
    """The difference hash of the whole image, so equal for all boxes of one image."""
    file_digest: bytes
    fingerprint: Fingerprint
    """For a box, it covers both the crop and the whole image."""


def scan_file(records: Sequence[ImageRecord], copy_directory: Path) -> list[ScannedImage | str]:
    """Return a scanned image or an error message for each of `records`, which share a path.

    A box is cropped as a device crops it: square, with a margin of context.
    """
    path = records[0].path
    try:
        try:
            data = path.read_bytes()
        except (OSError, ValueError) as error:
            raise UnreadableFile(getattr(error, "strerror", error)) from None
        return [
            *(_scan_whole_image(r, data, copy_directory) for r in records if not r.box),
            *_scan_boxes([r for r in records if r.box], data, copy_directory),
        ]
    except BadPhoto as error:
        return [f"{path}: {error}"]


def _scan_whole_image(record: ImageRecord, data: bytes, copy_directory: Path) -> ScannedImage:
    image, stored = decode_image(data, _THUMBNAIL_SIDE), encode_stored_image(data)
    digests = _compute_digests(data, extract_annotations(data)[0], extract_annotations(stored)[0])
    dhash = compute_dhash(image)
    if record.tray_digest:
        digests, dhash = digests | {record.tray_digest}, int.from_bytes(record.tray_digest[:8])
    return ScannedImage(
        record,
        write_copy(stored, copy_directory) if len(data) > _MAX_UNCOPIED_BYTES else record.path,
        dhash,
        hashlib.sha256(data).digest(),
        Fingerprint(digests, frozenset([compute_perceptual_hash(image)])),
    )


def _scan_boxes(
    records: Sequence[ImageRecord], data: bytes, copy_directory: Path
) -> Iterator[ScannedImage | str]:
    if not records:
        return
    decoded, boxes = decode_full_image(data, _UNSCALED_SIDE), []
    for record in records:
        try:
            decoded.project_box(record.box)
        except BadRequest as error:
            yield f"{record.path}: {error}"
        else:
            boxes.append(record)
    detections = Detections.from_labelled_boxes((r.label, r.box) for r in boxes if r.box)
    tray, crops, _ = encode_stored_tray(data, detections)
    dhash, tray_hash = compute_dhash(decoded.image), compute_perceptual_hash(decoded.image)
    file_digest, tray_digests = hashlib.sha256(data).digest(), _compute_digests(data, tray)
    for record, crop in zip(boxes, crops, strict=True):
        crop_hash = compute_perceptual_hash(decode_image(crop, _THUMBNAIL_SIDE))
        fingerprint = Fingerprint(
            tray_digests | _compute_digests(crop), frozenset([tray_hash, crop_hash])
        )
        yield ScannedImage(
            record, write_copy(crop, copy_directory), dhash, file_digest, fingerprint
        )


def _compute_digests(*files: bytes) -> frozenset[bytes]:
    return frozenset(hashlib.sha256(data).digest() for data in files)


def write_copy(jpeg: bytes, copy_directory: Path) -> Path:
    """Write `jpeg` under the name of its digest, unless that exists, and return the path."""
    path = copy_directory / f"{hashlib.sha256(jpeg).hexdigest()}.jpg"
    if not path.exists():
        with write_file_atomically(path) as file:
            file.write(jpeg)
    return path


def compute_dhash(image: Image.Image) -> int:
    """Return the 64-bit difference hash (Krawetz, 2013), robust to re-encoding and scaling."""
    gray = np.asarray(image.convert("L").resize((9, 8), Image.Resampling.BOX))
    return int.from_bytes(np.packbits(gray[:, 1:] > gray[:, :-1]).tobytes(), "big")
