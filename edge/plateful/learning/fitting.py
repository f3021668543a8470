"""Fitting of a `Classifier` to a gallery, with cross-validation.

The classifier is a pure function of the gallery, so a deleted class has no effect on it. Samples
that appear mislabelled are excluded first. Each fold is then held out in turn; the held-out scores
select the hyperparameters and calibrate the confidence. Class means use every sample. All other
steps use a bounded subset, so the time of a fit is bounded too.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plateful.domain.arrays import BoolArray, FloatArray, IntArray, l2_normalize
from plateful.learning import calibration, vocabulary_score
from plateful.learning.ball_cover import BallCover
from plateful.learning.classifier import Classifier
from plateful.learning.fusion import FusedCover, FusionLearner, ValidatedMember
from plateful.learning.gallery import (
    NO_FOLD,
    Gallery,
    TrainingSubset,
    compute_class_means,
    dequantize_embeddings,
    select_training_subset,
)
from plateful.learning.label_noise import detect_label_noise
from plateful.learning.learners import (
    AbacocLearner,
    CoverT,
    Learner,
    MetricLearner,
    NearestNeighbourLearner,
    Trial,
)
from plateful.learning.online_cover import EXEMPLAR_SPREAD_RATIO, OnlineCover
from plateful.learning.settings import LearnerSettings

MODEL_CACHE_VERSION = 6
"""Increment this when a gallery's classifier, its encoding or the vocabulary changes."""

_MAX_WORKERS = 2
"""Each worker holds its own copy of the Gram matrix. The result does not depend on their number."""
_MAX_TRAINING_SAMPLES = 2048
"""A heuristic bound: a fit takes quadratic memory and cubic time in this number."""
_MIN_NEAREST_NEIGHBOUR_CLASSES, _MAX_NEAREST_NEIGHBOUR_SAMPLES_PER_CLASS = 100, 1.2
"""With so many classes and so few samples, the learnt metric can lose to nearest neighbour."""


@dataclass(frozen=True)
class FitResult:
    """A classifier, with the classifiers from its cross-validation."""

    model: Classifier
    gallery: Gallery
    """The samples that `model` is fitted to, which are those not suspected of a wrong label."""
    fold_models: Mapping[int, Classifier]
    """For each non-empty fold of `gallery`, the classifier that was fitted without it."""


