"""Changes to menus."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from plateful.domain import names
from plateful.errors import BadRequest, MenuNotFound
from plateful.services.changes.base import ChangeRequest
from plateful.storage import catalog
from plateful.storage.transaction import (
    CATALOG_DEFAULT_MENU,
    MENU_LINK,
    SITE_DEFAULT_MENU,
    Transaction,
)


@dataclass(frozen=True)
class SetMenu(ChangeRequest[tuple[str, list[str]]]):
    """Creates a menu or replaces its classes. The entries of forgotten classes stay, for undo."""

    kind = "menu"
    name: str
    references: Sequence[str]

    def apply(self, transaction: Transaction) -> tuple[str, list[str]]:
        if not self.references:
            raise BadRequest("a menu needs at least one class")
        name = names.normalize_name(self.name, "menu's name")
        key, class_ids = (
            names.compute_name_key(name),
            _require_classes(transaction, self.references),
        )
        transaction.set_value("menu", key, "name", name)
        for class_id in filter(transaction.is_live, transaction.get_menu_positions(key)):
            transaction.set_menu_position(key, class_id, None)
        for position, class_id in enumerate(class_ids):
            transaction.set_menu_position(key, class_id, position)
        return name, list(map(transaction.get_label, class_ids))

    def describe(self, result: tuple[str, list[str]]) -> str:
        return f"set the menu {result[0]!r} to {names.format_labels(result[1])}"


@dataclass(frozen=True)
class UpdateMenu(ChangeRequest[tuple[str, list[str], list[str]]]):
    """Adds classes to an existing menu and removes others, and leaves the rest of it alone."""

    kind = "menu"
    name: str
    added_references: Sequence[str] = ()
    removed_references: Sequence[str] = ()

    def apply(self, transaction: Transaction) -> tuple[str, list[str], list[str]]:
        key, name = _require_menu(transaction, self.name)
        added_ids = _require_classes(transaction, self.added_references)
        removed_ids = _require_classes(transaction, self.removed_references)
        if not (added_ids or removed_ids) or set(added_ids) & set(removed_ids):
            raise BadRequest("expected classes to add or to remove, and none in both lists")
        positions = transaction.get_menu_positions(key)
        for position, class_id in enumerate(added_ids, max(positions.values(), default=-1) + 1):
            transaction.set_menu_position(key, class_id, positions.get(class_id, position))
        labels = [list(map(transaction.get_label, ids)) for ids in (added_ids, removed_ids)]
        for class_id in removed_ids:
            transaction.set_menu_position(key, class_id, None)
        return name, labels[0], labels[1]

    def describe(self, result: tuple[str, list[str], list[str]]) -> str:
        name, added, removed = result
        clauses = [f"added {names.format_labels(added)} to"] if added else []
        clauses += [f"removed {names.format_labels(removed)} from"] if removed else []
        return f"{' and '.join(clauses)} the menu {name!r}"


@dataclass(frozen=True)
class DeleteMenu(ChangeRequest[str]):
    """Deletes a menu."""

    kind = "menu"
    name: str

    def apply(self, transaction: Transaction) -> str:
        key, name = _require_menu(transaction, self.name)
        delete_menu(transaction, key)
        return name

    def describe(self, result: str) -> str:
        return f"deleted the menu {result!r}"


@dataclass(frozen=True)
class SetDefaultMenu(ChangeRequest[str]):
    """Sets the site's menu for requests that name none. An empty `name` clears it."""

    kind = "menu"
    name: str

    def apply(self, transaction: Transaction) -> str:
        name = self.name and _require_menu(transaction, self.name)[1]
        transaction.set_value(*SITE_DEFAULT_MENU, name or None)
        return name

    def describe(self, result: str) -> str:
        return f"made {result!r} the default menu" if result else "cleared the site's default menu"

    def get_fingerprint_fields(self) -> Iterable[object]:
        return ["default", self.name]


def delete_menu(transaction: Transaction, key: str) -> None:
    """Delete a menu, which then is not the default and is not managed by a sync."""
    for field in list(transaction.get_values("menu", key)):
        transaction.set_value("menu", key, field, None)
    transaction.set_value("link", key, MENU_LINK, None)
    for field_key in (SITE_DEFAULT_MENU, CATALOG_DEFAULT_MENU):
        if (name := transaction.get_value(*field_key)) and names.compute_name_key(name) == key:
            transaction.set_value(*field_key, None)


def _require_menu(transaction: Transaction, name: str) -> tuple[str, str]:
    """Return a menu's key and its stored name, or raise `MenuNotFound`."""
    key = names.compute_name_key(name := names.normalize_name(name, "menu's name"))
    if (stored_name := transaction.get_value("menu", key, "name")) is None:
        raise MenuNotFound(f"there is no menu {name!r}")
    return key, stored_name


def _require_classes(transaction: Transaction, references: Sequence[str]) -> list[int]:
    return list(dict.fromkeys(catalog.require_class(transaction, r) for r in references))
