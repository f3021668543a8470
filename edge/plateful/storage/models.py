"""The cache of the fitted classifiers, and the record of what the served models were fitted to."""

from collections.abc import Mapping
from sqlite3 import Connection

import msgspec

from plateful.learning.classifier import Classifier
from plateful.storage import state
from plateful.storage.caches import add_checksum, verify_checksum

_PENDING_REFIT_KEY = "pending refit"


class PendingRefit(msgspec.Struct, frozen=True, omit_defaults=True):
    """The inputs of each model that is not fitted to the current samples; None for one that is.

    With the samples, this determines the predictions. Its JSON keys are part of the data format.
    """

    classifier_revision: int | None = None
    """The classifier is fitted to the samples of the changes up to this one."""
    head_trays: list[tuple[bytes, tuple[int | None, ...]]] | None = None
    """The digest and the boxes' class ids of each training tray of the detection head."""


def get_pending_refit(db: Connection) -> PendingRefit:
    """Return the stored record. If it is corrupt, the models are fitted to the current samples."""
    try:
        return msgspec.json.decode(
            state.get_value(db, _PENDING_REFIT_KEY) or b"{}", type=PendingRefit
        )
    except msgspec.DecodeError:
        return PendingRefit()


def put_pending_refit(db: Connection, record: PendingRefit) -> None:
    """Store `record`, with no write if it is unchanged."""
    if record != get_pending_refit(db):
        state.put_value(db, _PENDING_REFIT_KEY, msgspec.json.encode(record))


def list_classifier_keys(db: Connection) -> set[str]:
    """Return the keys of the cached classifiers."""
    return {key for (key,) in db.execute("SELECT key FROM learner")}


def get_classifier(db: Connection, key: str) -> Classifier | None:
    """Return the classifier cached under `key`, or None on a cache miss."""
    row = db.execute("SELECT model FROM learner WHERE key = ?", (key,)).fetchone()
    data = verify_checksum(row[0], key.encode()) if row else None
    return Classifier.from_bytes(data) if data else None


def put_classifiers(db: Connection, classifiers: Mapping[str, Classifier]) -> None:
    """Make the cache hold exactly `classifiers`, by key. One that it has is not written again."""
    stored_keys = list_classifier_keys(db)
    db.executemany("DELETE FROM learner WHERE key = ?", zip(stored_keys - classifiers.keys()))
    for key, classifier in classifiers.items():
        if key not in stored_keys:
            stored = add_checksum(classifier.to_bytes(), key.encode())
            db.execute("INSERT INTO learner VALUES (?, ?)", (key, stored))