def fit_model(
    gallery: Gallery, settings: LearnerSettings, worker_count: int = _MAX_WORKERS
) -> FitResult:
    """Return the classifier of `gallery`, fitted in at most `worker_count` threads."""
    subset = select_training_subset(gallery, _MAX_TRAINING_SAMPLES)
    gram = _compute_gram_matrix(subset.embeddings, worker_count)
    is_noisy = np.zeros(len(subset.labels), bool)
    if settings.variant == "metric" and not _needs_nearest_neighbour(gallery):
        is_noisy = _detect_noisy_samples(gallery, subset, gram)
    samples, suspects = subset, subset[is_noisy]
    if is_noisy.any():
        gallery, samples = _drop_samples(gallery, subset, is_noisy)
        gram = gram[~is_noisy].compress(~is_noisy, axis=1)
    del subset

    learner = _create_learner(gallery, samples, gram, settings, worker_count)
    best_trials, scores = _select_best_trials(learner, samples, len(gallery), worker_count)
    cover = learner.fit_final(list(best_trials.values()))
    del learner, gram
    # Suspects include hard images with correct labels, without which confidence would be too high.
    labels = np.concatenate([samples.labels, suspects.labels])
    if is_noisy.any():
        scores = np.concatenate([scores, cover.compute_scores(suspects.embeddings)])
    softmax = calibration.fit_calibrated_softmax(scores, labels)
    is_correct = scores.argmax(axis=1) == labels
    threshold = calibration.fit_threshold(softmax(scores).max(axis=1), is_correct)
    if settings.sharpness and settings.sharpness < softmax.sharpness:
        softmax = replace(softmax, sharpness=settings.sharpness)
        threshold = max(calibration.CONFIDENCE_THRESHOLDS)
    scorers: Sequence[vocabulary_score.VocabularyScorer | None] = [None] * (NO_FOLD + 1)
    columns = settings.text_aligned_columns
    if columns and settings.variant == "metric" and isinstance(cover, BallCover):
        scorers = vocabulary_score.fit_vocabulary_scorers(gallery, columns)
        threshold = vocabulary_score.CONFIDENCE_THRESHOLD
    outlier_detector = _fit_outlier_detector(gallery, samples, settings.spread)

    def create_classifier(cover: BallCover | FusedCover, fold: int) -> Classifier:
        means, counts = compute_class_means(gallery, fold)
        no_results = np.zeros((0, 3), int)
        return Classifier(
            cover, means, counts, softmax, outlier_detector, threshold, no_results, scorers[fold]
        )

    model = create_classifier(cover, NO_FOLD)
    fold_models = {fold: create_classifier(t.cover, fold) for fold, t in best_trials.items()}
    results = [_validate(m, samples[samples.folds == fold]) for fold, m in fold_models.items()]
    if is_noisy.any():
        results.append(_validate(model, suspects))
    if is_noisy.any() and isinstance(cover, BallCover):
        # A suspect may be correct, so it keeps its label for its own near duplicates.
        spread = EXEMPLAR_SPREAD_RATIO * settings.spread
        balls = BallCover.from_embeddings(
            suspects.embeddings, suspects.labels, len(gallery), spread
        )
        model = replace(model, cover=OnlineCover(cover, np.arange(len(gallery)), balls))
    validation_results = np.concatenate([model.validation_results, *results])
    return FitResult(replace(model, validation_results=validation_results), gallery, fold_models)


def _validate(model: Classifier, held_out: TrainingSubset) -> IntArray:
    """Return the rows of `Classifier.validation_results` for `held_out`."""
    probabilities = model.predict_probabilities(held_out.embeddings)
    is_labelled = probabilities.max(axis=1) >= model.threshold
    return np.column_stack([held_out.labels, probabilities.argmax(axis=1), is_labelled])


def _needs_nearest_neighbour(gallery: Gallery) -> bool:
    max_sample_count = _MAX_NEAREST_NEIGHBOUR_SAMPLES_PER_CLASS * len(gallery)
    has_many_classes = len(gallery) >= _MIN_NEAREST_NEIGHBOUR_CLASSES
    return has_many_classes and sum(map(len, gallery)) <= max_sample_count


def _detect_noisy_samples(gallery: Gallery, subset: TrainingSubset, gram: FloatArray) -> BoolArray:
    """Return which samples of `subset` the others contradict, including the classes it omits."""
    labels = subset.labels
    if single_labels := [label for label, samples in enumerate(gallery) if len(samples) == 1]:
        singles = dequantize_embeddings(
            np.concatenate([gallery[label].quantized_embeddings for label in single_labels])
        )
        products = subset.embeddings @ singles.T
        gram = np.block([[gram, products], [products.T, singles @ singles.T]])
        labels = np.append(labels, single_labels)
    return detect_label_noise(gram, labels)[: len(subset.labels)]


def _drop_samples(
    gallery: Gallery, subset: TrainingSubset, is_dropped: BoolArray
) -> tuple[Gallery, TrainingSubset]:
    """Return `gallery` and its `subset` without the marked samples, and with their new folds."""
    masks = [is_dropped[subset.labels == label] for label in range(len(gallery))]
    gallery = [c.drop_rows(np.flatnonzero(mask)) for c, mask in zip(gallery, masks, strict=True)]
    folds = [c.folds[: np.sum(~mask)] for c, mask in zip(gallery, masks, strict=True)]
    return gallery, replace(subset[~is_dropped], folds=np.concatenate(folds))


