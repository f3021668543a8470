"""The classifier's decision rule: confidence, rejection, menus and independent evidence."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plateful.domain.arrays import l2_normalize
from plateful.learning.calibration import compute_calibration_error, fit_calibrated_softmax
from plateful.learning.classifier import Classifier, UnknownReason
from support.synthetic_embeddings import fit_classifier, generate_clusters, predict_classes

MENU_WITHOUT_CLASS_0 = np.array([False, True, True, True])
OUTLIER = l2_normalize(1 + 0.6 * np.random.default_rng(1).standard_normal(120, np.float32))


@pytest.fixture(scope="module")
def classifier():
    return fit_classifier(*generate_clusters([30] * 4))


def compute_midpoint(classifier, *labels):
    """Return the unit vector midway between the means of the classes `labels`."""
    return l2_normalize(classifier.class_means[list(labels)].sum(axis=0))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=7), st.integers(0, 99), st.integers(2, 60))
def test_confidences_are_sorted_probabilities_and_survive_serialization(
    class_sizes, seed, embedding_size
):
    embeddings, labels = generate_clusters(class_sizes, seed, embedding_size=embedding_size)
    classifier = fit_classifier(embeddings, labels)
    prediction = classifier.predict_class(embeddings[-1])
    assert sorted(prediction.ranking) == list(range(len(class_sizes)))
    assert set(classifier.cover.labels) == set(labels)
    assert np.all(np.diff(prediction.confidences) <= 0)
    assert 0 <= prediction.confidences.sum() <= 1 + 1e-6
    restored = Classifier.from_bytes(classifier.to_bytes()).predict_class(embeddings[-1])
    assert np.array_equal(restored.confidences, prediction.confidences)


def test_confidence_is_calibrated_and_caution_trades_coverage_for_precision():
    classifier = fit_classifier(*generate_clusters([60] * 10, separation=0.055))
    embeddings, labels = generate_clusters([150] * 10, seed=1, separation=0.055)
    predicted, confidences, is_accepted = predict_classes(classifier, embeddings)
    is_correct = predicted == labels
    assert 0.6 < is_correct.mean() < 0.95
    assert compute_calibration_error(confidences, is_correct) < 0.05
    assert is_correct[is_accepted].mean() > 0.95
    accepted_at_low, accepted_at_high = (
        predict_classes(classifier, embeddings, caution=caution)[2] for caution in (-1.5, 1.3)
    )
    assert accepted_at_high.mean() < is_accepted.mean() < accepted_at_low.mean()
    assert is_correct[accepted_at_low].mean() < is_correct[accepted_at_high].mean()


def test_sharpness_setting_caps_confidence(classifier):
    embeddings, labels = generate_clusters([30] * 4)
    capped = fit_classifier(embeddings, labels, sharpness=2)
    assert predict_classes(classifier, embeddings)[2].mean() > 0.9
    assert not predict_classes(capped, embeddings)[2].any()


@pytest.mark.parametrize("class_sizes", [[1], [6], [6, 6], [30] * 5], ids=str)
def test_predict_class_rejects_only_out_of_distribution_embedding(class_sizes):
    classifier = fit_classifier(*generate_clusters(class_sizes))
    inlier = generate_clusters(class_sizes, seed=1)[0][0]
    assert classifier.predict_class(OUTLIER).unknown_reason is UnknownReason.UNFAMILIAR
    assert classifier.predict_class(OUTLIER).confidences[0] < 0.1
    assert classifier.predict_class(inlier).unknown_reason is None


def test_predict_class_rejects_ambiguous_embedding_unless_menu_excludes_one_class(classifier):
    midpoint = compute_midpoint(classifier, 0, 1)
    assert classifier.predict_class(midpoint).unknown_reason is UnknownReason.TOO_CLOSE
    prediction = classifier.predict_class(midpoint, MENU_WITHOUT_CLASS_0, caution=-1.5)
    assert (prediction.ranking[0], prediction.unknown_reason) == (1, None)
    off_menu = classifier.predict_class(compute_midpoint(classifier, 0), MENU_WITHOUT_CLASS_0)
    assert off_menu.unknown_reason is UnknownReason.OFF_MENU


@pytest.mark.parametrize("menu_mask", [None, MENU_WITHOUT_CLASS_0], ids=["no menu", "menu"])
def test_likelihood_ratios_of_one_change_no_prediction(classifier, menu_mask):
    inliers = generate_clusters([3] * 4, seed=1)[0]
    for embedding in (*inliers, compute_midpoint(classifier, 1, 2), OUTLIER):
        expected = classifier.predict_class(embedding, menu_mask)
        actual = classifier.predict_class(embedding, menu_mask, likelihood_ratios=np.ones(4))
        assert actual.ranking.tolist() == expected.ranking.tolist()
        assert actual.confidences == pytest.approx(expected.confidences, abs=1e-8)
        assert actual.unknown_reason is expected.unknown_reason


def test_likelihood_ratios_change_top_class_by_bayes_rule(classifier):
    midpoint = compute_midpoint(classifier, 0, 1)
    prior = classifier.predict_class(midpoint)
    second_class, second_confidence = prior.ranking[1], prior.confidences[1]
    ratios = np.where(np.arange(4) == second_class, 20.0, 1.0)
    posterior = classifier.predict_class(midpoint, likelihood_ratios=ratios)
    assert (posterior.ranking[0], posterior.unknown_reason) == (second_class, None)
    assert posterior.confidences[0] == pytest.approx(
        20 * second_confidence / (1 + 19 * second_confidence)
    )
    assert np.all(np.diff(posterior.confidences) <= 0)


def test_likelihood_ratios_cannot_select_class_off_menu(classifier):
    ratios = np.array([1e6, 1, 1, 1])
    prediction = classifier.predict_class(
        compute_midpoint(classifier, 0), MENU_WITHOUT_CLASS_0, likelihood_ratios=ratios
    )
    assert sorted(prediction.ranking) == [1, 2, 3]
    assert prediction.unknown_reason is UnknownReason.OFF_MENU


def test_unknown_reason_reflects_probabilities_after_likelihood_ratios(classifier):
    embedding = compute_midpoint(classifier, 0)
    prior = classifier.predict_class(embedding)
    assert prior.unknown_reason is None

    tying_ratios = np.ones(4)
    tying_ratios[prior.ranking[1]] = prior.confidences[0] / prior.confidences[1]
    tied = classifier.predict_class(embedding, likelihood_ratios=tying_ratios)
    assert tied.unknown_reason is UnknownReason.TOO_CLOSE

    contradicted = classifier.predict_class(embedding, likelihood_ratios=np.full(4, 1e-12))
    assert contradicted.unknown_reason is UnknownReason.UNFAMILIAR
    outlier = classifier.predict_class(OUTLIER, likelihood_ratios=np.full(4, 2.0))
    assert outlier.unknown_reason is UnknownReason.UNFAMILIAR


def test_predict_class_sums_probabilities_within_group(classifier):
    midpoint = compute_midpoint(classifier, 0, 1)
    separate = classifier.predict_class(midpoint)
    grouped = classifier.predict_class(midpoint, groups=np.array([0, 0, 2, 3]))
    assert (grouped.ranking[0], grouped.unknown_reason) == (separate.ranking[0], None)
    assert grouped.confidences[0] == pytest.approx(separate.confidences[:2].sum())
    assert grouped.confidences.sum() == pytest.approx(separate.confidences.sum())
    unrelated = classifier.predict_class(midpoint, groups=np.array([0, 1, 2, 2]))
    assert unrelated.unknown_reason is UnknownReason.TOO_CLOSE


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([0.5, 0.4, 0, 0], UnknownReason.TOO_CLOSE),
        ([0.7, 0.1, 0.1, 0.1], UnknownReason.UNFAMILIAR),
        ([0.04, 0.04, 0, 0], UnknownReason.UNFAMILIAR),
    ],
)
def test_unknown_reason_is_too_close_only_for_two_likely_candidates(
    classifier, probabilities, expected
):
    assert classifier.apply_decision_rule(np.array(probabilities)).unknown_reason is expected


def test_fit_calibrated_softmax_applies_few_shot_prior_to_at_most_100_samples():
    labels = np.arange(101) % 4
    scores = 0.5 + 0.2 * np.eye(4, dtype=np.float32)[labels]
    few_shot, default = (fit_calibrated_softmax(scores[:n], labels[:n]) for n in (100, 101))
    assert default.sharpness > 1.1 * few_shot.sharpness
