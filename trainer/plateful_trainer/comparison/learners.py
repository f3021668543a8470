"""The device's learners and published class-incremental baselines, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
from scipy.linalg import solve

from plateful.domain.arrays import FloatArray, IntArray, l2_normalize
from plateful.learning.settings import VARIANTS, LearnerSettings
from plateful_trainer.models.predictions import fit_classifier, predict_classes

L = TypeVar("L", bound="Learner")

_EXEMPLARS_PER_CLASS = 20
"""iCaRL's memory of 2,000 exemplars for the 100 classes of CIFAR-100."""


class Learner(ABC):
    """A class-incremental classifier: call `add_samples`, then `refit`, then the learner itself.

    Labels are 0..K-1. Each batch holds complete classes, numbered after the existing ones.
    """

    def __init__(self) -> None:
        self._batches: list[tuple[FloatArray, IntArray]] = []

    def add_samples(self, vectors: FloatArray, labels: IntArray) -> None:
        """Add one batch, which takes effect at the next `refit`."""
        self._batches.append((vectors, labels))

    def _concatenate_batches(self) -> tuple[FloatArray, IntArray]:
        vectors, labels = map(np.concatenate, zip(*self._batches, strict=True))
        return vectors, labels

    @abstractmethod
    def refit(self) -> None:
        """Fit the classifier to all batches added so far."""

    def learn(self: L, vectors: FloatArray, labels: IntArray) -> L:
        """Add one batch and refit; return `self`."""
        self.add_samples(vectors, labels)
        self.refit()
        return self

    @abstractmethod
    def __call__(self, queries: FloatArray) -> FloatArray:
        """Return a queries x classes matrix of scores."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The size in bytes of the state that prediction needs."""


class DeviceLearner(Learner):
    """The daemon's learner: refitted from all samples, with its confidences as scores."""

    def __init__(self, settings: LearnerSettings) -> None:
        super().__init__()
        self.settings = settings

    def refit(self) -> None:
        self.model = fit_classifier(self.settings, *self._concatenate_batches())

    def __call__(self, queries: FloatArray) -> FloatArray:
        predictions = predict_classes(self.model, queries)
        scores = np.zeros(predictions.ranked_labels.shape)
        np.put_along_axis(scores, predictions.ranked_labels, predictions.ranked_confidences, 1)
        # Keeps the argmax at the top candidate when an outlier's confidences are all zero.
        scores[np.arange(len(scores)), predictions.labels] += 1e-9
        return scores

    @property
    def size(self) -> int:
        return len(self.model.to_bytes())


def _group_by_class(vectors: FloatArray, labels: IntArray) -> list[FloatArray]:
    return [vectors[labels == label] for label in np.unique(labels)]


class NearestNeighbor(Learner):
    """1-nearest-neighbor classification by inner product (Cover and Hart, 1967)."""

    def refit(self) -> None:
        self._groups = _group_by_class(*self._concatenate_batches())

    def __call__(self, queries: FloatArray) -> FloatArray:
        return np.stack([(queries @ group.T).max(axis=1) for group in self._groups], axis=1)

    @property
    def size(self) -> int:
        return sum(group.nbytes for group in self._groups)


class LinearLearner(Learner):
    """A learner whose scores are an affine function of the query."""

    weights: FloatArray
    bias: FloatArray | float = 0.0

    def __call__(self, queries: FloatArray) -> FloatArray:
        return queries @ self.weights + self.bias

    @property
    def size(self) -> int:
        return self.weights.nbytes


def select_exemplars(vectors: FloatArray, count: int) -> IntArray:
    """Return `count` row indices whose mean tracks the overall mean, by herding (Welling, 2009)."""
    mean, squared_norms = vectors.mean(axis=0), np.square(vectors).sum(axis=1)
    residual, indices = mean.copy(), list[int]()
    for _ in range(min(count, len(vectors))):
        distances = squared_norms - 2 * (vectors @ residual)
        distances[indices] = np.inf
        indices.append(int(distances.argmin()))
        residual += mean - vectors[indices[-1]]
    return np.array(indices)


class ICaRL(LinearLearner):
    """iCaRL's nearest mean of exemplars (Rebuffi et al., CVPR 2017), on a frozen network."""

    def __init__(self) -> None:
        self._means: list[FloatArray] = []

    def add_samples(self, vectors: FloatArray, labels: IntArray) -> None:
        for group in _group_by_class(vectors, labels):
            self._means.append(group[select_exemplars(group, _EXEMPLARS_PER_CLASS)].mean(axis=0))

    def refit(self) -> None:
        self.weights = l2_normalize(np.stack(self._means)).T


