"""Calibration of scores to probabilities, the rejection threshold and outlier detection.

All parameters are fitted on held-out samples, because training samples lie closer to their class
than new ones do. Priors dominate when there are few samples. The constants are heuristics.
"""

from dataclasses import dataclass

import numpy as np

from plateful.domain.arrays import BoolArray, FloatArray, IntArray, l2_normalize
from plateful.learning.ball_cover import NO_BALL_SCORE

LABEL_NOISE_RATE = 0.05
"""The assumed fraction of mislabelled samples."""
_OUT_OF_DISTRIBUTION_RATE = 0.02
"""The assumed fraction of images that belong to no class."""
_MIN_BACKGROUND_PROBABILITY = 1e-3
"""Added to the background probability of a sample, to bound its effect on the log-likelihood."""
_PRIOR_SHARPNESS, _PRIOR_BACKGROUND_LOGIT = 9.0, 0.35
"""The modes of the priors, which are Gaussian in log(sharpness) and in the background logit."""
_DEFAULT_PRIOR, _FEW_SHOT_PRIOR = (_PRIOR_SHARPNESS, 3), (8.0, 10)
"""The mode of the sharpness, and the weight of its squared deviation in the log-posterior."""
_BACKGROUND_PRIOR_WEIGHT = 100
"""The weight of the background logit's squared deviation from its mode."""
_MAX_FEW_SHOT_SAMPLES = 100
"""Up to this many held-out samples, `_FEW_SHOT_PRIOR` limits the effect of one wrong label.

With more, it lowered the correct charge rate on grocery's training images by up to 2 points.
"""
_SHARPNESS_GRID = tuple(_PRIOR_SHARPNESS * 1.08**step for step in range(-16, 22))
_BACKGROUND_LOGIT_GRID = np.linspace(-0.2, 1, 31)
_MAX_COMPETING_CLASSES = 24
"""The fit uses only this many of the highest scores of other classes, which bounds its cost."""
_MIN_FLOAT32_EXPONENT, _MIN_FLOAT64_EXPONENT = -60, -200
"""Lower bounds on the argument of exp, which prevent underflow."""

CONFIDENCE_THRESHOLDS = (0.75, 0.78, 0.81, 0.84)
"""The candidates of `fit_threshold`, in ascending order."""
_TARGET_PRECISION = 0.98
"""Required on held-out samples, so that 95% holds for images from another day."""
_CALIBRATION_BIN_COUNT = 15
"""As in Guo et al., "On Calibration of Modern Neural Networks", ICML 2017."""

_INLIER_QUANTILE, _INLIER_MARGIN = 0.97, 1.05
"""`max_distance` is this quantile of the held-out distances, times this margin."""
_MAX_DISTANCE_RANGE_SPREADS = (1.7, 2.5)
"""The bounds of `max_distance`, in multiples of the prior spread."""
_INLIER_SIGMOID_SCALE = 0.05
"""The scale of the logistic decay of the inlier probability, as a fraction of `max_distance`."""


@dataclass(frozen=True)
class CalibratedSoftmax:
    """A temperature-scaled softmax (Guo et al., ICML 2017) with an extra background class."""

    sharpness: float = _PRIOR_SHARPNESS
    """The inverse temperature."""
    background_logit: float = _PRIOR_BACKGROUND_LOGIT
    """The constant score of the background class, which represents every unknown class."""

    def __call__(self, scores: FloatArray) -> FloatArray:
        """Return probabilities along the last axis. The background has the remainder to 1."""
        max_score = np.maximum(scores.max(axis=-1, keepdims=True), self.background_logit)
        weights, background_weight = (
            np.exp(np.maximum(self.sharpness * (logits - max_score), _MIN_FLOAT32_EXPONENT))
            for logits in (scores, self.background_logit)
        )
        normalizer = weights.sum(axis=-1, keepdims=True) + background_weight
        probabilities: FloatArray = weights / normalizer
        return probabilities


