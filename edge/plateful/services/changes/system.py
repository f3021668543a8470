"""Changes to the device itself, which the history records but `Undo` cannot revert."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from sqlite3 import Connection

from plateful.errors import CannotUndo
from plateful.services.changes.base import ChangeRequest
from plateful.storage.transaction import Transaction


@dataclass(frozen=True)
class _StateChange(ChangeRequest[None]):
    """Writes to the `state` table. It has no request id, as each is idempotent by itself."""

    summary: str
    write_state: Callable[[Connection], None]

    def apply(self, transaction: Transaction) -> None:
        self.write_state(transaction.db)

    def describe(self, result: None) -> str:
        return self.summary

    def get_fingerprint_fields(self) -> Iterable[object]:
        return ()


class UpdateRelease(_StateChange):
    """Stages, activates, commits or rolls back a release."""

    kind = "update"

    @classmethod
    def revert(cls, transaction: Transaction, change_id: int) -> None:
        raise CannotUndo("use `plateful update rollback` instead")


class RevokeCertificates(_StateChange):
    """Stores a certificate revocation list."""

    kind = "revocation"

    @classmethod
    def revert(cls, transaction: Transaction, change_id: int) -> None:
        raise CannotUndo("issue a new certificate instead")
