"""Applies the transitions of `release_state` to a running device: files, engines and SQL.

- No part of an update is parsed before its signature is verified.
- Each transition is one transaction, committed after the files that it references are durable. A
  crash leaves the state from before the transition or from after it.
- No transition modifies a sample. The active extractor embeds every stored image.
"""

import logging
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import NoReturn

from plateful.bundles.bundle import read_bundle
from plateful.device.data_directory import DataDirectory
from plateful.device.gate import GateResults, PromotionGate
from plateful.device.options import DeviceOptions
from plateful.device.stage_jobs import StageJob, StageJobs, StageProgress
from plateful.domain.release_state import Releases, Slot
from plateful.errors import (
    BadBundle,
    EngineFailed,
    NewerFormat,
    NotNewer,
    PlatefulError,
    UntrustedKey,
    WorseRelease,
)
from plateful.inference.extractor import Extractor
from plateful.services.changes.learn import LearnSamples
from plateful.services.changes.system import UpdateRelease
from plateful.services.container import Services
from plateful.services.gate.results import GateResult
from plateful.services.gate.snapshots import StagedModel
from plateful.services.snapshot_loader import SnapshotLoader
from plateful.storage import caches, samples, state
from plateful.system import memory, scheduling
from plateful.system.files import compute_file_sha256, replace_file_durably, translate_write_errors

log = logging.getLogger(__name__)

BUNDLE_ERRORS = (BadBundle, EngineFailed, NewerFormat, MemoryError)
"""The errors that mean that a bundle cannot serve on this device."""
_MAX_UNFINISHED_STAGED_LOADS = 2
"""A heuristic: it tolerates one load that a power failure interrupts."""


