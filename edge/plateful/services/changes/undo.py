"""Undo, and the history entries that say whether it is possible.

Undoing an undo puts the original change back in effect. A change can be undone unless a later one
has edited one of its fields, or the result would break an invariant of `storage.constraints`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from sqlite3 import Connection
from typing import Any

from plateful import limits
from plateful.domain.changes import LEARN_KINDS, Change, ChangeKind, HistoryEntry
from plateful.errors import CannotUndo, ChangeNotFound, PlatefulError
from plateful.services.changes.base import ChangeRequest
from plateful.services.changes.learn import LearnSamples
from plateful.services.changes.review import AcceptEntries, RejectEntries, SubmitCorrection
from plateful.services.changes.samples import DeleteSamples, MoveSamples, PurgeSamples
from plateful.services.changes.system import RevokeCertificates, UpdateRelease
from plateful.storage import history
from plateful.storage.constraints import enforce_constraints
from plateful.storage.transaction import Transaction

_REVERT_HANDLERS: dict[ChangeKind, type[ChangeRequest[Any]]] = {
    "lesson": LearnSamples,
    "correction": SubmitCorrection,
    "accept": AcceptEntries,
    "reject": RejectEntries,
    "move": MoveSamples,
    "delete": DeleteSamples,
    "purge": PurgeSamples,
    "update": UpdateRelease,
    "revocation": RevokeCertificates,
}
"""The kinds whose `revert` is not `ChangeRequest`'s."""
_SAMPLE_KINDS = (*LEARN_KINDS, "move", "delete")
"""The kinds that remove no class. A sample that they bring back restores its forgotten class."""


@dataclass(frozen=True)
class UndoChange(ChangeRequest[Change]):
    """Reverts `change_id` or, if that is 0, `history.find_default_undo_target`."""

    kind = "undo"
    change_id: int = 0

    def apply(self, transaction: Transaction) -> Change:
        db = transaction.db
        if self.change_id >= transaction.change_id:
            raise ChangeNotFound(f"there is no change {self.change_id}")
        change = history.get_change(db, self.change_id or history.find_default_undo_target(db))
        history.set_undo_target(db, transaction.change_id, _plan_undo(transaction, change))
        return change

    def describe(self, result: Change) -> str:
        return f"undid change {result.id} ({result.summary})"

    def get_fingerprint_fields(self) -> Iterable[object]:
        return [self.change_id]


def build_history_entry(db: Connection, change: Change) -> HistoryEntry:
    """Return `change` with its edits, and the result of a trial undo that writes nothing."""
    undo_error = ""
    try:
        _plan_undo(Transaction(db), change)
    except CannotUndo as error:
        undo_error = str(error)
    edits = list(islice(history.list_edits(db, change.id), limits.MAX_LISTED_EDITS))
    class_ids = history.list_sample_class_uuids(db, change.id, limits.MAX_LISTED_EDITS)
    class_ids = list(dict.fromkeys([*class_ids, *(e.class_id for e in edits if e.class_id)]))
    return HistoryEntry(change, edits, history.count_edits(db, change.id), class_ids, undo_error)


def _plan_undo(transaction: Transaction, change: Change) -> int:
    """Put the undo of `change` in `transaction`, and return the original change that it toggles."""
    db, description = transaction.db, f"change {change.id} ({change.summary})"
    if change.undone_by:
        raise CannotUndo(f"{description} was already undone by change {change.undone_by}")
    target_id, undo_error = history.get_undo_state(db, change.id)
    original = history.get_change(db, target_id) if target_id else change
    try:
        if undo_error:
            raise CannotUndo(undo_error)
        if original.undone_by not in (0, change.id):
            raise CannotUndo(f"change {original.undone_by} has undone change {original.id} since")
        transaction.toggled_changes[change.id] = False
        transaction.toggled_changes[original.id] = bool(original.undone_by)
        _REVERT_HANDLERS.get(original.kind, ChangeRequest).revert(transaction, change.id)
        if original.kind in _SAMPLE_KINDS:
            _forget_restored_classes(transaction, change.id)
        if original.kind in (*_SAMPLE_KINDS, "forget"):
            _restore_forgotten_classes(transaction, original)
        enforce_constraints(transaction)
        for class_id in transaction.list_edited_keys("class"):
            transaction.get_attributes(class_id)  # Validates their total size.
    except PlatefulError as error:
        raise CannotUndo(f"{description} cannot be undone: {error}") from None
    return original.id


def _forget_restored_classes(transaction: Transaction, change_id: int) -> None:
    """Forget each class that `change_id` restored, if it is left with no sample in use."""
    for class_id in history.list_restored_classes(transaction.db, change_id):
        if transaction.is_live(class_id) and not transaction.has_samples(class_id):
            transaction.set_value("class", class_id, "state", "forgotten")


def _restore_forgotten_classes(transaction: Transaction, original: Change) -> None:
    """Restore the class of each sample that comes back into use, if it was forgotten since."""
    sample_ids = transaction.list_edited_keys("sample")
    if original.kind in LEARN_KINDS and original.undone_by:
        query = "SELECT min(id) FROM samples WHERE lesson = ? AND NOT is_deleted GROUP BY class"
        sample_ids = [sample_id for (sample_id,) in transaction.db.execute(query, (original.id,))]
        if not sample_ids and history.has_purge_after(transaction.db, original.undone_by):
            raise CannotUndo("its samples were purged")
    for sample_id in filter(transaction.is_in_use, sample_ids):
        class_id = transaction.get_value("sample", sample_id, "class")
        if transaction.get_value("class", class_id, "state") == "forgotten":
            transaction.set_value("class", class_id, "state", "implicit")
