"""Test graphs with random weights, input images for them, and a check of their features."""

import hashlib
from functools import cache

import numpy as np
import onnx.parser

from plateful.engines.protocol import Graph
from plateful.inference.densenet import get_block_widths, write_graph
from support.gpu.tensorrt_double import create_onnx_session
from support.random_densenet import create_random_weights

IMAGE_SIZE = 32


def _wrap_model(serialized_model, size, feature_count):
    return Graph(
        lambda: serialized_model, hashlib.sha256(serialized_model).hexdigest(), size, feature_count
    )


def create_graph(weights, precision="float16", size=IMAGE_SIZE):
    """Return the `Graph` of a DenseNet with `weights`."""
    serialized_model = write_graph(weights, size=size, precision=precision)
    return _wrap_model(serialized_model, size, sum(get_block_widths(weights)))


def create_mean_color_graph(precision):
    """Return a graph of global average pooling alone, over enough pixels to overflow FP16."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        mean (uint8[batch, {IMAGE_SIZE}, {IMAGE_SIZE}, 3] pixels) => (float[batch, 3] features) {{
            numbers = Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(precision))}>(pixels)
            planes = Transpose<perm = [0, 3, 1, 2]>(numbers)
            means = GlobalAveragePool(planes)
            flat = Flatten(means)
            features = Cast<to = {onnx.TensorProto.FLOAT}>(flat)
        }}""")
    return _wrap_model(model.SerializeToString(), IMAGE_SIZE, 3)


@cache
def create_tiny_graph(precision="float16", seed=0):
    """Return a tiny DenseNet with random weights."""
    return create_graph(create_random_weights(seed=seed), precision)


def create_images(count, seed=0, size=IMAGE_SIZE):
    """Return `count` noise images, each with its own tint so that their features differ."""
    rng = np.random.default_rng(seed)
    tints = rng.integers(0, 192, (count, 1, 1, 3))
    return (tints + rng.integers(0, 64, (count, size, size, 3))).astype(np.uint8)


def assert_features(features, graph, pixels, tolerance=0.005):
    """Assert that each row's relative L2 error against ONNX Runtime is below `tolerance`."""
    (expected,) = create_onnx_session(graph.read_model()).run(["features"], {"pixels": pixels})
    assert (features.dtype, features.shape) == (np.float32, expected.shape)
    errors = np.linalg.norm(features - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < tolerance, errors
