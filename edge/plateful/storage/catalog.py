"""Queries of classes and menus, and the resolution of a reference to a class."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Container
from sqlite3 import Connection

from plateful.domain import names
from plateful.domain.attributes import Attributes, FieldValues, is_valid_gtin
from plateful.domain.catalog import ClassRecord, Menu
from plateful.errors import BadRequest, ClassNotFound
from plateful.storage.transaction import (
    CATALOG_DEFAULT_MENU,
    IS_LIVE_SQL,
    SITE_DEFAULT_MENU,
    Transaction,
    encode_value,
)

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def list_classes(db: Connection) -> list[ClassRecord]:
    """Return the listed classes, as `Transaction.is_listed` defines them, ordered by key."""
    values: defaultdict[int, FieldValues] = defaultdict(dict)
    for class_id, field, value in db.execute("SELECT class, field, value FROM attributes"):
        values[class_id][field] = json.loads(value)
    rows = db.execute(
        "SELECT id, uuid, key, label, origin, "
        "  (SELECT count(*) FROM samples WHERE class = classes.id AND removed_by IS NULL), "
        "  state = 'declared' OR id IN (SELECT class FROM menu_entries) "
        f"FROM classes WHERE {IS_LIVE_SQL} ORDER BY key"
    )
    return [
        ClassRecord(i, key, label, Attributes.from_values(values[i]), count, class_uuid, origin)
        for i, class_uuid, key, label, origin, count, is_referenced in rows
        if count or is_referenced or values[i]
    ]


def list_menus(db: Connection) -> list[Menu]:
    """Return the menus, ordered by key, each with its live classes."""
    class_ids = defaultdict(list)
    for key, class_id in db.execute(
        "SELECT menu, class FROM menu_entries JOIN classes ON class = classes.id "
        f"WHERE {IS_LIVE_SQL} ORDER BY position, class"
    ):
        class_ids[key].append(class_id)
    rows = db.execute("SELECT key, name FROM menus ORDER BY key")
    return [Menu(key, name, class_ids[key]) for key, name in rows]


def get_default_menu(db: Connection) -> str:
    """Return the name of the menu for requests that name none, or "" if there is no such menu."""
    transaction = Transaction(db)
    name = transaction.get_value(*SITE_DEFAULT_MENU) or transaction.get_value(*CATALOG_DEFAULT_MENU)
    return transaction.get_value("menu", names.compute_name_key(name), "name") if name else ""


def list_removed_classes(db: Connection, listed_ids: Container[int]) -> dict[str, str]:
    """Return by id each class but `listed_ids`, with the id of the one it was merged into or ""."""
    rows = db.execute("SELECT id, uuid, merged_into FROM classes")
    return {
        class_uuid: get_uuid(db, follow_merges(db, target_id)) if target_id else ""
        for class_id, class_uuid, target_id in rows
        if class_id not in listed_ids
    }


def get_uuid(db: Connection, class_id: int) -> str:
    """Return the immutable id of a class."""
    return str(db.execute("SELECT uuid FROM classes WHERE id = ?", (class_id,)).fetchone()[0])


def is_uuid(text: str) -> bool:
    """Return whether `text` has the form of a class's immutable id."""
    return bool(_UUID.fullmatch(text))


def find_by_uuid(db: Connection, class_uuid: str) -> int | None:
    """Return the class with this immutable id, even a removed one; after a merge, its target."""
    row = db.execute("SELECT id FROM classes WHERE uuid = ?", (class_uuid,)).fetchone()
    return follow_merges(db, row[0]) if row else None


def follow_merges(db: Connection, class_id: int) -> int:
    """Return the class that has the samples of `class_id` after any merges."""
    query = "SELECT merged_into FROM classes WHERE id = ?"
    while target_id := db.execute(query, (class_id,)).fetchone()[0]:
        class_id = target_id
    return class_id


def find_by_label(transaction: Transaction, label: str) -> int | None:
    """Return the listed class with `label`, or else the newest live one."""
    query = f"SELECT id FROM classes WHERE key = ? AND {IS_LIVE_SQL} ORDER BY id DESC"
    class_ids = [i for (i,) in transaction.db.execute(query, (names.compute_name_key(label),))]
    return next(filter(transaction.is_listed, class_ids), class_ids[0] if class_ids else None)


def find_class(transaction: Transaction, reference: str) -> int | None:
    """Return the listed class whose label, id, SKU or barcode is `reference`, in that order.

    Raise `BadRequest` for a SKU that several classes share.
    """
    db, reference = transaction.db, names.normalize_name(reference)
    if (class_id := find_by_label(transaction, reference)) and transaction.is_listed(class_id):
        return class_id
    if is_uuid(reference) and (class_id := find_by_uuid(db, reference)):
        return class_id if transaction.is_listed(class_id) else None
    query = (
        "SELECT class, label FROM attributes JOIN classes ON class = classes.id "
        f"WHERE field = 'sku' AND value = ? AND {IS_LIVE_SQL}"
    )
    labels = dict(db.execute(query, (encode_value(reference),)))
    if not labels and is_valid_gtin(reference):
        return transaction.find_barcode_owner(reference)
    if len(labels) > 1:
        raise BadRequest(
            f"the SKU {reference!r} is shared by {names.format_labels(list(labels.values()))}; "
            "name one class by its label"
        )
    return next(iter(labels), None)


def require_class(transaction: Transaction, reference: str) -> int:
    """Return `find_class`'s result, or raise `ClassNotFound`."""
    if (class_id := find_class(transaction, reference)) is None:
        check_former_label(transaction, reference)
        raise ClassNotFound(f"there is no class {names.normalize_name(reference)!r}")
    return class_id


def check_former_label(transaction: Transaction, label: str) -> None:
    """Raise `ClassNotFound` with the new label, if a class was renamed or merged from `label`."""
    db, key = transaction.db, names.compute_name_key(label)
    query = "SELECT id FROM classes WHERE key = ? AND state = 'merged' ORDER BY id DESC"
    merged_ids = [class_id for (class_id,) in db.execute(query, (key,))]
    for former_id in filter(None, [transaction.former_label_owners.get(key), *merged_ids]):
        if transaction.is_listed(class_id := follow_merges(db, former_id)):
            raise ClassNotFound(
                f"the class {names.normalize_name(label)!r} is now "
                f"{transaction.get_label(class_id)!r}. Use that label, or first create a new class "
                "with the old one"
            )


def create_class(
    transaction: Transaction, label: str, class_uuid: str = "", origin: str = ""
) -> int:
    """Return an empty class for `label`, which no listed class has.

    It is not listed until the change gives it something, so its creation needs no undo.
    """
    if is_uuid(label := names.normalize_name(label)) and find_by_uuid(transaction.db, label):
        raise ClassNotFound(f"the class with the id {label} was removed")
    if not class_uuid and (class_id := find_by_label(transaction, label)):
        transaction.respell_label(class_id, label)
        return class_id
    row = class_uuid or str(uuid.uuid4()), names.compute_name_key(label), label, origin
    statement = "INSERT INTO classes (uuid, key, label, origin) VALUES (?, ?, ?, ?)"
    return int(transaction.db.execute(statement, row).lastrowid or 0)


def ensure_class(transaction: Transaction, reference: str) -> int:
    """Return the class that `reference` names, or else a new class with that label."""
    return find_class(transaction, reference) or create_class(transaction, reference)
