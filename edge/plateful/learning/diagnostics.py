"""Diagnostics of one class: held-out confusions, suspected label errors and near duplicates."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from plateful.domain.arrays import BoolArray, FloatArray, IntArray
from plateful.learning.ball_cover import NO_BALL_SCORE
from plateful.learning.classifier import Classifier
from plateful.learning.fitting import FitResult
from plateful.learning.gallery import ClassSamples, Gallery, dequantize_embeddings
from plateful.learning.online import BaseModel, find_base_classes

# These three heuristic bounds limit time and memory for a large class.
_MAX_VALIDATED_SAMPLES = 200
"""The leading samples that are validated, in addition to the new ones."""
_MAX_COMPARED_SAMPLES = 2000
_COMPARISON_BATCH_SIZE = 1000
_MIN_VALIDATED_SAMPLES = 5
"""The recall of a larger class is not estimated from fewer samples. A heuristic."""
_DUPLICATE_DISTANCE_RATIO = 0.025
"""Near duplicates are closer than this fraction of `OutlierDetector.max_distance`. A heuristic."""


@dataclass(frozen=True)
class ClassDiagnostics:
    """The result of `diagnose_class`. Rows index the class's `ClassSamples`."""

    validated_count: int
    """The number of samples that were held out and classified; 0 if there are too few."""
    charged_count: int
    """The number of those samples that were labelled as the class or as one of its group."""
    confusion_counts: Counter[int]
    """For each class of another group, the number of those samples that it ranked first for."""
    suspected_labels: dict[int, int]
    """For each new row that is labelled as a class of another group, that class."""
    near_duplicates: dict[int, int]
    """For each new row that is a near duplicate of an earlier sample, that sample's row."""


def diagnose_class(
    fit: FitResult,
    label: int,
    samples: ClassSamples,
    new_rows: IntArray,
    groups: IntArray | None = None,
) -> ClassDiagnostics:
    """Return the diagnostics of class `label` after a change added `new_rows` to `samples`.

    `groups` is as in `Predictor.predict_class`. The classes of `fit` must come first in it.
    """
    model, fitted = fit.model, fit.gallery[label]
    group_ids = np.arange(len(fit.gallery)) if groups is None else groups[: len(fit.gallery)]
    rows = np.union1d(np.arange(min(len(samples), _MAX_VALIDATED_SAMPLES)), new_rows)
    embeddings = dequantize_embeddings(samples.quantized_embeddings[rows])
    results = np.zeros((len(rows), 2), int)
    if len(samples) > 1:
        # Every fold's model excludes a sample that is suspected of a wrong label.
        folds = np.full(len(samples), fitted.folds[0])
        folds[np.isin(samples.sample_ids, fitted.sample_ids)] = fitted.folds
        for fold in np.unique(folds[rows]):
            is_held_out = folds[rows] == fold
            fold_model = fit.fold_models.get(fold, model)
            results[is_held_out] = _classify(fold_model, embeddings[is_held_out], group_ids)
    else:
        scores = model.compute_scores(embeddings)
        scores[:, label] = NO_BALL_SCORE
        is_labelled = model.softmax(scores).max(axis=1) >= model.threshold
        results = np.column_stack([scores.argmax(axis=1), is_labelled])
    return _summarize_results(
        group_ids == group_ids[label],
        results[: len(rows) if len(samples) > 1 else 0],
        rows,
        results,
        new_rows,
        _find_near_duplicates(samples, new_rows, model),
    )


def diagnose_online_update(
    base: BaseModel,
    gallery: Gallery,
    label: int,
    new_rows: IntArray,
    groups: IntArray | None = None,
) -> ClassDiagnostics:
    """Return the diagnostics of class `label` after an online update added `new_rows` to it.

    They combine the cross-validation of `base` with its predictions for the pending samples, which
    it was not fitted to.
    """
    model, samples = base.classifier, gallery[label]
    class_indices = find_base_classes(gallery, base.revision)
    group_ids = np.arange(len(gallery)) if groups is None else groups
    rows = samples.find_rows_after(base.revision)
    results = np.zeros((0, 2), int)
    if len(rows):  # There is none if the new sample's image was in the class already.
        embeddings = dequantize_embeddings(samples.quantized_embeddings[rows])
        results = _classify(model, embeddings, group_ids[class_indices])
    stored = model.validation_results[class_indices[model.validation_results[:, 0]] == label, 1:]
    validated = np.concatenate([stored, results])
    validated[:, 0], results[:, 0] = class_indices[validated[:, 0]], class_indices[results[:, 0]]
    if label not in class_indices or len(validated) < min(len(samples), _MIN_VALIDATED_SAMPLES):
        validated = validated[:0]
    return _summarize_results(
        group_ids == group_ids[label],
        validated,
        rows,
        results,
        new_rows,
        _find_near_duplicates(samples, new_rows, model),
    )


def _classify(model: Classifier, embeddings: FloatArray, groups: IntArray) -> IntArray:
    """Return a row for each embedding: its top-1 class, and 1 if that is its label."""
    predictions = (
        model.apply_decision_rule(probabilities, groups=groups)
        for probabilities in model.predict_probabilities(embeddings, groups=groups)
    )
    return np.array([(p.ranking[0], p.unknown_reason is None) for p in predictions], int)


def _summarize_results(
    is_own_group: BoolArray,
    validated: IntArray,
    rows: IntArray,
    row_results: IntArray,
    new_rows: IntArray,
    near_duplicates: dict[int, int],
) -> ClassDiagnostics:
    """Return the diagnostics. `validated` and the `row_results` of `rows` are as in `_classify`."""
    is_correct = is_own_group[validated[:, 0]]
    classes, is_labelled = row_results[:, 0], row_results[:, 1] > 0
    is_suspected = ~is_own_group[classes] & is_labelled & np.isin(rows, new_rows)
    return ClassDiagnostics(
        len(validated),
        int(validated[is_correct, 1].sum()),
        Counter(validated[~is_correct, 0].tolist()),
        dict(zip(rows[is_suspected].tolist(), classes[is_suspected].tolist(), strict=True)),
        near_duplicates,
    )


def _find_near_duplicates(
    samples: ClassSamples, new_rows: IntArray, model: Classifier
) -> dict[int, int]:
    max_distance = _DUPLICATE_DISTANCE_RATIO * model.outlier_detector.max_distance
    candidates = dequantize_embeddings(samples.quantized_embeddings[:_MAX_COMPARED_SAMPLES])
    candidate_ids = samples.sample_ids[:_MAX_COMPARED_SAMPLES]
    duplicates: dict[int, int] = {}
    split_indices = range(_COMPARISON_BATCH_SIZE, len(new_rows), _COMPARISON_BATCH_SIZE)
    for rows in np.split(new_rows, split_indices):
        similarities = dequantize_embeddings(samples.quantized_embeddings[rows]) @ candidates.T
        similarities[candidate_ids >= samples.sample_ids[rows, None]] = -1
        is_duplicate = similarities.max(axis=1, initial=-1) > 1 - max_distance
        original_rows = similarities[is_duplicate].argmax(axis=1)
        duplicates |= zip(rows[is_duplicate].tolist(), original_rows.tolist(), strict=True)
    return duplicates
