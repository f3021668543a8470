"""The gallery: INT8 embeddings of all samples, grouped by class, with cross-validation folds."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from plateful.domain.arrays import BoolArray, FloatArray, IntArray, l2_normalize

QuantizedEmbeddings = NDArray[np.int8]

FOLD_COUNT = 3
"""A heuristic: each fold costs one more fit."""
NO_FOLD = FOLD_COUNT
"""The fold index that holds out no sample."""
_SCENE_DISTANCE_RATIO = 0.75
"""Samples within this fraction of the class's median distance form one scene. A heuristic."""
_MAX_CLUSTERED_SAMPLES = 192
"""A heuristic bound on quadratic cost. Later samples take their nearest neighbour's fold."""
_NO_ROWS: IntArray = np.zeros(0, int)


def quantize_embeddings(embeddings: FloatArray) -> QuantizedEmbeddings:
    """Return `embeddings` as symmetric INT8. Only the direction matters, so no scale is stored."""
    max_magnitudes = np.maximum(np.abs(embeddings).max(axis=-1, keepdims=True), 1e-12)
    quantized: QuantizedEmbeddings = np.rint(embeddings * (127 / max_magnitudes)).astype(np.int8)
    return quantized


def dequantize_embeddings(quantized_embeddings: QuantizedEmbeddings) -> FloatArray:
    """Return the embeddings as float32 with unit norm."""
    return l2_normalize(quantized_embeddings.astype(np.float32))


@dataclass(frozen=True, eq=False)
class ClassSamples:
    """One class's distinct samples, in a pseudo-random order that depends only on the images.

    Any prefix is therefore an unbiased subset, and the insertion order has no effect. `change_ids`
    records that order for the published ABACOC variants, which depend on it.
    """

    quantized_embeddings: QuantizedEmbeddings
    sample_ids: IntArray
    change_ids: IntArray
    name_embedding: FloatArray | None = None
    """The unit text embedding of the class's name. A class that has one may have no samples."""

    @classmethod
    def from_name(cls, name_embedding: FloatArray, embedding_size: int) -> "ClassSamples":
        """Return a class with no samples."""
        return cls(np.zeros((0, embedding_size), np.int8), _NO_ROWS, _NO_ROWS, name_embedding)

    def __len__(self) -> int:
        return len(self.quantized_embeddings)

    @cached_property
    def digest(self) -> bytes:
        """The SHA-256 of the embeddings, or of the name's if there are no samples."""
        if not len(self) and self.name_embedding is not None:
            return hashlib.sha256(self.name_embedding.tobytes()).digest()
        return hashlib.sha256(self.quantized_embeddings.tobytes()).digest()

    def find_rows_after(self, revision: int) -> IntArray:
        """Return the rows of the samples that the changes after `revision` added."""
        if self._last_change_id <= revision:
            return _NO_ROWS
        return np.flatnonzero(self.change_ids > revision)

    @cached_property
    def _last_change_id(self) -> int:
        return int(self.change_ids.max(initial=0))

    def get_digest(self, revision: int) -> bytes:
        """Return the `digest` of the samples of the changes up to `revision`; empty if none."""
        if not len(rows := self.find_rows_after(revision)):
            return self.digest if len(self) else b""
        if revision not in self._digest_cache:
            self._digest_cache[revision] = (
                self.drop_rows(rows).digest if len(rows) < len(self) else b""
            )
        return self._digest_cache[revision]

    @cached_property
    def _digest_cache(self) -> dict[int, bytes]:
        return {}

    def drop_rows(self, rows: IntArray) -> "ClassSamples":
        """Return the samples without `rows`."""
        if not len(rows):
            return self
        remaining = np.delete(np.arange(len(self)), rows)
        return ClassSamples(
            self.quantized_embeddings[remaining],
            self.sample_ids[remaining],
            self.change_ids[remaining],
            self.name_embedding,
        )

    def with_folds(self, folds: IntArray) -> "ClassSamples":
        """Return a copy that uses `folds` instead of computing its own."""
        copy = replace(self)
        vars(copy)["folds"] = folds
        return copy

    def select_columns(self, start: int, stop: int) -> "ClassSamples":
        """Return one fusion member's features, in the same folds. It is cached, with its sums."""
        if (start, stop) not in self._column_cache:
            selected = replace(self, quantized_embeddings=self.quantized_embeddings[:, start:stop])
            self._column_cache[start, stop] = selected.with_folds(self.folds)
        return self._column_cache[start, stop]

    @cached_property
    def _column_cache(self) -> dict[tuple[int, int], "ClassSamples"]:
        return {}

    @cached_property
    def folds(self) -> IntArray:
        """Each sample's fold index, or -1 for a class's only sample.

        This is grouped k-fold. Images of one scene are near duplicates, which would leak between
        training and validation, so average-linkage clustering assigns a scene to a single fold.
        """
        # A slow import, which classification does not need.
        from scipy.cluster.hierarchy import linkage

        if len(self) == 1:
            return np.array([-1])
        embeddings = dequantize_embeddings(self.quantized_embeddings)
        clustered = embeddings[:_MAX_CLUSTERED_SAMPLES]
        distances = np.maximum(1 - clustered @ clustered.T, 0)[np.triu_indices(len(clustered), 1)]
        max_distance = _SCENE_DISTANCE_RATIO * np.median(distances)
        scenes = _cut_dendrogram(linkage(distances, "average"), max_distance)
        if scenes.min() == scenes.max():
            scenes = np.arange(len(clustered))
        folds = np.full(len(clustered), -1)
        # The first fold varies by class, so that no fold gets the largest scene of every class.
        fold_order = np.roll(np.arange(FOLD_COUNT), int(self.quantized_embeddings[0].sum()))
        fold_sizes = dict.fromkeys(fold_order, 0)
        for scene, scene_size in Counter(scenes.tolist()).most_common():
            fold = min(fold_sizes, key=fold_sizes.__getitem__)
            folds[scenes == scene] = fold
            fold_sizes[fold] += scene_size
        nearest_rows = (embeddings[_MAX_CLUSTERED_SAMPLES:] @ clustered.T).argmax(axis=1)
        return np.concatenate([folds, folds[nearest_rows]])

    @cached_property
    def fold_sums(self) -> tuple[FloatArray, FloatArray]:
        """The sum and the count of the embeddings outside each fold. Row `NO_FOLD` has them all."""
        masks = (self.folds != np.arange(FOLD_COUNT + 1)[:, None]).astype(np.float32)
        return masks @ dequantize_embeddings(self.quantized_embeddings), masks.sum(axis=1)


