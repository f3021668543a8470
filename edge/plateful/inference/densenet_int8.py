"""Writes a DenseNet's INT8 graph from its weights alone (data-free quantization).

The BN statistics give each channel's range, so each uses all 256 levels without calibration images.
A block's channels are concatenated in quantized form, so BN, ReLU and requantization are one pass
over bytes.

Ranges and bias correction from BN statistics are as in Nagel et al., "Data-Free Quantization
Through Weight Equalization and Bias Correction", ICCV 2019.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from plateful.inference import densenet
from plateful.inference.densenet import fold_batch_norm, get_final_norm_name
from plateful.inference.graph_writer import Weights, compute_pooling_weights
from plateful.inference.quantization import MIN_RANGE, Int8Writer, compute_kernel_scale

Vector = NDArray[np.float64]

_BLOCK_RANGE_SIGMAS = (7, 9, 9, 12)
"""Each block's clipping range, in standard deviations.

A heuristic: activations are heavy-tailed, and clipping error costs more than rounding error.
"""
_BOTTLENECK_RANGE_SIGMAS = 7
"""The same for the bottleneck activations in each dense layer."""
_MIN_BATCH_NORM_SCALE = 1e-4
"""A BN layer with a smaller scale is taken to ignore the channel. A heuristic."""


@dataclass(frozen=True)
class _Quantization:
    """Per-channel affine quantization parameters: value = `scale` * quantized + `offset`."""

    scale: Vector
    offset: Vector

    @classmethod
    def from_range(cls, low: Vector, high: Vector) -> "_Quantization":
        """Return the parameters that map -128 to `low` and 127 to `high`."""
        scale = np.maximum(high - low, MIN_RANGE) / 255
        return cls(scale, low + 128 * scale)

    def __getitem__(self, channels: slice) -> "_Quantization":
        return _Quantization(self.scale[channels], self.offset[channels])

    @property
    def bounds(self) -> NDArray[np.float64]:
        """The values that -128 and 127 represent."""
        return np.stack([self.offset - 128 * self.scale, self.offset + 127 * self.scale])


def _round_kernel(kernel: Vector) -> Vector:
    """Round `kernel` to INT8, preserving each window's sum, since its inputs are correlated.

    The weights that are nearest to a tie are rounded in the other direction.
    """
    taps = kernel.reshape(*kernel.shape[:2], -1)
    quantized = np.rint(taps)
    sum_error = np.rint((taps - quantized).sum(axis=2, keepdims=True))
    ranks = np.argsort(np.argsort(np.sign(sum_error) * (quantized - taps)))
    quantized += np.sign(sum_error) * (ranks < np.abs(sum_error))
    return np.asarray(quantized.reshape(kernel.shape))


class _Int8GraphWriter(densenet.DenseNetWriter, Int8Writer):
    """An `Int8Writer` for DenseNet's layers."""

    def add_quantized_conv(
        self,
        x: str,
        input_quantization: _Quantization,
        input_mean: Vector,
        kernel: NDArray[Any],
        bias: Any,
        output_quantization: _Quantization,
        stride: int = 1,
    ) -> str:
        """Add a convolution with INT8 weights.

        The bias corrects the mean error that rounding the weights causes at `input_mean`.
        """
        bias = (
            bias + kernel.sum(axis=(2, 3)) @ input_mean - output_quantization.offset
        ) / output_quantization.scale
        kernel = (
            kernel
            * input_quantization.scale[:, None, None]
            / output_quantization.scale[:, None, None, None]
        )
        kernel_scale = compute_kernel_scale(kernel)
        quantized_kernel = _round_kernel(kernel / kernel_scale[:, None, None, None])
        bias -= kernel_scale * (
            quantized_kernel.sum(axis=(2, 3))
            @ ((input_mean - input_quantization.offset) / input_quantization.scale)
        )
        weights = self.add_quantized_kernel(quantized_kernel, kernel_scale)
        pads, strides = [int(kernel.shape[-1] == 3)] * 4, [stride] * 2
        return self.add_node(
            "Conv", x, weights, self.add_constant(bias), pads=pads, strides=strides
        )

    def add_quantized_norm_relu(
        self, x: str, input_quantization: _Quantization, norm_name: str
    ) -> tuple[str, _Quantization]:
        """Add BN and ReLU, and return the tensor and its quantization.

        -128 represents zero, so saturation implements the ReLU.
        """
        scale, shift = fold_batch_norm(self.weights, norm_name)
        input_quantization = input_quantization[: len(scale)]
        output_quantization = _Quantization.from_range(
            0 * scale, (scale * input_quantization.bounds + shift).max(axis=0)
        )
        multiplier = scale * input_quantization.scale / output_quantization.scale
        addend = scale * input_quantization.offset + shift - output_quantization.offset
        x = self.add_node("Mul", x, self.add_channel_constant(multiplier))
        x = self.add_node("Add", x, self.add_channel_constant(addend / output_quantization.scale))
        return self.add_rounding(x), output_quantization

    def compute_norm_statistics(self, norm_name: str) -> tuple[Vector, Vector, Vector]:
        """Return a BN output's mean and standard deviation, and its mean after ReLU if Gaussian."""
        mean, variance = (
            self.weights[f"{norm_name}.{part}"].astype(float) for part in ("bias", "running_var")
        )
        std = np.abs(fold_batch_norm(self.weights, norm_name)[0]) * np.sqrt(variance) + 1e-12
        z = mean / std
        return mean, std, mean * ndtr(z) + std * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)

    def compute_block_quantization(self, block: int) -> _Quantization:
        """Return the quantization of a block's concatenated channels.

        The range excludes values that every ReLU of the block maps to zero.
        """
        final_norm_name = get_final_norm_name(block)
        mean = self.weights[f"{final_norm_name}.running_mean"].astype(float)
        half_range = _BLOCK_RANGE_SIGMAS[block - 1] * np.sqrt(
            self.weights[f"{final_norm_name}.running_var"].astype(float)
        )
        min_threshold = mean.copy()
        layer_norm_names = [f"{layer_name}.norm1" for layer_name in self.list_layer_names(block)]
        for norm_name in [*layer_norm_names, final_norm_name]:
            scale, shift = fold_batch_norm(self.weights, norm_name)
            threshold = np.divide(-shift, scale, out=np.full(len(scale), -np.inf), where=scale > 0)
            threshold[np.abs(self.weights[f"{norm_name}.weight"]) < _MIN_BATCH_NORM_SCALE] = np.inf
            min_threshold[: len(threshold)] = np.minimum(min_threshold[: len(threshold)], threshold)
        low = np.maximum(min_threshold, mean - half_range)
        if block == 1:  # Saturation implements the stem's ReLU.
            low[: len(self.weights["features.norm0.weight"])] = 0
        return _Quantization.from_range(low, mean + half_range)

    def add_stem(
        self,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        output_quantization: _Quantization,
    ) -> str:
        """Add the stem. After padding with the mean color, each pixel value is one INT8 level."""
        input_quantization = _Quantization(np.ones(3), 128 - 255 * np.array(mean))
        x = self.add_node(
            "Pad",
            self.add_centered_input(size, mean),
            self.add_constant(np.array([0, 0, 3, 3] * 2), np.int64),
        )
        x = self.add_rounding(
            self.add_node("Sub", x, self.add_channel_constant(input_quantization.offset))
        )
        scale, shift = fold_batch_norm(self.weights, "features.norm0")
        kernel = self.compute_stem_kernel(std) * scale[:, None, None, None]
        x = self.add_quantized_conv(
            x,
            input_quantization,
            np.zeros(3),
            kernel,
            shift,
            output_quantization[: len(scale)],
            stride=2,
        )
        return self.add_rounding(self.add_max_pool(self.add_rounding(x)))

    def add_dense_layer(self, x: str, quantization: _Quantization, name: str) -> str:
        """Add a dense layer, and concatenate its output to `x`."""
        y, input_quantization = self.add_quantized_norm_relu(x, quantization, f"{name}.norm1")
        scale, shift = fold_batch_norm(self.weights, f"{name}.norm2")
        norm_mean, std, relu_mean = self.compute_norm_statistics(f"{name}.norm2")
        # Zero must quantize to 0 here, because the 3x3 convolution pads with 0.
        high = np.maximum(norm_mean + _BOTTLENECK_RANGE_SIGMAS * std, 1e-3 * std + MIN_RANGE)
        bottleneck_quantization = _Quantization(high / 127, 0 * high)
        kernel = self.weights[f"{name}.conv1.weight"] * scale[:, None, None, None]
        y = self.add_quantized_conv(
            y,
            input_quantization,
            self.compute_norm_statistics(f"{name}.norm1")[2],
            kernel,
            shift,
            bottleneck_quantization,
        )
        y = self.add_rounding(self.add_node("Relu", y))
        kernel, width = self.weights[f"{name}.conv2.weight"], len(input_quantization.scale)
        y = self.add_quantized_conv(
            y,
            bottleneck_quantization,
            relu_mean,
            kernel,
            0,
            quantization[width : width + len(kernel)],
        )
        return self.add_node("Concat", x, self.add_rounding(y), axis=1)

    def add_quantized_pooling(
        self, x: str, quantization: _Quantization, side: int, sigma: float | None
    ) -> str:
        """Add weighted global average pooling, and dequantize the result."""
        x = self.add_node(
            "Mul", x, self.add_constant(compute_pooling_weights(side, sigma)[None, None])
        )
        x = self.add_node("ReduceSum", x, self.add_constant(np.array([2, 3]), np.int64), keepdims=0)
        return self.add_node(
            "Add",
            self.add_node("Mul", x, self.add_constant(quantization.scale)),
            self.add_constant(quantization.offset),
        )


