"""`ReviewQueue`: the queue's bounds and size, and the preparation of accepted entries."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from sqlite3 import Connection

from plateful import limits
from plateful.domain import names
from plateful.domain.catalog import BACKGROUND_LABEL
from plateful.domain.detections import Detections
from plateful.domain.review import QueueBounds, ReviewEntry, ReviewItem
from plateful.errors import BadRequest, ClassNotFound, PlatefulError
from plateful.imaging.decode import ImageRegion
from plateful.services.sample_preparer import SamplePreparer
from plateful.storage import catalog, review_queue
from plateful.storage.review_queue import QueueSize
from plateful.storage.samples import NewSample
from plateful.storage.transaction import Transaction
from plateful.system import metrics

log = logging.getLogger(__name__)

_WARNING_FRACTION = 0.9
"""The status warns once the pending entries take this much of a bound. A heuristic."""


@dataclass(frozen=True)
class Relabelling:
    """A technician's replacement for an entry's claim. At most one field is set."""

    label: str = ""
    tray: Detections | None = None


class ReviewQueue:
    """The review queue of one device. Thread-safe."""

    def __init__(self, preparer: SamplePreparer, max_age_days: int) -> None:
        self._preparer, self._database = preparer, preparer.database
        max_bytes = min(limits.MAX_REVIEW_BYTES, preparer.storage_budget // 4)
        self.bounds = QueueBounds(limits.MAX_REVIEW_ENTRIES, max_bytes, max_age_days * 86_400)
        self._size, self._measured_revision = QueueSize(), -1

    def get_size(self) -> QueueSize:
        """Return the queue's size; it is measured again only after a write."""
        if (revision := self._preparer.recognizer.snapshot.revision) != self._measured_revision:
            self._measured_revision = revision
            with suppress(PlatefulError), self._database.read_transaction() as db:
                self._size = review_queue.measure_queue(db)
        return self._size

    def invalidate_size(self) -> None:
        """Discard the cached size, after a commit that is not a change."""
        self._measured_revision = -1

    def get_warnings(self) -> list[str]:
        """Return a warning if new entries displace pending ones, or soon will."""
        size, bounds = self.get_size(), self.bounds
        fraction = max(
            size.pending_count / bounds.max_entries, size.pending_byte_count / bounds.max_bytes
        )
        if fraction < _WARNING_FRACTION:
            return []
        return [
            f"the review queue is {fraction:.0%} full, and erases its oldest entries when full; "
            "see `plateful review list`"
        ]

    def enforce_bounds(self, db: Connection) -> list[int]:
        """Erase the entries that are too old or do not fit, and return their ids."""
        excess = review_queue.find_excess_entries(db, self.bounds)
        review_queue.delete_entries(db, excess)
        metrics.REVIEW_DROP_COUNT.inc(sum(excess.values()))
        return list(excess)

    def erase_expired_entries(self) -> None:
        """Apply `enforce_bounds` in its own transaction, if there is anything to erase."""
        with self._database.read_transaction() as db:
            if not review_queue.find_excess_entries(db, self.bounds):
                return
        with self._database.write_transaction() as db:
            erased_count = len(self.enforce_bounds(db))
        self.invalidate_size()
        self._database.truncate_wal()
        log.info("erased %d expired review entries", erased_count)

    def prepare_samples(self, entry_id: int, relabelling: Relabelling) -> list[NewSample]:
        """Return the samples that accepting an entry adds; none if it is not pending."""
        with self._database.read_transaction() as db:
            if not (entry := review_queue.find_entry(db, entry_id)):
                return []
            jpeg = review_queue.read_image(db, entry)
            claim = _resolve_claim(Transaction(db), entry, relabelling)
        name = f"review entry {entry_id}"
        if isinstance(claim, str):
            samples = [self._preparer.prepare_sample(claim, name, jpeg)]
        else:
            tighten = entry.content.tighten and relabelling.tray is None
            samples = self._preparer.prepare_tray(claim, name, ImageRegion(jpeg, None, tighten))
        return [
            replace(
                sample,
                correction_key=entry.image_key,
                source="corrected" if entry.change_id else "taught",
            )
            for sample in samples
        ]


def _resolve_claim(
    transaction: Transaction, entry: ReviewEntry, relabelling: Relabelling
) -> str | Detections:
    """Return the class reference of a single item, or the labelled boxes of a tray."""
    content, label = entry.content, relabelling.label
    if relabelling.tray is not None:
        if not content.is_tray:
            raise BadRequest(f"review entry {entry.id} is one item; give a label instead of a tray")
        return relabelling.tray
    if label and not content.is_tray:
        return label
    items = (content.predicted or []) if content.claimed is None else content.claimed
    if bool(label) != any(item.is_unknown for item in items):
        raise BadRequest(
            f"review entry {entry.id} is a tray with no unknown item; give all its labelled boxes "
            "instead of a label"
            if label
            else f"review entry {entry.id} has an unknown item; give its label"
        )
    references = [
        label if item.is_unknown else _get_class_reference(transaction, entry, item)
        for item in items
    ]
    if not content.is_tray:
        return references[0]
    return Detections([item.box for item in items if item.box], references)


def _get_class_reference(transaction: Transaction, entry: ReviewEntry, item: ReviewItem) -> str:
    """Return the id of the item's class after any merges, or the background's label."""
    class_id = catalog.follow_merges(transaction.db, item.class_id or 0)
    if names.compute_name_key(label := transaction.get_label(class_id)) == BACKGROUND_LABEL:
        return label
    if not transaction.is_listed(class_id):
        raise ClassNotFound(
            f"the class {label!r} of review entry {entry.id} was removed; accept the entry with "
            "another label, or reject it"
        )
    return catalog.get_uuid(transaction.db, class_id)