def _create_learner(
    gallery: Gallery,
    samples: TrainingSubset,
    gram: FloatArray,
    settings: LearnerSettings,
    worker_count: int,
) -> Learner[Any]:
    """Return the learner that `settings` selects, for `samples` and their Gram matrix."""
    if settings.members and settings.fusion != "concatenate":
        members = list(_cross_validate_members(gallery, samples, settings, worker_count))
        return FusionLearner(settings.fusion, members, samples)
    if settings.variant != "metric":
        return AbacocLearner(gallery, samples, settings)
    if _needs_nearest_neighbour(gallery):
        return NearestNeighbourLearner(gallery, settings.spread)
    return MetricLearner(gallery, samples, gram)


def _cross_validate_members(
    gallery: Gallery, subset: TrainingSubset, settings: LearnerSettings, worker_count: int
) -> Iterator[ValidatedMember]:
    """Yield each fusion member, cross-validated on its own columns of the embeddings."""
    start = 0
    for member in settings.members:
        member_gallery = [
            class_samples.select_columns(start, start + member.width) for class_samples in gallery
        ]
        member_settings = replace(settings, members=(), spread=member.spread)
        columns = l2_normalize(subset.embeddings[:, start : start + member.width])
        samples, gram = replace(subset, embeddings=columns), _compute_gram_matrix(columns, 1)
        learner = _create_learner(member_gallery, samples, gram, member_settings, worker_count)
        trials, scores = _select_best_trials(learner, samples, len(gallery), worker_count)
        sharpness = calibration.fit_calibrated_softmax(scores, samples.labels).sharpness
        yield ValidatedMember(learner, member.width, trials, scores, sharpness)
        start += member.width


def _compute_gram_matrix(embeddings: FloatArray, worker_count: int) -> FloatArray:
    """Return all pairwise dot products, computed in blocks that load two threads equally."""
    half, gram = len(embeddings) // 2, np.empty((len(embeddings),) * 2, np.float32)
    upper, lower = embeddings[:half], embeddings[half:]
    with ThreadPoolExecutor(min(worker_count, _MAX_WORKERS)) as pool:
        off_diagonal = pool.submit(np.matmul, upper, lower.T)
        gram[:half, :half], gram[half:, half:] = pool.map(lambda x: x @ x.T, (upper, lower))
        gram[:half, half:], gram[half:, :half] = off_diagonal.result(), off_diagonal.result().T
    return gram


def _select_best_trials(
    learner: Learner[CoverT], samples: TrainingSubset, class_count: int, worker_count: int
) -> tuple[dict[int, Trial[CoverT]], FloatArray]:
    """Return each fold's trial at the most accurate hyperparameters, and the held-out scores."""
    folds = np.unique(samples.folds).tolist()

    def score_trials(trials: Sequence[Trial[Any]]) -> tuple[dict[int, Trial[CoverT]], FloatArray]:
        scores = np.zeros((len(samples.labels), class_count), np.float32)
        for fold, trial in zip(folds, trials, strict=True):
            rows = samples.folds == fold
            scores[rows] = trial.cover.compute_scores(samples.embeddings[rows])
        return dict(zip(folds, trials, strict=True)), scores

    with ThreadPoolExecutor(min(worker_count, _MAX_WORKERS)) as pool:
        candidates = list(zip(*pool.map(learner.fit_fold, folds), strict=True)) or [()]
        results = pool.map(score_trials, candidates)
        return max(results, key=lambda result: np.sum(result[1].argmax(axis=1) == samples.labels))


def _fit_outlier_detector(
    gallery: Gallery, samples: TrainingSubset, prior_spread: float
) -> calibration.OutlierDetector:
    """Fit to each sample's distance from its class mean, computed without the sample's fold."""
    distances, sample_counts = np.zeros((2, len(samples.labels)))
    for fold in np.unique(samples.folds):
        rows = samples.folds == fold
        means, class_counts = compute_class_means(gallery, fold)
        distances[rows] = calibration.compute_cosine_distances(
            samples.embeddings[rows], means[samples.labels[rows]]
        )
        sample_counts[rows] = class_counts[samples.labels[rows]]
    return calibration.fit_outlier_detector(distances, sample_counts, prior_spread)
