"""The change history: recording, retry detection, listing and pruning."""

import time
from collections.abc import Iterator
from contextvars import ContextVar
from sqlite3 import Connection
from typing import Any

from plateful.domain.attributes import format_value
from plateful.domain.changes import Change, ChangeKind, FieldEdit
from plateful.errors import CannotUndo, ChangeNotFound, RequestIdReused
from plateful.storage import catalog
from plateful.storage.transaction import (
    CATALOG_CHANGE,
    MENU_ENTRY_PREFIX,
    FieldKey,
    Transaction,
    read_edits,
)

current_actor = ContextVar("actor", default="the daemon")
"""The identity that the history records for the changes of the current call."""
LOCAL_ACTOR = "local"
"""The actor of a caller with no certificate. A caller that drops roles adds " as ROLE"."""

_MIN_RETAINED_CHANGES = 100
"""Recent changes stay reversible under any storage budget. A heuristic."""
_ROW_OVERHEAD_BYTES, _EDIT_OVERHEAD_BYTES = 160, 70
"""Estimates of the fixed columns and index entries of a change, and of an edit."""
_CHANGE_ID_LIMIT = 2**32
"""Change ids are uint32 in the API."""
_CHANGE_COLUMNS = "id, kind, summary, time, actor, coalesce(undone_by, 0)"


def is_console_call() -> bool:
    """Return whether the current caller dropped every role but technician, as the console does."""
    return current_actor.get().endswith(" as technician")


def begin_change(db: Connection, kind: ChangeKind, request_id: str, fingerprint: bytes) -> int:
    """Insert a change with no summary yet, and return its id."""
    cursor = db.execute(
        "INSERT INTO changes (kind, time, actor, request_id, fingerprint) VALUES (?, ?, ?, ?, ?)",
        (kind, int(time.time()), current_actor.get(), request_id or None, fingerprint),
    )
    return int(cursor.lastrowid or 0)


def finish_change(db: Connection, change_id: int, summary: str, outcome: bytes) -> Change:
    """Store the summary of a change and the `outcome` that a retry gets, and return the change."""
    statement = "UPDATE changes SET summary = ?, outcome = ? WHERE id = ?"
    db.execute(statement, (summary, outcome, change_id))
    return get_change(db, change_id)


def find_change_by_request_id(
    db: Connection, request_id: str, kind: ChangeKind, fingerprint: bytes
) -> tuple[Change, bytes] | None:
    """Return the change that `request_id` made and its outcome, or None if the id is unknown.

    Raise `RequestIdReused` if it was another request.
    """
    query = "SELECT id, kind = ? AND fingerprint = ?, outcome FROM changes WHERE request_id = ?"
    row = db.execute(query, (kind, fingerprint, request_id)).fetchone()
    if row and not row[1]:
        raise RequestIdReused(f"the request id {request_id!r} was used for change {row[0]}")
    return (get_change(db, row[0]), row[2]) if row else None


def find_outcome(db: Connection, request_id: str) -> tuple[Change, bytes] | None:
    """Return the change that `request_id` made and its outcome, whatever the request was."""
    query = "SELECT id, outcome FROM changes WHERE request_id = ?"
    row = db.execute(query, (request_id,)).fetchone()
    return (get_change(db, row[0]), row[1]) if row else None


def get_change(db: Connection, change_id: int) -> Change:
    """Return the change `change_id`, or raise `ChangeNotFound`."""
    row = db.execute(f"SELECT {_CHANGE_COLUMNS} FROM changes WHERE id = ?", (change_id,)).fetchone()
    if row is None:
        raise ChangeNotFound(f"there is no change {change_id}")
    return Change(*row)


def get_revision(db: Connection) -> int:
    """Return the id of the latest change, or 0 if the history is empty."""
    return int(db.execute("SELECT coalesce(max(id), 0) FROM changes").fetchone()[0])


