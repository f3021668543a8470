"""Writes a whole device to one stream, and restores a data directory from it.

A backup needs no disk space on the device, so it works on a full or read-only disk. No transaction
is open while it waits for its consumer: the metadata is copied in one transaction, and images,
which only a purge removes, are read in short ones.
"""

import io
import logging
import shutil
import sqlite3
import time
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec

from plateful import limits
from plateful.bundles.bundle import read_bundle
from plateful.device.backup_format import (
    BACKUP,
    IMAGE_TABLES,
    Corruption,
    Manifest,
    extract_bundle,
    list_tables,
    load_tables,
)
from plateful.device.data_directory import DataDirectory
from plateful.device.retained_state import RetainedState, read_retained_state
from plateful.domain.release_state import Releases, Slot
from plateful.errors import (
    BackupAborted,
    BadBundle,
    DamagedData,
    FileExists,
    NewerFormat,
    StorageFailed,
)
from plateful.formats.archives import ArchiveReader, ArchiveWriter
from plateful.learning.concatenation import list_network_keys
from plateful.storage import disk_usage, history, name_embeddings, samples, state
from plateful.storage.database import MIGRATIONS, Database
from plateful.system.files import (
    compute_file_sha256,
    create_directory,
    create_temporary_path,
    replace_file_durably,
    sync_directory,
    translate_write_errors,
)

log = logging.getLogger(__name__)

MAX_REPLACED_DIRECTORIES = 5
"""Bounds the disk space of repeated restores, as these are never deleted. A heuristic."""
_PART_BYTES = 2 * limits.MIB
"""The target size of an archive member, which bounds a backup's memory. A heuristic."""


Row = tuple[Any, ...]


@dataclass(frozen=True)
class RestoreResult:
    """The restored revision, and the corrupt contents that were skipped."""

    revision: int
    skipped: Corruption


class _UnseekableBuffer(io.BytesIO):
    """A non-seekable buffer, so that a ZIP writer never rewrites its output."""

    def tell(self) -> int:
        raise io.UnsupportedOperation

    def drain(self) -> bytes:
        """Return and clear the buffered bytes."""
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


def stream_backup(
    data_directory: DataDirectory, database: Database
) -> Generator[bytes, None, None]:
    """Yield a backup. If the device has corrupt data, raise DamagedData after the last block."""
    with database.read_transaction() as db:
        releases = state.get_releases(db)
        assert releases
        manifest = Manifest(len(MIGRATIONS), history.get_revision(db), int(time.time()))
        (max_image_id,) = db.execute("SELECT coalesce(max(id), 0) FROM photos").fetchone()
        (max_entry_id,) = db.execute("SELECT coalesce(max(id), 0) FROM review_entries").fetchone()
        compressed_parts = {
            f"{table}/{index}.msgpack": zlib.compress(msgspec.msgpack.encode(rows), 1)
            for table in list_tables(db)
            if table not in IMAGE_TABLES
            for index, rows in enumerate(_batch_rows(zip(db.execute(f"SELECT * FROM {table}"))))
        }
    bundle_path, verifier = data_directory.get_bundle_path(releases.active), database.verifier
    network_keys = list_network_keys(releases.active.extractor_key)
    has_corrupt_image = False

    def select_rows(db: sqlite3.Connection, table: str, last_id: int) -> Generator[Row, None, None]:
        nonlocal has_corrupt_image
        id_range = (last_id, max_image_id)
        if table == "jpegs":
            query = "SELECT id FROM photos WHERE id > ? AND id <= ? ORDER BY id"
            for (image_id,) in db.execute(query, id_range):
                jpeg = verifier.read_image(db, image_id)
                has_corrupt_image |= jpeg is None
                yield image_id, jpeg or b""
        elif table == "review_images":
            query = "SELECT * FROM review_images WHERE entry > ? AND entry <= ? ORDER BY entry"
            yield from db.execute(query, (last_id, max_entry_id))
        else:
            query = f"SELECT * FROM {table} WHERE photo > ? AND photo <= ? ORDER BY photo"
            for row in db.execute(query, id_range):
                if table != "embeddings" or row[1] in network_keys:
                    yield row

    def read_parts() -> Iterator[tuple[str, bytes]]:
        for index, block in enumerate(verifier.read_bundle_blocks(bundle_path)):
            yield f"bundle/{index}", block
        for name, compressed in compressed_parts.items():
            yield name, zlib.decompress(compressed)
        for table in IMAGE_TABLES:
            last_id = 0
            for index in count():
                with (
                    database.read_transaction() as db,
                    closing(select_rows(db, table, last_id)) as source,
                ):
                    if history.has_purge_after(db, manifest.revision):
                        raise BackupAborted("a purge ran during the backup; start it again")
                    # The next part starts after `last_id`, so an image's rows stay together.
                    rows_by_image = (group for _, group in groupby(source, itemgetter(0)))
                    rows = next(_batch_rows(rows_by_image), None)
                if rows is None:
                    break
                last_id = rows[-1][0]
                yield f"{table}/{index}.msgpack", msgspec.msgpack.encode(rows)

    buffer = _UnseekableBuffer()
    with ArchiveWriter(BACKUP, buffer) as writer:
        for name, data in read_parts():
            writer.add_member(name, data)
            yield buffer.drain()
        writer.finish(manifest)
    yield buffer.drain()
    if has_corrupt_image or bundle_path in verifier.get_corrupt_bundles():
        raise DamagedData(f"the backup has corrupt contents: {'; '.join(verifier.get_warnings())}")


