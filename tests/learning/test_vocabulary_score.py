"""The accurate model's classifier, with classes that have samples, a name or both."""

from dataclasses import replace

import numpy as np
import pytest

from plateful.domain.arrays import l2_normalize
from plateful.learning import online
from plateful.learning.classifier import UnknownReason
from plateful.learning.diagnostics import diagnose_class, diagnose_online_update
from plateful.learning.fitting import fit_model
from plateful.learning.gallery import ClassSamples, build_gallery
from plateful.learning.vocabulary import find_embedding
from plateful.learning.zero_shot import NameStatus, add_names, assess_names
from support.synthetic_embeddings import ACCURATE_SETTINGS, generate_dishes, predict_classes

DISHES = ["apple pie", "baklava", "bibimbap", "falafel"]
UNTAUGHT = ["ramen", "a napkin"]


def create_samples(entries, count=5, name=None, seed=0):
    """Return one class with `count` samples of each of `entries`."""
    embeddings, labels = generate_dishes(entries, count, seed)
    (samples,) = build_gallery(embeddings, np.zeros_like(labels))
    return replace(samples, name_embedding=name and find_embedding(name))


def create_named_class(name):
    return ClassSamples.from_name(find_embedding(name), 1168)


def fit_base(gallery):
    """Return the model of the samples of change 1, or None if there are none."""
    fitted = online.select_base_gallery(gallery, 1)
    return online.BaseModel(fit_model(fitted, ACCURATE_SETTINGS).model, 1, "") if fitted else None


def predict_labels(gallery, entries, **options):
    """Return the label of a new image of each entry, or -1. `gallery` may be in any order."""
    order = sorted(range(len(gallery)), key=lambda index: gallery[index].digest)
    gallery = [gallery[index] for index in order]
    options = {k: v[order] if isinstance(v, np.ndarray) else v for k, v in options.items()}
    classifier = online.apply_online_updates(fit_base(gallery), gallery, ACCURATE_SETTINGS)
    queries, _ = generate_dishes(entries, 1, seed=9)
    predicted, _, is_accepted = predict_classes(classifier, queries, **options)
    return np.where(is_accepted, np.array(order)[predicted], -1).tolist()


@pytest.mark.parametrize("class_count", [1, 4])
@pytest.mark.parametrize("sample_count", [0, 1, 5])
def test_classifier_labels_taught_dishes_and_rejects_others(class_count, sample_count):
    gallery = [
        create_samples([dish], sample_count, seed=seed)
        if sample_count
        else create_named_class(dish)
        for seed, dish in enumerate(DISHES[:class_count])
    ]
    actual = predict_labels(gallery, DISHES[:class_count] + UNTAUGHT)
    assert actual == [*range(class_count), -1, -1]


def test_classifier_labels_every_look_of_broad_class():
    gallery = [create_samples(DISHES[:3]), create_samples(DISHES[3:], seed=1)]
    assert predict_labels(gallery, DISHES + UNTAUGHT) == [0, 0, 0, 1, -1, -1]


def test_online_update_adds_class():
    gallery = [create_samples([dish], seed=seed) for seed, dish in enumerate(DISHES[:2])]
    new_class = create_samples(DISHES[2:3], 1, seed=2)
    gallery.append(replace(new_class, change_ids=np.array([2])))
    assert predict_labels(gallery, DISHES) == [0, 1, 2, -1]


def test_named_and_sampled_classes_compete_under_menu():
    gallery = [create_samples(DISHES[:1]), *map(create_named_class, DISHES[1:])]
    assert predict_labels(gallery, DISHES + UNTAUGHT) == [0, 1, 2, 3, -1, -1]
    menu_mask = np.array([False, False, True, True])
    assert predict_labels(gallery, DISHES, menu_mask=menu_mask) == [-1, -1, 2, 3]


def test_samples_take_over_from_name_that_contradicts_them():
    def predict_with_samples(count):
        gallery = [create_samples(["baklava"], count, name="ramen"), create_named_class("falafel")]
        return predict_labels(gallery, ["baklava", "ramen"])

    assert predict_with_samples(1) == [0, 0]
    assert predict_with_samples(12) == [0, -1]


@pytest.mark.parametrize(
    ("confidence", "expected"),
    [(0.93, [True, False, False]), (0.95, [True, True, False]), (0.96, [True, True, True])],
)
def test_decision_rule_raises_threshold_with_name_weight(confidence, expected):
    gallery = [
        create_samples(["baklava"]),
        create_samples(["ramen"], 1, name="ramen"),
        create_named_class("falafel"),
    ]
    classifier = add_names(
        fit_model(gallery[:2], ACCURATE_SETTINGS).model, gallery, ACCURATE_SETTINGS
    )
    predictions = map(classifier.apply_decision_rule, confidence * np.eye(3))
    assert [prediction.unknown_reason is None for prediction in predictions] == expected


def test_insufficient_name_is_never_charged():
    names = ["a napkin", "ramen", "ramen", "falafel"]
    gallery = [*map(create_named_class, names), create_samples(["baklava"])]
    assert assess_names(gallery, ACCURATE_SETTINGS) == [
        NameStatus.UNRECOGNIZED,
        NameStatus.AMBIGUOUS,
        NameStatus.AMBIGUOUS,
        NameStatus.SUFFICIENT,
        None,
    ]
    options = {"caution": -5.0, "likelihood_ratios": np.array([1e3, 1e3, 1, 1, 1])}
    assert predict_labels(gallery, names[:2] + names[3:], **options) == [-1, -1, 3]


def test_two_labels_of_one_dish_are_too_close_unless_grouped():
    gallery = [create_samples([DISHES[index]], seed=seed) for seed, index in enumerate([0, 0, 1])]
    fit, groups = fit_model(gallery, ACCURATE_SETTINGS), np.array([0, 0, 2])
    midpoint = l2_normalize(generate_dishes(DISHES[:1], 20, seed=9)[0].mean(axis=0))
    assert fit.model.predict_class(midpoint).unknown_reason is UnknownReason.TOO_CLOSE
    assert predict_labels(gallery, DISHES[:1], groups=groups)[0] in (0, 1)

    separate = diagnose_class(fit, 0, gallery[0], np.arange(5))
    grouped = diagnose_class(fit, 0, gallery[0], np.arange(5), groups)
    assert (separate.validated_count, separate.charged_count) == (5, 0)
    assert (grouped.charged_count, grouped.confusion_counts) == (5, {})


def test_diagnose_online_update_counts_charges_of_fitted_and_pending_samples():
    gallery = [create_samples([dish], 6, seed=seed) for seed, dish in enumerate(DISHES)]
    gallery[0] = replace(gallery[0], change_ids=np.array([2, 1, 1, 1, 1, 1]))
    diagnostics = diagnose_online_update(fit_base(gallery), gallery, 0, np.array([0]))
    assert (diagnostics.validated_count, diagnostics.charged_count) == (6, 6)
