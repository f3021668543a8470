"""The part of the migration to data format 3 that SQL cannot do; 003.sql has run before it.

Format 2 stored, for each edit, the rows that it overwrote. Replaying those from the newest change
backwards gives each field's old and new value, so that its history can still be undone.
"""

import ast
import json
import uuid
from collections import defaultdict
from itertools import chain
from sqlite3 import Connection
from typing import Any

import msgspec

from plateful.domain.attributes import Attributes
from plateful.storage import catalog
from plateful.storage.convert_trays import convert_trays
from plateful.storage.transaction import MENU_ENTRY_PREFIX, FieldKey, Transaction, insert_edits

_Values = dict[FieldKey, Any]
_Edits = dict[FieldKey, tuple[Any, Any]]


class _Format3Transaction(Transaction):
    """A transaction on the schema of data format 3, which the later migrations have not changed."""

    unreviewed_column = "FALSE"


def convert_format_2(db: Connection) -> None:
    """Fill the catalog's tables and the journal, and drop the tables of format 2."""
    values: _Values = {}
    for class_id, key, label, attributes in db.execute("SELECT * FROM old_classes").fetchall():
        row = class_id, str(uuid.uuid4()), key, label
        db.execute("INSERT INTO classes (id, uuid, key, label) VALUES (?, ?, ?, ?)", row)
        values |= _parse_class(class_id, label, attributes)
    # Format 2 deleted the row of a purged class, whose id the history may still mention.
    db.execute("DELETE FROM sqlite_sequence WHERE name = 'classes'")
    db.execute("INSERT INTO sqlite_sequence SELECT 'classes', seq FROM old_sequence")
    class_ids = {key.key for key in values}
    for key, name, classes in db.execute("SELECT * FROM old_menus").fetchall():
        values |= _parse_menu(key, name, classes, class_ids)
    transaction = _Format3Transaction(db)
    for field_key, value in values.items():
        transaction.set_value(*field_key, value)
    transaction.write_values()
    _convert_history(db, values, class_ids)
    convert_trays(db)
    for table in ("old_classes", "old_sequence", "old_menus"):
        db.execute(f"DROP TABLE {table}")
    db.execute("ALTER TABLE changes DROP COLUMN before")


def _parse_class(class_id: int, label: str, attributes: str) -> _Values:
    fields = msgspec.json.decode(attributes, type=Attributes).to_values() | {"label": label}
    return {FieldKey("class", class_id, name): value for name, value in fields.items()}


def _parse_menu(key: str, name: str, classes: str, class_ids: set[Any]) -> _Values:
    entries = {
        FieldKey("menu", key, f"{MENU_ENTRY_PREFIX}{class_id}"): position
        for position, class_id in enumerate(json.loads(classes))
        if class_id in class_ids
    }
    return {FieldKey("menu", key, "name"): name, **entries}


def _convert_history(db: Connection, values: _Values, class_ids: set[Any]) -> None:
    """Journal every change that is in effect. `values` is the catalog after the newest one."""
    db.execute(
        "UPDATE changes SET target = undone.id FROM changes AS undone "
        "WHERE undone.undone_by = changes.id AND undone.kind IN ('lesson', 'correction')"
    )
    db.execute(
        "UPDATE changes SET undo_error = 'repeat the original change instead' "
        "WHERE kind = 'undo' AND target IS NULL"
    )
    replay = _BackwardReplay(db, values, class_ids)
    query = (
        "SELECT id FROM changes WHERE undone_by IS NULL "
        "AND kind IN ('forget', 'delete', 'rename', 'merge', 'move', 'attributes', 'menu') "
        "ORDER BY id DESC"
    )
    for (change_id,) in db.execute(query).fetchall():
        replay.journal_change(change_id)
    replay.finish()


