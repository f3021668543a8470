"""The networks of a bundle: image encoders, and networks of any other role."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from typing import Any

import msgspec
import numpy as np

from plateful.domain.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    NamedArrays,
    PixelArray,
    l2_normalize,
)
from plateful.engines.protocol import Graph
from plateful.imaging.preprocess import Preprocessing
from plateful.imaging.synthetic_dishes import DISHES, draw_dish
from plateful.learning.settings import LearnerSettings

IMAGE_ENCODER_ROLE = "image_encoder"
_MIN_BLOCK_NORM = 1e-12
"""Prevents division by zero for a block whose features are all zero."""
_REFERENCE_IMAGE_COUNT = 3
"""A heuristic: each reference image adds one inference to every engine load."""


@dataclass(frozen=True)
class Blob:
    """Bytes that are read on demand, with their hex SHA-256."""

    read: Callable[[], bytes]
    sha256: str

    @classmethod
    def from_bytes(cls, data: bytes) -> "Blob":
        """Return a blob that holds `data` in memory."""
        return cls(lambda: data, hashlib.sha256(data).hexdigest())


@dataclass(frozen=True, eq=False)
class Network:
    """A network as a bundle stores it. `role` defines the meaning of `settings` and the arrays."""

    name: str
    role: str
    settings: dict[str, Any]
    """JSON values, including the preprocessing."""
    model: Blob
    """The floating-point ONNX model."""
    reference_inputs: NamedArrays
    reference_outputs: NamedArrays
    """The expected outputs of `model` for `reference_inputs`. Both are keyed by tensor name."""
    int8_model: Blob | None = None
    parameters: NamedArrays = field(default_factory=dict)
    """Arrays that are applied outside the model, such as a feature mask."""


class NetworkGraphs(ABC):
    """A network's name, and the graphs from which its engine may be built."""

    name: str
    model: Blob
    int8_model: Blob | None

    @abstractmethod
    def _create_graph(self, model: Blob) -> Graph:
        """Return the graph of `model`, which is one of this network's."""

    @property
    def graph(self) -> Graph:
        """The floating-point graph."""
        return self._create_graph(self.model)

    @property
    def int8_graph(self) -> Graph | None:
        """The INT8 graph, or None if there is none."""
        if not self.int8_model:
            return None
        return replace(self._create_graph(self.int8_model), is_quantized=True)

    @property
    def int8_needs_vnni(self) -> bool:
        """See `EncoderSettings.int8_needs_vnni`."""
        return False


@dataclass(frozen=True)
class EncoderSettings:
    """An image encoder's settings. The field names are JSON keys of the manifest."""

    blocks: tuple[int, ...]
    """The width of each feature block. Each block is normalized to the same mean square."""
    power: float | tuple[float, ...] = 1.0
    """The exponent of the signed power normalization, for all blocks or for each."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    gain: float | tuple[float, ...] = 1.0
    """The factor applied after normalization, for all blocks or for each."""
    spread: float = LearnerSettings.spread
    """This network's own `LearnerSettings.spread`, which scales the reference check's tolerance."""
    weight: float = 1.0
    """The relative norm of this network's part of a concatenated embedding."""
    int8_needs_vnni: bool = True
    """Whether the INT8 model's products can saturate on a CPU without VNNI."""

    @property
    def block_scalings(self) -> list[tuple[float, float]]:
        """The (power, gain) of each block."""
        powers, gains = (
            value if isinstance(value, tuple) else (value,) * len(self.blocks)
            for value in (self.power, self.gain)
        )
        return list(zip(powers, gains, strict=True))

    def __post_init__(self) -> None:
        for name, value in ("power", self.power), ("gain", self.gain):
            if isinstance(value, tuple) and len(value) != len(self.blocks):
                raise ValueError(
                    f"expected one {name} for each of {len(self.blocks)} blocks, got {name}={value}"
                )
        if min(self.blocks, default=0) < 1 or not all(
            0 < power <= 1 and 0 < gain <= 1 for power, gain in self.block_scalings
        ):
            raise ValueError(
                "expected block widths >= 1, 0 < power <= 1 and 0 < gain <= 1, "
                f"got blocks={self.blocks}, power={self.power}, gain={self.gain}"
            )
        if not (0 < self.spread < 1 and 0 < self.weight <= 1):
            raise ValueError(
                "expected 0 < spread < 1 and 0 < weight <= 1, "
                f"got spread={self.spread}, weight={self.weight}"
            )


