"""Writes a DenseNet's ONNX graph from its weights, without PyTorch.

The architecture is that of Huang et al., "Densely Connected Convolutional Networks", CVPR 2017.

The input is `pixels` (uint8, batch x height x width x RGB). The output `features` (float32) is each
dense block's output after its final batch normalization (BN) and ReLU, averaged over the image.
With uniform pooling, the last block's columns equal timm's pooled features.
"""

import math
from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plateful.inference.graph_writer import GraphWriter, Precision, Weights, compute_pooling_weights

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
ALL_BLOCKS = (1, 2, 3, 4)
BN_EPSILON = 1e-5  # PyTorch's default.


def get_final_norm_name(block: int) -> str:
    """Return the name of the BN layer that follows dense block `block`."""
    return "features.norm5" if block == 4 else f"features.transition{block}.norm"


def fold_batch_norm(
    weights: Weights, norm_name: str
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the per-channel scale and shift that are equivalent to the BN layer `norm_name`."""
    variance = weights[f"{norm_name}.running_var"].astype(np.float64)
    scale = weights[f"{norm_name}.weight"] / np.sqrt(variance + BN_EPSILON)
    return scale, weights[f"{norm_name}.bias"] - weights[f"{norm_name}.running_mean"] * scale


def compute_stem_output_side(image_size: int) -> int:
    """Return the feature map's side after the stem, whose total stride is 4."""
    return math.ceil(image_size / 4)


class DenseNetWriter(GraphWriter):
    """A `GraphWriter` for DenseNet's layers."""

    def add_norm_relu(self, x: str, norm_name: str) -> str:
        """Add BN and ReLU."""
        scale, shift = fold_batch_norm(self.weights, norm_name)
        scaled = self.add_node("Mul", x, self.add_channel_constant(scale))
        return self.add_node("Relu", self.add_node("Add", scaled, self.add_channel_constant(shift)))

    def add_conv(self, x: str, kernel: NDArray[Any], *bias: str, stride: int = 1) -> str:
        """Add a convolution with "same" padding."""
        pads = [kernel.shape[-1] // 2] * 4
        return self.add_node(
            "Conv", x, self.add_constant(kernel), *bias, pads=pads, strides=[stride] * 2
        )

    def add_conv_norm_relu(
        self, x: str, kernel: NDArray[Any], norm_name: str, stride: int = 1
    ) -> str:
        """Add a convolution with BN folded into it, and ReLU."""
        scale, shift = fold_batch_norm(self.weights, norm_name)
        folded_kernel = kernel * scale[:, None, None, None]
        return self.add_node(
            "Relu", self.add_conv(x, folded_kernel, self.add_constant(shift), stride=stride)
        )

    def compute_stem_kernel(self, std: Sequence[float]) -> NDArray[Any]:
        """Return the first convolution's kernel, with the input scaling folded into it."""
        return np.asarray(self.weights["features.conv0.weight"] / 255 / np.reshape(std, (3, 1, 1)))

    def add_max_pool(self, x: str) -> str:
        """Add the stem's max pooling."""
        return self.add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def add_downsampling(self, x: str) -> str:
        """Add 2x2 average pooling.

        It commutes with a 1x1 convolution, and pooling first saves 3/4 of the convolution's work.
        """
        return self.add_node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])

    def list_layer_names(self, block: int) -> list[str]:
        """Return the names of the dense layers in `block`."""
        names = (f"features.denseblock{block}.denselayer{index}" for index in count(1))
        return list(takewhile(lambda name: f"{name}.conv1.weight" in self.weights, names))

    def add_dense_block(self, x: str, block: int) -> str:
        """Add a dense block, with its final BN and ReLU."""
        for layer_name in self.list_layer_names(block):
            y = self.add_norm_relu(x, f"{layer_name}.norm1")
            y = self.add_conv_norm_relu(
                y, self.weights[f"{layer_name}.conv1.weight"], f"{layer_name}.norm2"
            )
            y = self.add_conv(y, self.weights[f"{layer_name}.conv2.weight"])
            x = self.add_node("Concat", x, y, axis=1)
        return self.add_norm_relu(x, get_final_norm_name(block))

    def add_global_pooling(self, x: str, side: int, sigma: float | None) -> str:
        """Add weighted global average pooling."""
        # A MatMul with weights that sum to 1 cannot overflow in FP16. It also prevents OpenVINO
        # from running the block's concatenations in FP32, as it does before a plain average.
        x = self.add_reshape(x, 0, 0, -1)
        weights = self.add_constant(compute_pooling_weights(side, sigma).reshape(-1, 1))
        return self.add_node("MatMul", x, weights)

    def serialize_model(self, pooled_features: Sequence[str], blocks: Sequence[int]) -> bytes:
        """Add the output, and return the serialized model."""
        features = self.add_node("Flatten", self.add_node("Concat", *pooled_features, axis=1))
        self.add_output("features", features, sum(get_block_widths(self.weights, blocks)))
        return self.serialize("densenet")


def get_block_widths(weights: Weights, blocks: Sequence[int] = ALL_BLOCKS) -> tuple[int, ...]:
    """Return the feature count of each of `blocks`."""
    return tuple(len(weights[f"{get_final_norm_name(block)}.weight"]) for block in blocks)


def write_graph(
    weights: Weights,
    *,
    size: int = 224,
    precision: Precision = "float16",
    blocks: Sequence[int] = ALL_BLOCKS,
    pooling_sigma: float | None = None,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
) -> bytes:
    """Return the serialized graph of a DenseNet of any depth, from weights with timm's names."""
    writer = DenseNetWriter(weights, precision)
    x, kernel = writer.add_centered_input(size, mean), writer.compute_stem_kernel(std)
    x = writer.add_max_pool(writer.add_conv_norm_relu(x, kernel, "features.norm0", stride=2))
    side = compute_stem_output_side(size)
    pooled_features = []
    for block in range(1, max(blocks) + 1):
        x = writer.add_dense_block(x, block)
        if block in blocks:
            pooled_features.append(writer.add_global_pooling(x, side, pooling_sigma))
        if block < max(blocks):
            x = writer.add_downsampling(x)
            x = writer.add_conv(x, weights[f"features.transition{block}.conv.weight"])
            side //= 2
    return writer.serialize_model(pooled_features, blocks)
