"""The decision log: a bounded buffer that a background thread writes in batches."""

import io
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from sqlite3 import Connection
from typing import TypeVar

from plateful import limits
from plateful.domain import names
from plateful.domain.decisions import CountKey, DecisionLogOptions
from plateful.errors import BadInput, DamagedData, PlatefulError
from plateful.imaging.decode import RawFrame, decode_image
from plateful.services import decision_counts
from plateful.storage import decision_file, decisions, price_history
from plateful.storage.database import Database
from plateful.storage.purge import Residual
from plateful.system import metrics
from plateful.v1.decisions_pb2 import Decision, DecisionGap, PriceChange

log = logging.getLogger(__name__)

T = TypeVar("T")
Image = bytes | RawFrame

_BATCH_SECONDS = 1
"""How long a decision waits for others before it is written, which bounds what a crash loses."""
_MAX_UNBUILT_ENTRIES = 256
"""An unbuilt entry holds its whole response, so a longer backlog is built on the request path."""
_EXPIRY_INTERVAL_SECONDS = 600
_LOSS_WARNING_SECONDS = decision_file.SECONDS_PER_DAY
"""How long the status reports dropped or evicted entries. A heuristic."""
_RECENT_DAYS, _BASELINE_DAYS = 2, 8
"""The days, today included, of the status's shares and of the usual share of unknown items."""
_IMAGE_SIDE_PIXELS, _JPEG_QUALITY = 1024, 85


@dataclass
class _Entry:
    """A buffered decision. `sources` are its images until the writer has encoded `jpegs`."""

    content: Decision | Callable[[], Decision]
    time: int
    is_counted: bool
    sources: Sequence[Image]
    jpegs: list[bytes] = field(default_factory=list)

    @property
    def decision(self) -> Decision:
        if callable(self.content):
            self.content = self.content()
        return self.content

    @property
    def item_count(self) -> int:
        return 1 if callable(self.content) else len(self.content.items) or 1

    @property
    def image_bytes(self) -> int:
        return sum(
            len(s.data if isinstance(s, RawFrame) else s) for s in self.sources or self.jpegs
        )


