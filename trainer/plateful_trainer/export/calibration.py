"""Calibration of a bundle's learner settings."""

import numpy as np

from plateful.domain.arrays import FloatArray, IntArray
from plateful.imaging.synthetic_dishes import DISHES, draw_dish
from plateful.inference.extractor import Extractor
from plateful.learning.calibration import compute_cosine_distances, fit_calibrated_softmax
from plateful.learning.settings import LearnerSettings
from plateful_trainer.models.predictions import fit_classifier

_MIN_SPREAD = 0.002
"""A floor for validation images that nearly equal the training images; the spread must be > 0."""


def calibrate_learner(
    prior: LearnerSettings,
    train_embeddings: FloatArray,
    train_labels: IntArray,
    validation_embeddings: FloatArray,
    validation_labels: IntArray,
    is_finetuned: bool,
) -> LearnerSettings:
    """Return settings whose spread is measured on the validation embeddings.

    If the network `is_finetuned` on the training images, the softmax sharpness is also capped by
    temperature scaling (Guo et al., ICML 2017) on the validation embeddings.
    """
    model = fit_classifier(prior, train_embeddings, train_labels)
    mean_distances = compute_cosine_distances(
        validation_embeddings, model.class_means[validation_labels]
    )
    # A mean of n samples has its own error, which inflates the distance by 1 + 1/n.
    corrected = mean_distances / (1 + 1 / model.class_counts[validation_labels])
    spread, sharpness = round(max(float(np.median(corrected)), _MIN_SPREAD), 4), None
    if is_finetuned:
        scores = model.compute_scores(validation_embeddings)
        sharpness = round(fit_calibrated_softmax(scores, validation_labels).sharpness, 2)
    return LearnerSettings(prior.variant, spread=spread, sharpness=sharpness)


def estimate_synthetic_spread(extractor: Extractor) -> float:
    """Return the spread across synthetic dishes, a proxy for that of real images in one class."""
    images = [draw_dish(dish, seed) for dish in DISHES for seed in range(3)]
    features = extractor.compute_features(extractor.bundle.preprocess_images(images))
    embeddings = extractor.bundle.compute_embeddings(features)
    return round(1 - float(np.linalg.norm(embeddings.mean(axis=0))), 4)
