"""The base of the ONNX graph writers, which need no PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper, numpy_helper

Weights = Mapping[str, NDArray[Any]]
Precision = Literal["float16", "float32"]

OPSET = 17  # The newest that TensorRT 8.6 parses.
_IR_VERSION = 8  # The IR version of the ONNX release that introduced opset 17.


def compute_pooling_weights(side: int, sigma: float | None) -> NDArray[np.float64]:
    """Return `side` x `side` weights that sum to 1: uniform, or Gaussian if `sigma` is given.

    `sigma` is a fraction of the image side.
    """
    offsets = (np.arange(side) + 0.5) / side - 0.5
    profile = np.ones(side) if sigma is None else np.exp(-0.5 * (offsets / sigma) ** 2)
    return np.outer(profile / profile.sum(), profile / profile.sum())


class GraphWriter:
    """A builder of ONNX graphs with a dynamic batch. `add_*` methods take and return tensor names.

    Names are numbered in call order, which therefore determines the graph's digest.
    """

    def __init__(self, weights: Weights, precision: Precision) -> None:
        self.weights = weights
        self.dtype = np.dtype(precision)
        # Built in place, because `make_graph` and `make_model` would each copy every weight.
        self._model = helper.make_model(
            helper.make_graph([], "", [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
        )
        self._graph = self._model.graph

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node of type `op_type`."""
        name = f"{op_type.lower()}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def add_constant(self, values: NDArray[Any], dtype: DTypeLike | None = None) -> str:
        """Add an initializer, by default in the graph's precision."""
        name = f"weight{len(self._graph.initializer)}"
        tensor = numpy_helper.from_array(values.astype(dtype or self.dtype), name)
        self._graph.initializer.add().CopyFrom(tensor)
        return name

    def add_channel_constant(self, values: NDArray[Any]) -> str:
        """Add an initializer that broadcasts over the channel axis of an NCHW tensor."""
        return self.add_constant(values.reshape(1, -1, 1, 1))

    def add_cast(self, x: str, dtype: DTypeLike) -> str:
        """Add a conversion to `dtype`."""
        return self.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_reshape(self, x: str, *shape: int) -> str:
        """Add a reshape. A dimension of 0 is copied from `x`, and one of -1 is inferred."""
        return self.add_node("Reshape", x, self.add_constant(np.array(shape), np.int64))

    def add_input(self, name: str, dtype: DTypeLike, *shape: int) -> str:
        """Declare the graph input `name`. `shape` excludes the batch dimension."""
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._graph.input.append(
            helper.make_tensor_value_info(name, element_type, ["batch", *shape])
        )
        return name

    def add_centered_input(self, size: int, mean: Sequence[float]) -> str:
        """Add the uint8 NHWC input `pixels`, its transposition to NCHW and the mean subtraction."""
        # TensorRT requires a Cast as the first operation on a uint8 input.
        x = self.add_cast(self.add_input("pixels", np.uint8, size, size, 3), self.dtype)
        x = self.add_node("Transpose", x, perm=[0, 3, 1, 2])
        # The mean cannot be folded into a convolution: zero padding represents the mean color.
        return self.add_node("Sub", x, self.add_channel_constant(255 * np.array(mean)))

    def add_output(self, name: str, x: str, *shape: int) -> None:
        """Add `x` as the float32 graph output `name`. `shape` excludes the batch dimension."""
        self._graph.node.append(helper.make_node("Cast", [x], [name], to=TensorProto.FLOAT))
        self._graph.output.append(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
        )

    def serialize(self, graph_name: str) -> bytes:
        """Return the serialized model."""
        self._graph.name = graph_name
        serialized: bytes = self._model.SerializeToString()
        return serialized
