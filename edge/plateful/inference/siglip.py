"""Writes the ONNX graph of SigLIP 2's image encoder (Tschannen et al., 2025) from its weights.

The input is `pixels` (uint8, batch x height x width x RGB). The output `features` (float32) has two
blocks: the pooled embedding, which is comparable with text embeddings, and the weighted average of
an intermediate layer's patch tokens, which keep the appearance that separates similar products.
"""

from plateful.inference.graph_writer import Precision, Weights, compute_pooling_weights
from plateful.inference.transformer import TransformerWriter, WriterFactory, get_patch_grid

_EMBEDDINGS = "vision_model.embeddings"
_PIXEL_MEAN = _PIXEL_STD = (0.5, 0.5, 0.5)
_LAYER_NORM_EPSILON = 1e-6
_TOKEN_DEPTH = 0.75
"""The fraction of the layers before the averaged tokens: 9 of 12, the best of 6, 9 and 12."""


def get_image_size(weights: Weights) -> int:
    """Return the side of the input, in pixels."""
    side, patch_size = get_patch_grid(weights, _EMBEDDINGS)
    return side * patch_size


def get_block_widths(weights: Weights) -> tuple[int, int]:
    """Return the feature count of each block."""
    width = len(weights["vision_model.post_layernorm.weight"])
    return width, width


def write_graph(
    weights: Weights,
    *,
    precision: Precision = "float16",
    pooling_sigma: float | None = None,
    create_writer: WriterFactory = TransformerWriter,
) -> bytes:
    """Return the serialized graph, from weights with the names of Hugging Face's `SiglipModel`."""
    writer = create_writer(weights, precision, epsilon=_LAYER_NORM_EPSILON, activation="gelu_tanh")
    x = writer.add_patch_embedding(_EMBEDDINGS, _PIXEL_MEAN, _PIXEL_STD)
    hidden_states = writer.add_encoder_layers(x, "vision_model.encoder")
    x = writer.add_layer_norm(hidden_states[-1], "vision_model.post_layernorm")
    pooled = writer.add_attention_pooling(x, "vision_model.head")
    width, _ = get_block_widths(weights)
    tokens = writer.add_node(
        "LayerNormalization",
        hidden_states[int(_TOKEN_DEPTH * (len(hidden_states) - 1))],
        writer.add_float32([1] * width),
        writer.add_float32([0] * width),
    )
    side, _ = get_patch_grid(weights, _EMBEDDINGS)
    pooling_weights = compute_pooling_weights(side, pooling_sigma).reshape(1, 1, -1)
    average = writer.add_node("MatMul", writer.add_float32(pooling_weights), tokens)
    features = writer.add_node("Flatten", writer.add_node("Concat", pooled, average, axis=1))
    writer.add_output("features", features, sum(get_block_widths(weights)))
    return writer.serialize("siglip")