class Updater:
    """The device's releases, and the operations on them. Classify and changes run concurrently.

    Only `roll_back` may overlap the call of another operation.
    """

    def __init__(self, options: DeviceOptions, services: Services, releases: Releases) -> None:
        self.options, self.data_directory = options, DataDirectory(options.data)
        self.services, self.releases = services, releases
        self._lock = threading.RLock()
        """Serialises transitions. A stage does not hold it while it builds or extracts."""
        self.stage_jobs = StageJobs()
        self.gate = PromotionGate(services)

    def load_trusted_keys(self) -> set[bytes]:
        """Return the trusted keys, read for each update so that rotation needs no restart."""
        from plateful.bundles import signing

        if not (keys := signing.load_trusted_keys(self.options.trust)):
            raise UntrustedKey("cannot verify an update: the device has no --trust key")
        return keys

    def stage(
        self, upload_path: Path, force: bool = False, job: StageJob | None = None
    ) -> Generator[StageProgress, None, None]:
        """Stage `upload_path`, a file in the bundle directory. Closing the generator cancels."""
        from plateful.bundles import signing

        job = job or StageJob()
        with self.stage_jobs.register_job(job):
            yield StageProgress("verifying")
            signing.verify_signature(upload_path, self.load_trusted_keys())
            digest = compute_file_sha256(upload_path)
            try:
                job.slot = Slot(digest, read_bundle(upload_path).manifest.release, is_verified=True)
                result = yield from self._stage_verified(upload_path, job.slot, force, job)
            except (*BUNDLE_ERRORS, NotNewer, WorseRelease):
                with self._lock, self.services.database.suppress_write_errors():
                    job.raise_if_cancelled()  # Cancellation deletes files that the job reads.
                    self.store_releases(self.releases.reject(digest))
                raise
        yield StageProgress("staged", job.slot.release, result=result)

    def _stage_verified(
        self, upload_path: Path, slot: Slot, force: bool, job: StageJob
    ) -> Generator[StageProgress, None, GateResult | None]:
        with self._lock:
            job.raise_if_cancelled()
            if self.releases.stage(slot) == self.releases:
                self.stage_jobs.discard_job(job)
                if slot.sha256 != self.releases.active.sha256:
                    self.gate.start_shadow(self.releases, self.gate.model, job.shadow_share)
                return self.gate.get_result(slot)
            self.gate.close()
        try:
            with translate_write_errors(self.data_directory.path):
                replace_file_durably(upload_path, self.data_directory.get_bundle_path(slot))
            yield StageProgress("building the engine", slot.release)
            with self._open_extractor(slot) as extractor:
                result = yield from self._evaluate_release(slot, extractor)
                result = replace(result, forced=force)
                with self._lock:
                    job.raise_if_cancelled()
                    if result.select_verdict()[0] == "worse" and not force:
                        self._reject_release(result)
                    new_releases = self.releases.stage(
                        replace(slot, extractor_key=extractor.cache_key)
                    )
                    summary = f"staged release {slot.release}; {result.describe_verdict()}"
                    self.apply_change(new_releases, summary, results=GateResults(result))
                    self.stage_jobs.discard_job(job)
                    self.gate.clear_shadow_report()
                    model = StagedModel(self.services.database, extractor)
                    self.gate.start_shadow(self.releases, model, job.shadow_share)
        finally:
            self.delete_unreferenced_data()
        return result

    def _evaluate_release(
        self, slot: Slot, extractor: Extractor
    ) -> Generator[StageProgress, None, GateResult]:
        loader = SnapshotLoader(self.services.database, extractor)
        for counts in loader.extract_missing_embeddings(extractor.engine.concurrency):
            yield StageProgress("extracting", slot.release, *counts)
        yield StageProgress("comparing", slot.release)
        return (
            yield from self.gate.evaluate_release(
                slot, extractor, partial(StageProgress, "comparing", slot.release)
            )
        )

    def _reject_release(self, result: GateResult) -> NoReturn:
        summary = f"release {result.release} {result.describe_verdict()}"
        with self.services.database.suppress_write_errors():
            self.apply_change(
                self.releases, summary, results=replace(self.gate.results, rejected=result)
            )
        # While another release is staged, that command reports on the staged one.
        hint = "Use" if self.releases.staged else "See `plateful update gate`; use"
        raise WorseRelease(f"{summary}. {hint} --force to stage it")

    def load_staged_model(self) -> StagedModel:
        """Return the staged release's model. If it is not loaded, load it and start shadow mode."""
        slot, gate = self.releases.get_staged(), self.gate
        if model := gate.model:
            return model
        gate.set_unfinished_load_count(gate.unfinished_load_count + 1)
        try:
            with self._open_extractor(slot) as extractor, self._lock:
                self.releases.get_staged(slot.release)
                gate.start_shadow(
                    self.releases, model := StagedModel(self.services.database, extractor)
                )
        finally:
            gate.set_unfinished_load_count(0)
        return model

    def resume_shadow(self) -> None:
        """Load the staged release, unless that has crashed the daemon or its share is 0."""
        result = self.releases.staged and self.gate.get_result(self.releases.staged)
        report = result and self.gate.get_shadow_report(result)
        if self.gate.unfinished_load_count >= _MAX_UNFINISHED_STAGED_LOADS:
            self.gate.load_error = "the daemon stopped twice while loading it"
        elif report and report.share:
            try:
                self.load_staged_model()
            except (PlatefulError, MemoryError) as error:
                self.gate.load_error = str(error) or "out of memory"

    def run_gate(self) -> Generator[StageProgress, None, None]:
        """Repeat the comparison of the staged release, if there is one and the samples changed."""
        if not (slot := self.releases.staged):
            return
        if (old_result := self.gate.get_result(slot)) and self.gate.is_current(old_result):
            return
        try:
            result = yield from self._evaluate_release(slot, self.load_staged_model().extractor)
        except BUNDLE_ERRORS:
            self.releases.get_staged(slot.release)  # A rollback closes the engine.
            raise
        with self._lock:
            self.releases.get_staged(slot.release)
            result = replace(result, forced=bool(old_result and old_result.forced))
            verdict = result.describe_verdict(self.gate.get_shadow_report(result))
            summary = f"compared release {slot.release} again; {verdict}"
            self.apply_change(self.releases, summary, results=GateResults(result))

    def activate(self, release: int = 0, force: bool = False) -> None:
        """Serve the staged release on trial; see `Releases.activate`.

        Raise `WorseRelease` if it fails the gate, unless this call or its staging was forced.
        """
        if self.releases.activate(release) == self.releases:
            return
        result = self.gate.get_result(self.releases.staged)
        if not (force := force or bool(result and result.forced)):
            deque(self.run_gate(), maxlen=0)
        with self._lock:
            if (new_releases := self.releases.activate(release)) == self.releases:
                return
            summary, results = f"activated release {new_releases.active.release}", None
            if result := self.gate.get_result(self.releases.staged):
                result, shadow = replace(result, forced=force), self.gate.get_shadow_report(result)
                if result.select_verdict(shadow)[0] == "worse" and not force:
                    raise WorseRelease(
                        f"release {result.release} {result.describe_verdict(shadow)}. "
                        "See `plateful update gate`; use --force to activate it"
                    )
                summary, results = (
                    f"{summary}; {result.describe_verdict(shadow)}",
                    GateResults(result),
                )
            self._switch_active(new_releases, summary, self.gate.take_extractor(), results)
            with self.services.database.suppress_write_errors():
                self.learn_bundled_samples()

    def commit(self, release: int = 0) -> None:
        """End the active release's trial; see `Releases.commit`."""
        with self._lock:
            if (new_releases := self.releases.commit(release)) != self.releases:
                self.apply_change(new_releases, f"committed release {new_releases.active.release}")

    def roll_back(self, release: int = 0) -> None:
        """Apply `Releases.roll_back`, and pre-empt the running stages without waiting for them.

        A rollback that changes no slot pre-empts only the stages of `release`.
        """
        with self._lock:
            old_releases, new_releases = self.releases, self.releases.roll_back(release)
            digests = self.stage_jobs.preempt_jobs(
                release if new_releases == old_releases else None
            )
            new_releases = new_releases.reject(*digests)
            if new_releases.active != old_releases.active:
                summary = (
                    f"rolled back from release {old_releases.active.release} "
                    f"to {new_releases.active.release}"
                )
                self._switch_active(new_releases, summary)
                if model := self.gate.model:
                    self.gate.start_shadow(self.releases, model)
            elif new_releases.staged != old_releases.staged:
                self.apply_change(new_releases, f"discarded release {release}")
                self.gate.close()
                self.delete_unreferenced_data()
            elif digests:
                self.apply_change(new_releases, f"cancelled the staging of release {release}")

    def mark_release_failed(self) -> None:
        """Record an engine failure, so that the next start rolls back a release on trial."""
        with self._lock, self.services.database.suppress_write_errors():
            if self.releases.on_trial:
                self.store_releases(self.releases.mark_active_failed())

    def store_releases(self, new_releases: Releases) -> None:
        """Store `new_releases` with no history entry; it applies in memory if the write fails."""
        self.releases = _set_extractor_key(
            new_releases, self.services.recognizer.snapshot.extractor
        )
        with self.services.database.write_transaction() as db:
            if state.get_releases(db) != self.releases:
                _write_releases(db, self.releases)

    def apply_change(
        self,
        new_releases: Releases,
        summary: str,
        extractor: Extractor | None = None,
        results: GateResults | None = None,
    ) -> None:
        """Store `new_releases` and `results` with a history entry, and serve with `extractor`."""
        new_releases = _set_extractor_key(
            new_releases, extractor or self.services.recognizer.snapshot.extractor
        )

        def write_state(db: Connection) -> None:
            _write_releases(db, new_releases)
            if results:
                results.write(db)

        self.services.change_runner.apply_change(
            UpdateRelease(summary, write_state), extractor=extractor
        )
        self.releases, self.gate.results = new_releases, results or self.gate.results

    def _switch_active(
        self,
        new_releases: Releases,
        summary: str,
        loaded_extractor: Extractor | None = None,
        results: GateResults | None = None,
    ) -> None:
        old_extractor = self.services.recognizer.snapshot.extractor
        with self._open_extractor(new_releases.active, loaded_extractor) as extractor:
            # Embeds the samples added since staging; the change itself embeds any later ones.
            loader = SnapshotLoader(self.services.database, extractor)
            for _ in loader.extract_missing_embeddings(extractor.engine.concurrency):
                pass
            self.apply_change(new_releases, summary, extractor, results)
        extractor.detector.start()
        old_extractor.engine.close()
        del old_extractor
        self.delete_unreferenced_data()

    @contextmanager
    def _open_extractor(
        self, slot: Slot, loaded_extractor: Extractor | None = None
    ) -> Iterator[Extractor]:
        """Yield `loaded_extractor`, or a new one for `slot`; close it only if the block raises."""
        detector = self.services.recognizer.snapshot.extractor.detector
        with scheduling.cpu_contention.track_task():
            extractor = loaded_extractor or self.options.open_extractor(slot, detector)
        try:
            yield extractor
        except BaseException:
            extractor.engine.close()
            raise

    def delete_unreferenced_data(self) -> None:
        """Delete the bundles and embeddings that no slot references."""
        database = self.services.database
        with self._lock:
            with database.read_transaction() as db:
                stored_releases = state.get_releases(db)
            slots = [*self.releases.slots, *(stored_releases.slots if stored_releases else ())]
            self.data_directory.delete_unreferenced_bundles(slots)
            with database.suppress_write_errors(), database.write_transaction() as db:
                caches.delete_other_embeddings(db, [slot.extractor_key for slot in slots])
        memory.trim_heap()

    def learn_bundled_samples(self) -> None:
        """Learn the active bundle's samples, if the device has never had a sample."""
        services, extractor = self.services, self.services.recognizer.snapshot.extractor
        with services.database.read_transaction() as db:
            if not extractor.bundle.manifest.lessons or samples.has_ever_had_samples(db):
                return
        log.info("the device has no samples; learning those of the bundle")
        with ThreadPoolExecutor(extractor.engine.concurrency) as pool:
            futures = [
                pool.submit(services.preparer.prepare_sample, label, "from the bundle", image)
                for label, image in extractor.bundle.read_initial_samples()
            ]
        services.change_runner.apply_change(LearnSamples([future.result() for future in futures]))

    def close(self) -> None:
        """Close the active and the staged engine."""
        self.gate.close()
        self.services.recognizer.snapshot.extractor.engine.close()


def _set_extractor_key(releases: Releases, extractor: Extractor) -> Releases:
    """Return `releases` with the key of `extractor` in the active slot."""
    return replace(releases, active=replace(releases.active, extractor_key=extractor.cache_key))


def _write_releases(db: Connection, releases: Releases) -> None:
    state.put_releases(db, releases)
    state.put_rejections(db, releases.rejected_digests, releases.rejected_numbers)
