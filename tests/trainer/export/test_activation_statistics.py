"""The activation statistics from which a transformer is quantized."""

from functools import partial

import numpy as np

from plateful.inference import siglip
from plateful_trainer.export.activation_statistics import compute_statistics
from support.gpu.sample_graphs import create_images
from support.random_transformer import create_random_siglip_weights


def test_compute_statistics_describes_each_encoder_layer_input():
    weights, layer = create_random_siglip_weights(), "vision_model.encoder.layers.1"
    weights[f"{layer}.layer_norm2.weight"][0] = 0
    weights[f"{layer}.layer_norm2.bias"][0] = 3
    statistics = compute_statistics(partial(siglip.write_graph, weights), create_images(2, 224))
    assert len(statistics) == 2 * 4
    np.testing.assert_allclose(statistics[f"{layer}.mlp.fc1"][:, 0], [3, 0], atol=0.01)
    assert (statistics[f"{layer}.self_attn"][1] > 0).all()
