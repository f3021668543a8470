"""Writes the ONNX graph of a transformer encoder from weights with Hugging Face's names.

The layers normalize their input (pre-LN), as in Dosovitskiy et al., "An Image is Worth 16x16
Words", ICLR 2021. Their count and their widths are read from the weights.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plateful.inference.graph_writer import GraphWriter, Precision, Weights

Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]

_HEAD_WIDTH = 64
"""The width of an attention head in ViT-B and CLIP, which the weights' shapes do not show."""
# The approximations of Hendrycks and Gimpel, "Gaussian Error Linear Units", 2016.
GELU_CUBIC_COEFFICIENT, _QUICK_GELU_SLOPE = 0.044715, 1.702


@dataclass(frozen=True)
class Linear:
    """A linear layer. `matrix` has a row for each output."""

    name: str
    matrix: NDArray[Any]
    bias: NDArray[Any]


def get_patch_grid(weights: Weights, prefix: str) -> tuple[int, int]:
    """Return the patch count along one side, and a patch's side in pixels."""
    # The integer root ignores a class token's position.
    side = math.isqrt(len(weights[f"{prefix}.position_embedding.weight"]))
    return side, weights[f"{prefix}.patch_embedding.weight"].shape[-1]


class TransformerWriter(GraphWriter):
    """A `GraphWriter` for transformers. Tokens have the shape batch x token x width.

    Its methods take and return FP32 tensors, because layer normalization, GELU's cube and L2
    normalization overflow in FP16. Only linear layers and attention use the graph's precision.
    """

    def __init__(
        self, weights: Weights, precision: Precision, *, epsilon: float, activation: Activation
    ) -> None:
        """`epsilon` is that of layer normalization, and `activation` that of each MLP."""
        super().__init__(weights, precision)
        self._epsilon, self._activation = epsilon, activation

    def add_float32(self, values: ArrayLike) -> str:
        """Add an FP32 initializer."""
        return self.add_constant(np.asarray(values), np.float32)

    def add_slice(self, x: str, start: int, stop: int, axis: int = 1) -> str:
        """Add the indices from `start` to `stop` of `axis`."""
        bounds = (self.add_constant(np.array([value]), np.int64) for value in (start, stop, axis))
        return self.add_node("Slice", x, *bounds)

    def add_l2_normalization(self, x: str) -> str:
        """Add the division by the L2 norm of the last axis."""
        return self.add_node("Div", x, self.add_node("ReduceL2", x, axes=[-1]))

    def add_layer_norm(self, x: str, name: str) -> str:
        """Add the layer normalization `name`."""
        parameters = (self.add_float32(self.weights[f"{name}.{key}"]) for key in ("weight", "bias"))
        return self.add_node("LayerNormalization", x, *parameters, epsilon=self._epsilon)

    def add_linear(self, x: str, name: str) -> str:
        """Add the linear layer `name`."""
        y = self.add_affine(self.add_cast(x, self.dtype), self._get_linear(name))
        return self.add_cast(y, np.float32)

    def add_activation(self, x: str, activation: Activation) -> str:
        """Add a GELU, which opset 17 lacks, as the subgraph that the engines fuse."""

        def add_scaled(y: str, factor: float) -> str:
            return self.add_node("Mul", y, self.add_float32(factor))

        if activation == "quick_gelu":
            gate = self.add_node("Sigmoid", add_scaled(x, _QUICK_GELU_SLOPE))
            return self.add_node("Mul", x, gate)
        if activation == "gelu":
            gate = self.add_node("Erf", self.add_node("Div", x, self.add_float32(math.sqrt(2))))
        else:
            cube = self.add_node("Pow", x, self.add_float32(3))
            polynomial = self.add_node("Add", x, add_scaled(cube, GELU_CUBIC_COEFFICIENT))
            gate = self.add_node("Tanh", add_scaled(polynomial, math.sqrt(2 / math.pi)))
        gate = self.add_node("Add", gate, self.add_float32(1))
        return self.add_node("Mul", x, add_scaled(gate, 0.5))

    def add_mlp(self, x: str, name: str) -> str:
        """Add the two-layer perceptron `name`."""
        hidden = self.add_activation(self.add_linear(x, f"{name}.fc1"), self._activation)
        return self.add_linear(hidden, f"{name}.fc2")

    def add_patch_embedding(self, prefix: str, mean: Sequence[float], std: Sequence[float]) -> str:
        """Add the input `pixels`, and return its tokens, after the class token if there is one."""
        side, patch_size = get_patch_grid(self.weights, prefix)
        x = self.add_centered_input(side * patch_size, mean)
        # Folded into the kernel, this factor would make its FP16 values subnormal.
        x = self.add_node("Mul", x, self.add_channel_constant(1 / (255 * np.array(std))))
        kernel = self.add_constant(self.weights[f"{prefix}.patch_embedding.weight"])
        x = self.add_node("Conv", x, kernel, strides=[patch_size] * 2)
        x = self.add_node("Transpose", self.add_reshape(x, 0, 0, -1), perm=[0, 2, 1])
        x = self.add_cast(x, np.float32)
        offsets = np.array(self.weights[f"{prefix}.position_embedding.weight"], np.float32)
        offsets[-side * side :] += self.weights.get(f"{prefix}.patch_embedding.bias", 0)
        if (class_token := self.weights.get(f"{prefix}.class_embedding")) is not None:
            x = self.add_node("Pad", x, self.add_constant(np.array([0, 1, 0, 0, 0, 0]), np.int64))
            offsets[0] += class_token
        return self.add_node("Add", x, self.add_float32(offsets[None]))

    def add_encoder(self, x: str, prefix: str) -> str:
        """Add every layer of the encoder `prefix`, with no attention mask."""
        return self.add_encoder_layers(x, prefix)[-1]

    def add_encoder_layers(self, x: str, prefix: str) -> list[str]:
        """Add the encoder `prefix`, and return its input and then the output of each layer."""
        hidden_states = [x]
        names = (f"{prefix}.layers.{index}" for index in count())
        for name in takewhile(lambda name: f"{name}.layer_norm1.weight" in self.weights, names):
            y = self.add_cast(self.add_layer_norm(x, f"{name}.layer_norm1"), self.dtype)
            projections = [self._get_linear(f"{name}.self_attn.{k}_proj") for k in "qkv"]
            y = self._add_attention(y, y, projections, f"{name}.self_attn.out_proj")
            x = self.add_node("Add", x, y)
            y = self.add_mlp(self.add_layer_norm(x, f"{name}.layer_norm2"), f"{name}.mlp")
            x = self.add_node("Add", x, y)
            hidden_states.append(x)
        return hidden_states

    def add_attention_pooling(self, x: str, name: str) -> str:
        """Add SigLIP's pooling head `name`, whose learned query reduces the tokens to one."""
        matrices = np.split(self.weights[f"{name}.attention.in_proj_weight"], 3)
        biases = np.split(self.weights[f"{name}.attention.in_proj_bias"], 3)
        x = self._add_attention(
            self.add_constant(self.weights[f"{name}.probe"]),
            self.add_cast(x, self.dtype),
            [Linear(name, *parameters) for parameters in zip(matrices, biases, strict=True)],
            f"{name}.attention.out_proj",
        )
        y = self.add_mlp(self.add_layer_norm(x, f"{name}.layernorm"), f"{name}.mlp")
        return self.add_node("Add", x, y)

    def _get_linear(self, name: str) -> Linear:
        return Linear(name, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def add_affine(self, x: str, layer: Linear) -> str:
        """Add `layer`. Its input `x` and its output have the graph's precision."""
        # OpenVINO's layout is PyTorch's: given the transposed matrix, it would keep a second copy.
        transposed = self.add_node("Transpose", self.add_constant(layer.matrix), perm=[1, 0])
        product = self.add_node("MatMul", x, transposed)
        return self.add_node("Add", product, self.add_constant(layer.bias))

    def _add_attention(
        self,
        query_tokens: str,
        tokens: str,
        projections: Sequence[Linear],
        output_name: str,
    ) -> str:
        """Add multi-head attention on tokens in the graph's precision, and return it in FP32.

        `projections` has the layers of the queries, the keys and the values.
        """
        query_layer, key_layer, value_layer = projections
        width = len(query_layer.bias)
        head_count = max(1, width // _HEAD_WIDTH)

        def add_heads(x: str, *permutation: int) -> str:
            heads = self.add_reshape(x, 0, 0, head_count, width // head_count)
            return self.add_node("Transpose", heads, perm=permutation)

        # Scaling the queries rather than the logits keeps the logits within the range of FP16.
        scale = math.sqrt(head_count / width)
        query_layer = replace(
            query_layer, matrix=query_layer.matrix * scale, bias=query_layer.bias * scale
        )
        queries = self.add_affine(query_tokens, query_layer)
        keys = add_heads(self.add_affine(tokens, key_layer), 0, 2, 3, 1)
        values = add_heads(self.add_affine(tokens, value_layer), 0, 2, 1, 3)
        logits = self.add_node("MatMul", add_heads(queries, 0, 2, 1, 3), keys)
        x = self.add_node("MatMul", self.add_node("Softmax", logits, axis=-1), values)
        x = self.add_reshape(self.add_node("Transpose", x, perm=[0, 2, 1, 3]), 0, 0, -1)
        x = self.add_affine(x, self._get_linear(output_name))
        return self.add_cast(x, np.float32)


WriterFactory = Callable[..., TransformerWriter]
"""`TransformerWriter`, or a function with its parameters that returns a subclass's instance."""
