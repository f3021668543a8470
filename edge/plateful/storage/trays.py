"""Trays (the background class's images and their boxes), and the detection head's caches."""

from itertools import groupby
from sqlite3 import Connection

import safetensors.numpy

from plateful.domain.arrays import FloatArray
from plateful.domain.catalog import Tray
from plateful.storage.boxes import LINKED_SAMPLE_SQL
from plateful.storage.caches import add_checksum, verify_checksum


def list_trays(db: Connection, background_class_id: int) -> list[Tray]:
    """Return a tray for each distinct image and annotation in use of the class, newest first."""
    rows = db.execute(
        "SELECT sample, sha256, coalesce(tray_digest, sha256), position, "
        f"  (SELECT nullif(class, ?1) FROM samples WHERE id = {LINKED_SAMPLE_SQL}) FROM ("
        "  SELECT max(id) AS sample, photo AS tray_image, tray_digest FROM samples"
        "  WHERE class = ?1 AND removed_by IS NULL GROUP BY photo, tray_digest"
        ") JOIN photos ON tray_image = photos.id LEFT JOIN boxes ON tray = sample "
        "ORDER BY sample DESC, position",
        (background_class_id,),
    )
    return [
        Tray(
            sample_id,
            image_digest,
            tuple(class_id for *_, position, class_id in boxes if position is not None),
            digest,
        )
        for (sample_id, image_digest, digest), boxes in groupby(rows, lambda row: row[:3])
    ]


def get_cell_samples(db: Connection, tray: Tray, key: str) -> bytes | None:
    """Return a tray's encoded training cells cached under `key`, or None on a cache miss."""
    query = "SELECT data FROM photos JOIN studies ON photo = id WHERE sha256 = ? AND digest = ?"
    (data,) = db.execute(query, (tray.image_digest, tray.digest)).fetchone() or (None,)
    return verify_checksum(data, tray.digest + key.encode())


def put_cell_samples(db: Connection, tray: Tray, key: str, data: bytes) -> None:
    """Cache a tray's encoded training cells under `key`."""
    db.execute(
        "INSERT OR REPLACE INTO studies SELECT id, ?, ? FROM photos WHERE sha256 = ?",
        (tray.digest, add_checksum(data, tray.digest + key.encode()), tray.image_digest),
    )


def get_head_weights(db: Connection, key: str) -> FloatArray | None:
    """Return the detection head's weights cached under `key`, or None on a cache miss."""
    (stored,) = db.execute("SELECT data FROM guide").fetchone() or (None,)
    data = verify_checksum(stored, key.encode())
    return safetensors.numpy.load(data)["weights"] if data else None


def put_head_weights(
    db: Connection, key: str, weights: FloatArray | None, training_trays: list[Tray]
) -> None:
    """Replace the cached weights, and evict the cells of all but `training_trays`."""
    placeholders = ", ".join("?" * len(training_trays))
    db.execute(
        f"DELETE FROM studies WHERE digest NOT IN ({placeholders})",
        [tray.digest for tray in training_trays],
    )
    db.execute("DELETE FROM guide")
    if weights is not None:
        data = safetensors.numpy.save({"weights": weights})
        db.execute("INSERT INTO guide VALUES (?)", (add_checksum(data, key.encode()),))