def fit_calibrated_softmax(scores: FloatArray, labels: IntArray) -> CalibratedSoftmax:
    """Return the maximum a posteriori softmax for held-out `scores`, by grid search.

    Each sample, with its own class masked, also serves as an out-of-distribution sample.
    """
    class_count, rows = scores.shape[1], np.arange(len(labels))
    true_scores, other_scores = scores[rows, labels].astype(np.float64), scores.astype(np.float64)
    other_scores[rows, labels] = NO_BALL_SCORE
    other_scores = np.sort(other_scores, axis=1)[:, -_MAX_COMPETING_CLASSES:]
    logits = _BACKGROUND_LOGIT_GRID
    is_few_shot = 0 < len(labels) <= _MAX_FEW_SHOT_SAMPLES
    prior_sharpness, prior_weight = _FEW_SHOT_PRIOR if is_few_shot else _DEFAULT_PRIOR

    def fit_background_logit(sharpness: float) -> tuple[float, CalibratedSoftmax]:
        """Return the highest log-posterior at `sharpness`, and the softmax that has it."""
        true_weight = np.exp(sharpness * (true_scores - 1))
        background_weight = np.exp(sharpness * (logits[:, None] - 1))
        exponents = np.maximum(sharpness * (other_scores - 1), _MIN_FLOAT64_EXPONENT)
        other_weight = np.exp(exponents).sum(axis=1) + background_weight
        in_distribution = np.log(
            (1 - LABEL_NOISE_RATE) * true_weight / (true_weight + other_weight)
            + LABEL_NOISE_RATE / class_count
        )
        out_of_distribution = np.log(background_weight / other_weight + _MIN_BACKGROUND_PROBABILITY)
        log_likelihoods = in_distribution + _OUT_OF_DISTRIBUTION_RATE * out_of_distribution
        log_posterior = log_likelihoods.sum(axis=1)
        log_posterior -= _BACKGROUND_PRIOR_WEIGHT * (logits - _PRIOR_BACKGROUND_LOGIT) ** 2
        log_posterior -= prior_weight * np.log(sharpness / prior_sharpness) ** 2
        best_logit = float(logits[log_posterior.argmax()])
        return log_posterior.max(), CalibratedSoftmax(sharpness, best_logit)

    return max(map(fit_background_logit, _SHARPNESS_GRID), key=lambda candidate: candidate[0])[1]


def fit_threshold(confidences: FloatArray, is_correct: BoolArray) -> float:
    """Return the lowest threshold whose held-out precision meets the target, or the highest."""
    for threshold in CONFIDENCE_THRESHOLDS:
        accepted = is_correct[confidences >= threshold]
        if accepted.sum() >= _TARGET_PRECISION * (len(accepted) + 1):
            return threshold
    return CONFIDENCE_THRESHOLDS[-1]


def apply_caution(threshold: float, caution: float) -> float:
    """Return the probability `threshold` with `caution` added to its log-odds."""
    return float(1 / (1 + (1 / threshold - 1) * np.exp(-caution)))


def compute_calibration_error(confidences: FloatArray, is_correct: BoolArray) -> float:
    """Return the expected calibration error (ECE) over bins of equal width."""
    bins = np.clip(confidences * _CALIBRATION_BIN_COUNT, 0, _CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(is_correct))


def compute_cosine_distances(embeddings: FloatArray, means: FloatArray) -> FloatArray:
    """Return the cosine distance of each unit-norm embedding from the same row of `means`."""
    distances: FloatArray = 1 - np.einsum("...i,...i->...", embeddings, l2_normalize(means))
    return distances


@dataclass(frozen=True)
class OutlierDetector:
    """A soft bound on the cosine distance of an embedding from its class mean.

    It uses unprojected embeddings: the learnt metric keeps only the directions that separate the
    classes, so it cannot detect an out-of-distribution input.
    """

    max_distance: float
    spread: float
    """The median within-class cosine distance."""

    def compute_inlier_probability(
        self, distances: FloatArray, sample_counts: FloatArray
    ) -> FloatArray:
        """Return a probability that falls from 1 to 0 around `max_distance`.

        `distances` are first corrected for the sampling error of a mean of `sample_counts` samples.
        """
        excess = (distances - self.spread / sample_counts) / self.max_distance - 1
        probabilities: FloatArray = (1 - np.tanh(excess / (2 * _INLIER_SIGMOID_SCALE))) / 2
        return probabilities


def fit_outlier_detector(
    distances: FloatArray, sample_counts: FloatArray, prior_spread: float
) -> OutlierDetector:
    """Return the detector for held-out `distances` from means of `sample_counts` samples."""
    lower_bound, upper_bound = (factor * prior_spread for factor in _MAX_DISTANCE_RANGE_SPREADS)
    if not len(distances):
        return OutlierDetector(lower_bound, prior_spread)
    spread = float(np.median(distances / (1 + 1 / sample_counts)))
    quantile = float(np.quantile(distances - spread / sample_counts, _INLIER_QUANTILE))
    # Without the upper bound, label noise or a few atypical samples would make any input an inlier.
    max_distance = float(np.clip(_INLIER_MARGIN * quantile, lower_bound, upper_bound))
    return OutlierDetector(max_distance, spread)
