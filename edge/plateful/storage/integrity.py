"""Verified reads of images and bundles, and the record of those that are corrupt."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from plateful import limits
from plateful.domain import names

BUNDLE_BLOCK_BYTES = 2 * limits.MIB
"""The unit of a scan step and of a backup part. A heuristic that bounds their memory."""
_MAX_LISTED_IDS = 50
"""Bounds the length of a message. A heuristic."""


def format_ids(ids: Sequence[int]) -> str:
    """Return the first `_MAX_LISTED_IDS` of `ids`, as command-line arguments."""
    return " ".join(map(str, ids[:_MAX_LISTED_IDS]))


def is_intact(jpeg: object, digest: bytes) -> bool:
    """Return whether the column value `jpeg` has the SHA-256 `digest`."""
    return isinstance(jpeg, bytes) and hashlib.sha256(jpeg).digest() == digest


def list_sample_ids(db: sqlite3.Connection, image_id: int) -> list[int]:
    """Return the ids of the samples in use that refer to `image_id`."""
    query = "SELECT id FROM samples WHERE photo = ? AND removed_by IS NULL"
    return [sample_id for (sample_id,) in db.execute(query, (image_id,))]


def describe_corrupt_images(sample_ids_by_image: Sequence[Sequence[int]]) -> str:
    """Return a message that names the samples of corrupt images, and how to repair them."""
    subject = f"SHA-256 mismatch in {names.format_count(len(sample_ids_by_image), 'stored image')}"
    if sample_ids := sorted(sample_id for ids in sample_ids_by_image for sample_id in ids):
        return (
            f"{subject}: teach or import the same images again, or run "
            f"`plateful samples delete {format_ids(sample_ids)}` and `plateful purge`"
        )
    return f"{subject} of removed samples: run `plateful purge`"


class IntegrityVerifier:
    """Checks each image and bundle that it reads against its SHA-256. Thread-safe."""

    def __init__(self) -> None:
        self._corrupt_images: dict[int, list[int]] = {}
        """The ids of the samples in use, by image id."""
        self._corrupt_bundles: set[Path] = set()
        self.scan_error = ""
        """The error message of the latest scan, or "" if it could read the database."""

    def read_image(self, db: sqlite3.Connection, image_id: int) -> bytes | None:
        """Return the JPEG of `image_id`, or None if it is corrupt or was purged."""
        row = db.execute("SELECT sha256 FROM photos WHERE id = ?", (image_id,)).fetchone()
        query = "SELECT CAST(data AS BLOB) FROM jpegs WHERE photo = ?"
        jpeg: bytes | None
        try:
            (jpeg,) = db.execute(query, (image_id,)).fetchone() or (None,)
        except sqlite3.DatabaseError as error:
            if type(error) is not sqlite3.DatabaseError:  # The base class is SQLITE_CORRUPT.
                raise
            jpeg = None
        if row and not is_intact(jpeg, row[0]):
            self._corrupt_images[image_id] = list_sample_ids(db, image_id)
            return None
        self._corrupt_images.pop(image_id, None)
        return jpeg

    def read_bundle_blocks(self, path: Path) -> Iterator[bytes]:
        """Yield what is readable of the bundle at `path`, whose stem is its SHA-256."""
        digest = hashlib.sha256()
        try:
            with path.open("rb") as file:
                while block := file.read(BUNDLE_BLOCK_BYTES):
                    digest.update(block)
                    yield block
        except OSError:
            self._corrupt_bundles.add(path)
            return
        if digest.hexdigest() == path.stem:
            self._corrupt_bundles.discard(path)
        else:
            self._corrupt_bundles.add(path)

    def get_corrupt_bundles(self) -> set[Path]:
        """Return the paths of the bundles that were corrupt or missing when last read."""
        return self._corrupt_bundles.copy()

    def recheck_corruption(self, db: sqlite3.Connection, bundle_paths: Sequence[Path]) -> None:
        """Clear the images that were repaired or purged, and bundles not in `bundle_paths`."""
        for image_id in self._corrupt_images.copy():
            self.read_image(db, image_id)
        self._corrupt_bundles.intersection_update(bundle_paths)

    def get_warnings(self) -> list[str]:
        """Return the messages about all known corruption, each with its remedy."""
        warnings = [
            f"the bundle {path} is corrupt or missing: restart the daemon with --bundle FILE, "
            "or install a later release"
            for path in sorted(self.get_corrupt_bundles())
        ]
        if corrupt_images := self._corrupt_images.copy():
            warnings.append(describe_corrupt_images(list(corrupt_images.values())))
        return [*warnings, self.scan_error] if self.scan_error else warnings
