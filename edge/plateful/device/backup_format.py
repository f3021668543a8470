"""Reads and verifies a backup file. The client imports this, so it needs no NumPy or Pillow."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from plateful import limits
from plateful.domain.release_state import Slot
from plateful.errors import BadBackup
from plateful.formats.archives import ArchiveFormat, ArchiveReader
from plateful.storage import integrity, state
from plateful.storage.database import MIGRATIONS, apply_migrations

_MAX_PART_BYTES = 512 * limits.MIB
"""Bounds the memory that one archive member can allocate. A heuristic."""
IMAGE_TABLES = ("jpegs", "embeddings", "studies", "review_images")
"""The tables with a blob for each image, whose id is the first column: `photo` or `entry`."""


@dataclass(frozen=True)
class Manifest:
    """A backup's manifest. The field names are stored JSON keys; `time` is in Unix seconds."""

    data_format: int
    revision: int
    time: int


BACKUP = ArchiveFormat("backup", 1, Manifest, BadBackup)


@dataclass(frozen=True)
class Corruption:
    """The contents of a backup that cannot be restored."""

    is_bundle_corrupt: bool = False
    images: dict[int, list[int]] = field(default_factory=dict)
    """The ids of the samples in use, by the id of their corrupt image."""

    def list_messages(self) -> list[str]:
        """Return a message with a remedy for each kind of corruption."""
        messages = []
        if self.is_bundle_corrupt:
            messages.append(
                "the bundle is corrupt or missing: restart the daemon with --bundle FILE"
            )
        if self.images:
            messages.append(integrity.describe_corrupt_images(list(self.images.values())))
        return messages


def list_tables(db: sqlite3.Connection) -> list[str]:
    """Return the tables of a backup: all but the `learner` cache, with the id counters last."""
    query = (
        "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'learner' "
        "ORDER BY name = 'sqlite_sequence', name"
    )
    return [name for (name,) in db.execute(query)]


def verify_backup(path: Path) -> Corruption:
    """Return the corrupt contents of a backup. Raise BadBackup if none can be restored."""
    with BACKUP.open_reader(path) as backup:
        if backup.manifest.data_format > len(MIGRATIONS):  # Its schema is unknown here.
            for name in backup.digests:
                backup.read_member(name, _MAX_PART_BYTES)
            return Corruption()
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            slot, corrupt_images = load_tables(backup, path, db, store_blobs=False)
        return Corruption(not extract_bundle(backup, slot, lambda _: None), corrupt_images)


def extract_bundle(
    backup: ArchiveReader[Manifest], slot: Slot, write: Callable[[bytes], object]
) -> bool:
    """Pass the bundle's blocks to `write`, and return whether they match `slot.sha256`."""
    digest = hashlib.sha256()
    try:
        for block in _read_parts(backup, "bundle"):
            digest.update(block)
            write(block)
    except BadBackup:
        return False
    return digest.hexdigest() == slot.sha256


def load_tables(
    backup: ArchiveReader[Manifest], path: Path, db: sqlite3.Connection, *, store_blobs: bool
) -> tuple[Slot, dict[int, list[int]]]:
    """Fill the empty `db` in the backup's data format, skipping corrupt JPEGs.

    Return the active slot and `Corruption.images`. Without `store_blobs`, the blobs of
    `IMAGE_TABLES` are verified and then stored empty.
    """
    try:
        with BACKUP.translate_errors(path):
            apply_migrations(db, 0, backup.manifest.data_format)
            db.execute("BEGIN")
            # The JPEGs are checked against `photos`, so that is loaded first.
            for table in sorted(list_tables(db), key=lambda table: table != "photos"):
                db.execute(f"DELETE FROM {table}")
                column_count = len(db.execute(f"PRAGMA table_info({table})").fetchall())
                statement = f"INSERT INTO {table} VALUES ({', '.join('?' * column_count)})"
                for part in _read_parts(backup, table):
                    rows = msgspec.msgpack.decode(part)
                    if table == "jpegs":
                        rows = [row for row in rows if _matches_digest(db, *row)]
                    if table in IMAGE_TABLES and not store_blobs:
                        rows = [(*row[:-1], b"") for row in rows]
                    db.executemany(statement, rows)
            releases = state.get_releases(db)
            if not releases or db.execute("PRAGMA foreign_key_check").fetchone():
                raise ValueError("the releases record or a referenced row is missing")
            db.execute("COMMIT")
            query = "SELECT id FROM photos WHERE id NOT IN (SELECT photo FROM jpegs)"
            image_ids = [image_id for (image_id,) in db.execute(query)]
            return releases.active, {
                image_id: integrity.list_sample_ids(db, image_id) for image_id in image_ids
            }
    except (sqlite3.Error, TypeError) as error:
        raise BadBackup(f"cannot load the tables of {path}: {error}") from None


def _matches_digest(db: sqlite3.Connection, image_id: int, jpeg: object) -> bool:
    row = db.execute("SELECT sha256 FROM photos WHERE id = ?", (image_id,)).fetchone()
    return bool(row) and integrity.is_intact(jpeg, row[0])


def _read_parts(backup: ArchiveReader[Manifest], prefix: str) -> Iterator[bytes]:
    part_names = (name for name in backup.digests if name.startswith(f"{prefix}/"))
    return (backup.read_member(name, _MAX_PART_BYTES) for name in part_names)
