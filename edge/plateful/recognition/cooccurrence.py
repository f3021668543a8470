"""Re-ranking by which classes were on trays together.

Matsuda and Yanai, "Multiple-Food Recognition Considering Co-occurrence Employing Manifold
Ranking", ICPR 2012: r* = (I - aS)^-1 r, with S the column-normalised co-occurrence counts.
"""

from collections.abc import Sequence

import numpy as np

from plateful.domain.arrays import FloatArray
from plateful.learning.classifier import Prediction
from plateful.recognition.snapshot import Snapshot

_DAMPING = 0.5
"""The paper's `a`: the fraction of a class's score that propagates in each step."""
_SERIES_TERMS = 6
"""Terms of the Neumann series; the remainder is `_DAMPING ** 6`, under 2%."""
_PRIOR_WEIGHT = 8.0
"""Converts a propagated score to a likelihood ratio; a heuristic, not the paper's."""


def compute_cooccurrence_prior(snapshot: Snapshot, predictions: Sequence[Prediction]) -> FloatArray:
    """Return, for each item and class, the likelihood ratio (>= 1) that the other items give."""
    scores = np.zeros((len(predictions), len(snapshot.classes)))
    for row, prediction in enumerate(predictions):
        scores[row, prediction.ranking] = prediction.confidences
    pair_counts = snapshot.background.cooccurrence_counts if snapshot.background else {}
    if not pair_counts:
        return np.ones_like(scores)
    targets, sources = np.array([[snapshot.class_indices[i] for i in p] for p in pair_counts]).T
    weights = np.array(list(pair_counts.values()), float)
    weights /= np.bincount(sources, weights)[sources]
    # (I - aS)^-1 r - r as a Neumann series, since S is sparse.
    term, support = scores.sum(axis=0) - scores, np.zeros_like(scores)
    for _ in range(_SERIES_TERMS):
        contributions, term = _DAMPING * weights * term[:, sources], np.zeros_like(scores)
        np.add.at(term.T, targets, contributions.T)
        support += term
    return 1 + _PRIOR_WEIGHT * support / max(len(predictions) - 1, 1)