class StreamingLda(LinearLearner):
    """Streaming linear discriminant analysis (Hayes and Kanan, 2020), with a shrinkage of 0.3."""

    def __init__(self) -> None:
        self._means: list[FloatArray] = []
        self._scatter: FloatArray = np.zeros((), np.float32)
        self._sample_count = 0

    def add_samples(self, vectors: FloatArray, labels: IntArray) -> None:
        self._means += [group.mean(axis=0) for group in _group_by_class(vectors, labels)]
        residuals = vectors - np.stack(self._means)[labels]
        self._scatter = self._scatter + residuals.T @ residuals
        self._sample_count += len(vectors)

    def refit(self) -> None:
        means, covariance = np.stack(self._means), self._scatter * (0.7 / self._sample_count)
        covariance[np.diag_indices_from(covariance)] += covariance.diagonal().mean() * 3 / 7 + 1e-9
        center = means.mean(axis=0)
        self.weights = solve(covariance, (means - center).T, assume_a="pos")
        self.bias = -np.sum((means + center).T * self.weights, axis=0) / 2


class RandomFeatureRidge(LinearLearner):
    """Ridge regression on a fixed random hidden layer; a 20% holdout selects the penalty.

    With tanh it is an extreme learning machine (Huang, Zhu and Siew, 2006), and with ReLU it is
    RanPAC's classifier (McDonnell et al., NeurIPS 2023).
    """

    def __init__(self, hidden_size: int, activation: Callable[[FloatArray], FloatArray]) -> None:
        super().__init__()
        self._hidden_size, self._activation = hidden_size, activation

    def add_samples(self, vectors: FloatArray, labels: IntArray) -> None:
        if not self._batches:  # The first batch scales the projection to unit output variance.
            self._center = vectors.mean(axis=0)
            scale = float(np.sqrt(vectors.var(axis=0).sum())) + 1e-3
            shape = vectors.shape[1], self._hidden_size
            self._projection = np.random.default_rng(0).standard_normal(shape, np.float32) / scale
        super().add_samples(self._project_vectors(vectors), labels)

    def _project_vectors(self, vectors: FloatArray) -> FloatArray:
        return self._activation((vectors - self._center) @ self._projection)

    def refit(self) -> None:
        features, labels = self._concatenate_batches()
        targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
        gram = (features @ features.T).astype(np.float64)
        scale = gram.diagonal().mean() + 1e-9
        is_holdout = np.random.default_rng(0).random(len(labels)) < 0.2

        def solve_dual(indices: IntArray, penalty: float) -> FloatArray:
            system = gram[np.ix_(indices, indices)] + penalty * scale * np.eye(len(indices))
            coefficients: FloatArray = solve(system, targets[indices], assume_a="pos")
            return coefficients

        def compute_holdout_error(penalty: float) -> float:
            coefficients = solve_dual(np.flatnonzero(~is_holdout), penalty)
            predicted = gram[is_holdout][:, ~is_holdout] @ coefficients
            return float(np.square(predicted - targets[is_holdout]).sum())

        can_validate = len(labels) > 2 * targets.shape[1]
        penalty = min((0.01, 0.1, 1.0, 10.0), key=compute_holdout_error) if can_validate else 0.1
        self.weights = features.T @ solve_dual(np.arange(len(labels)), penalty).astype(np.float32)

    def __call__(self, queries: FloatArray) -> FloatArray:
        return super().__call__(self._project_vectors(queries))

    @property
    def size(self) -> int:
        return super().size + self._projection.nbytes


ABACOC_VARIANTS = {name.upper(): LearnerSettings(name) for name in VARIANTS if name != "metric"}
"""The published variants of ABACOC (De Rosa, Orabona and Cesa-Bianchi, ICDM 2015)."""
ABACOC_VARIANTS["AUTO-ADJ FIX"] = LearnerSettings("auto-adj", budget=100)

BASELINES: dict[str, Callable[[], Learner]] = {
    "Nearest neighbour": NearestNeighbor,
    "iCaRL": ICaRL,
    "ELM": partial(RandomFeatureRidge, 4096, np.tanh),
    "Streaming LDA": StreamingLda,
    "RanPAC": partial(RandomFeatureRidge, 8192, lambda x: np.maximum(x, 0)),
}
