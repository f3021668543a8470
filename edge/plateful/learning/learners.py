"""Learners, which fit a `BallCover` for each fold and then for the whole gallery."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

import numpy as np

from plateful.domain.arrays import FloatArray, l2_normalize
from plateful.learning.abacoc import Auto, Base
from plateful.learning.ball_cover import BallCover
from plateful.learning.gallery import (
    NO_FOLD,
    Gallery,
    TrainingSubset,
    compute_class_means,
    dequantize_embeddings,
)
from plateful.learning.metric import WhiteningMetric, WithinClassScatter
from plateful.learning.settings import LearnerSettings

_SHRINKAGE_GRID = (0.5, 2.5, 12.0)
"""The values of `WhiteningMetric`'s shrinkage that cross-validation compares. A heuristic."""
_MIN_ERROR_REDUCTION = 4
"""An additional ball must remove this many training errors, net. A heuristic."""

CoverT = TypeVar("CoverT")


@dataclass(frozen=True)
class Trial(Generic[CoverT]):
    """A cover fitted with one fold held out, and the parameters that the final fit reuses."""

    cover: CoverT
    shrinkage: float = 0.0
    noise_variance: float = 0.0


class Learner(Protocol[CoverT]):
    """A fitting algorithm whose hyperparameters are selected by cross-validation."""

    def fit_fold(self, fold: int) -> list[Trial[CoverT]]:
        """Return one trial for each hyperparameter candidate, fitted with `fold` held out."""

    def fit_final(self, best_trials: Sequence[Trial[CoverT]]) -> CoverT:
        """Return the cover of all samples, given each fold's best trial. No call may follow."""


class MetricLearner:
    """The default learner: AUTO-ADJ in a learnt metric, initialised with one ball a class."""

    def __init__(self, gallery: Gallery, samples: TrainingSubset, gram: FloatArray) -> None:
        self.gallery, self.samples, self.gram = gallery, samples, gram

    def fit_fold(self, fold: int) -> list[Trial[BallCover]]:
        """Return one trial for each shrinkage, with only the initial balls."""
        is_training = self.samples.folds != fold
        gram = self.gram[is_training].compress(is_training, axis=1)
        scatter = WithinClassScatter(
            self.samples[is_training], gram, *compute_class_means(self.gallery, fold)
        )
        residuals = scatter.compute_held_out_residuals(self.samples[~is_training])
        trials = []
        for shrinkage in _SHRINKAGE_GRID:
            metric = WhiteningMetric(scatter, shrinkage)
            noise_variance = metric.estimate_noise_variance(residuals)
            cover = metric.create_initial_cover(noise_variance)
            trials.append(Trial(cover, shrinkage, noise_variance))
            del metric  # Frees its Cholesky factor before the next one is allocated.
        return trials

    def fit_final(self, best_trials: Sequence[Trial[BallCover]]) -> BallCover:
        """Return the refined cover at the selected shrinkage. This overwrites `gram`."""
        scatter = WithinClassScatter(self.samples, self.gram, *compute_class_means(self.gallery))
        shrinkage = best_trials[0].shrinkage if best_trials else _SHRINKAGE_GRID[0]
        mean_variance = sum(t.noise_variance for t in best_trials) / max(len(best_trials), 1)
        initial_cover = WhiteningMetric(scatter, shrinkage).create_initial_cover(mean_variance)
        return _refine_cover(initial_cover, self.samples, scatter.class_counts)


