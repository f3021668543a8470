"""The background task that replaces online updates by a fit, and stores the fitted models."""

import logging
import math
import time

from plateful.errors import PlatefulError
from plateful.recognition.recognizer import Recognizer
from plateful.recognition.snapshot import Snapshot
from plateful.services.snapshot_builder import SnapshotBuilder
from plateful.storage import history
from plateful.system import memory

log = logging.getLogger(__name__)

# These are heuristics.
_POLL_INTERVAL_SECONDS = 0.25
_DEBOUNCE_SECONDS = 0.5
"""A refit starts once there has been no change for this long, so that a burst needs only one."""
_MAX_DEBOUNCE_SECONDS = 10
"""A continuous stream of changes delays a refit by at most this."""
_RETRY_SECONDS = 2
"""The delay after a failure. It doubles with each further one, and a change ends it."""
_MAX_RETRY_SECONDS = 300


def _is_detector_loaded(snapshot: Snapshot) -> bool:
    """Return whether the detector network is loaded, and otherwise start to load it."""
    snapshot.extractor.detector.start()
    return snapshot.extractor.detector.network is not None


class Refitter:
    """Refits the served models without the write lock, which it takes only to publish or store."""

    def __init__(self, builder: SnapshotBuilder, recognizer: Recognizer) -> None:
        self._builder, self._recognizer, self._database = builder, recognizer, builder.database
        self._revision = recognizer.snapshot.revision
        self._change_time = self._clean_time = time.monotonic()
        """When a change was last seen, and when the served models last had every sample."""
        self._earliest_start_time = -math.inf
        self._retry_seconds = 0.0
        self._unstored_byte_count: int | None = None
        """None if the models have changed since it was counted."""

    def run_until_closed(self) -> None:
        """Call `run_due_tasks` until the database closes, and then store the models."""
        while not self._database.closed_event.wait(_POLL_INTERVAL_SECONDS):
            self.run_due_tasks()
        with self._database.suppress_write_errors():
            if self._count_unstored_bytes():
                self._store_models()

    def run_due_tasks(self) -> None:
        """Refit, or store the models, if that is due. A failure is logged and retried later."""
        now, snapshot = time.monotonic(), self._recognizer.snapshot
        if snapshot.revision != self._revision:
            self._revision, self._change_time = snapshot.revision, now
            self._unstored_byte_count, self._earliest_start_time = None, now
        if not snapshot.is_refit_pending:
            self._clean_time = now
        start_time = min(
            self._change_time + _DEBOUNCE_SECONDS, self._clean_time + _MAX_DEBOUNCE_SECONDS
        )
        if now < max(start_time, self._earliest_start_time):
            return
        try:
            if snapshot.is_classifier_pending or (
                snapshot.is_head_pending and _is_detector_loaded(snapshot)
            ):
                self.refit_models()
                self._clean_time = time.monotonic()
            else:
                self._store_models_if_due()
            self._retry_seconds = 0
        except Exception as error:
            if self._database.closed_event.is_set():
                return
            if self._recognizer.snapshot.revision == snapshot.revision:
                log.error(
                    "the background refit failed, and will be retried: %s",
                    error,
                    exc_info=not isinstance(error, PlatefulError),
                )
                self._retry_seconds = min(
                    2 * self._retry_seconds or _RETRY_SECONDS, _MAX_RETRY_SECONDS
                )
                self._earliest_start_time = time.monotonic() + self._retry_seconds
            # Otherwise a change may have removed a tray, or closed the engine, during the fit.

    def refit_models(self) -> None:
        """Fit the pending models, and serve them with the changes that arrived meanwhile."""
        source = self._recognizer.snapshot
        refitted = self._builder.fit_pending_models(source)
        with self._database.write_lock:
            with self._database.write_transaction() as db:
                current = self._recognizer.snapshot
                if history.get_revision(db) != current.revision:  # A failed commit was durable.
                    current = self._builder.rebuild_snapshot(db, current.extractor)
                current = self._builder.adopt_models(db, current, source, refitted)
            self._recognizer.snapshot = current
        self._unstored_byte_count = None
        del source, refitted
        memory.trim_heap()

    def _store_models_if_due(self) -> None:
        if self._unstored_byte_count is None:
            self._unstored_byte_count = self._count_unstored_bytes()
        byte_count, cache = self._unstored_byte_count, self._builder.model_cache
        if byte_count and time.monotonic() >= cache.compute_store_time(byte_count):
            self._store_models()

    def _count_unstored_bytes(self) -> int:
        with self._database.read_transaction() as db:
            return self._builder.model_cache.count_unstored_bytes(db, self._recognizer.snapshot)

    def _store_models(self) -> None:
        with self._database.write_transaction() as db:
            # The snapshot is read under the write lock, so that it is not older than a purge.
            if history.get_revision(db) == (snapshot := self._recognizer.snapshot).revision:
                self._builder.model_cache.store_models(db, snapshot)
        self._unstored_byte_count = 0
        memory.trim_heap()
