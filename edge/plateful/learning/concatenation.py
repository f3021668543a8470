"""The concatenation of several networks' embeddings, and the key that describes its layout.

Each network's embedding is quantized and cached on its own, under the network's key, so it stays
valid in any bundle that has that network. An image's stored form is those embeddings end to end;
`fuse_quantized_embeddings` converts it to the gallery's form. With one network, the extractor key
is the network's key and the two forms are equal.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from plateful.domain.arrays import FloatArray, l2_normalize
from plateful.learning.gallery import (
    QuantizedEmbeddings,
    dequantize_embeddings,
    quantize_embeddings,
)

_NETWORK_SEPARATOR, _FIELD_SEPARATOR = " + ", "|"
_CHUNK_ROW_COUNT = 512
"""The rows converted to floating point at once, which bounds memory. A heuristic."""


def fuse_embeddings(embeddings: Sequence[FloatArray], weights: Sequence[float]) -> FloatArray:
    """Return the weighted concatenation of each network's unit `embeddings`, with unit norm."""
    if len(embeddings) == 1:
        return embeddings[0]
    pairs = zip(weights, embeddings, strict=True)
    return l2_normalize(np.concatenate([weight * part for weight, part in pairs], axis=-1))


def format_extractor_key(networks: Sequence[tuple[str, int, float]]) -> str:
    """Return the extractor key for the (key, embedding size, weight) of each network."""
    if len(networks) == 1:
        return networks[0][0]
    return _NETWORK_SEPARATOR.join(_FIELD_SEPARATOR.join(map(str, fields)) for fields in networks)


def _parse_extractor_key(extractor_key: str) -> list[tuple[str, slice, float]]:
    """Return the key, the columns and the weight of each network."""
    if _NETWORK_SEPARATOR not in extractor_key:
        return [(extractor_key, slice(None), 1.0)]
    networks = [part.split(_FIELD_SEPARATOR) for part in extractor_key.split(_NETWORK_SEPARATOR)]
    bounds = pairwise(accumulate((int(size) for _, size, _ in networks), initial=0))
    return [
        (key, slice(start, stop), float(weight))
        for (key, _, weight), (start, stop) in zip(networks, bounds, strict=True)
    ]


def list_network_keys(extractor_key: str) -> list[str]:
    """Return the key of each network in `extractor_key`, in order."""
    return [key for key, _, _ in _parse_extractor_key(extractor_key)]


def split_quantized_embedding(extractor_key: str, stored_embedding: bytes) -> dict[str, bytes]:
    """Return each network's part of `stored_embedding`, by network key."""
    return {
        key: stored_embedding[columns] for key, columns, _ in _parse_extractor_key(extractor_key)
    }


def fuse_quantized_embeddings(
    extractor_key: str, stored_embeddings: QuantizedEmbeddings
) -> QuantizedEmbeddings:
    """Return the gallery's form of `stored_embeddings`, which has one row per image.

    No scale is stored, so each network's part is scaled to a norm of its weight. The sums are of
    integers, so a row's result does not depend on the other rows or on the summation order.
    """
    if len(networks := _parse_extractor_key(extractor_key)) == 1:
        return stored_embeddings
    fused = np.empty_like(stored_embeddings)
    for start in range(0, len(fused), _CHUNK_ROW_COUNT):
        rows = slice(start, start + _CHUNK_ROW_COUNT)
        chunk = stored_embeddings[rows].astype(np.float64)
        for _, columns, weight in networks:
            squared_norms = np.square(chunk[:, columns]).sum(axis=1, keepdims=True)
            chunk[:, columns] *= weight / np.sqrt(np.maximum(squared_norms, 1))
        fused[rows] = quantize_embeddings(chunk)
    return fused


def compute_similarities(
    extractor_key: str, stored_embeddings: QuantizedEmbeddings, embedding: FloatArray
) -> FloatArray:
    """Return the cosine of the unit `embedding` with each row of `stored_embeddings`, once fused.

    It omits the rounding of `fuse_quantized_embeddings`, which costs much more than the products.
    """
    networks = _parse_extractor_key(extractor_key)
    similarities = sum(
        weight * (dequantize_embeddings(stored_embeddings[:, columns]) @ embedding[columns])
        for _, columns, weight in networks
    )
    return np.asarray(similarities / math.hypot(*(weight for _, _, weight in networks)))
