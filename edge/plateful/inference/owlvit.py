"""Writes OWL-ViT's image tower and heads as an ONNX graph, from weights with Hugging Face's names.

Minderer et al., "Simple Open-Vocabulary Object Detection with Vision Transformers", ECCV 2022. The
graph has no text tower: queries are applied to its class embeddings afterwards.
"""

from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from plateful.bundles.detector import DetectorModel, DetectorSettings, get_output_shapes
from plateful.bundles.networks import Blob
from plateful.domain.arrays import FloatArray, PixelArray
from plateful.engines.cpu import CpuEngine
from plateful.engines.protocol import Graph
from plateful.errors import BadBundle
from plateful.imaging.synthetic_dishes import DISHES, draw_dish
from plateful.inference.graph_writer import Precision, Weights
from plateful.inference.tensor_files import TensorFile
from plateful.inference.transformer import TransformerWriter, WriterFactory, get_patch_grid
from plateful.inference.transformer_int8 import write_int8_model
from plateful.inference.weights import OWLVIT

_TOWER = "owlvit.vision_model"
_EMBEDDINGS = f"{_TOWER}.embeddings"
# From the model's published configuration.
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LAYER_NORM_EPSILON = 1e-5
_LOGIT_EPSILON = 1e-4


def write_graph(
    weights: Weights,
    precision: Precision = "float16",
    create_writer: WriterFactory = TransformerWriter,
) -> bytes:
    """Return the serialized model, with the outputs of `get_output_shapes`."""
    writer = create_writer(weights, precision, epsilon=_LAYER_NORM_EPSILON, activation="quick_gelu")
    side, _ = get_patch_grid(weights, _EMBEDDINGS)
    x = writer.add_patch_embedding(_EMBEDDINGS, _MEAN, _STD)
    x = writer.add_encoder(writer.add_layer_norm(x, f"{_TOWER}.pre_layernorm"), f"{_TOWER}.encoder")
    x = writer.add_layer_norm(x, f"{_TOWER}.post_layernorm")
    class_token, patch_tokens = writer.add_slice(x, 0, 1), writer.add_slice(x, 1, 1 + side * side)
    tokens = writer.add_layer_norm(writer.add_node("Mul", patch_tokens, class_token), "layer_norm")

    x = tokens
    for name in "dense0", "dense1":
        x = writer.add_activation(writer.add_linear(x, f"box_head.{name}"), "gelu")
    bias = writer.add_float32(_compute_box_bias(side)[None])
    box_logits = writer.add_node("Add", writer.add_linear(x, "box_head.dense2"), bias)
    scales = writer.add_node("Elu", writer.add_linear(tokens, "class_head.logit_scale"))
    outputs = {
        "boxes": writer.add_node("Sigmoid", box_logits),
        "tokens": tokens,
        "class_embeddings": writer.add_l2_normalization(
            writer.add_linear(tokens, "class_head.dense0")
        ),
        "logit_shifts": writer.add_linear(tokens, "class_head.logit_shift"),
        "logit_scales": writer.add_node("Add", scales, writer.add_float32([[[1]]])),
    }
    for name, shape in _get_output_shapes(weights).items():
        writer.add_output(name, outputs[name], *shape)
    return writer.serialize("owlvit")


def _get_output_shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    side, _ = get_patch_grid(weights, _EMBEDDINGS)
    return get_output_shapes(side * side, len(weights["layer_norm.weight"]))


def _compute_box_bias(side: int) -> FloatArray:
    """Return the logits of each cell's prior box: one cell large, at its bottom right corner."""
    rows, columns = np.divmod(np.arange(side * side), side)
    ones = np.ones_like(rows)
    boxes = np.stack([columns + 1, rows + 1, ones, ones], axis=1) / side
    logits = np.log(boxes + _LOGIT_EPSILON) - np.log1p(_LOGIT_EPSILON - boxes)
    return np.asarray(logits, np.float32)


def create_detector_model(weights_path: Path, weights_sha256: str) -> DetectorModel:
    """Return the detector of a safetensors file, with reference outputs from the CPU in FP32."""
    try:
        weights = TensorFile(weights_path)
        side, patch_size = get_patch_grid(weights, _EMBEDDINGS)
        model, shapes = Blob.from_bytes(write_graph(weights)), _get_output_shapes(weights)
        int8_model = write_int8_model(partial(write_graph, weights), weights_sha256)
    except (KeyError, ValueError) as error:
        raise BadBundle(f"{weights_path} does not hold OWL-ViT's weights: {error}") from None
    del weights  # Unmaps the file, which lowers the peak memory.
    pixels = _draw_reference_tray(side * patch_size)
    graph = Graph(model.read, model.sha256, side * patch_size, shapes, max_batch_size=1)
    with closing(CpuEngine(graph, force_float32=True)) as engine:
        outputs = engine.compute_outputs(pixels)
    return DetectorModel(
        OWLVIT.repository if weights_sha256 == OWLVIT.sha256 else "owlvit",
        DetectorSettings(weights_sha256),
        model,
        pixels,
        {name: array.astype(np.float16) for name, array in outputs.items()},
        int8_model,
    )


def _draw_reference_tray(size: int) -> PixelArray:
    """Return a batch of one image, with a synthetic dish in each quadrant."""
    image, half = Image.new("RGB", (size, size)), size // 2
    for index, dish in enumerate(list(DISHES)[:4]):
        row, column = divmod(index, 2)
        image.paste(draw_dish(dish, 0).resize((half, half)), (column * half, row * half))
    return np.asarray(image)[None]
