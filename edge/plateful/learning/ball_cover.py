"""The fitted, immutable ball cover that every learner returns."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from plateful.domain.arrays import FloatArray, IntArray, NamedArrays, l2_normalize

NO_BALL_SCORE = -50.0
"""The score of a class with no ball: a finite value below the score of any class with one."""
_ARRAY_FIELDS = ("projection", "offset", "centres", "bias", "labels")


@dataclass(frozen=True)
class BallCover:
    """Labelled balls in the space that the affine map of `projection` and `offset` defines.

    An empty `projection` is the identity. A point's score for a ball is its dot product with the
    centre plus the ball's `bias`. It decreases with distance, from about 1 at the centre.
    """

    projection: FloatArray
    offset: FloatArray
    centres: FloatArray
    bias: FloatArray
    labels: IntArray
    class_count: int

    @classmethod
    def from_embeddings(
        cls, centres: FloatArray, labels: IntArray, class_count: int, spread: float | FloatArray
    ) -> "BallCover":
        """Return a cover with no projection. `spread` scales all balls, or each one."""
        # For a unit vector, these make the score 1 - squared distance / (8 * spread).
        scale = np.asarray(1 / (4 * spread), np.float32)
        bias = 1 - scale * (1 + np.square(centres).sum(axis=1)) / 2
        empty = np.zeros(0, np.float32)
        return cls(empty, empty, scale[..., None] * centres, bias, labels, class_count)

    def add_balls(self, other: "BallCover") -> "BallCover":
        """Return the balls of both covers, which have no projection, and `other`'s classes."""
        return replace(
            other,
            centres=np.concatenate([self.centres, other.centres]),
            bias=np.concatenate([self.bias, other.bias]),
            labels=np.concatenate([self.labels, other.labels]),
        )

    def project_embeddings(self, embeddings: FloatArray) -> FloatArray:
        """Return `embeddings` in the space of the centres."""
        if not self.projection.size:
            return embeddings
        points = embeddings @ self.projection.T + self.offset
        # The direction selects the ball. The norm indicates confidence, so its square root is kept.
        scaled: FloatArray = points / np.sqrt(np.linalg.norm(points, axis=1, keepdims=True))
        return scaled

    def compute_scores(self, embeddings: FloatArray) -> FloatArray:
        """Return, for each embedding and class, the score of the class's nearest ball."""
        return self._select_nearest(
            self.project_embeddings(embeddings) @ self.centres.T + self.bias
        )

    def compute_cosines(self, embeddings: FloatArray) -> FloatArray:
        """Return `compute_scores` without the norms of projected points and centres."""
        if not self.projection.size:
            return self.compute_scores(embeddings)
        points = l2_normalize(self.project_embeddings(embeddings))
        return self._select_nearest(points @ self._unit_centres.T)

    @cached_property
    def _unit_centres(self) -> FloatArray:
        return l2_normalize(self.centres)

    def _select_nearest(self, ball_scores: FloatArray) -> FloatArray:
        order, unique_labels, start_indices = self._label_groups
        scores = np.full((len(ball_scores), self.class_count), NO_BALL_SCORE, np.float32)
        scores[:, unique_labels] = np.maximum.reduceat(ball_scores[:, order], start_indices, axis=1)
        return scores

    def to_arrays(self, prefix: str = "") -> NamedArrays:
        """Return the array fields, keyed by `prefix` and their names."""
        return {prefix + name: getattr(self, name) for name in _ARRAY_FIELDS}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, class_count: int, prefix: str = "") -> "BallCover":
        """Return the cover that `to_arrays` serialised."""
        fields = {name: arrays[prefix + name] for name in _ARRAY_FIELDS}
        return cls(**fields, class_count=class_count)

    @cached_property
    def _label_groups(self) -> tuple[IntArray, IntArray, IntArray]:
        """The ball indices sorted by label, the unique labels, and each label's start index."""
        order = np.argsort(self.labels, kind="stable")
        return order, *np.unique(self.labels[order], return_index=True)
