"""Converts the trays of data format 2, whose boxes were in a comment of the stored JPEG.

The SHA-256 of such a JPEG becomes the tray's digest, so the detection head's caches stay valid.
"""

import hashlib
from sqlite3 import Connection

from plateful.domain.catalog import TrayBox
from plateful.imaging.tray_annotations import extract_annotations
from plateful.storage import boxes
from plateful.storage.integrity import IntegrityVerifier


def convert_trays(db: Connection) -> None:
    """Fill `boxes`, remove the comments from the images, and drop `old_boxes`."""
    query = "SELECT DISTINCT id, sha256 FROM old_boxes JOIN photos ON tray = id"
    for image_id, digest in db.execute(query).fetchall():
        # A corrupt image is never decoded, so its boxes need only their links until it is repaired.
        rows = db.execute("SELECT crop FROM old_boxes WHERE tray = ? ORDER BY place", (image_id,))
        tray_boxes = [TrayBox((0, 0, 1, 1), crop_digest) for (crop_digest,) in rows]
        db.execute("UPDATE samples SET tray_digest = ? WHERE photo = ?", (digest, image_id))
        if annotated_jpeg := IntegrityVerifier().read_image(db, image_id):
            convert_tray_image(db, image_id, annotated_jpeg)
        else:
            _replace_boxes(db, image_id, tray_boxes)
    db.execute("DROP TABLE old_boxes")


def convert_tray_image(db: Connection, image_id: int, annotated_jpeg: bytes) -> None:
    """Replace the image `image_id` with the pixels and the boxes of `annotated_jpeg`."""
    jpeg, tray_boxes = extract_annotations(annotated_jpeg)
    _replace_boxes(db, image_id, tray_boxes)
    digest = hashlib.sha256(jpeg).digest()
    # Two annotations of one image were two images, and now share a row.
    (new_id,) = db.execute(
        "INSERT INTO photos (sha256, size) VALUES (?, ?) "
        "ON CONFLICT (sha256) DO UPDATE SET size = excluded.size RETURNING id",
        (digest, len(jpeg)),
    ).fetchone()
    db.execute("INSERT OR REPLACE INTO jpegs VALUES (?, ?)", (new_id, jpeg))
    for table in ("samples", "studies"):
        db.execute(f"UPDATE OR REPLACE {table} SET photo = ? WHERE photo = ?", (new_id, image_id))
    # A migration runs without foreign keys, so nothing cascades.
    for table in ("jpegs", "embeddings"):
        db.execute(f"DELETE FROM {table} WHERE photo = ?", (image_id,))
    db.execute("DELETE FROM photos WHERE id = ?", (image_id,))


def _replace_boxes(db: Connection, image_id: int, tray_boxes: list[TrayBox]) -> None:
    for (tray_id,) in db.execute("SELECT id FROM samples WHERE photo = ?", (image_id,)).fetchall():
        db.execute("DELETE FROM boxes WHERE tray = ?", (tray_id,))
        boxes.insert_boxes(db, tray_id, tray_boxes)
