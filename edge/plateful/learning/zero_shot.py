"""Zero-shot classes, which are recognised from the text embeddings of their names.

A name has a distribution over the vocabulary, as an image has, so the same overlap rejects unknown
food. Names and samples each give the odds of a class against "unknown". The classifier adds them,
so that classes of either kind compete on one scale. Nothing is fitted.
"""

from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache

import numpy as np

from plateful.domain.arrays import BoolArray, FloatArray, IntArray, compute_sigmoid, l2_normalize
from plateful.learning import vocabulary_score
from plateful.learning.classifier import Classifier, Predictor, compute_log_priors
from plateful.learning.gallery import Gallery
from plateful.learning.settings import LearnerSettings
from plateful.learning.vocabulary import load_food_mask, load_vocabulary_embeddings

_NAME_CONFIDENCE_THRESHOLD = 0.955
"""The minimum confidence of a label for a class that has no samples.

The lowest multiple of 0.005 with at most 1.5% false charges on food10's training images.
"""
_MIN_FOOD_MARGIN = 0.2
"""A recognised name is this much more similar to a food than to any other entry.

Of model-written probes, all codes and most brands were below it, and most dishes above it.
"""
_MAX_NAME_SIMILARITY = 0.85
"""Variants of a product, such as two milks of one brand, are more similar than this."""
_NAME_SHARPNESS = 20
"""The inverse temperature of a name's distribution. The better of 10 and 20."""
_NAME_WEIGHT_PER_SAMPLE = 0.5
"""Each sample multiplies the weight of its class's name by this. A heuristic."""
_MAX_IMAGE_COSINE = 0.15
"""Few images are more similar to a text. It bounds a feature to the range of its fit."""
_MAX_GUESS_PROBABILITY = 0.5
"""The highest probability of a class that has no samples and an insufficient name."""
_MAX_CACHED_NAMES = 4096
"""Every change assesses every name, so their distributions are cached, at 14 kB each."""


class NameStatus(Enum):
    """Whether a class can be recognised from its name."""

    SUFFICIENT = "sufficient"
    UNRECOGNIZED = "unrecognized"
    """The name describes no food: it is a code, a brand, or a word that the encoder lacks."""
    AMBIGUOUS = "ambiguous"
    """The name is almost the same as another class's."""


def assess_names(gallery: Gallery, settings: LearnerSettings) -> list[NameStatus | None]:
    """Return the status of each class's name, or None if it has no name embedding."""
    statuses: list[NameStatus | None] = [None] * len(gallery)
    indices, embeddings = _collect_names(gallery)
    if not len(indices):
        return statuses
    centred = _centre_embeddings(embeddings)
    food_margins = [_compare_with_vocabulary(embedding.tobytes())[0] for embedding in embeddings]
    name_similarities = (centred @ centred.T - np.eye(len(centred))).max(axis=1)
    for index, margin, similarity in zip(indices, food_margins, name_similarities, strict=True):
        if margin < _MIN_FOOD_MARGIN or not settings.text_aligned_columns:
            statuses[index] = NameStatus.UNRECOGNIZED
        elif similarity > _MAX_NAME_SIMILARITY:
            statuses[index] = NameStatus.AMBIGUOUS
        else:
            statuses[index] = NameStatus.SUFFICIENT
    return statuses


def _collect_names(gallery: Gallery) -> tuple[IntArray, FloatArray]:
    """Return the indices of the classes that have a name embedding, and those embeddings."""
    names = {i: c.name_embedding for i, c in enumerate(gallery) if c.name_embedding is not None}
    return np.array(list(names), int), np.array(list(names.values()), np.float32)


def _centre_embeddings(text_embeddings: FloatArray) -> FloatArray:
    """Return unit embeddings without the large component that all prompts share."""
    return l2_normalize(text_embeddings - _get_vocabulary_mean())


@cache
def _get_vocabulary_mean() -> FloatArray:
    mean: FloatArray = load_vocabulary_embeddings().mean(axis=0)
    return mean


@cache
def _get_centred_vocabulary() -> FloatArray:
    return _centre_embeddings(load_vocabulary_embeddings())


@lru_cache(_MAX_CACHED_NAMES)
def _compare_with_vocabulary(name_embedding: bytes) -> tuple[float, FloatArray]:
    """Return a name's food margin, and the square root of its distribution."""
    centred = _centre_embeddings(np.frombuffer(name_embedding, np.float32))
    similarities, is_food = _get_centred_vocabulary() @ centred, load_food_mask()
    distribution = vocabulary_score.compute_softmax(_NAME_SHARPNESS * similarities)
    return float(similarities[is_food].max() - similarities[~is_food].max()), np.sqrt(distribution)


