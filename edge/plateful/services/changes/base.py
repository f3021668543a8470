"""`ChangeRequest`: the base of every change, with the revert that the journal gives all of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import MISSING, fields
from typing import Any, ClassVar, Generic, TypeVar, cast

from plateful.domain.attributes import PRICE_FIELDS
from plateful.domain.changes import ChangeKind
from plateful.errors import CannotUndo
from plateful.storage import history
from plateful.storage.transaction import (
    LIVE_STATES,
    MENU_ENTRY_PREFIX,
    FieldKey,
    Transaction,
    read_edits,
)

R = TypeVar("R")


class ChangeRequest(ABC, Generic[R]):
    """A request for one change, which `ChangeRunner` applies. `R` is the result of `apply`.

    A field that names a class takes its label, id, SKU or barcode.
    """

    kind: ClassVar[ChangeKind]
    reverts_class_state: ClassVar[bool] = True
    """False if it edits a class's state only to restore the class of a sample."""

    @abstractmethod
    def apply(self, transaction: Transaction) -> R:
        """Make the edits, or raise a `PlatefulError`."""

    @abstractmethod
    def describe(self, result: R) -> str:
        """Return the history's summary."""

    @classmethod
    def revert(cls, transaction: Transaction, change_id: int) -> None:
        """Restore each field that the change edited. Raise `CannotUndo` on a conflict."""
        transaction.load_edited_samples(change_id)
        for field_key, old, new in read_edits(transaction.db, change_id):
            if field_key.field == "state" and not cls.reverts_class_state:
                continue
            if field_key.field in PRICE_FIELDS and new is None:
                _check_currency_is_unchanged(transaction, field_key, change_id)
            if not revert_field(transaction, field_key, old, new):
                current = transaction.get_value(*field_key)
                edit = history.format_edit(transaction, field_key, new, current)
                editor_id = history.find_last_editor(transaction.db, field_key)
                raise CannotUndo(f"change {editor_id} edited it since ({edit.describe()})")

    def get_outcome(self, result: R) -> object:
        """Return what the response needs beyond the change. It is stored as JSON, for retries."""
        return None

    def is_empty(self, result: R) -> bool:
        """Return whether the change is dropped, as it has nothing to record."""
        return False

    def get_fingerprint_fields(self) -> Iterable[object]:
        """Return the values that tell a retry from another request with the same id.

        Their hash is stored, so an optional field counts only if it is set.
        """
        for field in fields(cast(Any, self)):
            if (value := getattr(self, field.name)) != field.default:
                yield value if field.default is MISSING else {field.name: value}


def _check_currency_is_unchanged(
    transaction: Transaction, field_key: FieldKey, change_id: int
) -> None:
    """Raise `CannotUndo` if a price that `change_id` cleared would return in another currency."""
    if editor_id := history.find_currency_replacement(transaction.db, field_key.key, change_id):
        label = transaction.get_label(field_key.key)
        raise CannotUndo(f"change {editor_id} has changed the currency of {label!r} since")


def revert_field(transaction: Transaction, field_key: FieldKey, old: Any, new: Any) -> bool:
    """Set a field back from `new` to `old`. Return False if a later edit conflicts with that."""
    current = transaction.get_value(*field_key)
    if current == new:
        transaction.set_value(*field_key, old)
        return True
    if field_key.entity == "sample" and current is None:  # A restore dropped its corrupt image.
        return True
    if field_key.field == "state":  # Restoring a sample can have restored its class.
        if current in LIVE_STATES and old == "declared":
            transaction.set_value(*field_key, old)
        return current in LIVE_STATES and old in LIVE_STATES
    if field_key.field.startswith(MENU_ENTRY_PREFIX):
        if None not in (old, new):  # The order of a menu is never a conflict.
            return True
        if None not in (current, new):
            transaction.set_value(*field_key, old)
            return True
    return False
