"""Erases samples irreversibly, and lists the data that a purge does not erase."""

from dataclasses import dataclass, field
from sqlite3 import Connection
from typing import Literal

import msgspec

from plateful.domain import names
from plateful.domain.changes import LEARN_KINDS
from plateful.storage import catalog, disk_usage, name_embeddings, review_queue
from plateful.storage.database import MAX_VACUUM_BYTES, Database
from plateful.storage.transaction import MENU_ENTRY_PREFIX, Transaction


@dataclass(frozen=True)
class Residual:
    """Data that remains after a purge. The fields are those of `PurgeResidual`."""

    kind: Literal[
        "trays",
        "shared_images",
        "history",
        "replaced_directory",
        "wal",
        "page_fragments",
        "decision_log",
    ]
    description: str
    sample_ids: list[int] = field(default_factory=list)
    path: str = ""


@dataclass(frozen=True)
class PurgeResult:
    """What a purge erased, and what remains of it."""

    sample_count: int
    residuals: list[Residual]
    label: str = ""
    review_entry_count: int = 0
    """The pending entries of the review queue that were erased."""
    sample_labels: list[str] = field(default_factory=list)
    """Without a `label`: the classes of the erased samples."""
    forgotten_labels: list[str] = field(default_factory=list)
    """Without a `label`: the forgotten classes that were erased."""


def purge_class(transaction: Transaction, reference: str) -> PurgeResult:
    """Erase a class, even a forgotten one, with its samples, removed trays and review entries."""
    db = transaction.db
    query = (
        "SELECT id FROM classes WHERE (key = ? OR uuid = ?) AND state NOT IN ('merged', 'purged') "
        "ORDER BY id DESC"
    )
    unlisted_ids = [i for (i,) in db.execute(query, (names.compute_name_key(reference), reference))]
    class_ids = [catalog.find_class(transaction, reference)]
    if class_ids == [None]:
        class_ids = [*unlisted_ids] or [catalog.require_class(transaction, reference)]
    label, selection = transaction.get_label(class_ids[0] or 0), ", ".join(map(str, class_ids))
    sample_count, residuals = _erase_samples(db, f"class IN ({selection})")
    _erase_classes(db, f"id IN ({selection})")
    transaction.changed_class_ids.update(filter(None, class_ids))
    history_residual = Residual(
        "history", f"the label {label!r}, in the history and in any logged sales"
    )
    purged_ids = {i for (i,) in db.execute("SELECT id FROM classes WHERE state = 'purged'")}
    entry_count = review_queue.purge_entries(db, purged_ids)
    return PurgeResult(sample_count, [*residuals, history_residual], label, entry_count)


def purge_removed(transaction: Transaction) -> PurgeResult:
    """Erase every removed sample, every forgotten class and the review queue."""
    db = transaction.db

    def list_labels(query: str) -> list[str]:
        return sorted({transaction.get_label(class_id) for (class_id,) in db.execute(query)})

    sample_labels = list_labels("SELECT DISTINCT class FROM samples WHERE removed_by IS NOT NULL")
    forgotten_labels = list_labels("SELECT id FROM classes WHERE state = 'forgotten'")
    sample_count, residuals = _erase_samples(db, "removed_by IS NOT NULL")
    _erase_classes(db, "state = 'forgotten'")
    entry_count = review_queue.purge_entries(db)
    return PurgeResult(sample_count, residuals, "", entry_count, sample_labels, forgotten_labels)


def _erase_classes(db: Connection, condition: str) -> None:
    """Erase the attributes of the matching classes, and of those merged into them."""
    db.execute(
        "WITH RECURSIVE erased (id) AS ("
        f"  SELECT id FROM classes WHERE {condition}"
        "  UNION SELECT classes.id FROM classes JOIN erased ON merged_into = erased.id"
        ") UPDATE classes SET state = 'purged' WHERE id IN erased"
    )
    purged_ids = "(SELECT id FROM classes WHERE state = 'purged')"
    for table in ("attributes", "menu_entries"):
        db.execute(f"DELETE FROM {table} WHERE class IN {purged_ids}")
    rows = db.execute(
        f"DELETE FROM edits WHERE entity = 'class' AND key IN {purged_ids} "
        # A merge that was undone has journaled its source's attributes as its target's.
        "OR change IN (SELECT change FROM edits WHERE entity = 'class' AND field = 'merged_into' "
        f"AND key IN {purged_ids}) "
        "OR entity = 'sample' AND key NOT IN (SELECT id FROM samples) "
        f"OR entity = 'menu' AND CAST(substr(field, {len(MENU_ENTRY_PREFIX) + 1}) AS INTEGER) "
        f"IN {purged_ids} RETURNING change"
    )
    db.executemany(
        "UPDATE changes SET undo_error = 'what it changed was purged' WHERE id = ?1 "
        "AND NOT EXISTS (SELECT 1 FROM changes AS original WHERE original.id = "
        "coalesce(changes.target, changes.id) "
        f"AND original.kind IN {LEARN_KINDS}) "
        "AND NOT EXISTS (SELECT 1 FROM edits WHERE change = ?1)",
        set(rows),
    )
    _redact_history(db)
    name_embeddings.delete_unused_embeddings(db)


