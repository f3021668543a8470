"""The `Engine` protocol, and the `Graph` from which an engine is built."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

INPUT_TENSOR, FEATURES_TENSOR = "pixels", "features"
Outputs = dict[str, NDArray[np.float32]]
"""A batch of each output of a graph, by tensor name."""
OutputShapes = Mapping[str, tuple[int, ...]]
"""The shape of each output without the batch dimension, by tensor name."""


@dataclass(frozen=True)
class Graph:
    """An ONNX graph from `pixels` (uint8, batch x size x size x RGB) to float32 outputs.

    `read_model` returns the serialized model; an engine with a cached build never calls it.
    """

    read_model: Callable[[], bytes]
    sha256: str
    image_size: int
    outputs: int | OutputShapes
    """The outputs to return, or the width of `features` alone. The model may have more."""
    read_prebuilt: Callable[[str], bytes] = lambda name: b""
    """Returns the bundle's prebuilt cache file of that name, or b"" if there is none."""
    is_quantized: bool = False
    """Whether it has Q/DQ nodes."""
    network_count: int = 1
    """The number of its bundle's networks that share the engine cache."""
    max_batch_size: int = 8
    """The most images to compute at once. A heuristic, and part of a TensorRT plan's cache key."""

    @property
    def output_shapes(self) -> OutputShapes:
        """The outputs that an engine returns."""
        return {FEATURES_TENSOR: (self.outputs,)} if isinstance(self.outputs, int) else self.outputs

    def allocate_outputs(self, batch_size: int) -> Outputs:
        """Return an uninitialized array for each output of `batch_size` images."""
        shapes = self.output_shapes.items()
        return {name: np.empty((batch_size, *shape), np.float32) for name, shape in shapes}


def read_cpu_flags(cpuinfo_path: Path = Path("/proc/cpuinfo")) -> set[str]:
    """Return the CPU's instruction set extensions: "flags" on x86, "Features" on ARM."""
    text = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    match = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)
    return set(match[1].split()) if match else set()


class Engine(Protocol):
    """A graph compiled for this device. Failures are raised as `EngineFailed`."""

    backend: str
    precision: str
    device: str
    concurrency: int
    """The number of concurrent calls that saturates the device."""

    def compute_outputs(self, pixels: NDArray[np.uint8]) -> Outputs:
        """Return the outputs for a batch of any length. Thread-safe."""

    def compute_features(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the output `features` of `compute_outputs`."""
        return self.compute_outputs(pixels)[FEATURES_TENSOR]

    def close(self) -> None:
        """Wait for the calls in progress, and release the device. Idempotent."""
