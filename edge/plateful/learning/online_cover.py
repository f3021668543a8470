"""A fitted cover together with exemplar balls, for samples that it was not fitted to.

Those are the samples that were added after the fit, or that it excluded as mislabelled.
"""

from dataclasses import dataclass

import numpy as np

from plateful.domain.arrays import FloatArray, IntArray
from plateful.learning.ball_cover import BallCover
from plateful.learning.fusion import FusedCover

EXEMPLAR_SPREAD_RATIO = 0.3
"""Limits an exemplar ball of a fitted class to similar images.

On food10's training images, ratios up to 0.5 kept the other classes' confidence, and 1 lowered it.
"""


@dataclass(frozen=True)
class OnlineCover:
    """The union of the balls of `base` and `added`, which may lie in different spaces."""

    base: BallCover | FusedCover
    class_indices: IntArray
    """For each class of `base`, its index among the classes of `added`, which has them all."""
    added: BallCover

    @property
    def labels(self) -> IntArray:
        """The labels of all balls."""
        return np.concatenate([self.class_indices[self.base.labels], self.added.labels])

    def compute_scores(self, embeddings: FloatArray) -> FloatArray:
        """Return, for each embedding and class, the score of the class's nearest ball."""
        base_scores = self.base.compute_scores(embeddings)
        return self.merge_scores(base_scores, self.added.compute_scores(embeddings))

    def merge_scores(self, base_scores: FloatArray, added_scores: FloatArray) -> FloatArray:
        """Return each class's higher score."""
        scores = added_scores.copy()
        scores[:, self.class_indices] = np.maximum(scores[:, self.class_indices], base_scores)
        return scores