def _batch_rows(row_groups: Iterable[Iterable[Row]]) -> Iterator[list[Row]]:
    """Yield lists of about `_PART_BYTES` bytes, without splitting any of `row_groups`."""
    batch: list[Row] = []
    batch_bytes = 0
    for group in row_groups:
        for row in group:
            batch.append(row)
            batch_bytes += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
        if batch_bytes > _PART_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch


def restore_backup(
    path: Path, data_directory: DataDirectory, replace: bool = False
) -> tuple[RestoreResult, Path | None]:
    """Restore all that is intact in a backup, except a bundle that the device has rejected.

    Also return the directory to which the existing database was moved, if there was one.
    """
    with (
        data_directory.acquire_lock(),
        BACKUP.open_reader(path) as backup,
        translate_write_errors(data_directory.path),
    ):
        if backup.manifest.data_format > len(MIGRATIONS):
            raise NewerFormat(
                f"{path} has data format {backup.manifest.data_format}, and the maximum supported "
                f"is {len(MIGRATIONS)}; upgrade Plateful to restore it"
            )
        if not replace and _has_samples(data_directory):
            raise FileExists(
                f"{data_directory.path} already has samples or names; use --replace to move its "
                f"database to a {disk_usage.REPLACED_PATTERN} directory"
            )
        if (
            len(disk_usage.list_replaced_directories(data_directory.path))
            >= MAX_REPLACED_DIRECTORIES
        ):
            raise FileExists(
                f"{data_directory.path} has the maximum of {MAX_REPLACED_DIRECTORIES} "
                f"{disk_usage.REPLACED_PATTERN} directories; move or delete one"
            )
        with (
            create_temporary_path(data_directory.path) as database_path,
            create_temporary_path(data_directory.path) as bundle_path,
        ):
            database_path.touch(0o600)
            bundle_path.touch(0o600)
            try:
                with closing(sqlite3.connect(database_path, isolation_level=None)) as db:
                    db.executescript(
                        "PRAGMA auto_vacuum = FULL; PRAGMA secure_delete = ON;"
                        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                    )
                    slot, corrupt_images = load_tables(backup, path, db, store_blobs=True)
                    retained = read_retained_state(data_directory)
                    if is_rejected := retained.is_rejected(slot):
                        has_bundle, releases = False, _get_usable_releases(retained, data_directory)
                    else:
                        has_bundle = _recover_bundle(backup, slot, data_directory, bundle_path)
                        releases = Releases(slot) if has_bundle else None
                    retained.merge_into(db, releases)
                    _delete_images(db, corrupt_images)
                    db.execute("PRAGMA journal_mode = WAL")
            except sqlite3.Error as error:
                raise StorageFailed(
                    f"cannot restore {path} in {data_directory.path}: {error}"
                ) from None
            replaced_directory = _move_to_replaced_directory(data_directory)
            if has_bundle:
                create_directory(data_directory.bundle_directory, 0o700)
                replace_file_durably(bundle_path, data_directory.get_bundle_path(slot))
            replace_file_durably(database_path, data_directory.database_path)
        if is_rejected:
            _log_rejected_release(slot, releases)
        skipped = Corruption(not (has_bundle or is_rejected), corrupt_images)
        return RestoreResult(backup.manifest.revision, skipped), replaced_directory