@dataclass(frozen=True)
class _NameScorer:
    """Names, with their distributions over the vocabulary."""

    columns: tuple[int, int]
    embeddings: FloatArray
    root_distributions: FloatArray

    def compute_probabilities(
        self, embeddings: FloatArray, log_priors: FloatArray, groups: IntArray | None
    ) -> FloatArray:
        """Return a probability for each image and name. See `vocabulary_score` for the weights."""
        images = vocabulary_score.ImageDescriptions(embeddings, self.columns)
        overlaps = images.compute_overlaps(self.root_distributions)
        log_overlaps = vocabulary_score.compute_log_overlaps(overlaps)
        margins = images.compute_text_margins(self.embeddings)
        shares = vocabulary_score.compute_softmax(90 * margins + 1.1 * log_overlaps + log_priors)
        top = np.arange(len(shares)), shares.argmax(axis=1)
        known_logits = (
            3.97
            + 0.18 * vocabulary_score.compute_top_margins(shares, log_overlaps[top], groups)
            + 0.58 * log_overlaps[top]
            + 31 * vocabulary_score.clip_text_margins(margins[top])
            + 24 * np.minimum(margins[top] + images.max_similarities[:, 0], _MAX_IMAGE_COSINE)
            - 4.63 * vocabulary_score.compute_class_density(len(self.embeddings))
        )
        return shares * compute_sigmoid(known_logits)[:, None]


@dataclass(frozen=True)
class ZeroShotClassifier(Predictor):
    """A classifier of classes that have samples, a name or both."""

    sample_classifier: Classifier | None
    sample_indices: IntArray
    """The index of each class of `sample_classifier`."""
    name_scorer: _NameScorer | None
    name_indices: IntArray
    """The index of each class of `name_scorer`."""
    name_weights: FloatArray
    """The weight of each class's name, which falls from 1 as the class gains samples."""
    is_guess: BoolArray
    """Marks the classes that have no samples and an insufficient name."""
    threshold: float

    @property
    def ball_count(self) -> int:
        """The number of balls in the cover."""
        return self.sample_classifier.ball_count if self.sample_classifier else 0

    def get_threshold(self, class_index: int) -> float:
        """Return the thresholds of names and of samples, averaged by the class's name weight."""
        name_weight = float(self.name_weights[class_index])
        return name_weight * _NAME_CONFIDENCE_THRESHOLD + (1 - name_weight) * self.threshold

    def may_predict(self, class_index: int) -> bool:
        """Return whether the class has samples or a sufficient name."""
        return not self.is_guess[class_index]

    def predict_probabilities(
        self,
        embeddings: FloatArray,
        menu_mask: BoolArray | None = None,
        groups: IntArray | None = None,
    ) -> FloatArray:
        """Return a probability for each embedding and class. A row's remainder to 1 is unknown."""
        odds = np.zeros((len(embeddings), len(self.is_guess)))
        menu_mask = np.ones(len(self.is_guess), bool) if menu_mask is None else menu_mask
        groups = np.arange(len(self.is_guess)) if groups is None else groups
        if self.sample_classifier:
            indices = self.sample_indices
            odds[:, indices] = (1 - self.name_weights[indices]) * _compute_odds(
                self.sample_classifier.predict_probabilities(
                    embeddings, menu_mask[indices], groups[indices]
                )
            )
        if self.name_scorer:
            indices = self.name_indices
            odds[:, indices] += self.name_weights[indices] * _compute_odds(
                self.name_scorer.compute_probabilities(
                    embeddings, compute_log_priors(menu_mask[indices]), groups[indices]
                )
            )
        probabilities: FloatArray = odds / (1 + odds.sum(axis=1, keepdims=True))
        probabilities[:, self.is_guess] *= _MAX_GUESS_PROBABILITY
        return probabilities


def _compute_odds(probabilities: FloatArray) -> FloatArray:
    """Return the odds of each class against "unknown"."""
    odds: FloatArray = probabilities / np.maximum(1 - probabilities.sum(axis=1)[:, None], 1e-9)
    return odds


def add_names(
    sample_classifier: Classifier | None, gallery: Gallery, settings: LearnerSettings
) -> Predictor | None:
    """Return the classifier of `gallery`, given that of its classes that have samples."""
    statuses = assess_names(gallery, settings)
    if not any(statuses):
        return sample_classifier
    sample_counts = np.array([len(samples) for samples in gallery])
    is_sufficient = np.array([status is NameStatus.SUFFICIENT for status in statuses])
    is_guess = (sample_counts == 0) & ~is_sufficient
    # An insufficient name still makes its class a candidate, until it has a sample.
    name_weights = np.where(is_sufficient | is_guess, _NAME_WEIGHT_PER_SAMPLE**sample_counts, 0)
    name_indices = np.flatnonzero(is_sufficient | is_guess)
    name_scorer = None
    if len(name_indices) and settings.text_aligned_columns:
        _, embeddings = _collect_names([gallery[index] for index in name_indices.tolist()])
        roots = np.stack([_compare_with_vocabulary(row.tobytes())[1] for row in embeddings])
        name_scorer = _NameScorer(settings.text_aligned_columns, embeddings, roots)
    return ZeroShotClassifier(
        sample_classifier,
        np.flatnonzero(sample_counts),
        name_scorer,
        name_indices,
        name_weights,
        is_guess,
        sample_classifier.threshold if sample_classifier else vocabulary_score.CONFIDENCE_THRESHOLD,
    )
