"""Online updates of a fitted classifier, for every learner variant and for fusions."""

from dataclasses import replace

import numpy as np
import pytest

from plateful.learning import online
from plateful.learning.classifier import Classifier
from plateful.learning.diagnostics import diagnose_online_update
from plateful.learning.fitting import fit_model
from plateful.learning.gallery import build_gallery
from plateful.learning.settings import VARIANTS, FusionMember, LearnerSettings
from support.synthetic_embeddings import generate_clusters, predict_classes

ALL_SETTINGS = {variant: LearnerSettings(variant) for variant in VARIANTS} | {
    rule: LearnerSettings(members=(FusionMember(60, 0.037),) * 2, fusion=rule)
    for rule in ("concatenate", "average", "s1")
}
DEFAULT_SETTINGS = LearnerSettings()


def fit_base(embeddings, labels, is_pending, settings=DEFAULT_SETTINGS):
    """Return the model at revision 1, and the gallery in which change 2 added `is_pending`."""
    gallery = [
        replace(samples, change_ids=1 + is_pending[samples.sample_ids])
        for samples in build_gallery(embeddings, labels)
    ]
    classifier = fit_model(online.select_base_gallery(gallery, 1), settings).model
    return online.BaseModel(classifier, 1, online.compute_cache_key(gallery, 1, settings)), gallery


@pytest.mark.parametrize("settings", ALL_SETTINGS.values(), ids=ALL_SETTINGS)
def test_online_update_learns_new_class_and_keeps_others(settings):
    embeddings, labels = generate_clusters([20, 1, 20, 20], noise=0.12)
    is_pending = (labels == 1) | (np.arange(len(labels)) % 20 == 5)
    base, gallery = fit_base(embeddings, labels, is_pending, settings)
    classifier = online.apply_online_updates(base, gallery, settings)
    queries, expected = generate_clusters([20] * 4, seed=1, noise=0.12)
    assert np.mean(predict_classes(classifier, queries)[0] == expected) > 0.95
    assert classifier.ball_count == base.classifier.ball_count + is_pending.sum()

    restored = replace(base, classifier=Classifier.from_bytes(base.classifier.to_bytes()))
    assert np.array_equal(
        online.apply_online_updates(restored, gallery, settings).predict_probabilities(queries),
        classifier.predict_probabilities(queries),
    )
    assert diagnose_online_update(base, gallery, 1, np.array([0])).validated_count == 0


def test_online_update_learns_corrections_and_keeps_accuracy_on_overlapping_classes():
    embeddings, labels = generate_clusters([30] * 10, separation=0.07)
    is_pending = np.arange(300) % 30 >= 20
    base, gallery = fit_base(embeddings, labels, is_pending)
    classifier = online.apply_online_updates(base, gallery, DEFAULT_SETTINGS)

    def measure_accuracies(queries, expected):
        """Return the top-1 accuracy before and after the online updates."""
        base_labels = online.find_base_classes(gallery, 1)
        before = base_labels[predict_classes(base.classifier, queries)[0]]
        after = predict_classes(classifier, queries)[0]
        return np.mean(before == expected), np.mean(after == expected)

    before, after = measure_accuracies(embeddings[is_pending], labels[is_pending])
    assert before < 0.97 < after
    before, after = measure_accuracies(*generate_clusters([100] * 10, seed=1, separation=0.07))
    assert after > before - 0.01


def test_mislabelled_sample_is_flagged_and_does_not_capture_its_true_class():
    embeddings, labels = generate_clusters([30] * 3)
    labels[0] = 2
    base, gallery = fit_base(embeddings, labels, np.arange(90) == 0)
    classifier = online.apply_online_updates(base, gallery, DEFAULT_SETTINGS)
    queries, expected = generate_clusters([50] * 3, seed=1)
    assert np.array_equal(predict_classes(classifier, queries)[0], expected)
    (row,) = rows = gallery[2].find_rows_after(1)
    diagnostics = diagnose_online_update(base, gallery, 2, rows)
    assert diagnostics.suspected_labels == {row: 0}
    assert (diagnostics.validated_count, diagnostics.confusion_counts) == (31, {0: 1})


@pytest.mark.parametrize("settings", ALL_SETTINGS.values(), ids=ALL_SETTINGS)
def test_cache_key_depends_only_on_base_samples(settings):
    embeddings, labels = generate_clusters([6, 6, 1])
    is_pending = np.isin(np.arange(13), [0, 12])
    base, gallery = fit_base(embeddings, labels, is_pending, settings)
    base_gallery = build_gallery(embeddings[~is_pending], labels[~is_pending])
    assert online.compute_cache_key(base_gallery, 1, settings) == base.cache_key
    assert online.compute_cache_key(gallery, 2, settings) != base.cache_key
    assert diagnose_online_update(base, gallery, 1, np.zeros(0, int)).validated_count == 6