def _recover_bundle(
    backup: ArchiveReader[Manifest], slot: Slot, data_directory: DataDirectory, output_path: Path
) -> bool:
    """Write the bundle from the backup or else the data directory; return whether it is usable."""
    with output_path.open("wb") as file:
        is_intact = extract_bundle(backup, slot, file.write)
    if is_intact:
        return _is_bundle_readable(output_path)
    if has_copy := _has_usable_bundle(data_directory, slot):
        shutil.copyfile(data_directory.get_bundle_path(slot), output_path)
    return has_copy


def _has_usable_bundle(data_directory: DataDirectory, slot: Slot) -> bool:
    path = data_directory.get_bundle_path(slot)
    return path.is_file() and compute_file_sha256(path) == slot.sha256 and _is_bundle_readable(path)


def _is_bundle_readable(path: Path) -> bool:
    try:
        read_bundle(path)
    except BadBundle:
        return False
    return True


def _get_usable_releases(retained: RetainedState, data_directory: DataDirectory) -> Releases | None:
    """Return the directory's own releases if the daemon can start on one of them, or else None."""
    if releases := retained.releases:
        for slot in (releases.active, releases.previous):
            if slot and _has_usable_bundle(data_directory, slot):
                return releases
    return None


def _log_rejected_release(slot: Slot, releases: Releases | None) -> None:
    log.warning(
        "The backup's release %d was rolled back or rejected on this device, so its bundle was "
        "not restored. %s",
        slot.release,
        f"The device keeps release {releases.active.release}."
        if releases
        else "Start the daemon with --bundle FILE, or it uses the default bundle.",
    )


def _delete_images(db: sqlite3.Connection, image_ids: Iterable[int]) -> None:
    """Delete images with their samples, as the daemon cannot start if it must extract one."""
    db.execute("PRAGMA foreign_keys = ON")
    for image_id in image_ids:
        db.execute("DELETE FROM samples WHERE photo = ?", (image_id,))
        db.execute("DELETE FROM photos WHERE id = ?", (image_id,))


def _has_samples(data_directory: DataDirectory) -> bool:
    """Return whether the directory has a readable database that has had a sample or a name."""
    if data_directory.has_database():
        with (
            suppress(DamagedData),
            closing(Database(data_directory.database_path)) as database,
            database.read_transaction() as db,
        ):
            return samples.has_ever_had_samples(db) or name_embeddings.count_named_classes(db) > 0
    return False


def _move_to_replaced_directory(data_directory: DataDirectory) -> Path | None:
    """Move the database files to a new directory and return it, or None if there are none.

    The database is moved before its WAL, because it must never be opened without that WAL.
    """
    if not (files := sorted(data_directory.path.glob(f"{data_directory.database_path.name}*"))):
        return None
    suffix = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**6}"
    replaced_directory = data_directory.path / disk_usage.REPLACED_PATTERN.replace("*", suffix)
    create_directory(replaced_directory, 0o700)
    for file in files:
        file.rename(replaced_directory / file.name)
    if data_directory.bundle_directory.exists():
        shutil.copytree(
            data_directory.bundle_directory,
            replaced_directory / data_directory.bundle_directory.name,
        )
    sync_directory(replaced_directory)
    sync_directory(data_directory.path)
    return replaced_directory
