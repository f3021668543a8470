"""The learnt metric: regularised linear discriminant analysis (LDA) with cosine similarity.

It whitens by the shrunk within-class covariance, projects onto the span of the class means, and
compares by angle. The covariance is never formed: with fewer samples than features, the dual
system on the Gram matrix (the Woodbury identity) is cheaper. The constants are heuristics.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular

from plateful.domain.arrays import FloatArray, l2_normalize
from plateful.learning.ball_cover import BallCover
from plateful.learning.cholesky import factorize_in_place
from plateful.learning.gallery import TrainingSubset

_MAX_HELD_OUT_RESIDUALS = 96
"""The number of held-out samples that estimate the noise variance, which bounds its cost."""
_NOISE_CORRECTION_WEIGHT = 0.8
"""The fraction of a class mean's estimated noise that its centre is corrected for."""
_MIN_SIGNAL_FRACTION = 0.2
"""The lower bound on the signal's part of a class mean's squared norm. It bounds the correction."""
_MIN_RIDGE, _MIN_RIDGE_PER_SAMPLE = 1e-4, 2e-6
"""Keep the ridge above the rounding error, which is the only variance among identical samples."""
_MIN_RIDGE_VARIANCE_RATIO = 0.1
"""Relative to a residual's squared norm, so that one residual cannot remove a whole direction."""
_BETWEEN_CLASS_RIDGE_RATIO = 1e-3
"""Relative to the mean diagonal. The centred means sum to zero, so their matrix is singular."""


class HeldOutResiduals(NamedTuple):
    """The statistics of held-out samples' deviations from their class means."""

    squared_norms: FloatArray
    training_products: FloatArray
    """The dot products of the training residuals (rows) with the held-out ones (columns)."""


def _compute_row_products(matrix: FloatArray) -> NDArray[np.float64]:
    """Return `matrix @ matrix.T` in float64, so that a difference of two stays semidefinite."""
    rows = matrix.astype(np.float64)
    return rows @ rows.T


class WithinClassScatter:
    """The residuals of `samples` from their class `means`, with the residuals' Gram matrix.

    The constructor overwrites `gram`, the samples' Gram matrix, with that matrix.
    """

    def __init__(
        self, samples: TrainingSubset, gram: FloatArray, means: FloatArray, class_counts: FloatArray
    ) -> None:
        self.class_counts = class_counts
        self.grand_mean = means.mean(axis=0)
        self.means = means
        self.centred_means = means - self.grand_mean
        self.mean_products = _compute_row_products(self.centred_means)
        labels = samples.labels
        self.residuals = means[labels]
        np.subtract(samples.embeddings, self.residuals, out=self.residuals)
        self.residual_mean_products = self.residuals @ self.centred_means.T
        # For residuals r = x - m: r.r' = x.x' - m.x' - x.m' + m.m'.
        cross_terms = (
            self.residual_mean_products
            + (self.residuals @ self.grand_mean)[:, None]
            + (means @ means.T / 2)[labels]
        )
        self.gram = gram
        self.gram -= cross_terms.take(labels, axis=1)
        self.gram -= cross_terms.T.take(labels, axis=0)

    def compute_held_out_residuals(self, held_out: TrainingSubset) -> HeldOutResiduals:
        """Return the residuals of an evenly spaced subset of `held_out`."""
        sample_count = len(held_out.labels)
        subset = held_out[np.arange(0, sample_count, sample_count // _MAX_HELD_OUT_RESIDUALS + 1)]
        # The sampling error of a mean of n samples inflates a residual's variance by 1 + 1/n.
        inflation = np.sqrt(1 + 1 / self.class_counts[subset.labels])[:, None]
        residuals = (subset.embeddings - self.means[subset.labels]) / inflation
        return HeldOutResiduals(np.square(residuals).sum(axis=1), self.residuals @ residuals.T)


class WhiteningMetric:
    """The metric for one `shrinkage`: the ridge, as a multiple of the mean feature variance."""

    def __init__(self, scatter: WithinClassScatter, shrinkage: float) -> None:
        self._scatter = scatter
        matrix = scatter.gram.copy()
        ridge = max(
            shrinkage * np.trace(matrix) / len(scatter.grand_mean),
            _MIN_RIDGE_VARIANCE_RATIO * np.trace(matrix) / max(len(matrix), 1),
            _MIN_RIDGE_PER_SAMPLE * len(matrix),
            _MIN_RIDGE,
        )
        matrix[np.diag_indices_from(matrix)] += ridge
        self._cholesky_factor = factorize_in_place(matrix)
        whitened = self._solve_triangular(scatter.residual_mean_products)
        coefficients = self._solve_triangular(whitened, transpose=True)
        self._discriminants = scatter.centred_means - coefficients.T @ scatter.residuals
        # This equals `discriminants @ centred_means.T`, without a sum over all features.
        self._between_class = scatter.mean_products - _compute_row_products(whitened.T)

    def _solve_triangular(self, columns: FloatArray, transpose: bool = False) -> FloatArray:
        if not len(columns):
            return columns
        solution: FloatArray = solve_triangular(
            self._cholesky_factor, columns, int(transpose), lower=True, check_finite=False
        )
        return solution

    def estimate_noise_variance(self, residuals: HeldOutResiduals) -> float:
        """Return the mean squared norm of whitened `residuals`. Training ones underestimate it."""
        explained = np.square(self._solve_triangular(residuals.training_products)).sum(axis=0)
        return float(np.mean(residuals.squared_norms - explained))

    def create_initial_cover(self, noise_variance: float) -> BallCover:
        """Return a cover in this metric, with one ball at the mean of each class."""
        scatter, class_count = self._scatter, len(self._scatter.means)
        between_class = self._between_class
        mean_diagonal = max(np.trace(between_class) / class_count, 1e-9)
        ridge = _BETWEEN_CLASS_RIDGE_RATIO * mean_diagonal
        factor = cholesky(between_class + ridge * np.eye(class_count), lower=True)
        solve_factor = partial(solve_triangular, factor.astype(np.float32), lower=True)
        axes = solve_factor(self._discriminants)
        # A constant last coordinate makes the centres orthogonal; two would otherwise be antipodal.
        last_coordinate = np.sqrt(mean_diagonal / max(class_count - 1, 1))
        variance = float(mean_diagonal + last_coordinate**2)
        # Row-major, as it is after deserialisation: another layout would round differently.
        projection = np.zeros((class_count + 1, axes.shape[1]), np.float32)
        projection[:-1] = axes / variance**0.5
        unscaled_offset = np.append(-axes @ scatter.grand_mean, last_coordinate)
        offset = (unscaled_offset / variance**0.5).astype(np.float32)
        # These equal `means @ projection.T + offset`.
        centres = np.full((class_count, class_count + 1), offset[-1])
        centres[:, :-1] = solve_factor(between_class.astype(np.float32)).T / variance**0.5
        # The mean of few samples is mostly noise, which lowers its similarity to every new sample.
        # Scaling the centre by the signal fraction lets a small class compete with large ones.
        squared_norms = np.square(centres).sum(axis=1) * variance
        noise_fractions = (
            _NOISE_CORRECTION_WEIGHT * noise_variance / (scatter.class_counts * squared_norms)
        )
        signal_fractions = np.maximum(1 - noise_fractions, _MIN_SIGNAL_FRACTION)
        gains = np.sqrt(signal_fractions.max() / signal_fractions)
        return BallCover(
            projection,
            offset,
            l2_normalize(centres) * gains[:, None],
            np.zeros(class_count, np.float32),
            np.arange(class_count),
            class_count,
        )
