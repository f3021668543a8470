"""Measurement of one method's accuracy, latency and size on one dataset."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import median
from typing import Any, TypeVar

import numpy as np
from sklearn.metrics import f1_score

from plateful.domain.arrays import FloatArray, IntArray
from plateful_trainer.comparison.learners import Learner
from plateful_trainer.datasets.records import ImageSet

T = TypeVar("T")

_MAX_TIMED_CALLS = 9


@dataclass(frozen=True)
class FeatureSet:
    """The vectors of the training and test images, and the cost of their extractor."""

    train: FloatArray
    test: FloatArray
    extraction_seconds: float
    """Per image, excluding decoding."""
    extractor_bytes: int = 0


def combine_feature_sets(
    feature_sets: Sequence[FeatureSet],
    concatenate: Callable[[list[FloatArray]], FloatArray] = np.hstack,
) -> FeatureSet:
    """Return the concatenation of `feature_sets`, with the sum of their costs."""
    return FeatureSet(
        concatenate([features.train for features in feature_sets]),
        concatenate([features.test for features in feature_sets]),
        sum(features.extraction_seconds for features in feature_sets),
        sum(features.extractor_bytes for features in feature_sets),
    )


@dataclass(frozen=True)
class MethodResult:
    """One row of the comparison. The field names are keys of the JSON report."""

    group: str
    name: str
    command: str = ""
    """The command that builds or serves the method; empty if a device cannot serve it."""
    top1: float | None = None
    macro_f1: float | None = None
    seconds_to_add_a_class: float | None = None
    latency_ms: float | None = None
    size_bytes: int | None = None
    details: dict[str, Any] = field(default_factory=dict)
    why_not: str = ""
    """The error message, if the method failed."""


def measure_median_seconds[T](function: Callable[[T], object], items: Iterable[T]) -> float:
    """Return the median duration of `function(item)` over the first few `items`."""
    durations = []
    for item in islice(items, _MAX_TIMED_CALLS):
        start = time.perf_counter()
        function(item)
        durations.append(time.perf_counter() - start)
    return median(durations)


@dataclass(frozen=True)
class Experiment:
    """The training and test images that all methods share."""

    train: ImageSet
    test: ImageSet
    decode_seconds: float
    """Per image."""

    def compute_top1(self, scores: FloatArray) -> float:
        """Return the top-1 accuracy of a test images x classes matrix of `scores`."""
        return float(np.mean(scores.argmax(axis=1) == self.test.labels))

    def evaluate_learner(
        self, result: MethodResult, learner: Learner, features: FeatureSet
    ) -> MethodResult:
        """Return `result` with its measurements. Learning is timed on the last class."""
        labels, true_labels = self.train.labels, self.test.labels
        is_last_class = labels == labels.max()
        learner.add_samples(features.train[~is_last_class], labels[~is_last_class])
        learn_seconds = measure_median_seconds(
            lambda mask: learner.learn(features.train[mask], labels[mask]), [is_last_class]
        )
        scores = learner(features.test)
        predicted: IntArray = scores.argmax(axis=1)
        image_seconds = self.decode_seconds + features.extraction_seconds
        predict_seconds = measure_median_seconds(learner, features.test[:, None])
        return replace(
            result,
            top1=self.compute_top1(scores),
            macro_f1=f1_score(
                true_labels, predicted, labels=np.unique(true_labels), average="macro"
            ),
            seconds_to_add_a_class=learn_seconds + image_seconds * len(labels) / (labels.max() + 1),
            latency_ms=1000 * (image_seconds + predict_seconds),
            size_bytes=features.extractor_bytes + learner.size,
        )
