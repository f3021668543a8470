"""Builds a `Snapshot`: loads the samples, and reuses, updates or fits each model.

Every snapshot is a function of the samples and of the stored `PendingRefit`, so a restart changes
no prediction. No served model depends on a sample that is not in use.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from sqlite3 import Connection
from typing import Literal

from plateful.errors import DetectorUnavailable
from plateful.inference.extractor import Extractor
from plateful.learning import online
from plateful.learning.fitting import FitResult, fit_model
from plateful.learning.online import BaseModel
from plateful.recognition.snapshot import Snapshot
from plateful.services.head_fitting import HeadFitter
from plateful.services.model_cache import ModelCache
from plateful.services.snapshot_loader import SnapshotLoader
from plateful.services.trusted_model import select_trusted_revision, select_trusted_samples
from plateful.storage import caches, models, trays
from plateful.storage.database import Database
from plateful.system import scheduling

log = logging.getLogger(__name__)

MAX_IMMEDIATE_FIT_SAMPLES = 128
"""Up to this gallery size a fit is quick and one sample matters most, so every change fits."""
MAX_PENDING_SAMPLES = 2048
"""Bounds the cost of online updates if refits cannot keep up: a change then fits. A heuristic."""

UpdateMode = Literal["online", "edit", "batch", "purge"]
"""How a change updates the models. In every mode, a model that lost a sample is fitted at once.

