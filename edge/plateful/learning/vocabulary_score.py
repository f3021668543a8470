"""The vocabulary out-of-distribution (OOD) score, and the class probabilities that use it.

An image's distribution is the softmax of its similarities to the vocabulary's entries, and a
class's is the mean of its samples'. Their overlap, the Bhattacharyya coefficient, is low when
SigLIP2 would describe the two differently. It never reads a label. One atypical sample widens a
mean distribution, so a class also has an implied name, which describes only its mean embedding.

The probability of a class is P(class | known) x P(known), a softmax and a logistic model. Their
weights are constants, so a wrong label affects no unrelated class. They maximise the likelihood of
simulated devices with 1 to 260 classes, built from the training images of the benchmarks.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from plateful.domain.arrays import FloatArray, IntArray, compute_sigmoid, l2_normalize
from plateful.learning.calibration import compute_cosine_distances
from plateful.learning.gallery import (
    FOLD_COUNT,
    Gallery,
    compute_class_means,
    dequantize_embeddings,
)
from plateful.learning.vocabulary import load_vocabulary_embeddings

CONFIDENCE_THRESHOLD = 0.92
"""The minimum confidence of a label. On the simulated devices, 1 to 3% are then false charges."""

_IMAGE_SHARPNESS = 200
"""The inverse temperature of an image's distribution; better than SigLIP2's own, about 100."""
_MIN_EXPONENT = -40
"""Keeps float32 products clear of subnormal numbers, which are slow."""
_SAMPLE_BUDGET, _MIN_SAMPLES_PER_CLASS = 4096, 8
"""Bound the samples that the classes' distributions are computed from. Heuristics."""
_BATCH_SAMPLES = 512
"""Each product reads the whole vocabulary, so several small classes share one. A heuristic."""
_OVERLAP_OFFSET, _DISTANCE_OFFSET, _MIN_DISTANCE = 0.01, 0.02, 1e-3
"""Bound the logarithms of an overlap, of its or a cosine's distance from 1, and of a distance."""
_MIN_TEXT_MARGIN, _MIN_SELF_OVERLAP = -0.08, 0.4
"""Bound two features to the range that the weights were fitted on."""
_HALF_DENSITY_CLASS_COUNT, _SPARSE_CLASS_COUNT = 20, 8
_PRIOR_SPREAD = 0.06
"""Divided by a class's sample count and added to its spread, which few samples underestimate."""
_NEAREST_NEIGHBOUR_SHARPNESS = 8
"""The weight of the closeness when it alone ranks the classes."""


def compute_softmax(logits: FloatArray) -> FloatArray:
    """Return the softmax along the last axis, with no element equal to zero."""
    weights = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), _MIN_EXPONENT))
    probabilities: FloatArray = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


class ImageDescriptions:
    """A batch of image embeddings, compared with the vocabulary."""

    def __init__(self, embeddings: FloatArray, columns: tuple[int, int]) -> None:
        self._embeddings = l2_normalize(embeddings[:, slice(*columns)].astype(np.float32))
        similarities = self._embeddings @ load_vocabulary_embeddings().T
        self.max_similarities = similarities.max(axis=1, keepdims=True)
        self.distributions = compute_softmax(_IMAGE_SHARPNESS * similarities)

    def compute_overlaps(self, root_distributions: FloatArray) -> FloatArray:
        """Return the Bhattacharyya coefficient of each image and each row's distribution."""
        overlaps: FloatArray = np.sqrt(self.distributions) @ root_distributions.T
        return overlaps

    def compute_text_margins(self, text_embeddings: FloatArray) -> FloatArray:
        """Return each image's cosine with each text, less its highest one with an entry."""
        return self._embeddings @ text_embeddings.T - self.max_similarities

    def compute_implied_names(self) -> FloatArray:
        """Return the expected text embedding under each image's distribution."""
        return self.distributions @ load_vocabulary_embeddings()


def clip_text_margins(margins: FloatArray) -> FloatArray:
    """Return `margins` with a lower bound."""
    return np.maximum(margins, _MIN_TEXT_MARGIN)


