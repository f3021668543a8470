"""What unreviewed samples can and cannot change, whichever of them are stored."""

from dataclasses import replace

import numpy as np
import pytest

from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.learning.gallery import quantize_embeddings
from plateful.recognition import trust
from plateful.recognition.classification import ClassifyOptions, RequestClassifier
from plateful.services import snapshot_builder
from plateful.services.changes.classes import MergeClass
from plateful.services.changes.learn import CorrectSamples, LearnSamples
from plateful.services.changes.samples import DeleteSamples
from plateful.storage.samples import NewSample
from support.synthetic_embeddings import generate_clusters

CLASS_SIZE, TAUGHT_COUNT = 100, 8


class Device:
    """An in-process device with three classes of synthetic samples, and no background tasks."""

    def __init__(self, services):
        self.services, extractor = services, services.recognizer.snapshot.extractor
        self.embeddings, _ = generate_clusters(
            [CLASS_SIZE] * 3, separation=0.1, embedding_size=extractor.embedding_size
        )
        self.samples = [
            NewSample("abc"[i // CLASS_SIZE], "", b"%d" % i, row.tobytes(), extractor.cache_key)
            for i, row in enumerate(quantize_embeddings(self.embeddings))
        ]
        self.apply_change = services.change_runner.apply_change
        taught = [s for i, s in enumerate(self.samples) if i % CLASS_SIZE < TAUGHT_COUNT]
        self.apply_change(LearnSamples(taught))

    def store_unreviewed(self, indices, label):
        """Store samples as customers' corrections, without the check that Correct makes."""
        samples = [replace(self.samples[i], label=label, is_unreviewed=True) for i in indices]
        self.apply_change(CorrectSamples(samples))

    def classify_all(self, snapshot=None, caution=0):
        """Return the label, or None, and the confidence for every embedding."""
        snapshot = snapshot or self.services.recognizer.snapshot
        results = map(
            RequestClassifier(snapshot, ClassifyOptions(caution=caution)).classify_embedding,
            self.embeddings[::2],
        )
        return [
            (None if r.unknown_reason else r.candidates[0][0].label, r.candidates[0][1])
            for r in results
        ]

    def assert_restart_changes_nothing(self):
        snapshot = self.services.recognizer.snapshot
        restarted = type(self.services)(self.services.database, snapshot.extractor)
        assert self.classify_all(restarted.recognizer.snapshot) == self.classify_all()


@pytest.fixture
def device(tmp_path, bundle):
    with open_device(DeviceOptions(tmp_path, bundle.path)) as updater:
        yield Device(updater.services)


def test_majority_of_false_samples_changes_no_trusted_label(device):
    before, certain = device.classify_all(), device.classify_all(caution=trust.CERTAIN_CAUTION)
    assert sum(label == "a" for label, _ in before) > CLASS_SIZE / 4
    for indices in np.array_split(np.arange(TAUGHT_COUNT, CLASS_SIZE), 3):
        device.store_unreviewed(indices, "b")
        device.store_unreviewed(indices + CLASS_SIZE, "a")
        for _ in range(2):
            for (expected, _), (is_certain, _), (actual, _) in zip(
                before, certain, device.classify_all(), strict=True
            ):
                if expected:
                    assert actual in ([expected] if is_certain else [expected, None])
            device.services.refitter.refit_models()
    unguarded = replace(device.services.recognizer.snapshot, trusted=None)
    assert "b" in {label for label, _ in device.classify_all(unguarded)[: CLASS_SIZE // 2]}


def test_restart_reproduces_both_classifiers_after_each_kind_of_change(device):
    device.store_unreviewed(range(TAUGHT_COUNT, CLASS_SIZE), "a")
    device.store_unreviewed(range(120, 150), "b")
    device.assert_restart_changes_nothing()
    device.store_unreviewed([150], "b")
    device.apply_change(LearnSamples([device.samples[250]]))
    assert device.services.recognizer.snapshot.trusted.is_classifier_pending
    device.assert_restart_changes_nothing()
    device.services.refitter.refit_models()
    assert not device.services.recognizer.snapshot.trusted.is_classifier_pending
    device.assert_restart_changes_nothing()
    for request in DeleteSamples([*range(1, TAUGHT_COUNT + 1)]), MergeClass("b", "c"):
        device.apply_change(request)
        device.assert_restart_changes_nothing()
    assert [record.label for record in device.services.recognizer.snapshot.trusted.classes] == ["c"]


def test_restart_fits_no_classifier_that_was_stored(device, monkeypatch):
    device.store_unreviewed([50], "a")
    device.apply_change(LearnSamples(device.samples[150:152]))
    monkeypatch.delattr(snapshot_builder, "fit_model")
    device.assert_restart_changes_nothing()


def test_teaching_a_corrected_image_makes_it_trusted(device):
    device.store_unreviewed([50], "a")
    device.apply_change(LearnSamples([device.samples[50]], only_new=True))
    assert device.services.recognizer.snapshot.trusted is None