def _cut_dendrogram(merges: FloatArray, max_distance: float) -> IntArray:
    """Return each leaf's cluster after the `merges` of SciPy's `linkage` up to `max_distance`.

    SciPy's `fcluster` does the same, but its validation costs more than clustering a small class.
    """
    clusters = np.arange(len(merges) + 1)
    for cluster, (first, second, distance, _) in enumerate(merges.tolist(), len(clusters)):
        if distance <= max_distance:
            clusters[(clusters == first) | (clusters == second)] = cluster
    return clusters


Gallery = Sequence[ClassSamples]
"""The samples of every class. A class's index is its label."""


def build_gallery(
    embeddings: FloatArray, labels: IntArray, digests: Sequence[bytes] = ()
) -> list[ClassSamples]:
    """Return the gallery of `embeddings`, whose `labels` must be consecutive from 0.

    With the stored images' `digests`, it equals a device's gallery after one change adds them all.
    """
    quantized = quantize_embeddings(embeddings)
    digests = digests or [hashlib.sha256(row.tobytes()).digest() for row in quantized]
    order = np.argsort([digest.hex() for digest in digests])
    class_rows = (order[labels[order] == label] for label in range(labels.max() + 1))
    return [ClassSamples(quantized[rows], rows, np.ones_like(rows)) for rows in class_rows]


def compute_class_means(gallery: Gallery, fold: int = NO_FOLD) -> tuple[FloatArray, FloatArray]:
    """Return each class's mean embedding and sample count, excluding the samples in `fold`."""
    counts = np.array([samples.fold_sums[1][fold] for samples in gallery])
    return np.stack([samples.fold_sums[0][fold] for samples in gallery]) / counts[:, None], counts


@dataclass(frozen=True)
class TrainingSubset:
    """A dequantised subset of a gallery, with one row for each sample."""

    embeddings: FloatArray
    labels: IntArray
    folds: IntArray

    @property
    def embedding_size(self) -> int:
        """The number of features in an embedding."""
        return int(self.embeddings.shape[1])

    def __getitem__(self, rows: BoolArray | IntArray) -> "TrainingSubset":
        return TrainingSubset(self.embeddings[rows], self.labels[rows], self.folds[rows])


def select_training_subset(gallery: Gallery, max_samples: int) -> TrainingSubset:
    """Return at most `max_samples` samples, balanced over the classes that have two or more."""
    sizes = np.array([len(samples) if len(samples) > 1 else 0 for samples in gallery])
    labels = np.repeat(np.arange(len(gallery)), sizes)
    ranks = np.concatenate([np.arange(size) for size in sizes])
    selected_labels = labels[np.argsort(ranks, kind="stable")[:max_samples]]
    quotas = np.bincount(selected_labels, minlength=len(gallery))
    prefixes = list(zip(gallery, quotas, strict=True))
    return TrainingSubset(
        dequantize_embeddings(
            np.concatenate([samples.quantized_embeddings[:quota] for samples, quota in prefixes])
        ),
        np.repeat(np.arange(len(gallery)), quotas),
        np.concatenate([samples.folds[:quota] for samples, quota in prefixes]),
    )