def compute_log_overlaps(overlaps: FloatArray) -> FloatArray:
    """Return the bounded logarithm of Bhattacharyya coefficients."""
    log_overlaps: FloatArray = np.log(overlaps + _OVERLAP_OFFSET)
    return log_overlaps


def compute_class_density(class_count: int) -> float:
    """Return a value that rises from 0 to 1 with `class_count`.

    Among many classes an unknown item is more likely to resemble one, and a cosine in their span is
    more informative.
    """
    return class_count / (class_count + _HALF_DENSITY_CLASS_COUNT)


def compute_top_margins(
    shares: FloatArray, log_overlaps: FloatArray, groups: IntArray | None
) -> FloatArray:
    """Return the log-odds of each row's top class, or its group, against the other classes.

    A virtual competitor, which is strong if the top class's `log_overlaps` is low, bounds them. It
    is the only competitor on a device with one class.
    """
    top_indices = shares.argmax(axis=1)
    groups = np.arange(shares.shape[1]) if groups is None else groups
    top_shares = shares.sum(axis=1, where=groups == groups[top_indices, None])
    margins: FloatArray = -np.log(np.abs(1 / top_shares - 1) + np.exp(-10 - 3.6 * log_overlaps))
    return margins


@dataclass(frozen=True)
class ClassEvidence:
    """The similarities of a batch of embeddings to the classes, in the cover and outside it."""

    cosines: FloatArray
    """For each embedding and class, the cosine in the learnt metric."""
    exemplar_matches: FloatArray | float
    """The same shape, or 0: 1 for the image of an exemplar ball, falling to 0 for other images."""
    is_nearest_neighbour: bool
    """Whether `cosines` alone must decide the ranking."""
    class_means: FloatArray
    class_counts: FloatArray

    def compute_log_distances(self, embeddings: FloatArray, class_indices: IntArray) -> FloatArray:
        """Return the log cosine distance of each unprojected embedding from a class's mean."""
        distances = compute_cosine_distances(embeddings, self.class_means[class_indices])
        return np.log(np.maximum(distances, _MIN_DISTANCE))


