"""`PromotionGate`: the staged release's model, and the stored evidence for and against it."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from sqlite3 import Connection
from typing import TypeVar

from plateful.device.release_checks import find_defect
from plateful.domain.release_state import Releases, Slot
from plateful.inference.extractor import Extractor
from plateful.recognition.snapshot import Snapshot
from plateful.services.container import Services
from plateful.services.gate.cross_validation import CrossValidation
from plateful.services.gate.results import GateResult, get_record, put_record
from plateful.services.gate.shadow import ShadowRun
from plateful.services.gate.shadow_report import DEFAULT_SHADOW_SHARE, ShadowReport
from plateful.services.gate.snapshots import StagedModel
from plateful.services.snapshot_loader import SnapshotLoader
from plateful.storage import history
from plateful.storage.training_images import find_trained_sample_ids

T = TypeVar("T")

_RESULTS_KEY, _SHADOW_KEY, _LOAD_COUNT_KEY = "gate results", "shadow", "unfinished staged loads"


@dataclass(frozen=True)
class GateResults:
    """The stored results. The field names are JSON keys."""

    accepted: GateResult | None = None
    """That of the latest release that was staged. It remains after the activation."""
    rejected: GateResult | None = None
    """That of a later release, which was not staged because it failed."""

    def write(self, db: Connection) -> None:
        """Replace the stored results."""
        put_record(db, _RESULTS_KEY, self)


@dataclass(frozen=True)
class _ShadowRecord:
    staged_sha256: str
    active_sha256: str
    report: ShadowReport


class PromotionGate:
    """The gate of one device. The updater serialises the calls that change it."""

    def __init__(self, services: Services) -> None:
        self._services, self._database = services, services.database
        self.load_error = ""
        """Why shadow mode did not resume."""
        with self._database.read_transaction() as db:
            self.results = get_record(db, _RESULTS_KEY, GateResults) or GateResults()
            self._shadow = get_record(db, _SHADOW_KEY, _ShadowRecord)
            self.unfinished_load_count = get_record(db, _LOAD_COUNT_KEY, int) or 0
            """The consecutive loads of a staged release, after a start, that did not return."""

    @property
    def model(self) -> StagedModel | None:
        """The staged release's model, if it is loaded."""
        run = self._services.shadow.run
        return run.model if run else None

    def get_result(self, slot: Slot | None) -> GateResult | None:
        """Return the result of the release in `slot`, or with None the latest result."""
        accepted = self.results.accepted
        if not slot:
            return self.results.rejected or accepted
        return accepted if accepted and accepted.sha256 == slot.sha256 else None

    def get_shadow_report(self, result: GateResult) -> ShadowReport | None:
        """Return the counts of the release of `result`, unless it was never staged."""
        shadow = self._shadow
        is_own = shadow and shadow.staged_sha256 == result.sha256
        return shadow.report if shadow and is_own and result is not self.results.rejected else None

    def is_current(self, result: GateResult) -> bool:
        """Return whether the active release and the samples are still those of `result`."""
        return result.inputs_digest == _compute_inputs_digest(self._services.recognizer.snapshot)

    def evaluate_release(
        self, slot: Slot, extractor: Extractor, build_progress: Callable[[int, int], T]
    ) -> Generator[T, None, GateResult]:
        """Yield `build_progress(done, total)` after each step, and return the unstored result."""
        database, served = self._database, self._services.recognizer.snapshot
        defect = find_defect(served, extractor)
        staged_digests = extractor.bundle.read_training_image_digests()
        digests = staged_digests | served.extractor.bundle.read_training_image_digests()
        with database.read_transaction() as db:
            is_current = served.revision == history.get_revision(db)
            active = SnapshotLoader(database, served.extractor).load_snapshot(
                db, served if is_current else None
            )
            staged = SnapshotLoader(database, extractor).load_snapshot(db)
            trained_ids = find_trained_sample_ids(db, digests)
        validation = CrossValidation(database, active, staged, trained_ids)
        manifest = extractor.bundle.manifest
        is_finetuned = manifest.learner.sharpness is not None or "fine-tuned" in manifest.model
        if not defect:
            yield from starmap(build_progress, validation.run_folds())
        return GateResult(
            sha256=slot.sha256,
            release=slot.release,
            baseline_release=served.extractor.bundle.manifest.release,
            time=int(time.time()),
            inputs_digest=_compute_inputs_digest(active),
            items=validation.items,
            bills=validation.bills,
            trained_count=validation.trained_count,
            lists_training_images=bool(staged_digests) or not is_finetuned,
            defect=defect,
        )

    def start_shadow(
        self, releases: Releases, model: StagedModel | None, share: float | None = None
    ) -> None:
        """Run `model` in shadow mode. The counts continue while both releases stay the same.

        With no `model`, only store `share`, for when the release is loaded.
        """
        assert releases.staged
        self.load_error = ""
        digests = releases.staged.sha256, releases.active.sha256
        report, old = ShadowReport(DEFAULT_SHADOW_SHARE), self._shadow
        if old and old.staged_sha256 == releases.staged.sha256:
            is_same_pair = old.active_sha256 == releases.active.sha256
            report = old.report if is_same_pair else ShadowReport(old.report.share)
        report = report if share is None else replace(report, share=share)
        self._store_shadow_report(*digests, report)
        if model:
            store_report = partial(self._store_shadow_report, *digests)
            self._services.shadow.run = ShadowRun(model, report, store_report, report.offered_count)

    def _store_shadow_report(self, staged: str, active: str, report: ShadowReport) -> None:
        self._shadow = _ShadowRecord(staged, active, report)
        self._store_record(_SHADOW_KEY, self._shadow)

    def clear_shadow_report(self) -> None:
        """Forget the counts, so that a bundle that is staged again starts with none."""
        self._shadow = None
        self.set_unfinished_load_count(0)

    def set_unfinished_load_count(self, count: int) -> None:
        """Store `count`, if it differs."""
        if count != self.unfinished_load_count:
            self.unfinished_load_count = count
            self._store_record(_LOAD_COUNT_KEY, count)

    def _store_record(self, key: str, record: object) -> None:
        with self._database.suppress_write_errors(), self._database.write_transaction() as db:
            put_record(db, key, record)

    def take_extractor(self) -> Extractor | None:
        """End shadow mode, and return the staged extractor, which the caller must close."""
        model, self._services.shadow.run = self.model, None
        return model.extractor if model else None

    def close(self) -> None:
        """End shadow mode, and close the staged engine."""
        if extractor := self.take_extractor():
            extractor.engine.close()


def _compute_inputs_digest(active: Snapshot) -> str:
    release = active.extractor.bundle.manifest.release
    return f"{release} {len(active.classes)} {active.classifier_cache_key} {active.head_cache_key}"
