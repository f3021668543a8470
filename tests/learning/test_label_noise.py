"""The cost of wrong labels, with fewer samples than features, as on a real device."""

import numpy as np
import pytest

from plateful.domain.arrays import l2_normalize
from plateful.learning.cholesky import factorize_in_place, invert_factor_in_place
from plateful.learning.classifier import Classifier
from plateful.learning.diagnostics import diagnose_class
from plateful.learning.fitting import fit_model
from plateful.learning.gallery import build_gallery
from plateful.learning.settings import LearnerSettings
from support.synthetic_embeddings import (
    ACCURATE_SETTINGS,
    generate_clusters,
    generate_dishes,
    predict_classes,
)


def generate_fast(count, seed=0):
    return generate_clusters([count] * 3, seed, separation=0.1, embedding_size=2000)


def generate_accurate(count, seed=0):
    return generate_dishes(["apple pie", "baklava", "bibimbap"], count, seed)


parametrize_models = pytest.mark.parametrize(
    ("generate", "settings"),
    [(generate_fast, LearnerSettings()), (generate_accurate, ACCURATE_SETTINGS)],
    ids=["fast", "accurate"],
)


def fit_with_wrong_labels(generate, settings, wrong_embeddings, wrong_label=1):
    embeddings, labels = generate(6)
    labels = np.append(labels, np.full(len(wrong_embeddings), wrong_label))
    gallery = build_gallery(np.vstack([embeddings, *wrong_embeddings]), labels)
    return fit_model(gallery, settings), gallery


def count_correct_charges(generate, fit):
    """Return, for each class, how many of 20 new images get its label."""
    queries, expected = generate(20, seed=1)
    predicted, _, is_accepted = predict_classes(fit.model, queries)
    return np.bincount(expected, is_accepted & (predicted == expected))


@parametrize_models
@pytest.mark.parametrize("seed", [0, 2], ids=["stored image", "new image"])
def test_one_wrong_label_costs_at_most_two_of_sixty_charges(generate, settings, seed):
    expected = count_correct_charges(generate, fit_with_wrong_labels(generate, settings, [])[0])
    fit, gallery = fit_with_wrong_labels(generate, settings, generate(6, seed)[0][:1])
    actual = count_correct_charges(generate, fit)
    assert expected.sum() >= 55
    assert actual.sum() >= expected.sum() - 2
    assert actual[2] >= expected[2]
    assert fit.model.class_counts.tolist() == [6, 6, 6]
    (row,) = rows = np.flatnonzero(gallery[1].sample_ids == 18)
    diagnostics = diagnose_class(fit, 1, gallery[1], rows)
    assert (diagnostics.suspected_labels, diagnostics.confusion_counts) == ({row: 0}, {0: 1})


@parametrize_models
def test_five_wrong_labels_do_not_affect_unrelated_class(generate, settings):
    fit, _ = fit_with_wrong_labels(generate, settings, generate(6, seed=2)[0][:5])
    assert count_correct_charges(generate, fit)[2] == 20


@parametrize_models
def test_stored_image_as_only_sample_of_new_class_keeps_unrelated_classes(generate, settings):
    fit, _ = fit_with_wrong_labels(generate, settings, generate(6)[0][:1], wrong_label=3)
    assert count_correct_charges(generate, fit)[1:].tolist() == [20, 20]
    assert fit.model.class_counts.tolist() == [5, 6, 6, 1]


@parametrize_models
def test_suspected_sample_stays_candidate_for_its_own_image(generate, settings):
    image = generate(6, seed=2)[0][0]
    model = fit_with_wrong_labels(generate, settings, [image])[0].model
    prediction = model.predict_class(image)
    assert prediction.confidences[prediction.ranking == 1] > 0.25
    restored = Classifier.from_bytes(model.to_bytes()).predict_class(image)
    assert np.array_equal(restored.confidences, prediction.confidences)


@pytest.mark.parametrize(
    "settings", [LearnerSettings(), ACCURATE_SETTINGS], ids=["fast", "accurate"]
)
def test_one_sample_for_hundreds_of_classes_ranks_as_nearest_neighbour(settings):
    samples, labels = generate_clusters([1] * 200, separation=0.06, embedding_size=1168)
    queries, _ = generate_clusters([1] * 200, seed=1, separation=0.06, embedding_size=1168)
    gallery = build_gallery(samples, labels)
    stored = l2_normalize(np.vstack([c.quantized_embeddings for c in gallery]).astype(np.float32))
    expected = (queries @ stored.T).argmax(axis=1)
    assert 0.1 < np.mean(expected == labels) < 0.9
    actual = fit_model(gallery, settings).model.predict_probabilities(queries).argmax(axis=1)
    assert np.array_equal(actual, expected)


def test_invert_factor_in_place_inverts_matrix_of_several_blocks():
    points = np.random.default_rng(0).standard_normal((300, 400))
    matrix = points @ points.T
    inverse_factor = invert_factor_in_place(factorize_in_place(matrix.copy()))
    assert np.allclose(inverse_factor.T @ inverse_factor @ matrix, np.eye(300))