@dataclass(frozen=True)
class VocabularyScorer:
    """The classes' distributions over the vocabulary."""

    columns: tuple[int, int]
    """See `LearnerSettings.text_aligned_columns`."""
    root_distributions: FloatArray
    """The square root of each class's distribution."""
    self_overlaps: FloatArray
    """The mean overlap of each class with its own samples. It is low for a class of many looks."""
    implied_names: FloatArray
    """`ImageDescriptions.compute_implied_names` of each class's mean embedding."""

    def compute_probabilities(
        self,
        embeddings: FloatArray,
        evidence: ClassEvidence,
        log_priors: FloatArray,
        groups: IntArray | None,
    ) -> FloatArray:
        """Return a probability for each embedding and class. A row's remainder to 1 is unknown."""
        images, matches = ImageDescriptions(embeddings, self.columns), evidence.exemplar_matches
        overlaps = np.clip(images.compute_overlaps(self.root_distributions), matches, 1)
        log_overlaps = compute_log_overlaps(overlaps)
        text_margins = clip_text_margins(images.compute_text_margins(self.implied_names))
        text_margins *= 1 - matches
        cosines = np.minimum(evidence.cosines, 1)
        closeness = -np.log(1 + _DISTANCE_OFFSET - cosines)
        mean_errors = evidence.class_counts**-0.5
        density = compute_class_density(len(mean_errors))
        if evidence.is_nearest_neighbour:
            logits = _NEAREST_NEIGHBOUR_SHARPNESS * closeness
        else:
            # Very near a class, as with packaged goods, appearance separates look-alikes well.
            nearness = -2 - evidence.compute_log_distances(embeddings, cosines.argmax(axis=1))
            logits = (
                np.maximum(0.38 - 1.56 * mean_errors + 5.8 * density, 0.5) * closeness
                + 6.67 * (1 - density) * np.clip(nearness, 0, 1.5)[:, None] * cosines
                + (1.82 - 0.53 * density) * log_overlaps
                + 44 * (1 - density) ** 2 * text_margins
                + 7.07 * mean_errors
            )
        shares = compute_softmax(logits.astype(np.float64) + log_priors)

        top_indices = shares.argmax(axis=1)
        top, top_errors = (np.arange(len(shares)), top_indices), mean_errors[top_indices]
        spreads = np.abs(1 - np.linalg.norm(evidence.class_means[top_indices], axis=1))
        # With few competitors and few samples, the overlap is the only evidence of an unknown item.
        sparsity = max(1 - len(mean_errors) / _SPARSE_CLASS_COUNT, 0) * top_errors**2
        known_logits = (
            6.6
            + 0.18 * compute_top_margins(shares, log_overlaps[top], groups)
            + (0.93 - 0.94 * top_errors + 1.2 * sparsity) * log_overlaps[top]
            + (64 - 59 * top_errors) * text_margins[top]
            - 0.5 * np.log(1 + _DISTANCE_OFFSET - overlaps[top])
            - 3.36 * np.log(np.maximum(self.self_overlaps[top_indices], _MIN_SELF_OVERLAP))
            + (1.16 * closeness[top] - 4.89) * density
            + 1.03 * np.log(spreads + _PRIOR_SPREAD * top_errors**2)
            + 0.2 * top_errors
        )
        return shares * compute_sigmoid(known_logits)[:, None]

    def add_samples(
        self,
        class_indices: IntArray,
        pending: dict[int, FloatArray],
        class_means: FloatArray,
        class_counts: FloatArray,
    ) -> "VocabularyScorer":
        """Return the scorer with the `pending` embeddings of each label added.

        `class_indices` has the new label of each class. The means and counts include `pending`.
        """

        def expand_rows(array: FloatArray) -> FloatArray:
            expanded = np.ones((len(class_counts), *array.shape[1:]), np.float32)
            expanded[class_indices] = array
            return expanded

        roots, names = expand_rows(self.root_distributions), expand_rows(self.implied_names)
        labels = list(pending)
        names[labels] = ImageDescriptions(class_means[labels], self.columns).compute_implied_names()
        for label, embeddings in pending.items():
            added = ImageDescriptions(embeddings, self.columns).distributions
            weight = len(added) / class_counts[label]
            roots[label] = np.sqrt((1 - weight) * roots[label] ** 2 + weight * added.mean(axis=0))
        return VocabularyScorer(self.columns, roots, expand_rows(self.self_overlaps), names)


def fit_vocabulary_scorers(gallery: Gallery, columns: tuple[int, int]) -> list[VocabularyScorer]:
    """Return the scorer without each fold, and then the scorer of all samples."""
    max_count = max(_SAMPLE_BUDGET // len(gallery), _MIN_SAMPLES_PER_CLASS)
    folds, entry_count = range(FOLD_COUNT + 1), len(load_vocabulary_embeddings())
    roots = [np.empty((len(gallery), entry_count), np.float32) for _ in folds]
    self_overlaps = np.empty((len(folds), len(gallery)), np.float32)
    for label, distributions in enumerate(_generate_distributions(gallery, columns, max_count)):
        for fold in folds:
            is_training = gallery[label].folds[:max_count] != fold
            training = distributions[is_training] if is_training.any() else distributions
            roots[fold][label] = np.sqrt(training.mean(axis=0))
            self_overlaps[fold, label] = np.mean(np.sqrt(training) @ roots[fold][label])
    names = (
        ImageDescriptions(compute_class_means(gallery, fold)[0], columns).compute_implied_names()
        for fold in folds
    )
    fields = zip(roots, self_overlaps, names, strict=True)
    return [VocabularyScorer(columns, *arrays) for arrays in fields]


def _generate_distributions(
    gallery: Gallery, columns: tuple[int, int], max_count: int
) -> Iterator[FloatArray]:
    """Yield the distributions of each class's first `max_count` samples."""
    batch_size = max(_BATCH_SAMPLES // max_count, 1)
    for start in range(0, len(gallery), batch_size):
        batch = [c.quantized_embeddings[:max_count] for c in gallery[start : start + batch_size]]
        images = ImageDescriptions(dequantize_embeddings(np.concatenate(batch)), columns)
        yield from np.split(images.distributions, np.cumsum(list(map(len, batch)))[:-1])
