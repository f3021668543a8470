"""The detector network as a bundle stores it. docs/formats.md specifies its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt

import msgspec
import numpy as np

from plateful.bundles.networks import Blob, Network, NetworkGraphs
from plateful.domain.arrays import NamedArrays, PixelArray
from plateful.engines.protocol import INPUT_TENSOR, Graph

DETECTOR_ROLE = "object_detector"
QUERY_WIDTH = 512
"""The width of a class embedding, and of the text queries that it is compared with."""


@dataclass(frozen=True)
class DetectorSettings:
    """A detector's settings. The field names are JSON keys of the manifest."""

    weights_sha256: str
    """Identifies the weights, whichever release wrote their graph."""


@dataclass(frozen=True, eq=False)
class DetectorModel(NetworkGraphs):
    """A network from `pixels` to a box, a token and a class embedding for each cell of a grid."""

    name: str
    settings: DetectorSettings
    model: Blob
    reference_pixels: PixelArray
    reference_outputs: NamedArrays
    """The model's expected outputs for `reference_pixels`."""
    int8_model: Blob | None = None
    read_prebuilt: Callable[[str], bytes] = Graph.read_prebuilt
    """See `Graph.read_prebuilt`."""
    network_count: int = 1
    """See `Graph.network_count`."""

    def _validate_arrays(self) -> None:
        pixels, size = self.reference_pixels, self.image_size
        if pixels.dtype != np.uint8 or pixels.shape != (1, size, size, 3):
            raise ValueError(
                "expected the uint8 reference pixels of 1 square RGB image, "
                f"got dtype={pixels.dtype}, shape={pixels.shape}"
            )
        _, cell_count, token_width = self.reference_outputs["tokens"].shape
        expected = get_output_shapes(isqrt(cell_count) ** 2, token_width)
        shapes = {name: array.shape for name, array in self.reference_outputs.items()}
        if shapes != {name: (1, *shape) for name, shape in expected.items()}:
            raise ValueError(f"expected 1 of each detector output {expected}, got {shapes}")

    @classmethod
    def from_network(cls, network: Network) -> "DetectorModel":
        """Return the validated detector that `network` stores."""
        detector = cls(
            network.name,
            msgspec.convert(network.settings, DetectorSettings),
            network.model,
            np.atleast_2d(network.reference_inputs[INPUT_TENSOR]),
            network.reference_outputs,
            network.int8_model,
        )
        detector._validate_arrays()
        return detector

    def to_network(self) -> Network:
        """Return the form in which a bundle stores this detector."""
        return Network(
            self.name,
            DETECTOR_ROLE,
            msgspec.to_builtins(self.settings),
            self.model,
            {INPUT_TENSOR: self.reference_pixels},
            self.reference_outputs,
            self.int8_model,
        )

    @property
    def image_size(self) -> int:
        """The side of the input, in pixels."""
        return int(self.reference_pixels.shape[1])

    def _create_graph(self, model: Blob) -> Graph:
        return Graph(
            model.read,
            model.sha256,
            self.image_size,
            {name: array.shape[1:] for name, array in sorted(self.reference_outputs.items())},
            self.read_prebuilt,
            network_count=self.network_count,
            max_batch_size=1,  # One image saturates the device, so a batch only adds memory.
        )


def get_output_shapes(cell_count: int, token_width: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of a detector's outputs, without the batch dimension."""
    return {
        "boxes": (cell_count, 4),
        "tokens": (cell_count, token_width),
        "class_embeddings": (cell_count, QUERY_WIDTH),
        "logit_shifts": (cell_count, 1),
        "logit_scales": (cell_count, 1),
    }
