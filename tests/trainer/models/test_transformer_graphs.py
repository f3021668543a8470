"""The graphs that the device writes without PyTorch, against `transformers` on random weights."""

import numpy as np
import pytest
import torch
import transformers
from onnx.reference import ReferenceEvaluator

from plateful.inference import siglip
from plateful.inference.graph_writer import compute_pooling_weights
from plateful.inference.transformer import TransformerWriter
from support.random_transformer import RandomWeights, create_random_siglip_weights

_WIDTH = 128
_CONFIG = {
    "hidden_size": _WIDTH,
    "intermediate_size": 2 * _WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 224,
    "patch_size": 32,
}
_PIXELS = np.random.default_rng(0).integers(0, 256, (2, 224, 224, 3), np.uint8)


def run_graph(graph):
    return ReferenceEvaluator(graph).run(None, {"pixels": _PIXELS})[0]


def run_reference_model(model, weights):
    prefix = "vision_model."
    model.load_state_dict(
        {
            name: torch.from_numpy(weights[prefix + name.removeprefix(prefix)])
            for name in model.state_dict()
        }
    )
    with torch.no_grad():
        pixels = torch.from_numpy(_PIXELS).permute(0, 3, 1, 2) / 127.5 - 1
        return model.eval()(pixels, output_hidden_states=True)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("float16", 0.03)])
def test_siglip_graph_matches_transformers(precision, tolerance):
    weights = create_random_siglip_weights(_WIDTH)
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**_CONFIG))
    output = run_reference_model(model, weights)
    tokens = torch.nn.functional.layer_norm(output.hidden_states[1], [_WIDTH])
    average = compute_pooling_weights(7, 0.25).ravel() @ tokens.numpy()
    actual = run_graph(siglip.write_graph(weights, precision=precision, pooling_sigma=0.25))
    assert np.allclose(actual, np.hstack([output.pooler_output.numpy(), average]), atol=tolerance)


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
def test_encoder_with_class_token_matches_transformers(activation):
    weights = RandomWeights(_WIDTH)
    weights.add_patch_embedding("vision_model.embeddings", 7, 32, has_class_token=True)
    weights.add_encoder("vision_model.encoder")
    weights.add_layer_norm("vision_model.pre_layernorm")
    weights.add_layer_norm("vision_model.post_layernorm")
    writer = TransformerWriter(weights, "float32", epsilon=1e-5, activation=activation)
    x = writer.add_patch_embedding("vision_model.embeddings", [0.5] * 3, [0.5] * 3)
    x = writer.add_layer_norm(x, "vision_model.pre_layernorm")
    writer.add_output("tokens", writer.add_encoder(x, "vision_model.encoder"), 50, _WIDTH)
    config = transformers.OwlViTVisionConfig(**_CONFIG, hidden_act=activation)
    expected = run_reference_model(transformers.OwlViTVisionModel(config), weights)
    assert np.allclose(run_graph(writer.serialize("clip")), expected.last_hidden_state, atol=1e-4)
