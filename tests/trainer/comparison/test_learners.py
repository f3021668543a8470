"""Properties of every learner, and the additional guarantees of the default one."""

from functools import partial

import numpy as np
import pytest

from plateful.domain.arrays import l2_normalize
from plateful.learning.gallery import build_gallery
from plateful.learning.settings import FusionMember, LearnerSettings
from plateful_trainer.comparison.learners import (
    ABACOC_VARIANTS,
    BASELINES,
    DeviceLearner,
    select_exemplars,
)
from support.synthetic_embeddings import fit_classifier, generate_clusters, predict_classes

MEMBERS = (FusionMember(60, 0.037),) * 2
DEVICE_SETTINGS = {
    "average": LearnerSettings(members=MEMBERS, fusion="average"),
    "n": LearnerSettings(members=MEMBERS, fusion="n"),
    "fused AUTO": LearnerSettings("auto", members=MEMBERS, fusion="s1"),
    "default": LearnerSettings(),
    **ABACOC_VARIANTS,
}
LEARNER_FACTORIES = {
    name: partial(DeviceLearner, settings) for name, settings in DEVICE_SETTINGS.items()
} | BASELINES
parametrize_learners = pytest.mark.parametrize(
    "create_learner", LEARNER_FACTORIES.values(), ids=list(LEARNER_FACTORIES)
)


@parametrize_learners
def test_learner_classifies_well_separated_classes(create_learner):
    learner = create_learner().learn(*generate_clusters([20] * 3, separation=8))
    embeddings, labels = generate_clusters([20] * 3, seed=1, separation=8)
    assert np.mean(learner(embeddings).argmax(axis=1) == labels) > 0.95


@parametrize_learners
@pytest.mark.parametrize("class_sizes", [[1], [3], [1, 1], [2, 1], [1, 30, 2]], ids=str)
def test_learner_scores_every_class_with_few_samples(create_learner, class_sizes):
    embeddings, labels = generate_clusters(class_sizes)
    scores = create_learner().learn(embeddings, labels)(embeddings)
    assert scores.shape == (len(embeddings), len(class_sizes))
    assert np.isfinite(scores).all()


@parametrize_learners
def test_learner_returns_finite_scores_for_identical_samples_in_every_class(create_learner):
    embeddings = np.repeat(generate_clusters([1])[0], 6, axis=0)
    assert np.isfinite(create_learner().learn(embeddings, np.arange(6) % 3)(embeddings)).all()


@parametrize_learners
def test_learner_is_deterministic_and_does_not_mutate_inputs(create_learner):
    embeddings, labels = generate_clusters([9, 5, 12])
    embeddings.flags.writeable = labels.flags.writeable = False
    learner = create_learner().learn(embeddings, labels)
    expected = learner(embeddings)
    assert np.array_equal(learner(embeddings), expected)
    assert np.array_equal(create_learner().learn(embeddings, labels)(embeddings), expected)
    assert np.allclose(learner(embeddings[3:4]), expected[3:4], rtol=1e-3, atol=1e-3)


@parametrize_learners
def test_learner_adds_class_without_forgetting_earlier_classes(create_learner):
    (embeddings, labels), learner = generate_clusters([20] * 4, separation=8), create_learner()
    learner.learn(embeddings[:60], labels[:60]).learn(embeddings[60:], labels[60:])
    embeddings, labels = generate_clusters([20] * 4, seed=1, separation=8)
    assert np.mean(learner(embeddings).argmax(axis=1) == labels) > 0.95
    assert learner.size > 0


def test_select_exemplars_approximates_mean_better_than_random_subsets():
    embeddings, rng = generate_clusters([200], embedding_size=8)[0], np.random.default_rng(0)

    def compute_mean_error(rows):
        return np.linalg.norm(embeddings[rows].mean(axis=0) - embeddings.mean(axis=0))

    exemplar_rows = select_exemplars(embeddings, 20)
    assert len(set(exemplar_rows)) == 20
    assert compute_mean_error(exemplar_rows) < min(
        compute_mean_error(rng.choice(200, 20, False)) for _ in range(100)
    )