def get_undo_state(db: Connection, change_id: int) -> tuple[int | None, str]:
    """Return the original change that an undo toggled, and why a change is irreversible."""
    query = "SELECT target, undo_error FROM changes WHERE id = ?"
    target_id, undo_error = db.execute(query, (change_id,)).fetchone()
    return target_id, undo_error


def set_undo_target(db: Connection, change_id: int, target_id: int) -> None:
    """Record that the undo `change_id` toggles the original change `target_id`."""
    db.execute("UPDATE changes SET target = ? WHERE id = ?", (target_id, change_id))


def find_default_undo_target(db: Connection) -> int:
    """Return the latest change in effect that is no correction and, with certificates, is ours."""
    principal = current_actor.get().partition(" as ")[0]
    row = db.execute(
        "SELECT id FROM changes WHERE undone_by IS NULL "
        "AND kind NOT IN ('undo', 'update', 'revocation', 'correction') "
        "AND (?2 OR instr(actor || ' as ', ?1 || ' as ') = 1) ORDER BY id DESC LIMIT 1",
        (principal, principal in (LOCAL_ACTOR, "the daemon")),
    ).fetchone()
    if row is None:
        raise CannotUndo(
            "the history has no change to undo; to undo a correction or another caller's change, "
            "specify its id"
        )
    return int(row[0])


def find_last_editor(db: Connection, field_key: FieldKey) -> int:
    """Return the id of the latest change that edited a field, or 0 if that was pruned."""
    query = "SELECT coalesce(max(change), 0) FROM edits WHERE entity = ? AND key = ? AND field = ?"
    return int(db.execute(query, field_key).fetchone()[0])


def find_currency_replacement(db: Connection, class_id: int, change_id: int) -> int:
    """Return the first change after `change_id` that replaced a class's currency.

    Return 0 if there is none, or if the class has that currency again.
    """
    query = (
        "SELECT change, old FROM edits WHERE entity = 'class' AND field = 'currency' "
        "AND key = ? AND change > ? ORDER BY id LIMIT 1"
    )
    editor_id, old = db.execute(query, (class_id, change_id)).fetchone() or (0, "null")
    query = "SELECT value FROM attributes WHERE class = ? AND field = 'currency'"
    current = db.execute(query, (class_id,)).fetchone()
    return 0 if old == "null" or current == (old,) else int(editor_id)


def list_restored_classes(db: Connection, change_id: int) -> list[int]:
    """Return the removed classes that `change_id` made live again."""
    query = (
        "SELECT key FROM edits WHERE change = ? AND +field = 'state' "
        """AND old IN ('"forgotten"', '"purged"')"""
    )
    return [class_id for (class_id,) in db.execute(query, (change_id,))]


def has_purge_after(db: Connection, change_id: int) -> bool:
    """Return whether a change later than `change_id` is a purge."""
    query = "SELECT 1 FROM changes WHERE kind = 'purge' AND id > ?"
    return bool(db.execute(query, (change_id,)).fetchone())


def list_changes(db: Connection, before_id: int, max_count: int) -> list[Change]:
    """Return up to `max_count` changes, newest first; a nonzero `before_id` bounds their ids."""
    query = f"SELECT {_CHANGE_COLUMNS} FROM changes WHERE id < ? ORDER BY id DESC LIMIT ?"
    return [Change(*row) for row in db.execute(query, (before_id or _CHANGE_ID_LIMIT, max_count))]


def list_edits(db: Connection, change_id: int) -> Iterator[FieldEdit]:
    """Yield the edits of a change as text, without links and those that only reorder a menu."""
    transaction = Transaction(db)
    for field_key, old, new in read_edits(db, change_id):
        is_reordering = field_key.field.startswith(MENU_ENTRY_PREFIX) and None not in (old, new)
        if not is_reordering and field_key.entity != "link" and field_key != CATALOG_CHANGE:
            yield format_edit(transaction, field_key, old, new)


