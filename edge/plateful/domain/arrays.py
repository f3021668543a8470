"""Array type aliases, L2 normalisation and the logistic function."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]
PixelArray = NDArray[np.uint8]
NamedArrays = dict[str, NDArray[Any]]

_MAX_LOGIT = 20
"""Keeps a probability and its complement above zero."""


def l2_normalize(vectors: FloatArray) -> FloatArray:
    """Return `vectors` with unit norm along the last axis. A zero vector stays zero."""
    norms = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None]
    normalized: FloatArray = vectors / np.maximum(norms, 1e-12)
    return normalized


def compute_sigmoid(logits: FloatArray) -> FloatArray:
    """Return the logistic function of `logits`, in float64 and strictly between 0 and 1."""
    bounded_logits = np.clip(logits, -_MAX_LOGIT, _MAX_LOGIT).astype(np.float64)
    probabilities: FloatArray = 1 / (1 + np.exp(-bounded_logits))
    return probabilities
