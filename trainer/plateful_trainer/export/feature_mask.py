"""Feature selection by tree-ensemble importance, after Al-Ashwal (University of Malaya, 2019)."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.ensemble import ExtraTreesClassifier

from plateful.bundles.bundle import Bundle
from plateful.domain.arrays import BoolArray, FloatArray, IntArray
from plateful.learning.settings import LearnerSettings
from plateful_trainer.models.predictions import fit_classifier
from plateful_trainer.reporting.charts import PRIMARY_COLOR, REFERENCE_COLOR
from plateful_trainer.reporting.progress import log_message

_KEEP_FRACTIONS = (0.64, 0.5, 0.35)
"""The mask sizes to try, in order. The first is close to Al-Ashwal's 1,082 of 1,664 features."""
_MAX_LOSS = 0.003
"""The maximum drop in top-1 accuracy, or in the mean probability of the true class."""
_MIN_VALIDATION_IMAGES = 1000
"""Fewer images cannot resolve `_MAX_LOSS`, so only the first mask size is tried."""


def compute_importances(bundle: Bundle, features: FloatArray, labels: IntArray) -> FloatArray:
    """Return each feature's importance in extremely randomized trees (Geurts et al., 2006)."""
    forest = ExtraTreesClassifier(300, max_depth=24, min_samples_leaf=2, n_jobs=-1, random_state=0)
    importances = np.zeros(len(bundle.mask))
    importances[bundle.mask] = forest.fit(
        bundle.compute_embeddings(features), labels
    ).feature_importances_
    return importances


def select_top_features(importances: FloatArray, fraction: float = _KEEP_FRACTIONS[0]) -> BoolArray:
    """Return the mask of the most important `fraction` of the features."""
    return np.argsort(np.argsort(-importances, kind="stable")) < fraction * len(importances)


def select_mask(
    bundle: Bundle,
    train_features: FloatArray,
    train_labels: IntArray,
    validation_features: FloatArray,
    validation_labels: IntArray,
    plot_path: Path,
) -> BoolArray:
    """Return the smallest mask within `_MAX_LOSS` on the validation set, else `bundle.mask`."""
    importances = compute_importances(bundle, train_features, train_labels)

    def evaluate_mask(mask: BoolArray) -> tuple[float, float]:
        """Return top-1 and the mean true-class probability, which is smoother on few images."""
        embed = bundle.with_mask(mask).compute_embeddings
        model = fit_classifier(LearnerSettings(), embed(train_features), train_labels)
        scores = model.compute_scores(embed(validation_features))
        probabilities = model.softmax(scores)
        true_probabilities = probabilities[np.arange(len(scores)), validation_labels]
        return (
            float(np.mean(scores.argmax(axis=1) == validation_labels)),
            float(np.mean(true_probabilities / probabilities.sum(axis=1))),
        )

    mask, (baseline_top1, baseline_probability) = bundle.mask, evaluate_mask(bundle.mask)
    top1_by_size = {int(mask.sum()): baseline_top1}
    has_enough_images = len(validation_labels) >= _MIN_VALIDATION_IMAGES
    for fraction in _KEEP_FRACTIONS if has_enough_images else _KEEP_FRACTIONS[:1]:
        candidate = bundle.mask & select_top_features(importances, fraction)
        top1, probability = evaluate_mask(candidate)
        top1_by_size[int(candidate.sum())] = top1
        checks = baseline_top1 - top1 <= _MAX_LOSS, baseline_probability - probability <= _MAX_LOSS
        # The first size must pass either check. Smaller ones save little, and must pass both.
        if not (any(checks) if fraction == _KEEP_FRACTIONS[0] else all(checks)):
            break
        mask = candidate
    size = int(mask.sum())
    log_message(
        f"The mask keeps {size} of {len(mask)} features. Validation top-1 is "
        f"{top1_by_size[size]:.1%} with it and {baseline_top1:.1%} without; see {plot_path}"
    )
    _plot_mask(importances, mask, top1_by_size, plot_path)
    return mask


def _plot_mask(
    importances: FloatArray, mask: BoolArray, top1_by_size: dict[int, float], path: Path
) -> None:
    figure = Figure((11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1])
    for subset, name, color in ((mask, "kept", PRIMARY_COLOR), (~mask, "dropped", REFERENCE_COLOR)):
        left.plot(np.flatnonzero(subset), importances[subset], ".", ms=2, color=color, label=name)
    left.set(xlabel="Feature index", ylabel="Feature importance")
    left.legend(markerscale=5)
    percentages = [100 * top1 for top1 in top1_by_size.values()]
    right.plot(list(top1_by_size), percentages, "o-", color=PRIMARY_COLOR)
    right.axvline(int(mask.sum()), color=REFERENCE_COLOR)
    right.set(xlabel="Features kept", ylabel="Validation top-1, %")
    figure.savefig(path, dpi=110)
