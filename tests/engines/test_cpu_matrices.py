"""Large FP16 matrices, which the CPU engine does not convert to FP32."""

from contextlib import closing

import numpy as np

from plateful.engines.cpu import CpuEngine
from plateful.engines.protocol import Graph
from plateful.inference import siglip
from support.gpu.sample_graphs import assert_features, create_images
from support.random_transformer import create_random_siglip_weights


def test_wide_transformer_is_correct_after_first_inference():
    """SigLIP's pooling multiplies two constants."""
    model = siglip.write_graph(create_random_siglip_weights(width=768), pooling_sigma=0.25)
    graph, pixels = Graph(lambda: model, "", 224, 1536), create_images(1, size=224)
    with closing(CpuEngine(graph, force_float32=True)) as engine:
        first, second = (engine.compute_features(pixels) for _ in range(2))
    np.testing.assert_array_equal(second, first)
    assert_features(second, graph, pixels)
