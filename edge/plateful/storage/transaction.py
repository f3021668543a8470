"""`Transaction`: one change's edits to the catalog and the samples, held in memory until written.

Every edit sets one field of one entity, and is journaled with its old and new value. That gives
undo, the history's values and dry runs one mechanism, and lets a reader test an undo with no write.

| Entity | Key       | Fields                                                         |
| ------ | --------- | -------------------------------------------------------------- |
| class  | row id    | label, state, merged_into, and each attribute                  |
| sample | row id    | class, is_deleted, is_unreviewed                               |
| menu   | name key  | name, and `entry.CLASS` with the position of each class on it  |
| link   | as above  | set if a sync manages it; of a class, its id on the source     |
| device | ""        | the default menu, and the catalog that it was last synced to   |
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from sqlite3 import Connection
from typing import Any, ClassVar, NamedTuple

import msgspec

from plateful.domain import names
from plateful.domain.attributes import Attributes, normalize_gtin

MENU_ENTRY_PREFIX = "entry."
LIVE_STATES = ("implicit", "declared")
IS_LIVE_SQL = f"state IN {LIVE_STATES}"
CLASS_COLUMNS = ("label", "state", "merged_into")
_MAX_BARCODE_SCANS = 16
"""After this many lookups, a transaction reads all barcodes once instead. A heuristic."""


class FieldKey(NamedTuple):
    """The address of one field."""

    entity: str
    key: Any
    field: str


CLASS_LINK, SAMPLE_LINK, MENU_LINK = "class_link", "sample_link", "menu_link"
"""The fields of a link, whose key is that of its class, sample or menu."""
NAME_LINK = "name_link"
"""Of a class: which of `by_name` and `description` the synced catalog sets."""
SITE_DEFAULT_MENU = FieldKey("device", "", "default_menu")
CATALOG_DEFAULT_MENU = FieldKey("device", "", "catalog_default_menu")
"""Menu names. The site's own choice takes precedence over that of the synced catalog."""
CATALOG_DIGEST = FieldKey("device", "", "catalog_digest")
CATALOG_CHANGE = FieldKey("device", "", "catalog_change")
_PROPERTY_ENTITIES = ("device", "link")


