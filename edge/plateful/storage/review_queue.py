"""The review queue's tables.

An entry is pending while the correction that queued it, if any, is in effect, and no change that
resolved it is. An undo therefore needs no write here. An entry that is not pending is kept for that
undo, until the queue's bounds or a purge erase it.
"""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any

import msgspec

from plateful.domain.review import QueueBounds, QueueReason, ReviewContent, ReviewEntry
from plateful.errors import DamagedData, ReviewEntryNotFound
from plateful.storage import history
from plateful.storage.caches import add_checksum, verify_checksum

_RESOLVER_SQL = (
    "SELECT changes.id FROM review_resolutions AS resolution JOIN changes "
    "ON resolution.change = changes.id WHERE entry = review_entries.id AND undone_by IS NULL"
)
_IS_PENDING_SQL = (
    f"(NOT EXISTS ({_RESOLVER_SQL}) "
    "AND (SELECT undone_by FROM changes WHERE changes.id = review_entries.change) IS NULL)"
)
_SELECT_ENTRIES = (
    "SELECT id, time, actor, reason, coalesce(change, 0), cluster, image_key, content "
    "FROM review_entries"
)


@dataclass(frozen=True)
class NewEntry:
    """An entry that is not stored yet."""

    reason: QueueReason
    image_key: bytes
    content: ReviewContent
    jpeg: bytes


@dataclass(frozen=True)
class QueueSize:
    """The number of pending entries, and the bytes of all entries."""

    pending_count: int = 0
    byte_count: int = 0
    pending_byte_count: int = 0


def insert_entry(db: Connection, entry: NewEntry, change_id: int | None = None) -> int:
    """Store `entry` as the current actor's, and return its id."""
    content = msgspec.json.encode(entry.content)
    cursor = db.execute(
        "INSERT INTO review_entries (time, actor, reason, change, image_key, size, content) "
        "VALUES (?, ?, ?, ?, ?, ?, ?)",
        (
            *(int(time.time()), history.current_actor.get(), entry.reason.value, change_id),
            *(entry.image_key, len(entry.jpeg) + len(content), content),
        ),
    )
    row = cursor.lastrowid, add_checksum(entry.jpeg, entry.image_key)
    db.execute("INSERT INTO review_images VALUES (?, ?)", row)
    return int(cursor.lastrowid or 0)


def list_entries(
    db: Connection, cluster_id: int = 0, after_id: int = 0, max_count: int = -1
) -> list[ReviewEntry]:
    """Return up to `max_count` pending entries with ids above `after_id`, oldest first."""
    rows = db.execute(
        f"{_SELECT_ENTRIES} WHERE {_IS_PENDING_SQL} AND id > ? AND ? IN (0, cluster) "
        "ORDER BY id LIMIT ?",
        (after_id, cluster_id, max_count),
    )
    return [_build_entry(*row) for row in rows]


def find_entry(db: Connection, entry_id: int) -> ReviewEntry | None:
    """Return a pending entry, or None if `entry_id` is not one."""
    query = f"{_SELECT_ENTRIES} WHERE id = ? AND {_IS_PENDING_SQL}"
    row = db.execute(query, (entry_id,)).fetchone()
    return _build_entry(*row) if row else None


def require_entry(db: Connection, entry_id: int) -> ReviewEntry:
    """Return a pending entry, or raise `ReviewEntryNotFound`."""
    if (entry := find_entry(db, entry_id)) is None:
        raise ReviewEntryNotFound(
            f"there is no pending review entry {entry_id}; it may have been accepted, rejected, "
            "replaced or erased"
        )
    return entry


def _build_entry(entry_id: int, seconds: int, actor: str, reason: str, *row: Any) -> ReviewEntry:
    change_id, cluster_id, image_key, encoded_content = row
    content = msgspec.json.decode(encoded_content, type=ReviewContent)
    return ReviewEntry(
        entry_id, seconds, actor, QueueReason(reason), change_id, cluster_id, image_key, content
    )


def list_entries_of_image(db: Connection, image_key: bytes) -> list[ReviewEntry]:
    """Return the pending entries for one image."""
    query = f"{_SELECT_ENTRIES} WHERE image_key = ? AND {_IS_PENDING_SQL}"
    return [_build_entry(*row) for row in db.execute(query, (image_key,))]


def read_image(db: Connection, entry: ReviewEntry) -> bytes:
    """Return the JPEG of `entry`, or raise `DamagedData`."""
    query = "SELECT data FROM review_images WHERE entry = ?"
    (stored,) = db.execute(query, (entry.id,)).fetchone() or (None,)
    if (jpeg := verify_checksum(stored, entry.image_key)) is None:
        raise DamagedData(
            f"the image of review entry {entry.id} is corrupt; run `plateful review reject "
            f"{entry.id}`"
        )
    return jpeg


