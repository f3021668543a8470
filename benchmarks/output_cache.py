"""A disk cache of network outputs, for the accuracy benchmarks, which repeat the same images.

`python -m benchmarks.output_cache serve ...` is the daemon with this cache. Decoding, storage and
learning run unchanged. An output is keyed by the model, the engine's precision and the input
pixels, so the cache changes only the duration. No speed benchmark uses it.
"""

import hashlib
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import safetensors.numpy

from plateful.bundles.networks import NetworkGraphs
from plateful.domain.arrays import FloatArray, PixelArray
from plateful.engines.protocol import Engine, Outputs
from plateful.inference.detector_network import DetectorNetwork
from plateful.inference.encoder_runner import EncoderRunner

CACHE_PATH = Path(
    os.environ.get("PLATEFUL_OUTPUT_CACHE", Path.home() / ".cache/plateful-benchmarks.sqlite")
)
_LOCK_TIMEOUT_SECONDS = 60
_compute_uncached_features = EncoderRunner.compute_features
_run_uncached_detector = DetectorNetwork.run_engine


def _connect() -> sqlite3.Connection:
    db = sqlite3.connect(CACHE_PATH, _LOCK_TIMEOUT_SECONDS, isolation_level=None)
    db.execute("PRAGMA synchronous = OFF")
    return db


def _compute_cached(
    model_sha256: str, engine: Engine, pixels: PixelArray, compute: Callable[[PixelArray], bytes]
) -> list[bytes]:
    """Return `compute` of each image as a batch of one, from the cache where it is there."""
    network, rows = f"{model_sha256} {engine.backend} {engine.precision}", []
    with closing(_connect()) as db:
        for image in pixels:
            key = network, hashlib.sha256(image.tobytes()).digest()
            query = "SELECT data FROM outputs WHERE network = ? AND pixels_sha256 = ?"
            if not (row := db.execute(query, key).fetchone()):
                row = (compute(image[None]),)
                db.execute("INSERT OR IGNORE INTO outputs VALUES (?, ?, ?)", (*key, *row))
            rows.append(row[0])
    return rows


def _get_int8_sha256(network: NetworkGraphs, engine: Engine) -> str | None:
    return network.int8_model.sha256 if network.int8_model and engine.precision == "int8" else None


def _compute_cached_features(self: EncoderRunner, pixels: PixelArray) -> FloatArray:
    rows = _compute_cached(
        _get_int8_sha256(self.encoder, self.engine) or self.encoder.model.sha256,
        self.engine,
        pixels,
        lambda batch: _compute_uncached_features(self, batch).tobytes(),
    )
    return np.stack([np.frombuffer(row, np.float32) for row in rows])


def _run_cached_detector(self: DetectorNetwork, pixels: PixelArray) -> Outputs:
    rows = _compute_cached(
        _get_int8_sha256(self.model, self.engine) or self.model.settings.weights_sha256,
        self.engine,
        pixels,
        lambda batch: safetensors.numpy.save(_run_uncached_detector(self, batch)),
    )
    outputs = list(map(safetensors.numpy.load, rows))
    return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}


def install_output_cache() -> None:
    """Make every network of this process use the cache."""
    CACHE_PATH.parent.mkdir(parents=True, exist_ok=True)
    with closing(_connect()) as db:
        db.execute(
            "CREATE TABLE IF NOT EXISTS outputs "
            "(network, pixels_sha256, data, PRIMARY KEY (network, pixels_sha256))"
        )
    EncoderRunner.compute_features = _compute_cached_features  # type: ignore[method-assign]
    DetectorNetwork.run_engine = _run_cached_detector  # type: ignore[method-assign]


if __name__ == "__main__":
    from plateful.cli import main

    install_output_cache()
    main()
