"""Writes a transformer whose encoder's linear layers are INT8.

A few channels and a few tokens have huge values, so a layer's input is quantized in three steps,
which its weights undo:

1. Each channel is centered, and its range is divided between the activations and the weights (Xiao
   et al., "SmoothQuant", ICML 2023). The statistics for this ship for the default weights.
2. Each group of channels is multiplied by a Hadamard matrix, which spreads an outlier over the
   group (Ashkboos et al., "QuaRot", NeurIPS 2024).
3. Each token is scaled to its own maximum at run time, so no image is clipped.

A linear layer is a 1x1 convolution. Without VNNI, OpenVINO's INT8 convolution is twice as fast as
FP32, and its INT8 MatMul is no faster.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import scipy.linalg
from numpy.typing import NDArray

from plateful.bundles.networks import Blob
from plateful.domain.arrays import FloatArray
from plateful.inference.quantization import MIN_RANGE, Int8Writer, compute_kernel_scale
from plateful.inference.transformer import (
    GELU_CUBIC_COEFFICIENT,
    Activation,
    Linear,
    TransformerWriter,
)

ActivationStatistics = Mapping[str, NDArray[Any]]
"""By `get_input_name`, each channel's mean in row 0, and its standard deviation in row 1."""

_MAX_LEVEL = 127
_GROUP_WIDTH = 32
"""Measured: 64 lowers the error by under a tenth, and costs 3% more time."""
_HADAMARD_MATRIX = scipy.linalg.hadamard(_GROUP_WIDTH, np.float32)
_DEVIATION_FLOOR = 0.1
"""The fraction of the median standard deviation that is added to each channel's. A heuristic."""


def get_input_name(layer: Linear) -> str:
    """Return the name of the input of `layer`. Queries, keys and values share theirs."""
    return re.sub(r"\.[qkv]_proj$", "", layer.name)


def get_statistics_path(weights_sha256: str) -> Path:
    """Return the path of the `ActivationStatistics` of the weights with this digest."""
    return Path(__file__).with_name("statistics") / f"{weights_sha256[:16]}.safetensors"


def write_int8_model(write_graph: Callable[..., bytes], weights_sha256: str) -> Blob | None:
    """Return the INT8 form of `write_graph`, or None if no statistics ship for its weights."""
    if not (path := get_statistics_path(weights_sha256)).is_file():
        return None
    create_writer = partial(Int8TransformerWriter, statistics=safetensors.numpy.load_file(path))
    return Blob.from_bytes(write_graph(create_writer=create_writer))


class Int8TransformerWriter(TransformerWriter, Int8Writer):
    """A `TransformerWriter` that quantizes each linear layer whose input has `statistics`."""

    def __init__(self, *arguments: Any, statistics: ActivationStatistics, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._statistics = statistics
        self._quantized_inputs: dict[str, tuple[str, str]] = {}

    def add_affine(self, x: str, layer: Linear) -> str:
        """Add `layer`. Its input `x` and its output have the graph's precision."""
        if (statistics := self._statistics.get(get_input_name(layer))) is None:
            return super().add_affine(x, layer)
        mean, deviation = statistics.astype(np.float32)
        scale = self._compute_channel_scale(layer, deviation)
        if x not in self._quantized_inputs:
            self._quantized_inputs[x] = self._add_quantization(x, mean, scale)
        quantized, token_scales = self._quantized_inputs[x]

        groups = (layer.matrix * (scale / _GROUP_WIDTH)).reshape(-1, _GROUP_WIDTH)
        kernel = (groups @ _HADAMARD_MATRIX).reshape(*layer.matrix.shape, 1)
        kernel_scale = compute_kernel_scale(kernel)
        kernel = np.rint(kernel / kernel_scale[:, None, None])
        y = self.add_node("Conv", quantized, self.add_quantized_kernel(kernel, kernel_scale))
        y = self.add_node("Mul", self.add_node("Transpose", y, perm=[0, 2, 1]), token_scales)
        y = self.add_node("Add", y, self.add_float32(layer.bias + layer.matrix @ mean))
        return self.add_cast(y, self.dtype)

    def add_activation(self, x: str, activation: Activation) -> str:
        """Add a GELU. Its tanh is written as a sigmoid, which OpenVINO computes faster."""
        if activation != "gelu_tanh":
            return super().add_activation(x, activation)
        slope = math.sqrt(8 / math.pi)
        y = self.add_node("Mul", x, x)
        y = self.add_node("Mul", y, self.add_float32(slope * GELU_CUBIC_COEFFICIENT))
        y = self.add_node("Mul", x, self.add_node("Add", y, self.add_float32(slope)))
        return self.add_node("Mul", x, self.add_node("Sigmoid", y))

    def _compute_channel_scale(self, layer: Linear, deviation: FloatArray) -> FloatArray:
        """Return the root of each input channel's `deviation` over the norm of its weights."""
        name = get_input_name(layer)
        names = [name] if name == layer.name else [f"{name}.{key}_proj" for key in "qkv"]
        matrices = (self.weights[f"{name}.weight"] for name in names)
        norms = np.sqrt(sum(np.einsum("ij,ij->j", m, m, dtype=np.float32) for m in matrices))
        floor = _DEVIATION_FLOOR * np.median(deviation) + MIN_RANGE
        return np.asarray(np.sqrt((deviation + floor) / (norms + MIN_RANGE)))

    def _add_quantization(self, x: str, mean: FloatArray, scale: FloatArray) -> tuple[str, str]:
        """Add the three steps, and return the result, channels first, and each token's scale."""
        x = self.add_node("Mul", self.add_cast(x, np.float32), self.add_float32(1 / scale))
        x = self.add_node("Add", x, self.add_float32(-mean / scale))
        groups = self.add_reshape(x, 0, -1, _GROUP_WIDTH)
        groups = self.add_node("MatMul", groups, self.add_float32(_HADAMARD_MATRIX))
        x = self.add_reshape(groups, 0, -1, len(mean))
        peaks = self.add_node("ReduceMax", self.add_node("Abs", x), axes=[-1])
        peaks = self.add_node("Max", peaks, self.add_float32(MIN_RANGE))
        token_scales = self.add_node("Mul", peaks, self.add_float32(1 / _MAX_LEVEL))
        x = self.add_rounding(self.add_node("Div", x, token_scales))
        return self.add_node("Transpose", x, perm=[0, 2, 1]), token_scales