def test_fit_model_is_invariant_to_sample_order():
    embeddings, labels = generate_clusters([15, 8, 11])
    order = np.random.default_rng(0).permutation(len(labels))
    expected = fit_classifier(embeddings, labels).to_bytes()
    assert fit_classifier(embeddings[order], labels[order]).to_bytes() == expected


def test_metric_suppresses_directions_of_within_class_variance():
    def generate_with_nuisance(seed):
        embeddings, labels = generate_clusters([60] * 6, seed, separation=0.03, noise=0.05)
        directions = np.random.default_rng(3).standard_normal((4, 120))
        nuisance = np.random.default_rng(seed + 9).standard_normal((360, 4)) @ directions
        return l2_normalize(embeddings + 0.012 * nuisance).astype(np.float32), labels

    training_set, (embeddings, labels) = generate_with_nuisance(0), generate_with_nuisance(1)
    baseline = BASELINES["Nearest neighbour"]().learn(*training_set)
    assert np.mean(baseline(embeddings).argmax(axis=1) == labels) < 0.9
    assert np.mean(predict_classes(fit_classifier(*training_set), embeddings)[0] == labels) > 0.97


def test_metric_learner_recalls_five_sample_class_among_large_classes():
    training_set = generate_clusters([80] * 7 + [5], separation=0.05, embedding_size=400)
    embeddings, labels = generate_clusters([100] * 8, seed=1, separation=0.05, embedding_size=400)
    is_correct = predict_classes(fit_classifier(*training_set), embeddings)[0] == labels
    baseline = BASELINES["Streaming LDA"]().learn(*training_set)
    is_baseline_correct = baseline(embeddings).argmax(axis=1) == labels
    assert is_baseline_correct[labels == 7].mean() < 0.3
    assert is_correct[labels == 7].mean() > 0.6
    assert is_correct[labels < 7].mean() > 0.95


def test_metric_learner_adds_ball_for_bimodal_class():
    # Class 1 has a mode on each side of class 0, so its mean is far from all of its samples.
    modes = {
        0: [(0, 0)],
        1: [(1, 0), (-1, 0)],
        2: [(0, 1)],
        3: [(0, -1)],
        4: [(2, 2)],
        5: [(-2, 2)],
    }
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(6), 80)
    points = np.array([(*rng.choice(modes[label]), 6) for label in labels])
    embeddings = l2_normalize(points + rng.normal(0, 0.04, points.shape)).astype(np.float32)
    classifier = fit_classifier(embeddings[::2], labels[::2])
    assert np.sum(classifier.cover.labels == 1) > 1
    assert np.mean(predict_classes(classifier, embeddings[1::2])[0] == labels[1::2]) > 0.95


def test_fit_model_filters_label_noise():
    embeddings, labels = generate_clusters([40] * 8, separation=0.12)
    noisy_labels = labels.copy()
    noisy_labels[::10] = (labels[::10] + np.arange(32) % 7 + 1) % 8
    assert 25 <= len(labels) - fit_classifier(embeddings, noisy_labels).class_counts.sum() <= 33
    assert fit_classifier(embeddings, labels).class_counts.sum() == len(labels)


def test_folds_group_samples_of_one_scene():
    scenes, _ = generate_clusters([6])
    noise = np.random.default_rng(0).normal(0, 0.002, (24, 120))
    (samples,) = build_gallery(
        l2_normalize(np.repeat(scenes, 4, axis=0) + noise), np.zeros(24, int)
    )
    assert all(len(set(samples.folds[samples.sample_ids // 4 == scene])) == 1 for scene in range(6))
    assert np.bincount(samples.folds).tolist() == [8, 8, 8]