def resolve_entries(db: Connection, entry_ids: Iterable[int], change_id: int) -> None:
    """Record that `change_id` accepted, rejected or replaced the entries."""
    rows = ((entry_id, change_id) for entry_id in entry_ids)
    db.executemany("INSERT INTO review_resolutions VALUES (?, ?)", rows)


def list_change_entries(db: Connection, change_id: int, has_queued: bool) -> dict[int, int]:
    """Return the stored entries that a change queued, or else those that it resolved.

    Each maps to another change in effect that resolved it, or to 0.
    """
    condition = (
        "change = ?1"
        if has_queued
        else "id IN (SELECT entry FROM review_resolutions WHERE change = ?1)"
    )
    query = (
        f"SELECT id, coalesce(({_RESOLVER_SQL} AND changes.id != ?1), 0) FROM review_entries "
        f"WHERE {condition}"
    )
    return dict(db.execute(query, (change_id,)))


def put_embedding(db: Connection, entry_id: int, extractor_key: str, embedding: bytes) -> None:
    """Store the quantized embedding that later entries are clustered by."""
    statement = (
        "INSERT OR REPLACE INTO review_embeddings SELECT id, ?, ? FROM review_entries WHERE id = ?"
    )
    db.execute(statement, (extractor_key, embedding, entry_id))


def set_cluster(db: Connection, entry_id: int, cluster_id: int) -> None:
    """Put an entry in the cluster `cluster_id`."""
    db.execute("UPDATE review_entries SET cluster = ? WHERE id = ?", (cluster_id, entry_id))


def list_embeddings(db: Connection, extractor_key: str) -> list[tuple[int, bytes]]:
    """Return the cluster id and the embedding of each pending entry that has one of the key."""
    query = (
        "SELECT cluster, code FROM review_entries JOIN review_embeddings AS embedding "
        f"ON embedding.entry = id WHERE extractor = ? AND {_IS_PENDING_SQL}"
    )
    return db.execute(query, (extractor_key,)).fetchall()


def list_stale_embedding_ids(db: Connection, extractor_key: str) -> list[int]:
    """Return the entries whose embedding is another extractor's."""
    query = "SELECT entry FROM review_embeddings WHERE extractor != ?"
    return [entry_id for (entry_id,) in db.execute(query, (extractor_key,))]


def measure_queue(db: Connection) -> QueueSize:
    """Return the queue's size."""
    row = db.execute(
        "SELECT total(is_pending), total(size), total(size * is_pending) "
        f"FROM (SELECT size, {_IS_PENDING_SQL} AS is_pending FROM review_entries)"
    ).fetchone()
    return QueueSize(*map(int, row))


def find_excess_entries(db: Connection, bounds: QueueBounds) -> dict[int, bool]:
    """Return the entries that are too old or do not fit, each with whether it is pending.

    Pending corrections are kept first, then the other pending entries; the newest first in each.
    """
    rows = db.execute(
        # A backup lacks the image of an entry that was erased while it was written.
        "SELECT id, iif(id IN (SELECT entry FROM review_images), time, -1e18), size, "
        f"{_IS_PENDING_SQL} AS is_pending FROM review_entries "
        "ORDER BY is_pending DESC, change IS NULL, id DESC"
    )
    min_time, entry_count, byte_count = time.time() - bounds.max_age_seconds, 0, 0
    excess = {}
    for entry_id, seconds, size, is_pending in rows:
        if seconds >= min_time:
            entry_count, byte_count = entry_count + 1, byte_count + size
        if seconds < min_time or entry_count > bounds.max_entries or byte_count > bounds.max_bytes:
            excess[entry_id] = bool(is_pending)
    return excess


def delete_entries(db: Connection, entry_ids: Iterable[int]) -> None:
    """Erase entries with their images."""
    db.executemany("DELETE FROM review_entries WHERE id = ?", zip(entry_ids))


def purge_entries(db: Connection, class_ids: Collection[int] | None = None) -> int:
    """Erase every entry, or those that name one of `class_ids` or are not pending.

    Return the number of pending entries that were erased.
    """
    pending = list_entries(db)
    kept_ids = {
        entry.id
        for entry in pending
        if class_ids is not None and not any(i.class_id in class_ids for i in entry.content.items)
    }
    stored_ids = {entry_id for (entry_id,) in db.execute("SELECT id FROM review_entries")}
    delete_entries(db, stored_ids - kept_ids)
    return len(pending) - len(kept_ids)
