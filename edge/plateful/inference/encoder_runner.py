"""Runs one image encoder on the best engine that passes its reference check."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from plateful.bundles.networks import ImageEncoder
from plateful.domain.arrays import FloatArray, PixelArray
from plateful.engines.protocol import Engine, Graph
from plateful.errors import EngineFailed
from plateful.inference.network_runner import (
    Backend,
    NetworkRunner,
    Precision,
    check_finite,
    load_checked_engine,
    open_verified_engine,
)

_MAX_RELATIVE_ERROR = 0.05
"""The maximum cosine distance from the reference, as a fraction of `spread`. A heuristic."""
_MAX_INT8_RELATIVE_ERROR = 0.1
"""The same for INT8, whose error is about 3x larger on synthetic images than on real ones."""


@dataclass(frozen=True, eq=False)
class EncoderRunner(NetworkRunner):
    """An image encoder and its engine."""

    encoder: ImageEncoder
    engine: Engine
    warnings: tuple[str, ...] = ()

    def compute_features(self, pixels: PixelArray) -> FloatArray:
        """Return the graph's features for a batch of preprocessed images."""
        # The watchdog's timeout is for one batch, and the CPU computes one image at a time.
        batch_size = Graph.max_batch_size if self.engine.backend == "tensorrt" else 1
        if len(pixels) > batch_size:
            batches = np.split(pixels, range(batch_size, len(pixels), batch_size))
            return np.concatenate(list(map(self.compute_features, batches)))
        with self.track_call():
            check_finite(self.engine, features := self.engine.compute_features(pixels))
        return features

    def run_reference_check(self) -> None:
        """Raise `EngineFailed` unless the engine still reproduces the reference embeddings."""
        _verify_engine(self.engine, self.encoder)

    @cached_property
    def cache_key(self) -> str:
        """The key of this encoder's cached embeddings, which are valid under no other key."""
        return f"{self.encoder.embedding_key[:24]} {self.engine.backend} {self.engine.precision}"


def open_encoder_runner(
    encoder: ImageEncoder,
    cache_directory: Path,
    backend: Backend = "auto",
    precision: Precision = "auto",
) -> EncoderRunner:
    """Return a runner on the first engine that passes the reference check."""
    check = partial(_verify_engine, encoder=encoder)
    engine, warnings = open_verified_engine(encoder, check, cache_directory, backend, precision)
    return EncoderRunner(encoder, engine, warnings)


def load_verified_engine(
    create_engine: Callable[[], Engine], encoder: ImageEncoder, min_similarity: float | None = None
) -> Engine:
    """Return an engine from `create_engine` that reproduces the references of `encoder`."""
    check = partial(_verify_engine, encoder=encoder, min_similarity=min_similarity)
    return load_checked_engine(create_engine, check)


def _verify_engine(
    engine: Engine, encoder: ImageEncoder, min_similarity: float | None = None
) -> None:
    """Check the reference images concurrently, so that each of the engine's streams gets one."""
    pixels = encoder.reference_pixels
    indices = np.arange(max(len(pixels), engine.concurrency)) % len(pixels)
    with ThreadPoolExecutor(engine.concurrency) as executor:
        actual = np.concatenate(list(executor.map(engine.compute_features, pixels[indices, None])))
    min_similarity = min_similarity or compute_min_similarity(encoder, engine.precision)
    verify_features(actual, encoder.reference_features[indices], encoder, min_similarity)


def compute_min_similarity(encoder: ImageEncoder, precision: str) -> float:
    """Return the cosine similarity that the reference check requires at an engine `precision`."""
    tolerance = _MAX_INT8_RELATIVE_ERROR if precision == "int8" else _MAX_RELATIVE_ERROR
    return 1 - tolerance * encoder.settings.spread


def verify_features(
    actual: FloatArray, expected: FloatArray, encoder: ImageEncoder, min_similarity: float
) -> None:
    """Raise `EngineFailed` if the embeddings of any row are less similar than `min_similarity`."""
    products = encoder.compute_embeddings(actual) * encoder.compute_embeddings(expected)
    similarity = products.sum(axis=1).min()
    if not similarity >= min_similarity:  # NaN fails too.
        raise EngineFailed(
            f"reference check failed: cosine similarity {similarity:.5f} to the reference "
            f"embeddings is below min_similarity={min_similarity:.5f}"
        )