| Mode   | Change                      | Classifier    | Detection head          | Cache     |
| ------ | --------------------------- | ------------- | ----------------------- | --------- |
| online | a correction, or one sample | online update | refitted later          | unchanged |
| batch  | several samples, a release  | fitted        | fitted                  | replaced  |
| purge  | a purge                     | online update | fitted                  | replaced  |
| edit   | any other                   | online update | fitted, unless pending  | unchanged |
"""


class SnapshotBuilder:
    """Builds snapshots from `database`, and caches their models within `storage_budget` bytes."""

    def __init__(self, database: Database, storage_budget: int) -> None:
        self.database, self.storage_budget = database, storage_budget
        self._head_fitter = HeadFitter(database)
        self.model_cache = ModelCache(self._head_fitter, storage_budget)

    def build_initial_snapshot(self, extractor: Extractor) -> tuple[Snapshot, int]:
        """Return the stored state, and how many embeddings were missing from the cache.

        This succeeds on a full or read-only disk too, without caching.
        """
        database, loader = self.database, SnapshotLoader(self.database, extractor)
        with database.suppress_write_errors():
            for done, total in loader.extract_missing_embeddings(extractor.engine.concurrency):
                log.info("extracting the embeddings of stored images: %d of %d", done, total)
        with database.read_transaction() as db:
            snapshot, fit_result = self._restore_models(db, loader.load_snapshot(db))
            is_stored = not self.model_cache.count_unstored_bytes(db, snapshot)
        if fit_result or not is_stored or database.used_bytes > self.storage_budget:
            with database.suppress_write_errors(), database.write_transaction() as db:
                if fit_result:  # A corrupt entry can have the right key.
                    models.put_classifiers(db, {})
                self.model_cache.store_models(db, snapshot)
        return snapshot, loader.extracted_count

    def rebuild_snapshot(self, db: Connection, extractor: Extractor) -> Snapshot:
        """Return the state that `db` sees, without reusing an earlier snapshot."""
        snapshot = SnapshotLoader(self.database, extractor).load_snapshot(db)
        return self._restore_models(db, snapshot)[0]

    def build_next_snapshot(
        self,
        db: Connection,
        previous: Snapshot,
        extractor: Extractor,
        changed_class_ids: Iterable[int],
        mode: UpdateMode,
    ) -> tuple[Snapshot, FitResult | None]:
        """Return the state that the write transaction `db` sees, and the fit, if it needed one."""
        loader = SnapshotLoader(self.database, extractor)
        snapshot, fit_result = loader.load_snapshot(db, previous, changed_class_ids), None
        if mode != "batch" and (updated := _reuse_classifier(snapshot, previous)):
            snapshot = updated
        else:
            # A fit also gives the report on a Learn call its cross-validation.
            cache = db if mode in ("edit", "purge") else None
            snapshot, fit_result = _attach_classifier(snapshot, snapshot.revision, cache)
        snapshot, _ = _attach_trusted(
            select_trusted_samples(db, snapshot, previous), [previous], db
        )
        may_defer = mode == "online" or (mode == "edit" and previous.is_head_pending)
        snapshot = _reuse_head(snapshot, previous, may_defer) or self._attach_head(db, snapshot)
        models.put_pending_refit(db, _describe_pending_refit(snapshot))
        if mode in ("batch", "purge"):
            self.model_cache.store_models(db, snapshot)
        caches.evict_caches(db, self.storage_budget)
        return snapshot, fit_result

    def fit_pending_models(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with each model fitted to all of its samples. It takes no lock."""
        if snapshot.is_classifier_pending:
            refitted, _ = _attach_classifier(snapshot, snapshot.revision, worker_count=1)
            snapshot, _ = _attach_trusted(refitted, [snapshot], worker_count=1)
        if snapshot.is_head_pending:
            with suppress(DetectorUnavailable):
                unpinned = snapshot.unpin_head_trays()
                snapshot = replace(unpinned, head_weights=self._head_fitter.fit_head(unpinned))
        return snapshot

    def adopt_models(
        self, db: Connection, current: Snapshot, source: Snapshot, refitted: Snapshot
    ) -> Snapshot:
        """Return `current` with the models of `refitted`, the result of fitting `source`.

        A model is dropped if a change has since fitted another, or removed one of its samples.
        """
        if current.is_classifier_pending and current.base_model is source.base_model:
            adopted = _reuse_classifier(current, refitted) or current
            current, _ = _attach_trusted(adopted, [current, refitted])
        if current.is_head_pending and current.head_weights is source.head_weights:
            current = _reuse_head(current.unpin_head_trays(), refitted, may_defer=True) or current
        models.put_pending_refit(db, _describe_pending_refit(current))
        return current

    def _restore_models(
        self, db: Connection, snapshot: Snapshot
    ) -> tuple[Snapshot, FitResult | None]:
        """Return `snapshot` with the models that the stored `PendingRefit` describes."""
        record = models.get_pending_refit(db)
        revision = min(record.classifier_revision or snapshot.revision, snapshot.revision)
        if not len(online.find_base_classes(snapshot.gallery, revision)):
            revision = snapshot.revision
        snapshot, fit_result = _attach_classifier(snapshot, revision, db)
        snapshot, trusted_fit_result = _attach_trusted(select_trusted_samples(db, snapshot), [], db)
        if record.head_trays is not None:
            snapshot = snapshot.pin_head_trays(record.head_trays) or snapshot
        return self._attach_head(db, snapshot, may_load=False), fit_result or trusted_fit_result

    def _attach_head(self, db: Connection, snapshot: Snapshot, may_load: bool = True) -> Snapshot:
        """Return `snapshot` with the head for its background, from the cache if it is there.

        The head is left to the refitter if it needs the detector network, and that is unavailable
        or, without `may_load`, not loaded yet.
        """
        if not (snapshot.background and snapshot.background.training_trays):
            return replace(snapshot, head_weights=None)
        if (weights := trays.get_head_weights(db, snapshot.head_cache_key)) is None:
            try:
                weights = self._head_fitter.fit_head(snapshot, db, may_load)
            except DetectorUnavailable:
                return snapshot.without_head()
        return replace(snapshot, head_weights=weights)