class DecisionLog:
    """Thread-safe. `append` and `extend_run` do no I/O, and never wait for any.

    A batch that cannot be written stays buffered and is retried. What exceeds the buffer is lost,
    and reported in the daemon's log, the status, a metric and a gap in the log itself.
    """

    def __init__(self, database: Database, options: DecisionLogOptions) -> None:
        self.options, self._database = options, database
        self.recent_counts = Counter[str]()
        """The device's counts by kind, for today and yesterday."""
        self._file = decision_file.DecisionFile(database.path.parent)
        self._file_lock = threading.RLock()
        self._buffer_lock = threading.Lock()
        """Guards the following fields. It is never held during I/O."""
        self._entries: list[_Entry] = []
        self._runs: dict[str, tuple[int, int]] = {}
        self._item_count = self._image_bytes = 0
        self._gap = DecisionGap()
        self._loss_times: dict[str, float] = {}
        """By warning, the monotonic time of its latest cause."""
        self._write_error = self._jump_warning = ""
        self._unknown_rate = decision_counts.UnknownRateMonitor()
        self._price_changes: dict[tuple[str, int], PriceChange | None] = {}
        self._expiry_time = 0.0
        self._closed = threading.Event()
        self._writer = threading.Thread(target=self._run_writer, name="decision log", daemon=True)
        self._writer.start()

    @property
    def has_buffered_entries(self) -> bool:
        """Whether `flush` has a decision to write."""
        return bool(self._entries)

    def append(
        self,
        build_decision: Callable[[], Decision],
        time: int,
        images: Sequence[Image] = (),
        is_counted: bool = True,
    ) -> None:
        """Buffer a decision of `time`, in Unix microseconds. The writer calls `build_decision`."""
        is_backlogged = len(self._entries) >= _MAX_UNBUILT_ENTRIES
        entry = _Entry(
            build_decision() if is_backlogged else build_decision, time, is_counted, images
        )
        with self._buffer_lock:
            if self._item_count >= limits.MAX_BUFFERED_DECISION_ITEMS:
                self._drop_decision(time)
                return
            if images and self._image_bytes >= limits.MAX_BUFFERED_DECISION_IMAGE_BYTES:
                entry.sources = ()
                self._report_loss("images arrived faster than the decision log could retain them")
            self._entries.append(entry)
            self._item_count += entry.item_count
            self._image_bytes += entry.image_bytes if images else 0

    def extend_run(self, decision_id: str, frame_count: int, time: int) -> None:
        """Update a stream's decision with the next batch. An idle camera thus causes few writes."""
        with self._buffer_lock:
            if len(self._runs) < limits.MAX_BUFFERED_DECISION_ITEMS:
                self._runs[decision_id] = frame_count, time

    def flush(self) -> None:
        """Write the buffer. A failure is logged and becomes a warning; it is not raised."""
        with self._file_lock:
            try:
                try:
                    self._write_batch()
                except DamagedData:  # The file was renamed, so the retry creates a new one.
                    self._write_batch()
                self._write_error = ""
            except Exception as error:
                if not self._write_error:
                    is_unexpected = not isinstance(error, PlatefulError)
                    log.warning("cannot write the decision log: %s", error, exc_info=is_unexpected)
                self._write_error = str(error) or repr(error)

    def run_query(self, query: Callable[[Connection], T]) -> T:
        """Return the result of `query`, after writing the buffer."""
        with self._file_lock:
            self.flush()
            with self._file.read_transaction() as db:
                return query(db)

    def get_unwritten_gaps(self) -> list[DecisionGap]:
        """Return a gap for the decisions that a failing write keeps out of queries, if any."""
        with self._buffer_lock:
            if not (self._write_error and self._entries):
                return []
            is_full = self._gap.dropped_count > 0
            gap = DecisionGap(
                start_time=decisions.build_timestamp(self._entries[0].time),
                end_time=self._gap.end_time
                if is_full
                else decisions.build_timestamp(self._entries[-1].time),
                dropped_count=len(self._entries) + self._gap.dropped_count,
            )
        return [gap]

    def erase_images(self, before_revision: int | None = None) -> list[Residual]:
        """Erase the retained images, or those before a revision; return where any may remain."""
        causes = {}
        with self._file_lock:
            with self._buffer_lock:
                for entry in self._entries:
                    entry.sources, entry.jpegs, self._image_bytes = (), [], 0
            try:
                if self._file.path.exists():
                    with self._file.read_transaction() as db:
                        decisions.delete_images(db, before_revision)
            except PlatefulError as error:
                causes[self._file.path] = f"{error}; purge again"
        if self._file.corrupt_path.exists():
            causes[self._file.corrupt_path] = "it is corrupt; delete it"
        return [
            Residual("decision_log", f"any retained images in {name}: {cause}", path=name)
            for name, cause in zip(map(names.format_path, causes), causes.values(), strict=True)
        ]

    def get_warnings(self) -> list[str]:
        """Return the warnings about lost entries, the file and a jump in unknown items."""
        cutoff = time.monotonic() - _LOSS_WARNING_SECONDS
        warnings = [text for text, at in self._loss_times.copy().items() if at > cutoff]
        if self._write_error:
            warnings.append(
                f"the decision log is not being written, and {len(self._entries)} decisions are "
                f"buffered in memory: {self._write_error}"
            )
        if self._file.corrupt_path.exists():
            warnings.append(
                f"the decision log was corrupt, and a new one was started; recover or delete "
                f"{self._file.corrupt_path}"
            )
        return list(filter(None, (*warnings, self._jump_warning)))

    def close(self) -> None:
        """Write the buffer, and close the file."""
        self._closed.set()
        self._writer.join()
        self.flush()
        if lost_count := len(self._entries) + self._gap.dropped_count:
            log.error("%d decisions were not logged: %s", lost_count, self._write_error)
        with self._file_lock:
            self._file.close()

    def _report_loss(self, warning: str) -> None:
        self._loss_times[warning] = time.monotonic()

    def _drop_decision(self, time: int) -> None:
        if not self._gap.dropped_count:
            self._gap.start_time.FromMicroseconds(time)
        self._gap.end_time.FromMicroseconds(time)
        self._gap.dropped_count += 1
        metrics.DROPPED_DECISION_COUNT.inc()
        self._report_loss(
            "decisions were dropped from the log's full buffer; `plateful decisions` shows when"
        )

    def _run_writer(self) -> None:
        """Poll the buffer: waking this thread would cost a call more than all of `append`."""
        self.flush()
        while not self._closed.wait(_BATCH_SECONDS):
            is_expiry_due = time.monotonic() >= self._expiry_time
            if self._entries or self._write_error or is_expiry_due:
                self.flush()

    def _write_batch(self) -> None:
        """Write the buffer in one transaction. It leaves the buffer only after the commit."""
        with self._buffer_lock:
            entries, runs, gap = self._entries.copy(), self._runs.copy(), DecisionGap()
            gap.CopyFrom(self._gap)
        is_expiry_due = time.monotonic() >= self._expiry_time and self._file.path.exists()
        if not (entries or runs or gap.dropped_count or is_expiry_due):
            return
        self._encode_images(entries)
        self._add_price_changes(entries)
        with self._file.write_transaction() as db:
            now = self._file.read_age_clock()
            counted_decisions = _insert_entries(db, entries, now)
            decisions.update_runs(db, runs)
            if gap.dropped_count:
                decisions.insert_gap(db, gap, now)
            if is_expiry_due:
                decision_file.delete_expired_rows(db, self.options, now)
            evicted_kinds = decision_file.evict_rows(db, self.options.max_bytes)
            dates = decision_counts.list_recent_dates(_BASELINE_DAYS)
            self.recent_counts = decisions.read_device_counts(db, dates[:_RECENT_DAYS])
            baseline_counts = decisions.read_device_counts(db, dates)
        self._remove_from_buffer(len(entries), runs, gap.dropped_count)
        if is_expiry_due:
            self._expiry_time = time.monotonic() + _EXPIRY_INTERVAL_SECONDS
        if gap.dropped_count:
            log.error("%d decisions were not logged, as the buffer was full", gap.dropped_count)
        for kind in evicted_kinds:
            self._report_loss(
                f"the decision log is at its size limit, so {kind} are deleted before their age "
                "limit; raise --decision-log-mib, or retain them for fewer days"
            )
        for decision in counted_decisions:
            self._unknown_rate.add_decision(*decision_counts.count_items(decision))
        self._jump_warning = self._unknown_rate.describe_jump(baseline_counts)

    def _remove_from_buffer(
        self, entry_count: int, runs: dict[str, tuple[int, int]], dropped_count: int
    ) -> None:
        with self._buffer_lock:
            del self._entries[:entry_count]
            self._runs = {key: run for key, run in self._runs.items() if runs.get(key) != run}
            self._item_count = sum(entry.item_count for entry in self._entries)
            self._image_bytes = sum(entry.image_bytes for entry in self._entries)
            self._gap.dropped_count -= dropped_count

    def _encode_images(self, entries: Sequence[_Entry]) -> None:
        for entry in entries:
            if entry.sources:
                previous_bytes = entry.image_bytes
                entry.jpegs, entry.sources = (
                    list(filter(None, map(_encode_jpeg, entry.sources))),
                    (),
                )
                with self._buffer_lock:
                    self._image_bytes += entry.image_bytes - previous_bytes

    def _add_price_changes(self, entries: Sequence[_Entry]) -> None:
        """Copy the changes into the items, so that they outlive a pruned or restored history."""
        items = [
            ((item.class_id, entry.decision.revision), item)
            for entry in entries
            for item in entry.decision.items
            if item.price
        ]
        cache = self._price_changes
        if len(cache) > limits.MAX_BUFFERED_DECISION_ITEMS:
            cache.clear()
        if missing_prices := {key: item.price for key, item in items if key not in cache}:
            try:
                with self._database.read_transaction() as db:
                    for key, price in missing_prices.items():
                        cache[key] = price_history.find_price_change(db, *key, price)
            except PlatefulError as error:
                log.warning("decisions are logged without their price changes: %s", error)
        for key, item in items:
            if change := cache.get(key):
                item.price_change.CopyFrom(change)


