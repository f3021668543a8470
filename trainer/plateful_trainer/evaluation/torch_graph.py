"""A differentiable ONNX interpreter in PyTorch, because engines provide no gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from plateful.errors import BadBundle

Attributes = dict[str, Any]


def _get_window_options(attrs: Attributes) -> dict[str, Any]:
    return {"stride": attrs.get("strides", 1), "padding": attrs.get("pads", [0, 0])[:2]}


def _run_slice(x: Tensor, starts: Tensor, ends: Tensor, *optional: Tensor) -> Tensor:
    axes = optional[0].tolist() if optional else range(len(starts))
    steps = optional[1].tolist() if optional[1:] else [1] * len(starts)
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts.tolist(), ends.tolist(), steps, strict=True):
        index[axis] = slice(*slice(*bounds).indices(x.shape[axis]))
    return x[tuple(index)]


def _run_reshape(attrs: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape([n or x.shape[axis] for axis, n in enumerate(shape.tolist())])


def _run_unsqueeze(attrs: Attributes, x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted(axes.tolist()):
        x = x.unsqueeze(axis)
    return x


def _run_gemm(attrs: Attributes, x: Tensor, weight: Tensor, bias: Tensor | int = 0) -> Tensor:
    return (x.T if attrs.get("transA") else x) @ (
        weight.T if attrs.get("transB") else weight
    ) + bias


def _run_reduce_mean(attrs: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.mean(
        attrs.get("axes") if axes is None else axes.tolist(), bool(attrs.get("keepdims", 1))
    )


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{k: getattr(torch, k.lower()) for k in ("Add", "Sub", "Mul", "Pow", "MatMul", "Where")},
    **{k: getattr(torch, k.lower()) for k in ("Relu", "Sigmoid", "Tanh", "Erf", "Sqrt", "IsNaN")},
    "Div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Range": lambda *bounds: torch.arange(*(bound.item() for bound in bounds)),
    "Clip": torch.clamp,
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "Slice": _run_slice,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape.tolist()))),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
}
_OPERATORS_WITH_ATTRIBUTES: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    "Cast": lambda attrs, x: x.long() if attrs["to"] == onnx.TensorProto.INT64 else x.float(),
    "Conv": lambda attrs, x, kernel, bias=None: functional.conv2d(
        x,
        kernel,
        bias,
        **_get_window_options(attrs),
        dilation=attrs.get("dilations", 1),
        groups=attrs.get("group", 1),
    ),
    "MaxPool": lambda attrs, x: functional.max_pool2d(
        x,
        attrs["kernel_shape"],
        **_get_window_options(attrs),
        ceil_mode=bool(attrs.get("ceil_mode")),
    ),
    "AveragePool": lambda attrs, x: functional.avg_pool2d(
        x,
        attrs["kernel_shape"],
        **_get_window_options(attrs),
        count_include_pad=bool(attrs.get("count_include_pad")),
    ),
    "BatchNormalization": lambda attrs, x, scale, bias, mean, variance: functional.batch_norm(
        x, mean, variance, scale, bias, eps=attrs.get("epsilon", 1e-5)
    ),
    "LayerNormalization": lambda attrs, x, scale, bias=None: functional.layer_norm(
        x, scale.shape, scale, bias, eps=attrs.get("epsilon", 1e-5)
    ),
    "HardSigmoid": lambda attrs, x: (attrs.get("alpha", 0.2) * x + attrs.get("beta", 0.5)).clamp(
        0, 1
    ),
    "Softmax": lambda attrs, x: x.softmax(attrs.get("axis", -1)),
    "Transpose": lambda attrs, x: x.permute(attrs["perm"]),
    "Concat": lambda attrs, *xs: torch.cat(xs, attrs["axis"]),
    "Split": lambda attrs, x, sizes: x.split(sizes.tolist(), attrs.get("axis", 0)),
    "Flatten": lambda attrs, x: x.flatten(attrs.get("axis", 1)),
    "Shape": lambda attrs, x: torch.tensor(x.shape[attrs.get("start") : attrs.get("end")]),
    "Gather": lambda attrs, x, indices: x[
        (slice(None),) * (attrs.get("axis", 0) % x.ndim) + (indices,)
    ],
    "Reshape": _run_reshape,
    "Unsqueeze": _run_unsqueeze,
    "Gemm": _run_gemm,
    "ReduceMean": _run_reduce_mean,
}


class TorchGraph:
    """A bundle's graph as a float32 function from NHWC pixels to features."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        if unsupported := {node.op_type for node in graph.node} - {
            *_OPERATORS,
            *_OPERATORS_WITH_ATTRIBUTES,
        }:
            raise BadBundle(f"unsupported ONNX operators: {', '.join(sorted(unsupported))}")
        tensors = {t.name: torch.tensor(numpy_helper.to_array(t)) for t in graph.initializer}
        self._initializers = {
            k: t.float() if t.is_floating_point() else t for k, t in tensors.items()
        }
        self._nodes = [
            (node, {item.name: helper.get_attribute_value(item) for item in node.attribute})
            for node in graph.node
        ]

    def __call__(self, pixels: Tensor) -> Tensor:
        values = self._initializers | {"pixels": pixels}
        for node, attributes in self._nodes:
            op_type, inputs = node.op_type, [values.get(name) for name in node.input]
            result = (
                _OPERATORS[op_type](*inputs)
                if op_type in _OPERATORS
                else _OPERATORS_WITH_ATTRIBUTES[op_type](attributes, *inputs)
            )
            values |= zip(
                node.output, [result] if isinstance(result, Tensor) else result, strict=False
            )
        return values["features"]