def write_graph(
    weights: Weights,
    *,
    size: int = 224,
    blocks: Sequence[int] = densenet.ALL_BLOCKS,
    pooling_sigma: float | None = None,
    mean: Sequence[float] = densenet.IMAGENET_MEAN,
    std: Sequence[float] = densenet.IMAGENET_STD,
) -> bytes:
    """Return the serialized INT8 graph. The parameters are those of `densenet.write_graph`."""
    writer = _Int8GraphWriter(weights, "float32")
    quantization = writer.compute_block_quantization(1)
    side = densenet.compute_stem_output_side(size)
    pooled_features = []
    x = writer.add_stem(size, mean, std, quantization)
    for block in range(1, max(blocks) + 1):
        for layer_name in writer.list_layer_names(block):
            x = writer.add_dense_layer(x, quantization, layer_name)
        x, block_output_quantization = writer.add_quantized_norm_relu(
            x, quantization, get_final_norm_name(block)
        )
        if block in blocks:
            pooled_features.append(
                writer.add_quantized_pooling(x, block_output_quantization, side, pooling_sigma)
            )
        if block < max(blocks):
            kernel = weights[f"features.transition{block}.conv.weight"]
            quantization = writer.compute_block_quantization(block + 1)
            x = writer.add_rounding(writer.add_downsampling(x))
            relu_mean = writer.compute_norm_statistics(get_final_norm_name(block))[2]
            x = writer.add_quantized_conv(
                x, block_output_quantization, relu_mean, kernel, 0, quantization[: len(kernel)]
            )
            x, side = writer.add_rounding(x), side // 2
    return writer.serialize_model(pooled_features, blocks)
