"""Late fusion of several networks' classifiers, by averaging or by decision templates.

Aguilar, Bolaños and Radeva, ICIAP 2017, after Kuncheva. An image's decision profile is every
member's probability for every class. A class's template is the mean profile of its held-out
samples, and the class with the most similar template ranks first.

>>> templates = np.array([[0.6, 0.4], [0.1, 0.9]])
>>> SIMILARITY_MEASURES["s2"](np.array([0.4, 0.6]), templates).round(2).tolist()
[0.8, 0.7]
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plateful.domain.arrays import FloatArray, IntArray, NamedArrays, l2_normalize
from plateful.learning.ball_cover import BallCover
from plateful.learning.calibration import CalibratedSoftmax
from plateful.learning.gallery import NO_FOLD, TrainingSubset
from plateful.learning.learners import Learner, Trial

SIMILARITY_MEASURES: dict[str, Callable[[FloatArray, FloatArray], FloatArray]] = {
    "s1": lambda a, b: np.minimum(a, b).sum(-1) / np.maximum(a, b).sum(-1),
    "s2": lambda a, b: 1 - np.abs(a - b).mean(-1),
    "s3": lambda a, b: 1 - np.maximum(np.minimum(a, 1 - b), np.minimum(1 - a, b)).mean(-1),
    "i1": lambda a, b: np.minimum(a, b).sum(-1) / a.sum(-1),
    "i2": lambda a, b: 1 - np.maximum(a - b, 0).mean(-1),
    "i3": lambda a, b: np.maximum(1 - a, b).mean(-1),
    "i4": lambda a, b: 1 - np.maximum(a - b, 0).max(-1),
    "i5": lambda a, b: np.maximum(1 - a, b).min(-1),
    "c": lambda a, b: np.minimum(a, b).max(-1),
    "n": lambda a, b: 1 - np.square(a - b).mean(-1),
}
"""The similarity of a flattened profile `a` to a flattened template `b`.

S3 and I1 to I5 have not been checked against the paper.
"""

_TEMPLATE_PRIOR_WEIGHT = 1.0
"""The pseudo-count of the one-hot profile in a template. A class of one sample has no other."""
_TIE_BREAK_STEP = 1e-6
"""Subtracted from a score for each rank, so that equal scores keep the rule's order."""


@dataclass(frozen=True)
class FusedCover:
    """One `BallCover` for each member, which together score concatenated embeddings."""

    rule: str
    """`average`, or a key of `SIMILARITY_MEASURES`."""
    members: Sequence[BallCover]
    member_end_indices: IntArray
    """The exclusive end index of each member's features."""
    sharpness: FloatArray
    """The inverse temperature of each member's softmax."""
    templates: FloatArray
    """One flattened decision template for each class."""

    @property
    def labels(self) -> IntArray:
        """The labels of all members' balls."""
        return np.concatenate([member.labels for member in self.members])

    def compute_scores(self, embeddings: FloatArray) -> FloatArray:
        """Return the members' mean scores, reassigned to the classes in the rule's rank order.

        Those scores carry confidence and out-of-distribution evidence; a template similarity does
        not. If the rule's top-1 class differs from theirs, it gets only the second highest score.
        """
        member_embeddings = np.split(embeddings, self.member_end_indices[:-1], axis=1)
        member_scores = [
            member.compute_scores(l2_normalize(columns))
            for member, columns in zip(self.members, member_embeddings, strict=True)
        ]
        mean_scores = np.average(member_scores, axis=0, weights=self.sharpness)
        support = self._compute_support(_compute_profiles(member_scores, self.sharpness))
        ranking = np.lexsort((-mean_scores, -support))
        sorted_scores = -np.sort(-mean_scores, axis=1)
        is_overridden = ranking[:, 0] != mean_scores.argmax(axis=1)
        sorted_scores[is_overridden, :1] = sorted_scores[is_overridden, :2][:, -1:]
        tie_breaks = _TIE_BREAK_STEP * np.arange(mean_scores.shape[1])
        scores = np.empty(mean_scores.shape)
        np.put_along_axis(scores, ranking, sorted_scores - tie_breaks, axis=1)
        return scores

    def _compute_support(self, profiles: FloatArray) -> FloatArray:
        """Return the rule's degree of support for each profile and class."""
        if self.rule == "average":
            mean: FloatArray = profiles.reshape(len(profiles), len(self.members), -1).mean(axis=1)
            return mean
        measure = SIMILARITY_MEASURES[self.rule]
        return np.array([measure(profile, self.templates) for profile in profiles])

    def to_arrays(self) -> NamedArrays:
        """Return all fields as arrays. A member's keys are prefixed with its index."""
        arrays: NamedArrays = {
            "rule": np.frombuffer(self.rule.encode(), np.uint8),
            "member_end_indices": self.member_end_indices,
        }
        for index, member in enumerate(self.members):
            arrays |= member.to_arrays(f"{index}.")
        return arrays | {"sharpness": self.sharpness, "templates": self.templates}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, class_count: int) -> "FusedCover":
        """Return the cover that `to_arrays` serialised."""
        rule, end_indices = arrays["rule"].tobytes().decode(), arrays["member_end_indices"]
        members = [
            BallCover.from_arrays(arrays, class_count, f"{index}.")
            for index in range(len(end_indices))
        ]
        return cls(rule, members, end_indices, arrays["sharpness"], arrays["templates"])


def _compute_profiles(member_scores: Sequence[FloatArray], sharpness: FloatArray) -> FloatArray:
    """Return flattened profiles. With no background class, a member's probabilities sum to 1."""
    return np.hstack(
        [
            CalibratedSoftmax(float(value), background_logit=-np.inf)(scores.astype(np.float64))
            for value, scores in zip(sharpness, member_scores, strict=True)
        ]
    )


@dataclass(frozen=True)
class ValidatedMember:
    """One member's learner, with its best trial for each fold and its held-out scores."""

    learner: Learner[BallCover]
    width: int
    trials: Mapping[int, Trial[BallCover]]
    scores: FloatArray
    sharpness: float


class FusionLearner:
    """The `Learner` of a `FusedCover`. Every fit recomputes the templates from `samples`."""

    def __init__(
        self, rule: str, members: Sequence[ValidatedMember], samples: TrainingSubset
    ) -> None:
        self.rule, self.members, self.samples = rule, members, samples
        self.sharpness = np.array([member.sharpness for member in members])
        self.profiles = _compute_profiles([member.scores for member in members], self.sharpness)

    def fit_fold(self, fold: int) -> list[Trial[FusedCover]]:
        """Return one trial, which fuses the members' best trials for `fold`."""
        covers = [member.trials[fold].cover for member in self.members]
        return [Trial(self._fuse_covers(covers, fold))]

    def fit_final(self, best_trials: Sequence[Trial[FusedCover]]) -> FusedCover:
        """Return the fusion of the members' final covers."""
        covers = [member.learner.fit_final(list(member.trials.values())) for member in self.members]
        return self._fuse_covers(covers, NO_FOLD)

    def _fuse_covers(self, covers: list[BallCover], held_out_fold: int) -> FusedCover:
        is_training = self.samples.folds != held_out_fold
        sums = np.tile(_TEMPLATE_PRIOR_WEIGHT * np.eye(covers[0].class_count), len(covers))
        np.add.at(sums, self.samples.labels[is_training], self.profiles[is_training])
        templates = sums * len(covers) / sums.sum(axis=1, keepdims=True)
        end_indices = np.cumsum([member.width for member in self.members])
        return FusedCover(self.rule, covers, end_indices, self.sharpness, templates)