def _refine_cover(
    initial_cover: BallCover, samples: TrainingSubset, class_counts: FloatArray
) -> BallCover:
    """Return `initial_cover` with additional balls for multimodal classes.

    A class's initial ball already summarises the samples that it classifies correctly. The others
    are streamed through AUTO-ADJ: they shrink the ball that contains them, until they add new ones.
    """
    points = l2_normalize(initial_cover.project_embeddings(samples.embeddings))
    labels, class_count = samples.labels, initial_cover.class_count
    scores = points @ initial_cover.centres.T
    max_scores, is_correct = scores.max(axis=1), scores.argmax(axis=1) == labels
    if np.sum(~is_correct) < _MIN_ERROR_REDUCTION:
        return initial_cover
    centres = l2_normalize(initial_cover.centres)
    # A similarity of -1 on the diagonal excludes each centre from its own minimum distance.
    similarities = centres @ centres.T - 2 * np.eye(len(centres))
    distances = np.sqrt(np.maximum(2 - 2 * similarities, 0))
    cover = Auto(points.shape[1], class_count)
    for label, centre in enumerate(centres):
        # Half the distance to the nearest centre, so that the initial balls do not overlap.
        cover.plant(centre, label, distances[label].min() / 2, int(class_counts[label]))
    for row in np.random.default_rng(0).permutation(np.flatnonzero(~is_correct)):
        cover.learn(points[row], int(labels[row]))
    added_centres, added_labels = [], []
    for ball in range(class_count, cover.size):
        centre, ball_label = l2_normalize(cover.centres[ball]), cover.counts[ball].argmax()
        if cover.counts[ball, ball_label] < _MIN_ERROR_REDUCTION:
            continue
        is_reassigned = points @ centre > max_scores
        has_ball_label = labels[is_reassigned] == ball_label
        if np.sum(has_ball_label) - np.sum(is_correct[is_reassigned]) >= _MIN_ERROR_REDUCTION:
            max_scores[is_reassigned] = points[is_reassigned] @ centre
            is_correct[is_reassigned] = has_ball_label
            added_centres.append(centre)
            added_labels.append(ball_label)
    return replace(
        initial_cover,
        centres=np.vstack([initial_cover.centres, *added_centres]),
        bias=np.zeros(class_count + len(added_centres), np.float32),
        labels=np.array([*initial_cover.labels, *added_labels]),
    )


class NearestNeighbourLearner:
    """One ball at each sample, for galleries that have too few residuals to learn a metric."""

    def __init__(self, gallery: Gallery, spread: float) -> None:
        self.gallery, self.spread = gallery, spread

    def fit_fold(self, fold: int) -> list[Trial[BallCover]]:
        """Return one trial, with the samples outside `fold`."""
        rows = [samples.quantized_embeddings[samples.folds != fold] for samples in self.gallery]
        labels = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        centres = dequantize_embeddings(np.concatenate(rows))
        return [Trial(BallCover.from_embeddings(centres, labels, len(rows), self.spread))]

    def fit_final(self, best_trials: Sequence[Trial[BallCover]]) -> BallCover:
        """Return the cover of every sample in the gallery."""
        return self.fit_fold(NO_FOLD)[0].cover


class AbacocLearner:
    """A published variant of ABACOC, on unprojected embeddings in the order of their changes."""

    def __init__(
        self, gallery: Gallery, samples: TrainingSubset, settings: LearnerSettings
    ) -> None:
        self.gallery, self.samples, self.settings = gallery, samples, settings

    def fit_fold(self, fold: int) -> list[Trial[BallCover]]:
        """Return one trial, fitted on the shuffled samples outside `fold`."""
        training = self.samples[self.samples.folds != fold]
        singletons = [
            (dequantize_embeddings(samples.quantized_embeddings[0]), label)
            for label, samples in enumerate(self.gallery)
            if len(samples) == 1
        ]
        stream = [*zip(training.embeddings, training.labels, strict=True), *singletons]
        order = np.random.default_rng(0).permutation(len(stream))
        return [Trial(self._fit_stream(stream[row] for row in order))]

    def fit_final(self, best_trials: Sequence[Trial[BallCover]]) -> BallCover:
        """Return the cover of every sample in the gallery."""
        # Within a change the classes are interleaved, as they would be in a stream.
        order = sorted(
            (change_id, (row + 0.5) / len(samples), label, row)
            for label, samples in enumerate(self.gallery)
            for row, change_id in enumerate(samples.change_ids.tolist())
        )
        return self._fit_stream(
            (dequantize_embeddings(self.gallery[label].quantized_embeddings[row]), label)
            for _, _, label, row in order
        )

    def _fit_stream(self, stream: Iterable[tuple[FloatArray, int]]) -> BallCover:
        variant = self.settings.variant
        embedding_size, class_count = self.samples.embedding_size, len(self.gallery)
        cover = (
            Auto(embedding_size, class_count, variant == "auto-adj", self.settings.budget)
            if variant.startswith("auto")
            else Base(embedding_size, class_count, variant == "base-adj")
        )
        for embedding, label in stream:
            cover.learn(embedding, label)
        labels = cover.counts.argmax(axis=1)
        return BallCover.from_embeddings(cover.centres, labels, class_count, self.settings.spread)
