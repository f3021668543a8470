"""Batch prediction with the device's learner and decision rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan
from typing import NamedTuple

import numpy as np

from plateful.domain.arrays import BoolArray, FloatArray, IntArray
from plateful.learning.calibration import compute_calibration_error
from plateful.learning.classifier import Classifier
from plateful.learning.fitting import fit_model
from plateful.learning.gallery import build_gallery
from plateful.learning.settings import LearnerSettings


class PredictionSummary(NamedTuple):
    """Selective classification metrics, as fractions."""

    top1: float
    calibration_error: float
    coverage: float
    """The fraction of predictions that are accepted."""
    selective_accuracy: float
    """Top-1 accuracy of the accepted predictions; NaN if there are none."""


@dataclass(frozen=True)
class Predictions:
    """Ranked candidates for a batch of queries: one row per query, best candidate first."""

    ranked_labels: IntArray
    ranked_confidences: FloatArray
    is_accepted: BoolArray
    """Whether the device returns the top candidate as the label, rather than "unknown"."""

    @property
    def labels(self) -> IntArray:
        """The top candidate of each query."""
        return self.ranked_labels[:, 0]

    @property
    def confidences(self) -> FloatArray:
        """The confidence of each top candidate."""
        return self.ranked_confidences[:, 0]

    def __getitem__(self, indices: slice) -> "Predictions":
        return Predictions(
            self.ranked_labels[indices], self.ranked_confidences[indices], self.is_accepted[indices]
        )

    def summarize(self, true_labels: IntArray) -> PredictionSummary:
        """Return the metrics of these predictions against `true_labels`."""
        is_correct = self.labels == true_labels
        return PredictionSummary(
            float(is_correct.mean()),
            compute_calibration_error(self.confidences, is_correct),
            float(self.is_accepted.mean()),
            float(is_correct[self.is_accepted].mean()) if self.is_accepted.any() else nan,
        )


def fit_classifier(
    settings: LearnerSettings,
    embeddings: FloatArray,
    labels: IntArray,
    digests: Sequence[bytes] = (),
) -> Classifier:
    """Return the model of a new device that learns these samples. `labels` are 0..K-1."""
    return fit_model(build_gallery(embeddings, labels, digests), settings).model


def predict_classes(model: Classifier, queries: FloatArray) -> Predictions:
    """Return the device's prediction for each query embedding."""
    predictions = list(map(model.predict_class, queries))
    return Predictions(
        np.array([prediction.ranking for prediction in predictions]),
        np.array([prediction.confidences for prediction in predictions]),
        np.array([prediction.unknown_reason is None for prediction in predictions]),
    )


def fit_and_predict(
    settings: LearnerSettings,
    embeddings: FloatArray,
    labels: IntArray,
    queries: FloatArray,
    digests: Sequence[bytes] = (),
) -> Predictions:
    """Return the predictions of a model fitted to `embeddings`. `labels` may have gaps."""
    classes, dense_labels = np.unique(labels, return_inverse=True)
    dense = predict_classes(fit_classifier(settings, embeddings, dense_labels, digests), queries)
    return Predictions(classes[dense.ranked_labels], dense.ranked_confidences, dense.is_accepted)