def _erase_samples(
    db: Connection, condition: str, *parameters: object
) -> tuple[int, list[Residual]]:
    """Return the number of samples erased. A sample in use that does not match is never erased."""
    db.execute("CREATE TEMP TABLE erased (photo INTEGER PRIMARY KEY)")
    db.execute(
        f"INSERT INTO erased SELECT DISTINCT photo FROM samples WHERE {condition}", parameters
    )
    sample_count = _delete_samples(db, condition, *parameters)
    erased_image_query = "SELECT photo FROM erased"
    tray_image_query = (
        "SELECT samples.photo FROM boxes JOIN samples ON tray = samples.id "
        "JOIN photos ON crop_sha256 = sha256 "
        f"WHERE photos.id IN ({erased_image_query}) AND photos.id NOT IN "
        "(SELECT photo FROM samples WHERE removed_by IS NULL)"
    )
    _delete_samples(db, f"removed_by IS NOT NULL AND photo IN ({tray_image_query})")

    def list_sample_ids(image_query: str) -> list[int]:
        query = f"SELECT id FROM samples WHERE photo IN ({image_query}) ORDER BY id"
        return [sample_id for (sample_id,) in db.execute(query)]

    residuals = []
    if sample_ids := list_sample_ids(tray_image_query):
        description = f"{names.format_count(len(sample_ids), 'stored tray')} showing a purged item"
        residuals.append(Residual("trays", description, sample_ids))
    if sample_ids := list_sample_ids(erased_image_query):
        description = f"{names.format_count(len(sample_ids), 'other sample')} of a purged image"
        residuals.append(Residual("shared_images", description, sample_ids))
    db.execute("DROP TABLE erased")
    db.execute("DELETE FROM photos WHERE id NOT IN (SELECT photo FROM samples)")
    return sample_count, residuals


def _delete_samples(db: Connection, condition: str, *parameters: object) -> int:
    """Delete the matching rows and return their count. All but undone ones leave a tombstone."""
    db.execute(
        "INSERT OR IGNORE INTO tombstones SELECT coalesce(tray_digest, sha256), class FROM samples "
        "JOIN photos ON photo = photos.id "
        f"WHERE (is_deleted OR removed_by IS NULL) AND {condition}",
        parameters,
    )
    return db.execute(f"DELETE FROM samples WHERE {condition}", parameters).rowcount


def _redact_history(db: Connection) -> None:
    """Remove erased samples' file names and purged classes' attributes from the stored reports."""
    purged_uuids = {row[0] for row in db.execute("SELECT uuid FROM classes WHERE state = 'purged'")}
    query = (
        "SELECT id FROM changes WHERE kind IN ('lesson', 'correction') "
        "AND (instr(outcome, CAST('\"sample_id\"' AS BLOB)) "
        "OR instr(outcome, CAST('\"device_value\"' AS BLOB)))"
    )
    for (change_id,) in db.execute(query).fetchall():
        (outcome,) = db.execute("SELECT outcome FROM changes WHERE id = ?", (change_id,)).fetchone()
        report = msgspec.json.decode(outcome)
        report["flags"] = [
            flag
            for flag in report["flags"]
            if db.execute("SELECT 1 FROM samples WHERE id = ?", (flag["sample_id"],)).fetchone()
        ]
        if differences := report.get("differences"):
            report["differences"] = [d for d in differences if d["class_id"] not in purged_uuids]
        if (redacted := msgspec.json.encode(report)) != outcome:
            db.execute("UPDATE changes SET outcome = ? WHERE id = ?", (redacted, change_id))


def erase_stale_copies(database: Database) -> list[Residual]:
    """Overwrite what deleted rows left on disk, and return the files that can still hold any."""
    residuals, database_path = [], names.format_path(database.path)
    with database.write_lock:
        # secure_delete misses the copies that B-tree balancing leaves in unallocated page space.
        if not database.vacuum():
            _rewrite_text_tables(database)
            description = (
                "possibly fragments of purged images' first 4 kB, in unallocated space of "
                f"{database_path}, which is rebuilt only up to {MAX_VACUUM_BYTES >> 20} MiB; to "
                "remove them, restore a new backup and delete the replaced-* directory"
            )
            residuals.append(Residual("page_fragments", description, path=database_path))
        database.truncate_wal()
        database.has_unerased_pages = database.is_truncation_pending
        if database.has_unerased_pages:
            description = (
                f"the purged rows in {database_path} and its WAL, until a blocked checkpoint "
                "completes; the status has a warning until then"
            )
            residuals.append(Residual("wal", description, path=database_path))
    for path in map(names.format_path, disk_usage.list_replaced_directories(database.path.parent)):
        description = f"any copy in {path}, which `plateful restore` created; delete it"
        residuals.append(Residual("replaced_directory", description, path=path))
    return residuals


def _rewrite_text_tables(database: Database) -> None:
    """Clear and refill the tables that hold file names and attributes, zeroing their pages."""
    with database.suppress_write_errors(), database.write_without_foreign_keys() as db:
        for table in ("samples", "changes", "attributes", "edits", "name_embeddings"):
            db.execute(f"CREATE TEMP TABLE copied AS SELECT * FROM {table}")
            db.execute(f"DELETE FROM {table}")
            db.execute(f"INSERT INTO {table} SELECT * FROM copied")
            db.execute("DROP TABLE copied")