@dataclass(frozen=True, eq=False)
class ImageEncoder(NetworkGraphs):
    """A network from `pixels` to `features`, with the mask and normalization of its embedding."""

    name: str
    settings: EncoderSettings
    model: Blob
    mask: BoolArray
    reference_pixels: PixelArray
    reference_features: FloatArray
    """The model's expected output for `reference_pixels`, before the mask."""
    int8_model: Blob | None = None
    read_prebuilt: Callable[[str], bytes] = Graph.read_prebuilt
    """See `Graph.read_prebuilt`."""
    network_count: int = 1
    """See `Graph.network_count`."""

    def _validate_arrays(self) -> None:
        mask, pixels, features = self.mask, self.reference_pixels, self.reference_features
        size, width = self.preprocessing.size, sum(self.settings.blocks)
        if mask.dtype != bool or mask.shape != (width,) or not mask.any():
            raise ValueError(
                f"expected a boolean mask that selects at least 1 of {width} features, "
                f"got dtype={mask.dtype}, shape={mask.shape}, {np.count_nonzero(mask)} selected"
            )
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (size, size, 3) or not len(pixels):
            raise ValueError(
                f"expected uint8 reference pixels of RGB images {size} pixels square, "
                f"got dtype={pixels.dtype}, shape={pixels.shape}"
            )
        if features.shape != (len(pixels), width):
            raise ValueError(
                f"expected reference features of shape {(len(pixels), width)}, got {features.shape}"
            )

    @classmethod
    def from_network(cls, network: Network) -> "ImageEncoder":
        """Return the validated encoder that `network` stores."""
        encoder = cls(
            network.name,
            msgspec.convert(network.settings, EncoderSettings),
            network.model,
            network.parameters["mask"],
            network.reference_inputs["pixels"],
            network.reference_outputs["features"],
            network.int8_model,
        )
        encoder._validate_arrays()
        return encoder

    def to_network(self) -> Network:
        """Return the form in which a bundle stores this encoder."""
        return Network(
            self.name,
            IMAGE_ENCODER_ROLE,
            msgspec.to_builtins(self.settings),
            self.model,
            {"pixels": self.reference_pixels},
            {"features": self.reference_features},
            self.int8_model,
            {"mask": self.mask},
        )

    @property
    def preprocessing(self) -> Preprocessing:
        """The conversion of an image to `pixels`."""
        return self.settings.preprocessing

    @property
    def min_image_side(self) -> int:
        """The shorter side, in pixels, below which an image would be upscaled."""
        return ceil(self.preprocessing.size / self.preprocessing.crop)

    @property
    def embedding_size(self) -> int:
        """The number of dimensions in an embedding."""
        return int(self.mask.sum())

    @property
    def int8_needs_vnni(self) -> bool:
        """See `EncoderSettings.int8_needs_vnni`."""
        return self.settings.int8_needs_vnni

    def with_int8_model(self, model: Blob | None) -> "ImageEncoder":
        """Return a copy with `model`, whose kernels are scaled by `compute_kernel_scale`."""
        settings = replace(self.settings, int8_needs_vnni=False)
        return replace(self, settings=settings, int8_model=model)

    def _create_graph(self, model: Blob) -> Graph:
        return Graph(
            model.read,
            model.sha256,
            self.preprocessing.size,
            len(self.mask),
            self.read_prebuilt,
            network_count=self.network_count,
        )

    def compute_embeddings(self, features: FloatArray) -> FloatArray:
        """Return the L2-normalized embeddings of the graph's `features`, without masked columns."""
        columns, powers, starts, widths, target_norms = self._embedding_layout
        selected = features.take(columns, axis=1)
        scaled = np.copysign(np.abs(selected) ** powers, selected)
        norms = np.sqrt(np.add.reduceat(scaled * scaled, starts, axis=1))
        scaled *= np.repeat(target_norms / np.maximum(norms, _MIN_BLOCK_NORM), widths, axis=1)
        return l2_normalize(scaled)

    @cached_property
    def _embedding_layout(
        self,
    ) -> tuple[IntArray, FloatArray | float, IntArray, IntArray, FloatArray]:
        """The selected columns and their power; then each block's start, width and target norm."""
        columns, ends = np.flatnonzero(self.mask), np.cumsum(self.settings.blocks)
        block_indices = np.searchsorted(ends, columns, side="right")
        used_blocks, starts, widths = np.unique(
            block_indices, return_index=True, return_counts=True
        )
        powers, gains = np.array(self.settings.block_scalings, np.float32).T
        power = float(powers[0]) if len(set(powers)) == 1 else powers[block_indices]
        return (
            columns,
            power,
            starts,
            widths,
            gains[used_blocks] * np.sqrt(widths, dtype=np.float32),
        )

    @property
    def embedding_key(self) -> str:
        """A digest that is equal for two encoders only if they compute the same embeddings.

        Cached embeddings are stored under it, so it must not depend on the bundle or its format.
        """
        settings = self.settings
        model_digests = self.model.sha256, self.int8_model and self.int8_model.sha256
        encoded_settings = msgspec.json.encode(
            [model_digests, settings.preprocessing, settings.blocks, settings.block_scalings]
        )
        return hashlib.sha256(encoded_settings + self.mask.tobytes()).hexdigest()


def create_reference_pixels(preprocessing: Preprocessing) -> PixelArray:
    """Return the reference check's input: synthetic images, so a bundle leaks no training data."""
    return np.stack(
        [
            preprocessing.preprocess_image(draw_dish(dish, 0))
            for dish in list(DISHES)[:_REFERENCE_IMAGE_COUNT]
        ]
    )
