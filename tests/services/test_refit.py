"""Online updates and the background refit: restarts, concurrent changes, purges and the cache."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import pytest

from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.domain.detections import Detections
from plateful.learning.gallery import quantize_embeddings
from plateful.services import snapshot_builder
from plateful.services.changes.classes import ForgetClass
from plateful.services.changes.learn import CorrectSamples, LearnSamples
from plateful.services.changes.samples import DeleteSamples, PurgeSamples
from plateful.services.changes.system import UpdateRelease
from plateful.services.changes.undo import UndoChange
from plateful.services.learn_report import LearnReport
from plateful.storage import models, trays
from plateful.storage.samples import NewSample
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    fill_disk,
    get_predictions,
    wait_until,
)
from support.synthetic_embeddings import generate_clusters
from support.trays import create_trays

CLASS_SIZE = 50


class Device:
    """An in-process device with three classes of synthetic samples, and no background tasks."""

    def __init__(self, services):
        self.services, extractor = services, services.recognizer.snapshot.extractor
        self.embeddings, _ = generate_clusters([100] * 4, embedding_size=extractor.embedding_size)
        self.samples = [
            NewSample("abcd"[index // 100], "", b"%d" % index, row.tobytes(), extractor.cache_key)
            for index, row in enumerate(quantize_embeddings(self.embeddings))
        ]
        self.initial_samples = [s for i, s in enumerate(self.samples[:300]) if i % 100 < CLASS_SIZE]

    @property
    def snapshot(self):
        return self.services.recognizer.snapshot

    def apply_change(self, request, **options):
        """Return the id of the change."""
        return self.services.change_runner.apply_change(request, **options).entry.change.id

    def correct_sample(self, index):
        return self.apply_change(CorrectSamples([self.samples[index]]))

    def correct_tray(self, index, request_type=CorrectSamples):
        items, jpeg = create_trays()[index]
        detections = Detections([box for _, box in items], labels=list("abc"))
        return self.apply_change(
            request_type(self.services.preparer.prepare_tray(detections, "", jpeg))
        )

    def get_state(self, snapshot=None):
        """Return everything that determines the predictions, exactly."""
        snapshot = snapshot or self.snapshot
        return (
            [record.label for record in snapshot.classes],
            snapshot.classifier.predict_probabilities(self.embeddings[::7]).tobytes(),
            snapshot.head_weights is not None and snapshot.head_weights.tobytes(),
            snapshot.background and snapshot.background.head_class_ids,
            snapshot.is_refit_pending,
        )

    def assert_restart_changes_nothing(self):
        database = self.services.database
        builder = snapshot_builder.SnapshotBuilder(database, self.services.storage_budget)
        with database.read_transaction() as db:
            snapshot = builder.rebuild_snapshot(db, self.snapshot.extractor)
        assert self.get_state(snapshot) == self.get_state()

    def get_stored_key(self):
        with self.services.database.read_transaction() as db:
            return "".join(models.list_classifier_keys(db))

    def refit_with_concurrent_change(self, monkeypatch, make_change):
        """Refit, with `make_change` running in another thread after the fit and before its use."""
        fit_pending_models = snapshot_builder.SnapshotBuilder.fit_pending_models

        def fit_and_change(builder, snapshot):
            refitted = fit_pending_models(builder, snapshot)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(make_change).result()
            return refitted

        with monkeypatch.context() as patch:
            patch.setattr(snapshot_builder.SnapshotBuilder, "fit_pending_models", fit_and_change)
            self.services.refitter.refit_models()


@contextmanager
def open_taught_device(path, bundle, extra_indices=(), **options):
    path.mkdir(exist_ok=True)
    with open_device(DeviceOptions(path, bundle.path, **options)) as updater:
        device = Device(updater.services)
        extra_samples = [device.samples[index] for index in extra_indices]
        device.apply_change(LearnSamples(device.initial_samples + extra_samples))
        yield device


@pytest.fixture
def device(tmp_path, bundle):
    with open_taught_device(tmp_path / "device", bundle) as device:
        yield device


@pytest.fixture
def advance_clock(monkeypatch):
    """A function that adds seconds to `time.monotonic`."""
    monotonic, offsets = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(offsets))
    return offsets.append


def test_corrections_apply_online_and_refit_equals_batch_teaching(device, tmp_path, bundle):
    stored_key, states = device.get_stored_key(), [device.get_state()]
    for request in CorrectSamples([device.samples[60]]), LearnSamples([device.samples[300]]):
        device.apply_change(request)
        assert device.snapshot.is_refit_pending
        assert device.get_state() not in states
        states.append(device.get_state())
        device.assert_restart_changes_nothing()
    device.services.refitter.refit_models()
    assert device.get_stored_key() == stored_key
    device.assert_restart_changes_nothing()
    with open_taught_device(tmp_path / "other", bundle, [60, 300]) as other:
        assert device.get_state() == other.get_state()


@pytest.mark.parametrize("learner", ["metric", "auto-adj"])
def test_restart_keeps_online_updates_with_stale_or_missing_cache(tmp_path, bundle, learner):
    with open_taught_device(tmp_path, bundle, learner=learner) as device:
        device.correct_sample(60)
        device.services.refitter.refit_models()
        device.correct_sample(160)
        expected = device.get_state()
    for _ in range(2):
        with open_device(DeviceOptions(tmp_path, bundle.path, learner=learner)) as updater:
            assert Device(updater.services).get_state() == expected
            with updater.services.database.write_transaction() as db:
                db.execute("DELETE FROM learner")


@pytest.mark.parametrize("is_refitted", [False, True])
def test_undo_of_correction_restores_predictions_with_no_fit(device, monkeypatch, is_refitted):
    expected, change_id = device.get_state(), device.correct_sample(60)
    if is_refitted:
        device.services.refitter.refit_models()
    monkeypatch.setattr(snapshot_builder, "fit_model", None)
    device.apply_change(UndoChange(change_id))
    assert device.get_state() == expected
    device.assert_restart_changes_nothing()


@pytest.mark.parametrize(
    ("create_request", "expected_indices", "is_pending"),
    [
        (lambda device: CorrectSamples([device.samples[260]]), [60, 160, 260], True),
        (lambda device: UndoChange(2), [160], True),
        (lambda device: DeleteSamples([152]), [60], True),
        (lambda device: LearnSamples(device.samples[300:302]), [60, 160, 300, 301], False),
    ],
    ids=["correction", "undo", "delete", "lesson"],
)
def test_refit_keeps_concurrent_change(
    device, tmp_path, bundle, monkeypatch, create_request, expected_indices, is_pending
):
    device.correct_sample(60)
    device.correct_sample(160)
    device.refit_with_concurrent_change(
        monkeypatch, lambda: device.apply_change(create_request(device))
    )
    assert device.snapshot.is_refit_pending == is_pending
    device.assert_restart_changes_nothing()
    device.services.refitter.refit_models()
    with open_taught_device(tmp_path / "other", bundle, expected_indices) as other:
        assert device.get_state() == other.get_state()


def test_refit_keeps_concurrent_release_switch(device, monkeypatch):
    device.correct_sample(60)
    old = device.snapshot.extractor
    manifest = replace(
        old.bundle.manifest, learner=replace(old.bundle.manifest.learner, spread=0.1)
    )
    extractor = replace(old, bundle=replace(old.bundle, manifest=manifest))
    request = UpdateRelease("activated", lambda db: None)
    device.refit_with_concurrent_change(
        monkeypatch, lambda: device.apply_change(request, extractor=extractor)
    )
    assert device.snapshot.extractor is extractor
    assert device.snapshot.base_model.cache_key == device.snapshot.classifier_cache_key
    device.assert_restart_changes_nothing()


def test_purge_removes_sample_from_stored_and_concurrently_fitted_models(
    device, monkeypatch, advance_clock
):
    expected_state, expected_key = device.get_state(), device.get_stored_key()
    first_id = device.correct_sample(60)
    device.services.refitter.refit_models()
    for _ in range(2):
        device.services.refitter.run_due_tasks()
        advance_clock(86_400)
    assert device.get_stored_key() != expected_key
    second_id = device.correct_sample(160)

    def undo_and_purge():
        for request in UndoChange(first_id), UndoChange(second_id), PurgeSamples():
            device.apply_change(request)

    device.refit_with_concurrent_change(monkeypatch, undo_and_purge)
    assert (device.get_state(), device.get_stored_key()) == (expected_state, expected_key)


def test_refit_is_debounced_and_store_waits_for_write_budget(device, advance_clock):
    refitter, old_key = device.services.refitter, device.get_stored_key()
    device.correct_sample(60)
    refitter.run_due_tasks()
    advance_clock(1)
    refitter.run_due_tasks()
    assert not device.snapshot.is_refit_pending
    assert device.get_stored_key() == old_key
    advance_clock(3600)
    refitter.run_due_tasks()
    assert device.get_stored_key() == device.snapshot.classifier_cache_key


def test_correction_fits_at_once_above_pending_limit(device, monkeypatch):
    monkeypatch.setattr(snapshot_builder, "MAX_PENDING_SAMPLES", 1)
    device.correct_sample(60)
    device.correct_sample(61)
    assert not device.snapshot.is_refit_pending
    device.assert_restart_changes_nothing()


def test_refit_on_full_disk_keeps_predictions_and_is_retried(small_tmpfs, bundle, advance_clock):
    with open_taught_device(small_tmpfs, bundle) as device:
        device.correct_sample(60)
        expected = device.get_state()
        device.services.database.truncate_wal()
        fill_disk(small_tmpfs)
        for _ in range(2):
            device.services.refitter.run_due_tasks()
            advance_clock(1)
        assert "full" in device.services.database.write_error
        assert device.get_state() == expected
        device.assert_restart_changes_nothing()
        (small_tmpfs / "filler").unlink()
        advance_clock(10)
        device.services.refitter.run_due_tasks()
        assert not device.snapshot.is_refit_pending


def test_report_on_single_sample_has_recall_and_flags(device):
    request = LearnSamples([replace(device.samples[60], label="b")])
    outcome = device.services.change_runner.apply_change(request).outcome
    report = msgspec.json.decode(outcome, type=LearnReport)
    assert device.snapshot.is_refit_pending
    (class_report,) = report.classes
    assert (class_report.label, class_report.added, class_report.samples) == ("b", 1, 51)
    assert class_report.expected_recall == pytest.approx(50 / 51)
    assert [confusion.label for confusion in class_report.confused_with] == ["a"]
    assert [(flag.kind, flag.other_label) for flag in report.flags] == [("LOOKS_LIKE", "a")]


def test_tray_correction_defers_detection_head(device, monkeypatch):
    device.correct_tray(0)
    assert device.snapshot.is_head_pending
    assert device.snapshot.head_weights is None
    device.assert_restart_changes_nothing()
    device.refit_with_concurrent_change(monkeypatch, lambda: device.correct_tray(1))
    assert device.snapshot.is_head_pending
    assert len(device.snapshot.head_trays) == 1
    device.assert_restart_changes_nothing()

    expected, change_id = device.get_state(), device.correct_tray(2)
    device.apply_change(UndoChange(change_id))
    assert device.get_state() == expected
    device.apply_change(ForgetClass("c"))
    assert not device.snapshot.is_refit_pending
    device.assert_restart_changes_nothing()


def test_purge_removes_tray_from_stored_detection_head(device):
    device.correct_tray(0, LearnSamples)
    change_id, stale_key = device.correct_tray(1, LearnSamples), device.snapshot.head_cache_key
    device.apply_change(UndoChange(change_id))
    device.apply_change(PurgeSamples())
    with device.services.database.read_transaction() as db:
        assert trays.get_head_weights(db, stale_key) is None
        assert trays.get_head_weights(db, device.snapshot.head_cache_key) is not None


def test_shutdown_stores_refitted_model(tmp_path, bundle, monkeypatch):
    with open_taught_device(tmp_path, bundle) as device:
        device.services.warm_up()
        device.correct_sample(60)
        wait_until(lambda: not device.snapshot.is_refit_pending)
    monkeypatch.setattr(snapshot_builder, "fit_model", None)
    with open_device(DeviceOptions(tmp_path, bundle.path)) as updater:
        assert Device(updater.services).get_state() == device.get_state()


def test_daemon_finishes_refit_after_kill(start_daemon, tmp_path):
    samples = create_samples(*DISH_LABELS, seeds=range(CLASS_SIZE))
    correction, daemon = ("rice", create_jpeg("rice", seed=77)), start_daemon()
    daemon.client.learn(samples)
    daemon.client.correct(correction[1], correction[0], reviewed=True)
    daemon.kill()
    client, other = start_daemon().client, start_daemon(data=tmp_path / "other").client
    other.learn([*samples, correction])
    wait_until(lambda: not client.status().refit_pending)
    assert get_predictions(client) == get_predictions(other)
