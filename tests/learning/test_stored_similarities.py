"""Similarities to embeddings in their stored form."""

import numpy as np
import pytest

from plateful.learning import concatenation
from plateful.learning.gallery import dequantize_embeddings


@pytest.mark.parametrize("networks", [[("a", 500, 1)], [("a", 300, 0.6), ("b", 200, 1)]])
def test_compute_similarities_equals_products_of_fused_embeddings(networks):
    key = concatenation.format_extractor_key(networks)
    stored = np.random.default_rng(0).integers(-40, 127, (20, 500), np.int8)
    stored[::2, :300] //= 4
    fused = dequantize_embeddings(concatenation.fuse_quantized_embeddings(key, stored))
    actual = concatenation.compute_similarities(key, stored, fused[0])
    np.testing.assert_allclose(actual, fused @ fused[0], atol=1e-3)
