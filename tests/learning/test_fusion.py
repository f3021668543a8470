"""The similarity measures of decision templates, and a fused classifier's predictions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plateful.domain.arrays import l2_normalize
from plateful.learning.classifier import Classifier, UnknownReason
from plateful.learning.diagnostics import diagnose_class
from plateful.learning.fitting import fit_model
from plateful.learning.fusion import SIMILARITY_MEASURES
from plateful.learning.gallery import build_gallery
from plateful.learning.settings import FUSIONS, FusionMember, LearnerSettings
from support.synthetic_embeddings import fit_classifier


def generate_embeddings(class_size, seed=0):
    """Return embeddings and labels of four classes, from two complementary networks.

    One network separates classes 0 and 1 from 2 and 3, and the other separates odd from even.
    """
    labels = np.repeat(np.arange(4), class_size)
    means = 1 + 0.2 * np.random.default_rng(7).standard_normal((2, 2, 40))
    noise = np.random.default_rng(seed).normal(0, 0.15, (2, len(labels), 40))
    member_embeddings = [
        l2_normalize(means[0, labels // 2] + noise[0]),
        l2_normalize(means[1, labels % 2] + noise[1]),
    ]
    return l2_normalize(np.hstack(member_embeddings)).astype(np.float32), labels


def create_settings(rule):
    return LearnerSettings(members=(FusionMember(40, 0.037),) * 2, fusion=rule)


def fit_fusion(rule, embeddings, labels):
    return fit_model(build_gallery(embeddings, labels), create_settings(rule)).model


def test_similarity_measures_match_worked_example():
    profile, template = np.array([0.7, 0.3, 0.2, 0.8]), np.array([0.9, 0.1, 0.6, 0.4])
    assert {
        name: measure(profile, template) for name, measure in SIMILARITY_MEASURES.items()
    } == pytest.approx(
        {
            **{"s1": 1.4 / 2.6, "s2": 0.7, "s3": 0.55, "c": 0.7, "n": 0.9},
            **{"i1": 0.7, "i2": 0.85, "i3": 0.7, "i4": 0.6, "i5": 0.4},
        }
    )
    assert set(FUSIONS) == {"concatenate", "average", *SIMILARITY_MEASURES}


@given(st.integers(0, 999), st.integers(2, 9), st.integers(2, 4))
def test_s1_s2_i1_i2_rank_identically_when_rows_sum_to_one(seed, class_count, member_count):
    profiles = np.random.default_rng(seed).dirichlet(
        np.ones(class_count), (class_count + 1, member_count)
    )
    profile, *templates = profiles.reshape(class_count + 1, -1)
    values = {
        name: measure(profile, np.array(templates)) for name, measure in SIMILARITY_MEASURES.items()
    }
    assert all(
        0 <= similarities.min() <= similarities.max() <= 1 for similarities in values.values()
    )
    order = np.argsort(values["s1"])
    assert all(np.all(np.diff(values[name][order]) > -1e-12) for name in ("s2", "i1", "i2"))


@pytest.mark.parametrize("rule", ["concatenate", "average", "s1", "s3", "i4", "n"])
def test_fusion_separates_classes_that_one_member_cannot(rule):
    (training, labels), (held_out, expected) = generate_embeddings(30), generate_embeddings(50, 1)
    single_member = fit_classifier(l2_normalize(training[:, :40]), labels)
    member_scores = single_member.compute_scores(l2_normalize(held_out[:, :40]))
    fused_scores = fit_fusion(rule, training, labels).compute_scores(held_out)
    assert np.mean(member_scores.argmax(axis=1) == expected) < 0.65
    assert np.mean(fused_scores.argmax(axis=1) == expected) > 0.9


@pytest.mark.parametrize("rule", FUSIONS)
def test_deserialized_fusion_predicts_identically_and_rejects_outlier(rule):
    classifier, held_out = fit_fusion(rule, *generate_embeddings(12)), generate_embeddings(2, 1)[0]
    restored = Classifier.from_bytes(classifier.to_bytes())
    assert np.array_equal(
        restored.predict_probabilities(held_out), classifier.predict_probabilities(held_out)
    )
    assert restored.ball_count == classifier.ball_count >= 4
    outlier = l2_normalize(1 + np.random.default_rng(1).standard_normal(80, np.float32))
    assert restored.predict_class(outlier).unknown_reason is UnknownReason.UNFAMILIAR


def test_templates_are_mean_held_out_profiles_of_current_gallery():
    embeddings, labels = generate_embeddings(30)
    templates = fit_fusion("n", embeddings, labels).cover.templates.reshape(4, 2, 4)
    assert np.allclose(templates[0], [[0.5, 0.5, 0, 0], [0.5, 0, 0.5, 0]], atol=0.12)
    two_class_templates = fit_fusion("n", embeddings[:60], labels[:60]).cover.templates
    assert np.allclose(two_class_templates[0].reshape(2, 2), [[0.5, 0.5], [1, 0]], atol=0.12)
    singleton_template = fit_fusion("n", embeddings[:61], labels[:61]).cover.templates[2]
    assert singleton_template.tolist() == [0, 0, 1] * 2


def test_template_sets_ranking_but_prediction_is_rejected_when_members_disagree():
    classifier = fit_fusion("n", *generate_embeddings(30))
    held_out = generate_embeddings(5, 1)[0][:5]
    swapped = replace(classifier.cover, templates=classifier.cover.templates[::-1])
    predictions = map(classifier.predict_class, held_out)
    assert {(p.ranking[0], p.unknown_reason) for p in predictions} == {(0, None)}
    predictions = map(replace(classifier, cover=swapped).predict_class, held_out)
    assert {(p.ranking[0], p.unknown_reason is None) for p in predictions} == {(3, False)}


def test_fusion_is_invariant_to_sample_order():
    (embeddings, labels), order = generate_embeddings(9), np.random.default_rng(0).permutation(36)
    shuffled = fit_fusion("s1", embeddings[order], labels[order])
    assert fit_fusion("s1", embeddings, labels).to_bytes() == shuffled.to_bytes()


def test_cross_validation_and_diagnostics_use_fused_prediction():
    embeddings, labels = generate_embeddings(20)
    labels[-1] = 0
    gallery = build_gallery(embeddings, labels)
    results = fit_model(gallery, create_settings("n")).model.validation_results
    assert 0.9 < np.mean(results[:, 0] == results[:, 1]) < 1
    mislabelled_rows = np.flatnonzero(gallery[0].sample_ids == 79)
    assert diagnose_class(
        fit_model(gallery, create_settings("n")), 0, gallery[0], mislabelled_rows
    ).suspected_labels == {mislabelled_rows[0]: 3}