class _BackwardReplay:
    """Journals the changes of format 2, which must be given newest first.

    Format 2 had one row for each label, which a forget left in place, and from which a rename or
    a merge only moved the samples. Such a class is marked as removed, unless it was used again.
    """

    def __init__(self, db: Connection, values: _Values, class_ids: set[Any]) -> None:
        self._db, self._class_ids = db, class_ids
        self._removals = _Format3Transaction(db)
        self._fields: defaultdict[tuple[str, Any], dict[str, Any]] = defaultdict(dict)
        """The classes and menus, as they were before the latest journaled change."""
        for (entity, key, name), value in values.items():
            self._fields[entity, key][name] = value
        self._sample_classes: dict[int, int] = dict(db.execute("SELECT id, class FROM samples"))
        self._deleted_sample_ids = defaultdict(list)
        for row in db.execute("SELECT removed_by, id FROM samples WHERE is_deleted"):
            self._deleted_sample_ids[row[0]].append(row[1])
        self._first_change_ids: dict[int, int] = {}
        """By class, the oldest journaled change that concerns it."""
        self._rename_targets: list[tuple[int, int]] = []
        """Each rename to a row with no attributes, with that row's class."""

    def journal_change(self, change_id: int) -> None:
        """Insert the edits of one change."""
        query = "SELECT kind, summary, before FROM changes WHERE id = ?"
        kind, summary, encoded = self._db.execute(query, (change_id,)).fetchone()
        before = json.loads(encoded or "{}")
        edits = self._revert_rows(before)
        moves = set()
        for key, old_id in before.get("samples", {}).items():
            if new_id := self._sample_classes.get(sample_id := int(key)):
                self._sample_classes[sample_id] = old_id
                if old_id in self._class_ids and new_id in self._class_ids:
                    edits[FieldKey("sample", sample_id, "class")] = old_id, new_id
                    moves.add((old_id, new_id))
        for sample_id in self._deleted_sample_ids[change_id]:
            edits[FieldKey("sample", sample_id, "is_deleted")] = False, True
        if not edits and kind in ("forget", "delete", "merge", "move"):
            statement = "UPDATE changes SET undo_error = 'its samples were purged' WHERE id = ?"
            self._db.execute(statement, (change_id,))

        class_ids = {*map(int, before.get("classes", ())), *chain(*moves)}
        if kind == "forget":  # Only the summary names the class once its samples are purged.
            label = ast.literal_eval(summary.removeprefix("forgot "))
            if class_id := catalog.find_by_label(self._removals, label):
                edits |= self._forget_class(class_id)
                class_ids.add(class_id)
        elif kind in ("rename", "merge"):
            for old_id, new_id in moves:
                edits |= self._merge_class(old_id, new_id)
                if kind == "rename" and self._fields["class", new_id].keys() == {"label"}:
                    self._rename_targets.append((change_id, new_id))
        self._first_change_ids |= dict.fromkeys(class_ids, change_id)
        insert_edits(self._db, change_id, edits)

    def finish(self) -> None:
        """Write the removed classes, and journal the creation of each class that a rename made.

        Undoing that rename then fails if the class has gained samples, which it would leave behind.
        """
        self._removals.write_values()
        first_learn_ids: dict[int, int] = {}
        for sample_id, learn_id in self._db.execute("SELECT id, lesson FROM samples ORDER BY id"):
            first_learn_ids.setdefault(self._sample_classes[sample_id], learn_id)
        for change_id, class_id in self._rename_targets:
            first_learn_id = first_learn_ids.get(class_id, change_id)
            if self._first_change_ids[class_id] == change_id <= first_learn_id:
                edit = {FieldKey("class", class_id, "state"): ("forgotten", "implicit")}
                insert_edits(self._db, change_id, edit)

    def _revert_rows(self, before: dict[str, Any]) -> _Edits:
        """Put back the class and menu rows of an undo record, and return what they differ in."""
        rows: dict[tuple[str, Any], _Values] = {}
        for key, row in before.get("classes", {}).items():
            if int(key) in self._class_ids:
                rows["class", int(key)] = _parse_class(int(key), *row)
        for key, row in before.get("menus", {}).items():
            rows["menu", key] = _parse_menu(key, row[0], row[1], self._class_ids) if row else {}
        edits: _Edits = {}
        for (entity, key), old_values in rows.items():
            old, new = {k.field: v for k, v in old_values.items()}, self._fields[entity, key]
            for name in sorted(old.keys() | new.keys()):
                if old.get(name) != new.get(name):
                    edits[FieldKey(entity, key, name)] = old.get(name), new.get(name)
            self._fields[entity, key] = old
        return edits

    def _forget_class(self, class_id: int) -> _Edits:
        if class_id in self._first_change_ids or self._removals.has_samples(class_id):
            return {}
        return self._set_fields(class_id, {"state": "forgotten"})

    def _merge_class(self, class_id: int, target_id: int) -> _Edits:
        removals = self._removals
        if class_id in self._first_change_ids or removals.list_samples(class_id):
            return {}
        cleared = dict.fromkeys(removals.get_attributes(class_id).to_values())
        return self._set_fields(class_id, {**cleared, "state": "merged", "merged_into": target_id})

    def _set_fields(self, class_id: int, values: dict[str, Any]) -> _Edits:
        edits: _Edits = {}
        for name, value in values.items():
            field_key = FieldKey("class", class_id, name)
            edits[field_key] = self._removals.get_value(*field_key), value
            self._removals.set_value(*field_key, value)
        return edits
