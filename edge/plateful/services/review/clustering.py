"""Incremental clustering of queued items, so that a technician labels a new dish once.

An entry never moves to another cluster, so a cluster that a technician has seen can only grow.
"""

import math
from collections.abc import Sequence

import numpy as np

from plateful.domain.arrays import FloatArray
from plateful.learning.concatenation import compute_similarities, fuse_quantized_embeddings
from plateful.learning.gallery import Gallery, QuantizedEmbeddings, dequantize_embeddings

_MAX_DISTANCE_RATIO = 1.15
"""Of the expected within-class distance. Selected on training images of food10 and groceries:
a larger value mixes dishes, and a smaller one splits them."""
_MIN_DISTANCE_SPREADS = 0.5
"""A heuristic lower bound, for a gallery whose classes were each taught from one scene."""
_MAX_MEASURED_CLASSES, _MAX_MEASURED_SAMPLES = 64, 16
"""These heuristics bound the cost of `compute_max_distance`."""


def decode_stored_embeddings(extractor_key: str, stored: Sequence[bytes]) -> list[FloatArray]:
    """Return the unit embedding for each result of `Extractor.compute_quantized_embedding`."""
    if not stored:
        return []
    return list(
        dequantize_embeddings(fuse_quantized_embeddings(extractor_key, _stack_rows(stored)))
    )


def _stack_rows(stored: Sequence[bytes]) -> QuantizedEmbeddings:
    return np.frombuffer(b"".join(stored), np.int8).reshape(len(stored), -1)


def compute_max_distance(gallery: Gallery, spread: float) -> float:
    """Return the largest mean cosine distance at which an item joins a cluster.

    Packaged goods vary much less than dishes do. The expected distance between two images of a
    class is therefore the geometric mean of the gallery's and the prior, which is twice `spread`.
    """
    distances: list[float] = []
    for samples in [samples for samples in gallery if len(samples) > 1][:_MAX_MEASURED_CLASSES]:
        embeddings = dequantize_embeddings(samples.quantized_embeddings[:_MAX_MEASURED_SAMPLES])
        distances.append(
            1 - (embeddings @ embeddings.T)[np.triu_indices(len(embeddings), 1)].mean()
        )
    measured = max(float(np.median(distances or [2 * spread])), _MIN_DISTANCE_SPREADS * spread)
    return _MAX_DISTANCE_RATIO * math.sqrt(measured * 2 * spread)


def find_cluster(
    embedding: FloatArray,
    extractor_key: str,
    members: Sequence[tuple[int, bytes]],
    max_distance: float,
) -> int | None:
    """Return the cluster that `embedding` joins, by average linkage, or None for a new one.

    `members` has the cluster id and the stored embedding of each queued item.
    """
    if not members:
        return None
    cluster_ids, stored = zip(*members, strict=True)
    similarities = compute_similarities(extractor_key, _stack_rows(stored), embedding)
    unique_ids, indices = np.unique(cluster_ids, return_inverse=True)
    distances = np.bincount(indices, 1 - similarities) / np.bincount(indices)
    is_near = distances.min() <= max_distance
    return int(unique_ids[distances.argmin()]) if is_near else None
