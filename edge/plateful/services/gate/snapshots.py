"""Snapshots that do not serve: those of a staged release, and those with samples held out."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plateful.domain.arrays import BoolArray
from plateful.inference.extractor import Extractor
from plateful.learning.gallery import ClassSamples
from plateful.recognition.snapshot import Snapshot
from plateful.services.head_fitting import HeadFitter
from plateful.services.snapshot_builder import attach_classifiers
from plateful.services.snapshot_loader import SnapshotLoader
from plateful.services.trusted_model import select_trusted_samples
from plateful.storage.database import Database


def get_product_labels(snapshot: Snapshot) -> dict[int, str]:
    """Return a label for each class id, which is equal for the classes of one SKU and price."""
    groups = snapshot.class_groups
    pairs = list(
        zip(
            snapshot.classes,
            range(len(snapshot.classes)) if groups is None else groups,
            strict=True,
        )
    )
    group_labels: dict[int, str] = {}
    for record, group in pairs:
        group_labels[group] = min(record.label, group_labels.get(group, record.label))
    labels = {record.id: record.label for record in snapshot.catalog}
    return labels | {record.id: group_labels[group] for record, group in pairs}


def select_samples(
    snapshot: Snapshot, select_rows: Callable[[ClassSamples], BoolArray | None]
) -> Snapshot:
    """Return `snapshot`, which has no models, with the selected rows of each class.

    A class is dropped if `select_rows` returns None, or if it has neither a row nor a name left.
    """
    pairs = [
        (record, samples.drop_rows(np.flatnonzero(~mask)))
        for record, samples in zip(snapshot.classes, snapshot.gallery, strict=True)
        if (mask := select_rows(samples)) is not None
        and (mask.any() or samples.name_embedding is not None)
    ]
    pairs.sort(key=lambda pair: (not len(pair[1]), pair[1].digest))  # The classifier's order.
    classes, gallery = tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
    return replace(snapshot, classes=classes, gallery=gallery)


class StagedModel:
    """A staged release's extractor, with models that follow the active release's. Thread-safe."""

    def __init__(self, database: Database, extractor: Extractor) -> None:
        self.extractor, self._database = extractor, database
        self._head_fitter, self._lock = HeadFitter(database), threading.Lock()
        self._snapshot: Snapshot | None = None
        self._head_source: Snapshot | None = None
        """The snapshot of the latest detection head that was fitted here."""

    def get_snapshot(self, active: Snapshot, needs_head: bool) -> Snapshot:
        """Return the staged release's counterpart of `active`. This may extract and fit.

        It has no sample that is newer than `active`, so it has not learnt the correction of an
        image that `active` classified.
        """
        with self._lock:
            if not self._snapshot or self._snapshot.revision != active.revision:
                self._snapshot = self._build_snapshot(active)
            return self._attach_head(self._snapshot, active) if needs_head else self._snapshot

    def _build_snapshot(self, active: Snapshot) -> Snapshot:
        loader = SnapshotLoader(self._database, self.extractor)
        deque(loader.extract_missing_embeddings(thread_count=1), maxlen=0)
        with self._database.read_transaction() as db:
            snapshot = loader.load_snapshot(db)
            snapshot = select_samples(snapshot, lambda c: c.change_ids <= active.revision)
            snapshot = select_trusted_samples(db, replace(snapshot, revision=active.revision))
        base = active.base_model
        revision = base.revision if base else active.revision
        return attach_classifiers(snapshot, revision, self._snapshot, worker_count=1)

    def _attach_head(self, snapshot: Snapshot, active: Snapshot) -> Snapshot:
        pinned = snapshot.pin_head_trays(active.head_trays)
        if not (pinned and active.head_trays):
            return snapshot.without_head()
        for source in filter(None, (active, self._head_source)):
            if source.head_cache_key == pinned.head_cache_key:
                return replace(pinned, head_weights=source.head_weights)
        self._head_source = replace(pinned, head_weights=self._head_fitter.fit_head(pinned))
        return self._head_source
