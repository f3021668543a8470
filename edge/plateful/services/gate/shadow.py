"""Shadow mode: a staged release also classifies a share of the traffic, and every correction.

The work runs in one thread, which yields to the kiosk's calls. Its images stay in memory only.
"""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from plateful import limits
from plateful.errors import EngineFailed, PlatefulError
from plateful.recognition.bill import Bill
from plateful.recognition.classification import ClassificationResult
from plateful.recognition.recognizer import Recognizer
from plateful.recognition.snapshot import Snapshot
from plateful.services.gate.cross_validation import is_bill_charged
from plateful.services.gate.shadow_report import Charge, ShadowReport
from plateful.services.gate.snapshots import StagedModel, get_product_labels
from plateful.system import scheduling

log = logging.getLogger(__name__)

# These are heuristics.
_MAX_BUFFERED_JOBS, _MAX_BUFFERED_BYTES = 256, 32 * limits.MIB
_REMEMBERED_CORRECTIONS = 1024
_POLL_INTERVAL_SECONDS = 0.25

Result = ClassificationResult | Bill


@dataclass(frozen=True)
class ShadowJob:
    """One request, as the snapshot `active` received it."""

    active: Snapshot
    predict: Callable[[Recognizer], Result]
    is_bill: bool
    byte_count: int
    """The size of the request's images."""
    active_result: Result | None = None
    """None for a correction."""
    decision_id: str = ""
    claimed_class_uuids: Sequence[str] = ()


@dataclass(eq=False)
class ShadowRun:
    """Shadow mode for one staged release. Only the runner's thread assigns `report`."""

    model: StagedModel
    report: ShadowReport
    store_report: Callable[[ShadowReport], None]
    offered_count: int = 0
    corrected_images: deque[bytes] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED_CORRECTIONS)
    )


class ShadowRunner:
    """Buffers jobs for the current `run`, and runs them in `run_until_closed`.

    The `offer_` methods never block and run no SQL. If the buffer is full, they drop the job.
    """

    def __init__(self, closed_event: threading.Event) -> None:
        self.run: ShadowRun | None = None
        self._closed_event = closed_event
        self._jobs: queue.SimpleQueue[tuple[ShadowRun, ShadowJob]] = queue.SimpleQueue()
        self._lock, self._buffered_bytes = threading.Lock(), 0
        self.pending_count = 0
        """The jobs that are buffered or running."""

    def offer_request(self, create_job: Callable[[], ShadowJob]) -> None:
        """Count a request, and buffer its job if it falls in the run's share."""
        if run := self.run:
            share, index = run.report.share, run.offered_count
            run.offered_count += 1
            if index * share % 1 < share:  # Systematic sampling.
                self._buffer_job(run, create_job())

    def offer_correction(self, image_key: bytes, create_job: Callable[[], ShadowJob]) -> None:
        """Buffer the job of an image's first correction; the active release has learnt a repeat."""
        if (run := self.run) and run.report.share and image_key not in run.corrected_images:
            run.corrected_images.append(image_key)
            self._buffer_job(run, create_job())

    def _buffer_job(self, run: ShadowRun, job: ShadowJob) -> None:
        with self._lock:
            if (
                self.pending_count < _MAX_BUFFERED_JOBS
                and self._buffered_bytes < _MAX_BUFFERED_BYTES
            ):
                self.pending_count += 1
                self._buffered_bytes += job.byte_count
                self._jobs.put((run, job))

    def run_until_closed(self) -> None:
        """Run the buffered jobs at low priority, until the database closes."""
        scheduling.lower_thread_priority()
        while not self._closed_event.is_set():
            if scheduling.wait_until_idle(_POLL_INTERVAL_SECONDS):
                with suppress(queue.Empty):
                    self._run_job(*self._jobs.get(timeout=_POLL_INTERVAL_SECONDS))

    def _run_job(self, run: ShadowRun, job: ShadowJob) -> None:
        try:
            if run is self.run:
                report = _add_job(run.report, run.model, job)
                if run is self.run:  # Otherwise an engine was closed during the job.
                    run.report = replace(report, offered_count=run.offered_count)
                    run.store_report(run.report)
        except Exception as error:
            is_unexpected = not isinstance(error, PlatefulError)
            log.warning("shadow mode skipped an image: %s", error, exc_info=is_unexpected)
        finally:
            with self._lock:
                self.pending_count -= 1
                self._buffered_bytes -= job.byte_count


def _add_job(report: ShadowReport, model: StagedModel, job: ShadowJob) -> ShadowReport:
    active_result, products = (
        job.active_result or job.predict(Recognizer(job.active)),
        get_product_labels(job.active),
    )
    try:
        staged_result = job.predict(Recognizer(model.get_snapshot(job.active, job.is_bill)))
    except EngineFailed as error:
        log.warning("the staged release failed in shadow mode: %s", error)
        return replace(report, failure_count=report.failure_count + 1)
    active, staged = (
        _describe_charge(result, products) for result in (active_result, staged_result)
    )
    if job.active_result:
        return report.add_comparison(active, staged, job.decision_id)
    class_ids = {record.uuid: record.id for record in job.active.classes}
    claimed_ids = [class_ids[uuid] for uuid in job.claimed_class_uuids if uuid in class_ids]
    # A claim of the background, or of a class with no samples yet, supports no label.
    claim = _join_labels(claimed_ids, products) if claimed_ids or job.is_bill else None
    return report.add_correction(active, staged, claim)


def _describe_charge(result: Result, products: dict[int, str]) -> Charge:
    if not isinstance(result, Bill):
        return (
            None if result.unknown_reason else _join_labels([result.candidates[0][0].id], products)
        )
    if not is_bill_charged(result):
        return None
    return _join_labels((item.result.candidates[0][0].id for item in result.items), products)


def _join_labels(class_ids: Iterable[int], products: dict[int, str]) -> str:
    return " + ".join(sorted(products[class_id] for class_id in class_ids))