def count_edits(db: Connection, change_id: int) -> int:
    """Return how many edits `list_edits` yields."""
    query = (
        "SELECT count(*) FROM edits WHERE change = ? AND entity != 'link' AND field != ? "
        "AND NOT (entity = 'menu' AND field != 'name' AND 'null' NOT IN (old, new))"
    )
    return int(db.execute(query, (change_id, CATALOG_CHANGE.field)).fetchone()[0])


def format_edit(transaction: Transaction, field_key: FieldKey, old: Any, new: Any) -> FieldEdit:
    """Return an edit with labels in place of row ids, and the API's names for its fields."""
    (entity, key, field), values = field_key, [old, new]
    menu = (transaction.get_value("menu", key, "name") or key) if entity == "menu" else ""
    class_id = key if entity == "class" else None
    if entity == "sample":
        class_id = transaction.get_value("sample", key, "class")
    if field.startswith(MENU_ENTRY_PREFIX):
        class_id, field = int(field.removeprefix(MENU_ENTRY_PREFIX)), "on_menu"
        values = ["no" if position is None else "yes" for position in values]
    elif field == "is_deleted":
        field, values = "deleted", ["yes" if is_deleted else "no" for is_deleted in values]
    elif field == "is_unreviewed":
        field, values = "unreviewed", ["yes" if value else "no" for value in values]
    elif field == "state":
        values = [{"implicit": "live", "declared": "live"}.get(state, state) for state in values]
        values[0] = "absent" if values[0] == values[1] == "live" else values[0]
    elif field in ("class", "merged_into"):
        values = [value and transaction.get_label(value) for value in values]
    return FieldEdit(
        field,
        format_value(values[0]),
        format_value(values[1]),
        catalog.get_uuid(transaction.db, class_id) if class_id else "",
        transaction.get_label(class_id) if class_id else "",
        menu,
        key if entity == "sample" else 0,
    )


def list_sample_class_uuids(db: Connection, change_id: int, max_count: int) -> list[str]:
    """Return the ids of up to `max_count` classes of the samples that a change added."""
    query = (
        "SELECT uuid FROM classes WHERE id IN (SELECT class FROM samples WHERE lesson = ?) LIMIT ?"
    )
    return [class_uuid for (class_uuid,) in db.execute(query, (change_id, max_count))]


def find_prune_cutoff(db: Connection, max_bytes: int) -> int:
    """Return the id of the newest change that does not fit in `max_bytes`, or 0 if all fit."""
    rows = db.execute(
        "SELECT id, length(summary) + coalesce(length(outcome), 0) + ("
        "  SELECT total(? + length(old) + length(new)) FROM edits WHERE change = changes.id"
        ") FROM changes ORDER BY id DESC",
        (_EDIT_OVERHEAD_BYTES,),
    )
    total_bytes = 0
    for index, (change_id, row_bytes) in enumerate(rows):
        total_bytes += row_bytes + _ROW_OVERHEAD_BYTES
        if total_bytes > max_bytes and index >= _MIN_RETAINED_CHANGES:
            return int(change_id)
    return 0


def prune_changes(db: Connection, cutoff_id: int) -> None:
    """Delete the changes up to `cutoff_id`. Those that are referenced lose only their report."""
    db.execute(
        "WITH RECURSIVE retained (id) AS ("
        "  SELECT lesson FROM samples UNION SELECT removed_by FROM samples"
        "  UNION SELECT change FROM review_entries UNION SELECT change FROM review_resolutions"
        "  UNION SELECT target FROM changes WHERE id > ?1"
        "  UNION SELECT undone_by FROM changes JOIN retained USING (id)"
        "  UNION SELECT target FROM changes JOIN retained USING (id)"
        ") DELETE FROM changes WHERE id <= ?1 AND id NOT IN "
        "(SELECT id FROM retained WHERE id NOT NULL)",
        (cutoff_id,),
    )
    db.execute("DELETE FROM edits WHERE change NOT IN (SELECT id FROM changes)")
    db.execute(
        "UPDATE changes SET outcome = CAST('{}' AS BLOB) "
        "WHERE id <= ? AND kind = 'lesson' AND length(outcome) > 2",
        (cutoff_id,),
    )
