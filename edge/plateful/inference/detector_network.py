"""Runs the detector network on the best engine that passes its reference check."""

import threading
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from plateful.bundles.detector import DetectorModel
from plateful.domain.arrays import FloatArray, PixelArray
from plateful.engines.protocol import Engine, Outputs
from plateful.errors import EngineFailed
from plateful.inference.network_runner import (
    Backend,
    NetworkRunner,
    Precision,
    check_finite,
    open_verified_engine,
)
from plateful.system import metrics

_MAX_RELATIVE_ERROR = 0.1
"""See `compute_relative_error`. A heuristic: simulated bfloat16 reaches 0.03, and INT8 0.06."""


@dataclass(frozen=True, eq=False)
class DetectorOutputs:
    """The outputs for one image. Each array has a row for each cell of a grid, row by row."""

    boxes: FloatArray
    """Left, top, right and bottom, as fractions of the image. They may extend beyond it."""
    tokens: FloatArray
    class_embeddings: FloatArray
    """L2-normalized."""
    logit_shifts: FloatArray
    logit_scales: FloatArray

    def compute_logits(self, query_embeddings: FloatArray) -> FloatArray:
        """Return the logit of each cell (row) for each L2-normalized text query (column)."""
        similarities = self.class_embeddings @ query_embeddings.T
        return (similarities + self.logit_shifts[:, None]) * self.logit_scales[:, None]


@dataclass(frozen=True, eq=False)
class DetectorNetwork(NetworkRunner):
    """A detector model and its engine. Thread-safe."""

    model: DetectorModel
    engine: Engine
    warnings: tuple[str, ...] = ()
    _lock: threading.Lock = field(default_factory=threading.Lock)
    """Calls queue here, so that the watchdog does not count their wait as a hang."""

    def compute_outputs(self, image: Image.Image) -> DetectorOutputs:
        """Return the outputs for the whole upright RGB `image`, which is stretched to a square."""
        size = self.model.image_size
        pixels = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))
        with metrics.time_stage("network"):
            outputs = {name: batch[0] for name, batch in self.run_engine(pixels[None]).items()}
        centers, sizes = np.hsplit(outputs["boxes"], 2)
        return DetectorOutputs(
            np.hstack([centers - sizes / 2, centers + sizes / 2]),
            outputs["tokens"],
            outputs["class_embeddings"],
            outputs["logit_shifts"][:, 0],
            outputs["logit_scales"][:, 0],
        )

    def run_engine(self, pixels: PixelArray) -> Outputs:
        """Return the graph's outputs for a batch of preprocessed images."""
        with self._lock, self.track_call():
            outputs = self.engine.compute_outputs(pixels)
            check_finite(self.engine, *outputs.values())
        return outputs

    def run_reference_check(self) -> None:
        """Raise `EngineFailed` unless the engine still reproduces the reference outputs."""
        _verify_engine(self.engine, self.model)


def open_network(
    model: DetectorModel,
    cache_directory: Path,
    backend: Backend = "auto",
    precision: Precision = "auto",
) -> DetectorNetwork:
    """Return `model` on the first engine that passes the reference check.

    It uses INT8 only on request, because that leaves more wrong bills unflagged (docs/models.md).
    """
    check = partial(_verify_engine, model=model)
    precision = "int8" if precision == "int8" else "float"
    engine, warnings = open_verified_engine(model, check, cache_directory, backend, precision)
    return DetectorNetwork(model, engine, warnings)


def _verify_engine(engine: Engine, model: DetectorModel) -> None:
    for name, actual in engine.compute_outputs(model.reference_pixels).items():
        error = compute_relative_error(actual[0], model.reference_outputs[name][0])
        if not error <= _MAX_RELATIVE_ERROR:  # NaN fails too.
            raise EngineFailed(
                f"reference check failed: the relative error {error:.3f} of the output {name!r} "
                f"is above max_relative_error={_MAX_RELATIVE_ERROR}"
            )


def compute_relative_error(actual: FloatArray, expected: FloatArray) -> float:
    """Return the cells' mean error, divided by their mean distance from the mean cell.

    Reduced precision changes a few background cells greatly, so a maximum would reject it. A scalar
    output can be almost constant, so its distance is from zero.
    """
    expected = expected.astype(np.float32)
    center = expected.mean(axis=0) if expected.shape[1] > 1 else 0
    error, deviation = (np.linalg.norm(expected - x, axis=1).mean() for x in (actual, center))
    return float(error / deviation)
