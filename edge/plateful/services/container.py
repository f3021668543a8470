"""`Services`: the read path and the write path of one device, wired together."""

from functools import partial

from plateful import limits
from plateful.domain.review import ReviewScope
from plateful.inference.extractor import Extractor
from plateful.recognition.recognizer import Recognizer
from plateful.services.change_runner import ChangeRunner
from plateful.services.gate.shadow import ShadowRunner
from plateful.services.refitter import Refitter
from plateful.services.review.collector import ReviewCollector
from plateful.services.review.queue import ReviewQueue
from plateful.services.sample_preparer import SamplePreparer
from plateful.services.snapshot_builder import SnapshotBuilder
from plateful.storage import history, maintenance, purge
from plateful.storage.database import Database
from plateful.system import memory


class Services:
    """The components that serve requests. The constructor builds the first snapshot."""

    def __init__(
        self,
        database: Database,
        extractor: Extractor,
        storage_budget: int = limits.DEFAULT_STORAGE_BUDGET_BYTES,
        review_scope: ReviewScope = "corrections",
        review_days: int = limits.DEFAULT_REVIEW_DAYS,
    ) -> None:
        self.database, self.storage_budget = database, storage_budget
        builder = SnapshotBuilder(database, storage_budget)
        snapshot, self.extracted_at_start = builder.build_initial_snapshot(extractor)
        self.recognizer = Recognizer(snapshot)
        self.preparer = SamplePreparer(database, storage_budget, self.recognizer)
        self.review_queue = ReviewQueue(self.preparer, review_days)
        self.review_collector = ReviewCollector(self.preparer, self.review_queue, review_scope)
        self.change_runner = ChangeRunner(builder, self.recognizer)
        self.refitter = Refitter(builder, self.recognizer)
        self.shadow = ShadowRunner(database.closed_event)
        memory.trim_heap()

    def warm_up(self) -> None:
        """Start the background tasks, and precompute what the first change and bill would."""
        database, snapshot = self.database, self.recognizer.snapshot
        with database.read_transaction() as db:
            was_purging = history.has_purge_after(db, snapshot.revision - 1)
        if database.get_wal_bytes():  # A crash can have interrupted a purge's cleanup.
            if was_purging:
                purge.erase_stale_copies(database)
            database.truncate_wal()
        database.start_background_task(
            partial(maintenance.run_maintenance, database, self.storage_budget)
        )
        database.start_background_task(self.refitter.run_until_closed)
        database.start_background_task(self.review_collector.run_until_closed)
        database.start_background_task(self.shadow.run_until_closed)
        for samples in filter(len, snapshot.gallery):
            _ = samples.fold_sums  # A cached property.