def attach_classifiers(
    snapshot: Snapshot, revision: int, previous: Snapshot | None = None, worker_count: int = 0
) -> Snapshot:
    """Return `snapshot` with its classifiers at `revision`, reused from `previous` or fitted."""
    if not len(online.find_base_classes(snapshot.gallery, revision)):
        revision = snapshot.revision
    key = online.compute_cache_key(snapshot.gallery, revision, snapshot.settings)
    if previous and previous.base_model and previous.base_model.cache_key == key:
        snapshot = snapshot.with_base_model(replace(previous.base_model, revision=revision))
    else:
        snapshot, _ = _attach_classifier(snapshot, revision, worker_count=worker_count)
    return _attach_trusted(snapshot, [previous] if previous else [], worker_count=worker_count)[0]


def _attach_classifier(
    snapshot: Snapshot, revision: int, cache: Connection | None = None, worker_count: int = 0
) -> tuple[Snapshot, FitResult | None]:
    """Return `snapshot` on the base model at `revision`, and its fit unless it is in `cache`."""
    gallery, settings, fit_result = snapshot.gallery, snapshot.settings, None
    if not any(map(len, gallery)):
        return snapshot.with_base_model(None), None
    key = online.compute_cache_key(gallery, revision, settings)
    if not (classifier := cache and models.get_classifier(cache, key)):
        with scheduling.cpu_contention.track_task():
            fit_result = fit_model(
                online.select_base_gallery(gallery, revision),
                settings,
                worker_count or scheduling.get_background_worker_count(),
            )
        classifier = fit_result.model
    return snapshot.with_base_model(BaseModel(classifier, revision, key)), fit_result


def _attach_trusted(
    snapshot: Snapshot,
    sources: list[Snapshot],
    cache: Connection | None = None,
    worker_count: int = 0,
) -> tuple[Snapshot, FitResult | None]:
    """Return `snapshot` with its trusted classifier, and its fit unless a model can be reused."""
    if not (trusted := snapshot.trusted):
        return snapshot, None
    revision = select_trusted_revision(snapshot, trusted)
    key = online.compute_cache_key(trusted.gallery, revision, trusted.settings)
    for source in (snapshot, *sources, *(source.trusted for source in sources)):
        if source and source.base_model and source.base_model.cache_key == key:
            base = replace(source.base_model, revision=revision)
            return replace(snapshot, trusted=trusted.with_base_model(base)), None
    trusted, fit_result = _attach_classifier(trusted, revision, cache, worker_count)
    return replace(snapshot, trusted=trusted), fit_result


def _reuse_classifier(snapshot: Snapshot, source: Snapshot) -> Snapshot | None:
    """Return `snapshot` on the base model of `source`, or None if it needs a fit instead."""
    base, gallery = source.base_model, snapshot.gallery
    if not base or base.cache_key != online.compute_cache_key(
        gallery, base.revision, snapshot.settings
    ):
        return None
    is_small = sum(map(len, gallery)) <= MAX_IMMEDIATE_FIT_SAMPLES
    max_pending_count = 0 if is_small else MAX_PENDING_SAMPLES
    if online.count_pending_samples(gallery, base.revision) > max_pending_count:
        return None
    return snapshot.with_base_model(base)


def _reuse_head(snapshot: Snapshot, source: Snapshot, may_defer: bool) -> Snapshot | None:
    """Return `snapshot` with the head of `source`, or None if it needs a fit instead."""
    if source.is_head_missing:
        return snapshot.without_head() if may_defer else None
    if snapshot.head_cache_key == source.head_cache_key:
        return replace(snapshot, head_weights=source.head_weights)
    if may_defer and snapshot.extractor.detector.cache_key == source.extractor.detector.cache_key:
        pinned = snapshot.pin_head_trays(source.head_trays)
        return pinned and replace(pinned, head_weights=source.head_weights)
    return None


def _describe_pending_refit(snapshot: Snapshot) -> models.PendingRefit:
    base = snapshot.base_model
    return models.PendingRefit(
        base.revision if base and snapshot.is_classifier_pending else None,
        snapshot.head_trays if snapshot.is_head_pending and not snapshot.is_head_missing else None,
    )
