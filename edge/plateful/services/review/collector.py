"""Queues unknown items and flagged trays from a background thread, if the operator enables that.

The same thread erases expired entries, whatever the scope.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import partial

from plateful import limits
from plateful.domain.review import QueueReason, ReviewContent, ReviewScope
from plateful.errors import PlatefulError
from plateful.imaging.decode import ImageRegion, ImageSource
from plateful.recognition.bill import Bill, ReviewReason
from plateful.recognition.classification import (
    ClassificationResult,
    ClassifyOptions,
    RequestClassifier,
)
from plateful.services.review import clustering, images
from plateful.services.review.queue import ReviewQueue
from plateful.services.sample_preparer import SamplePreparer
from plateful.storage import history, review_queue, samples
from plateful.storage.database import measure_used_bytes
from plateful.storage.review_queue import NewEntry
from plateful.system import metrics, scheduling

log = logging.getLogger(__name__)

# These are heuristics.
_MAX_BUFFERED_IMAGES, _MAX_BUFFERED_BYTES = 64, 64 * limits.MIB
_POLL_INTERVAL_SECONDS = 0.25
_EXPIRY_INTERVAL_SECONDS = 60


class ReviewCollector:
    """Buffers classified images in memory, and stores them in `run_until_closed`. Thread-safe.

    The `submit_` methods never block and run no SQL. If the buffer is full, they drop the image.
    """

    def __init__(self, preparer: SamplePreparer, entries: ReviewQueue, scope: ReviewScope) -> None:
        self._database, self._recognizer = preparer.database, preparer.recognizer
        self._storage_budget, self._entries, self._scope = preparer.storage_budget, entries, scope
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], int]] = queue.SimpleQueue()
        self._lock, self._buffered_bytes = threading.Lock(), 0
        self._embedded_key = ""
        """The extractor that every pending entry has an embedding of."""

    def submit_item(self, source: ImageSource, result: ClassificationResult) -> None:
        """Queue the image of a Classify call, if `result` is unknown."""
        if self._scope != "corrections" and result.unknown_reason:
            self._submit_job(partial(self._store_item, source, result), source)

    def submit_bill(self, source: ImageSource, bill: Bill) -> None:
        """Queue the image of a ClassifyItems call, if it is flagged for more than a price."""
        if self._scope != "corrections" and (
            set(bill.totals.review_reasons) - {ReviewReason.MISSING_PRICE}
        ):
            self._submit_job(partial(self._store_bill, source, bill), source)

    def _submit_job(self, job: Callable[[], None], source: ImageSource) -> None:
        if history.is_console_call():
            return
        content = images.get_whole_image(source)
        byte_count = len(content if isinstance(content, bytes) else content.data)
        with self._lock:
            is_full = self._buffered_bytes + byte_count > _MAX_BUFFERED_BYTES
            if is_full or self._jobs.qsize() >= _MAX_BUFFERED_IMAGES:
                metrics.REVIEW_DROP_COUNT.inc()
                return
            self._buffered_bytes += byte_count
        self._jobs.put((partial(copy_context().run, job), byte_count))

    def run_until_closed(self) -> None:
        """Store the buffered images and erase expired entries, until the database closes."""
        for task in self._generate_tasks():
            try:
                task()
            except Exception as error:
                is_unexpected = not isinstance(error, PlatefulError)
                log.error("cannot update the review queue: %s", error, exc_info=is_unexpected)
            del task  # Otherwise its image lives until the next task.

    def _generate_tasks(self) -> Iterator[Callable[[], None]]:
        expiry_time = time.monotonic()
        while not self._database.closed_event.is_set():
            if time.monotonic() >= expiry_time:
                expiry_time = time.monotonic() + _EXPIRY_INTERVAL_SECONDS
                yield self._entries.erase_expired_entries
            yield self.run_next_job

    def run_next_job(self) -> None:
        """Store the oldest buffered image, if one arrives within the poll interval."""
        try:
            job, byte_count = self._jobs.get(timeout=_POLL_INTERVAL_SECONDS)
        except queue.Empty:
            return
        try:
            job()
        finally:
            with self._lock:
                self._buffered_bytes -= byte_count

    def _store_bill(self, source: ImageSource, bill: Bill) -> None:
        """Store the crops of the unknown items, or else of the least confident one."""
        content = images.get_whole_image(source)
        items = [item for item in bill.items if item.result.unknown_reason]
        if self._scope == "trays":
            image = images.encode_tray(source)
            predicted = image.build_predicted_items(bill)
            details = ReviewContent(*image.size, predicted, is_tray=True, currency=bill.currency)
            key = images.compute_image_key(content)
            entry = NewEntry(QueueReason.FLAGGED_TRAY, key, details, image.jpeg)
            self._insert_entry(entry, bill.revision)
        elif not items:
            items = sorted(bill.items, key=lambda item: item.result.candidates[0][1])[:1]
        for item in items:
            left, top, right, bottom = map(round, item.box)  # As the response has it.
            self._store_item(ImageRegion(content, (left, top, right, bottom)), item.result)

    def _store_item(self, source: ImageSource, result: ClassificationResult) -> None:
        self._update_stale_embeddings()
        snapshot, image = self._recognizer.snapshot, images.encode_crop(source)
        extractor_key = snapshot.extractor.cache_key
        stored_embedding = scheduling.run_background_task(
            snapshot.extractor.compute_quantized_embedding, image.jpeg
        )
        (embedding,) = clustering.decode_stored_embeddings(extractor_key, [stored_embedding])
        classifier = RequestClassifier(snapshot, ClassifyOptions())
        if classifier.is_background(embedding, classifier.predict_class(embedding)):
            return
        with self._database.read_transaction() as db:
            members = review_queue.list_embeddings(db, extractor_key)
        max_distance = clustering.compute_max_distance(snapshot.gallery, snapshot.settings.spread)
        cluster_id = clustering.find_cluster(embedding, extractor_key, members, max_distance)
        reason = QueueReason.UNKNOWN_ITEM if result.unknown_reason else QueueReason.FLAGGED_TRAY
        predicted = [images.build_predicted_item(result)]
        content = ReviewContent(*image.size, predicted, currency=snapshot.currency)
        entry = NewEntry(reason, images.compute_image_key(source), content, image.jpeg)
        self._insert_entry(entry, result.revision, (extractor_key, stored_embedding), cluster_id)

    def _insert_entry(
        self,
        entry: NewEntry,
        revision: int,
        embedding: tuple[str, bytes] | None = None,
        cluster_id: int | None = None,
    ) -> None:
        """Store `entry`, unless its image is known, or a purge came after `revision`."""
        self._database.check_wal_size()
        with self._database.write_transaction() as db:
            if (
                history.has_purge_after(db, revision)
                or review_queue.list_entries_of_image(db, entry.image_key)
                or samples.list_samples_of_image(db, entry.image_key, [])
            ):
                return
            entry_id = review_queue.insert_entry(db, entry)
            if embedding:
                review_queue.put_embedding(db, entry_id, *embedding)
                review_queue.set_cluster(db, entry_id, cluster_id or entry_id)
            self._entries.enforce_bounds(db)
            if measure_used_bytes(db) > self._storage_budget:
                db.rollback()
                metrics.REVIEW_DROP_COUNT.inc()
        self._entries.invalidate_size()

    def _update_stale_embeddings(self) -> None:
        """Embed the pending entries again after a model update, so that their clusters continue."""
        extractor = self._recognizer.snapshot.extractor
        if extractor.cache_key == self._embedded_key:
            return
        self._embedded_key = extractor.cache_key
        with self._database.read_transaction() as db:
            entry_ids = review_queue.list_stale_embedding_ids(db, extractor.cache_key)
        for entry_id in entry_ids:
            with self._database.read_transaction() as db:
                entry = review_queue.find_entry(db, entry_id)
                jpeg = entry and review_queue.read_image(db, entry)
            if jpeg and not self._database.closed_event.is_set():
                stored = scheduling.run_background_task(extractor.compute_quantized_embedding, jpeg)
                with self._database.write_transaction() as db:
                    review_queue.put_embedding(db, entry_id, extractor.cache_key, stored)
