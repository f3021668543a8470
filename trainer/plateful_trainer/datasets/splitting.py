"""A stratified holdout split that keeps near-duplicate images on the same side."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence, Set
from itertools import combinations

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

VALIDATION_FRACTION = 0.1
_BAND_COUNT = 4
"""Hashes at a Hamming distance below this are duplicates, and share one whole 16-bit band."""


def group_duplicates(hashes: Sequence[int]) -> list[int]:
    """Return a group id for each 64-bit hash; near duplicates share one.

    Candidate pairs come from multi-index hashing (Norouzi, Punjani and Fleet, CVPR 2012).
    """
    index_by_hash = {dhash: index for index, dhash in enumerate(dict.fromkeys(hashes))}
    buckets = defaultdict(list)
    for dhash in index_by_hash:
        for band in range(_BAND_COUNT):
            buckets[band, dhash >> 16 * band & 0xFFFF].append(dhash)
    edges = [
        (index_by_hash[a], index_by_hash[b])
        for bucket in buckets.values()
        for a, b in combinations(bucket, 2)
        if (a ^ b).bit_count() < _BAND_COUNT
    ]
    adjacency = coo_matrix(
        (np.ones(len(edges)), np.array(edges, int).reshape(-1, 2).T), (len(index_by_hash),) * 2
    )
    group_ids = connected_components(adjacency, directed=False)[1]
    return [int(group_ids[index_by_hash[dhash]]) for dhash in hashes]


def select_holdout(
    labels: Sequence[Hashable],
    hashes: Sequence[int],
    fraction: float = VALIDATION_FRACTION,
    ineligible: Set[int] = frozenset(),
) -> set[int]:
    """Return the indices to hold out: about `fraction` of each class, and at most half of it.

    The `ineligible` indices and their duplicates are never held out. The result depends only on
    the arguments, so every command makes the same split.
    """
    groups = defaultdict(list)
    for index, group_id in enumerate(group_duplicates(hashes)):
        groups[group_id].append(index)
    class_sizes, holdout_counts, holdout = Counter(labels), Counter[Hashable](), set()

    def compute_shuffle_key(indices: list[int]) -> bytes:
        return hashlib.sha256(str(min(hashes[index] for index in indices)).encode()).digest()

    for indices in sorted(groups.values(), key=compute_shuffle_key):
        group_counts = Counter(labels[index] for index in indices)
        if ineligible.isdisjoint(indices) and all(
            holdout_counts[label] < max(round(fraction * class_sizes[label]), 1)
            and holdout_counts[label] + count <= class_sizes[label] / 2
            for label, count in group_counts.items()
        ):
            holdout_counts += group_counts
            holdout.update(indices)
    return holdout