def _insert_entries(db: Connection, entries: Sequence[_Entry], now: int) -> list[Decision]:
    """Insert `entries` with their counts, and return the counted ones that are not corrections."""
    counts, labels, counted_decisions = Counter[CountKey](), {}, []
    for entry in entries:
        decision = entry.decision
        overridden_id = decision.overridden_decision_id
        overridden = decisions.find_decision(db, overridden_id) if overridden_id else None
        if (sequence := decisions.insert_decision(db, decision, entry.time, now)) is None:
            continue
        if entry.jpegs:
            decisions.insert_images(db, sequence, decision, entry.jpegs, now)
        if decision.method == "Correct":
            decision_counts.add_correction_counts(counts, decision, overridden)
        elif entry.is_counted:
            decision_counts.add_decision_counts(counts, decision)
            counted_decisions.append(decision)
        for item in decision.items:
            labels[item.class_id] = item.label
            labels.update((first.class_id, first.label) for first in item.candidates[:1])
    decisions.add_counts(db, counts, labels, now)
    return counted_decisions


def _encode_jpeg(source: Image) -> bytes:
    """Return `source` as a small JPEG with no metadata, or b"" if it cannot be decoded."""
    try:
        image = decode_image(source, _IMAGE_SIDE_PIXELS * 3 // 4)
    except BadInput as error:
        log.warning("an image of a decision is not retained: %s", error)
        return b""
    image.thumbnail((_IMAGE_SIDE_PIXELS, _IMAGE_SIDE_PIXELS))
    image.info.clear()
    image.save(buffer := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()