class Transaction:
    """A read-through view of the database with pending edits. An unset field's value is None."""

    unreviewed_column: ClassVar[str] = "is_unreviewed"

    def __init__(self, db: Connection, change_id: int = 0) -> None:
        self.db, self.change_id = db, change_id
        self.edits: dict[FieldKey, tuple[Any, Any]] = {}
        """The old and the new value of each field that differs from the database."""
        self.toggled_changes: dict[int, bool] = {}
        """The changes that are undone (False) or put back in effect (True), by id."""
        self.changed_class_ids: set[int] = set()
        """The classes whose samples in use changed. It is complete after `write_values`."""
        self._edited_sample_ids: defaultdict[int, dict[int, None]] = defaultdict(dict)
        """By class, an ordered set of the samples that were edited in it or moved to it."""
        self._barcode_lookup_count = 0
        self._entities: defaultdict[str, dict[Any, dict[str, Any]]] = defaultdict(dict)

    def get_values(self, entity: str, key: Any) -> Mapping[str, Any]:
        """Return the fields of an entity; a missing entity has none."""
        if key not in (entities := self._entities[entity]):
            entities[key] = self._read_entity(entity, key)
        return entities[key]

    def get_value(self, entity: str, key: Any, field: str) -> Any:
        """Return the value of one field."""
        return self.get_values(entity, key).get(field)

    def set_value(self, entity: str, key: Any, field: str, value: Any) -> None:
        """Set one field; None clears it."""
        field_key, current = FieldKey(entity, key, field), self.get_value(entity, key, field)
        old, _ = self.edits.pop(field_key, (current, None))
        if old != value:
            self.edits[field_key] = old, value
        (values := self._entities[entity][key])[field] = value
        if entity == "sample":
            self._edited_sample_ids[values["class"]][key] = None

    def respell_label(self, class_id: int, label: str) -> None:
        """Write another spelling of an unlisted class's label, which is not an edit."""
        self._write_class_field(class_id, "label", label)
        if class_id in self._entities["class"]:
            self._entities["class"][class_id]["label"] = label

    def get_label(self, class_id: int) -> str:
        """Return a class's label."""
        return str(self.get_value("class", class_id, "label"))

    def is_live(self, class_id: int) -> bool:
        """Return whether a class is not forgotten, merged or purged."""
        return self.get_value("class", class_id, "state") in LIVE_STATES

    def is_listed(self, class_id: int) -> bool:
        """Return whether a class is live and declared, or has an attribute, sample or menu."""
        return self.is_live(class_id) and (
            self.get_value("class", class_id, "state") == "declared"
            or self.has_attributes(class_id)
            or self.has_samples(class_id)
            or bool(self.find_menu_keys(class_id))
        )

    def has_attributes(self, class_id: int) -> bool:
        """Return whether a class has any attribute."""
        values = self.get_values("class", class_id)
        return any(v is not None and k not in CLASS_COLUMNS for k, v in values.items())

    def get_attributes(self, class_id: int) -> Attributes:
        """Return a class's attributes."""
        values = self.get_values("class", class_id)
        return Attributes.from_values({k: v for k, v in values.items() if k not in CLASS_COLUMNS})

    def set_attributes(self, class_id: int, attributes: Attributes) -> None:
        """Replace all of a class's attributes."""
        values = attributes.to_values()
        for field in {**self.get_values("class", class_id), **values}:
            if field not in CLASS_COLUMNS:
                self.set_value("class", class_id, field, values.get(field))

    def get_menu_positions(self, menu_key: str) -> dict[int, int]:
        """Return a menu's positions by class id, those of removed classes too."""
        return {
            int(field.removeprefix(MENU_ENTRY_PREFIX)): position
            for field, position in self.get_values("menu", menu_key).items()
            if field != "name" and position is not None
        }

    def set_menu_position(self, menu_key: str, class_id: int, position: int | None) -> None:
        """Put a class on a menu or, with None, take it off."""
        self.set_value("menu", menu_key, f"{MENU_ENTRY_PREFIX}{class_id}", position)

    def find_menu_keys(self, class_id: int) -> list[str]:
        """Return the keys of the menus that have an entry for a class."""
        rows = self.db.execute("SELECT menu FROM menu_entries WHERE class = ?", (class_id,))
        keys = {key for (key,) in rows} | self._entities["menu"].keys()
        field = f"{MENU_ENTRY_PREFIX}{class_id}"
        return [key for key in sorted(keys) if self.get_value("menu", key, field) is not None]

    def is_in_use(self, sample_id: int) -> bool:
        """Return whether a sample exists, is not deleted, and its change is not undone."""
        values = self.get_values("sample", sample_id)
        return (
            bool(values)
            and not values["is_deleted"]
            and self.toggled_changes.get(values["change"], values["is_change_in_effect"])
        )

    def has_samples(self, class_id: int) -> bool:
        """Return whether a class has a sample in use."""
        return any(self.find_samples_in_use(class_id))

    def find_samples_in_use(self, class_id: int) -> Iterator[int]:
        """Yield the ids of a class's samples in use."""
        edited_ids = self._edited_sample_ids.get(class_id, {})
        redone_ids = [i for i, is_in_effect in self.toggled_changes.items() if is_in_effect]
        stored_ids = chain(
            self._read_samples("class = ? AND removed_by IS NULL", class_id),
            *(
                self._read_samples("class = ? AND lesson = ? AND removed_by NOT NULL", class_id, i)
                for i in redone_ids
            ),
        )
        for sample_id in chain((i for i in stored_ids if i not in edited_ids), list(edited_ids)):
            is_member = self.get_value("sample", sample_id, "class") == class_id
            if is_member and self.is_in_use(sample_id):
                yield sample_id

    def list_samples(self, class_id: int) -> list[int]:
        """Return the ids of a class's stored samples, the removed ones too."""
        return list(self._read_samples("class = ?", class_id))

    def load_edited_samples(self, change_id: int) -> None:
        """Read the samples that `change_id` edited with one query, instead of one for each."""
        condition = "samples.id IN (SELECT key FROM edits WHERE change = ? AND +entity = 'sample')"
        list(self._read_samples(condition, change_id))

    def list_affected_classes(self) -> set[int]:
        """Return the classes that the pending edits and toggled changes can have made listed."""
        class_ids = {*self.changed_class_ids, *self._edited_sample_ids}
        for entity, key, field in self.edits:
            if entity == "class":
                class_ids.add(key)
            elif field.startswith(MENU_ENTRY_PREFIX):
                class_ids.add(int(field.removeprefix(MENU_ENTRY_PREFIX)))
        for change_id in filter(self.toggled_changes.get, self.toggled_changes):
            rows = self.db.execute("SELECT class FROM samples WHERE lesson = ?", (change_id,))
            class_ids.update(class_id for (class_id,) in rows)
        return class_ids

    def find_barcode_owner(self, barcode: str) -> int | None:
        """Return the live class that has `barcode`, without the pending edits."""
        self._barcode_lookup_count += 1
        if self._barcode_lookup_count <= _MAX_BARCODE_SCANS:
            return self._read_barcode_owners(barcode.lstrip("0")).get(normalize_gtin(barcode))
        return self._all_barcode_owners.get(normalize_gtin(barcode))

    @cached_property
    def _all_barcode_owners(self) -> dict[str, int]:
        return self._read_barcode_owners("")

    def _read_barcode_owners(self, digits: str) -> dict[str, int]:
        """Return the live classes by barcode, at least for the barcodes that contain `digits`."""
        rows = self.db.execute(
            "SELECT class, value FROM attributes JOIN classes ON class = classes.id "
            f"WHERE field = 'barcodes' AND instr(value, ?) AND {IS_LIVE_SQL}",
            (digits,),
        )
        return {normalize_gtin(code): i for i, value in rows for code in msgspec.json.decode(value)}

    @cached_property
    def former_label_owners(self) -> dict[str, int]:
        """By name key, the class that a rename in effect most recently took that label from."""
        rows = self.db.execute(
            "SELECT key, old FROM edits JOIN changes ON change = changes.id WHERE entity = 'class' "
            "AND field = 'label' AND kind = 'rename' AND undone_by IS NULL ORDER BY change"
        )
        return {
            names.compute_name_key(msgspec.json.decode(old)): class_id for class_id, old in rows
        }

    def list_edited_keys(self, entity: str, *fields: str) -> list[Any]:
        """Return the entities with an edit to one of `fields`, or to any field if none is given."""
        keys = (k.key for k in self.edits if k.entity == entity and k.field in (fields or k[2:]))
        return list(dict.fromkeys(keys))

    def write_values(self) -> None:
        """Write the edits and the toggled changes to the database, without journaling them."""
        for change_id, is_in_effect in self.toggled_changes.items():
            undone_by = None if is_in_effect else self.change_id
            self.db.execute("UPDATE changes SET undone_by = ? WHERE id = ?", (undone_by, change_id))
            self._update_samples(
                "removed_by = ?2 WHERE lesson = ?1 AND NOT is_deleted", change_id, undone_by
            )
        for (entity, key, field), (old, new) in self.edits.items():
            if entity == "class":
                self._write_class_field(key, field, new)
            elif entity == "menu":
                self._write_menu_field(key, field, new)
            elif entity in _PROPERTY_ENTITIES:
                self._write_property(FieldKey(entity, key, field), new)
            elif field == "class":
                self.changed_class_ids.add(old)
                self._update_samples("class = ?2 WHERE id = ?1", key, new)
            elif field == "is_unreviewed":
                self._update_samples("is_unreviewed = ?2 WHERE id = ?1", key, new)
            else:
                self._update_samples(
                    "is_deleted = ?2, removed_by = iif(?2, ?3, "
                    "(SELECT undone_by FROM changes WHERE id = lesson)) WHERE id = ?1",
                    *(key, new, self.change_id),
                )

    def _update_samples(self, clauses: str, *parameters: object) -> None:
        rows = self.db.execute(f"UPDATE samples SET {clauses} RETURNING class", parameters)
        self.changed_class_ids.update(class_id for (class_id,) in rows)

    def _write_class_field(self, class_id: int, field: str, value: Any) -> None:
        if field == "label":
            key = names.compute_name_key(value)
            self.db.execute("UPDATE classes SET key = ? WHERE id = ?", (key, class_id))
        if field in CLASS_COLUMNS:
            self.db.execute(f"UPDATE classes SET {field} = ? WHERE id = ?", (value, class_id))
        elif value is None:
            statement = "DELETE FROM attributes WHERE class = ? AND field = ?"
            self.db.execute(statement, (class_id, field))
        else:
            row = class_id, field, encode_value(value)
            self.db.execute("INSERT OR REPLACE INTO attributes VALUES (?, ?, ?)", row)

    def _write_menu_field(self, key: str, field: str, value: Any) -> None:
        if field == "name":
            self.db.execute("DELETE FROM menus WHERE key = ?", (key,))
            if value is not None:
                self.db.execute("INSERT INTO menus VALUES (?, ?)", (key, value))
            return
        entry = key, int(field.removeprefix(MENU_ENTRY_PREFIX))
        self.db.execute("DELETE FROM menu_entries WHERE menu = ? AND class = ?", entry)
        if value is not None:
            self.db.execute("INSERT INTO menu_entries VALUES (?, ?, ?)", (*entry, value))

    def _write_property(self, field_key: FieldKey, value: Any) -> None:
        self.db.execute("DELETE FROM properties WHERE (entity, key, field) = (?, ?, ?)", field_key)
        if value is not None:
            row = *field_key, encode_value(value)
            self.db.execute("INSERT INTO properties VALUES (?, ?, ?, ?)", row)

    def _read_entity(self, entity: str, key: Any) -> dict[str, Any]:
        execute = self.db.execute
        if entity in _PROPERTY_ENTITIES:
            query = "SELECT field, value FROM properties WHERE entity = ? AND key = ?"
            return {field: msgspec.json.decode(v) for field, v in execute(query, (entity, key))}
        if entity == "menu":
            rows = execute("SELECT class, position FROM menu_entries WHERE menu = ?", (key,))
            values = {f"{MENU_ENTRY_PREFIX}{class_id}": position for class_id, position in rows}
            return values | dict(execute("SELECT 'name', name FROM menus WHERE key = ?", (key,)))
        if entity == "class":
            row = execute("SELECT label, state, merged_into FROM classes WHERE id = ?", (key,))
            values = dict(zip(CLASS_COLUMNS, row.fetchone() or (), strict=False))
            rows = execute("SELECT field, value FROM attributes WHERE class = ?", (key,))
            return values | {field: msgspec.json.decode(value) for field, value in rows}
        return self._entities[entity][key] if any(self._read_samples("samples.id = ?", key)) else {}

    def _read_samples(self, condition: str, *parameters: int) -> Iterator[int]:
        """Yield the ids of the stored samples that meet `condition`, and cache their fields."""
        entities = self._entities["sample"]
        for sample_id, class_id, is_deleted, is_unreviewed, change_id, undone_by in self.db.execute(
            f"SELECT samples.id, class, is_deleted, {self.unreviewed_column}, lesson, undone_by "
            f"FROM samples JOIN changes ON changes.id = lesson WHERE {condition}",
            parameters,
        ):
            if sample_id not in entities:
                entities[sample_id] = {
                    "class": class_id,
                    "is_deleted": bool(is_deleted),
                    "is_unreviewed": bool(is_unreviewed),
                    "change": change_id,
                    "is_change_in_effect": undone_by is None,
                }
            yield sample_id


def encode_value(value: Any) -> str:
    """Return a field's value as it is stored."""
    return msgspec.json.encode(value).decode()


def insert_edits(db: Connection, change_id: int, edits: Mapping[FieldKey, tuple[Any, Any]]) -> None:
    """Journal `edits` as those of `change_id`."""
    db.executemany(
        "INSERT INTO edits (change, entity, key, field, old, new) VALUES (?, ?, ?, ?, ?, ?)",
        ((change_id, *key, *map(encode_value, values)) for key, values in edits.items()),
    )


def read_edits(db: Connection, change_id: int) -> Iterator[tuple[FieldKey, Any, Any]]:
    """Yield each journaled field of `change_id` with its old and new value."""
    query = "SELECT entity, key, field, old, new FROM edits WHERE change = ? ORDER BY id"
    for entity, key, field, old, new in db.execute(query, (change_id,)):
        yield FieldKey(entity, key, field), msgspec.json.decode(old), msgspec.json.decode(new)
