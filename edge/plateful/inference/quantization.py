"""INT8 operations that the graph writers share.

Every Q/DQ pair is signed, symmetric and per-tensor, as TensorRT requires. Its scale is 1, because
the real scales are folded into the adjacent weights.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plateful.inference.graph_writer import GraphWriter

MIN_RANGE = 1e-9
"""Keeps the quantization scale of a constant channel above zero."""
_MAX_PAIR_SUM = 126
"""128, less a rounding error of up to 1 in each of two weights."""


def compute_kernel_scale(kernel: NDArray[Any]) -> NDArray[Any]:
    """Return the smallest scale of each output channel at which no CPU's products saturate.

    Without VNNI, x86 multiplies two adjacent input channels, as unsigned bytes, by their weights,
    and saturates the sum to 16 bits. That is exact if the weights' sum is within ±128. The bound
    costs about half a bit, where 7-bit weights would cost one.
    """
    axes = tuple(range(1, kernel.ndim))
    pair_sums = kernel[:, :-1:2] + kernel[:, 1::2]
    peaks = np.maximum(np.abs(kernel).max(axes), np.abs(pair_sums).max(axes))
    return np.asarray(np.maximum(peaks, MIN_RANGE) / _MAX_PAIR_SUM)


class Int8Writer(GraphWriter):
    """A `GraphWriter` for INT8 operations. Quantized tensors hold integers, as float32."""

    @cached_property
    def _unit_quantization(self) -> tuple[str, str]:
        return self.add_constant(np.array(1), np.float32), self.add_constant(np.array(0), np.int8)

    def add_rounding(self, x: str) -> str:
        """Add a Q/DQ pair with scale 1, which rounds and saturates to INT8."""
        quantized = self.add_node("QuantizeLinear", x, *self._unit_quantization)
        return self.add_node("DequantizeLinear", quantized, *self._unit_quantization)

    def add_quantized_kernel(self, quantized_kernel: NDArray[Any], scale: NDArray[Any]) -> str:
        """Add an INT8 initializer, and its multiplication by each output channel's `scale`."""
        return self.add_node(
            "DequantizeLinear",
            self.add_constant(quantized_kernel, np.int8),
            self.add_constant(scale, np.float32),
            self.add_constant(0 * scale, np.int8),
            axis=0,
        )
