"""`ModelCache`: stores the served models, which saves their fits at the next start."""

import time
from sqlite3 import Connection

from plateful.learning.classifier import Classifier
from plateful.recognition.snapshot import Snapshot
from plateful.services.head_fitting import HeadFitter
from plateful.storage import caches, models, trays

_WRITE_BUDGET_BYTES_PER_SECOND = 600e6 / 86_400
"""600 MB a day, which keeps a day of 1,000 corrections of 1 MB each under 2 GB."""
_WRITE_AMPLIFICATION = 4
"""`secure_delete` zeroes the replaced entry, and SQLite writes each page to the WAL first."""


class ModelCache:
    """Tracks which models are not stored yet, and the write budget for storing them.

    Predictions never depend on it: a start repeats the fit of a model that is not stored.
    """

    def __init__(self, head_fitter: HeadFitter, storage_budget: int) -> None:
        self._head_fitter, self._storage_budget = head_fitter, storage_budget
        self.last_store_time = time.monotonic()

    def count_unstored_bytes(self, db: Connection, snapshot: Snapshot) -> int:
        """Return the size of the models of `snapshot` that are not stored."""
        classifiers = _list_base_classifiers(snapshot)
        unstored_keys = classifiers.keys() - models.list_classifier_keys(db)
        byte_count = sum(classifiers[key].byte_count for key in unstored_keys)
        if snapshot.head_weights is not None and not _is_head_stored(db, snapshot):
            byte_count += snapshot.head_weights.nbytes + self._head_fitter.unstored_byte_count
        return byte_count

    def compute_store_time(self, byte_count: int) -> float:
        """Return the monotonic time from which the write budget covers `byte_count` model bytes."""
        written_bytes = _WRITE_AMPLIFICATION * byte_count
        return self.last_store_time + written_bytes / _WRITE_BUDGET_BYTES_PER_SECOND

    def store_models(self, db: Connection, snapshot: Snapshot) -> None:
        """Replace each stored model that `snapshot` does not serve, regardless of the budget."""
        models.put_classifiers(db, _list_base_classifiers(snapshot))
        if not _is_head_stored(db, snapshot):
            training_trays = snapshot.background.training_trays if snapshot.background else []
            trays.put_head_weights(
                db, snapshot.head_cache_key, snapshot.head_weights, training_trays
            )
            self._head_fitter.store_cells(db, snapshot, self._storage_budget)
        caches.evict_caches(db, self._storage_budget)
        self.last_store_time = time.monotonic()


def _list_base_classifiers(snapshot: Snapshot) -> dict[str, Classifier]:
    """Return the fitted classifiers of `snapshot` and of its trusted samples, by cache key."""
    bases = snapshot.base_model, snapshot.trusted.base_model if snapshot.trusted else None
    return {base.cache_key: base.classifier for base in bases if base}


def _is_head_stored(db: Connection, snapshot: Snapshot) -> bool:
    return trays.get_head_weights(db, snapshot.head_cache_key) is not None
