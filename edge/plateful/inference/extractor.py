"""Computes image embeddings with all of a bundle's encoders, each on its own engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from plateful.bundles.bundle import Bundle
from plateful.bundles.networks import ImageEncoder
from plateful.domain.arrays import FloatArray, PixelArray
from plateful.engines import tensorrt
from plateful.engines.protocol import Engine
from plateful.errors import EngineFailed
from plateful.imaging.decode import ImageSource
from plateful.imaging.preprocess import Preprocessing
from plateful.inference.detector_loader import DETECTOR_FILE_NAME, DefaultDetector, DetectorLoader
from plateful.inference.detector_network import DetectorNetwork
from plateful.inference.encoder_runner import EncoderRunner, open_encoder_runner
from plateful.inference.network_runner import Backend, Precision
from plateful.learning.concatenation import format_extractor_key
from plateful.learning.gallery import quantize_embeddings
from plateful.system import metrics
from plateful.system.scheduling import CORE_COUNT


class EngineGroup:
    """The engines of one extractor's encoders, and its reference to the detector.

    `backend` is "tensorrt" only if every engine is. `precision` and `device` list each distinct
    value, joined by " + ".
    """

    def __init__(self, engines: Sequence[Engine], detector: DetectorLoader) -> None:
        self._teardown = ExitStack()
        detector.add_reference()
        self._teardown.callback(detector.release_reference)
        for engine in engines:
            self._teardown.callback(engine.close)
        self.backend = next((e.backend for e in engines if e.backend != "tensorrt"), "tensorrt")
        self.precision = _join_distinct(engine.precision for engine in engines)
        self.device = _join_distinct(engine.device for engine in engines)
        self.concurrency = max(engine.concurrency for engine in engines)

    def close(self) -> None:
        """Close every engine, even if closing another raises. Idempotent."""
        self._teardown.close()


def _join_distinct(values: Iterable[str]) -> str:
    return " + ".join(dict.fromkeys(values))


@dataclass(frozen=True, eq=False)
class Extractor:
    """A bundle and a runner for each of its encoders. Calling it returns an image's embedding."""

    bundle: Bundle
    runners: Sequence[EncoderRunner]
    detector: DetectorLoader
    engine: EngineGroup = field(init=False)
    """The engines of all runners."""

    def __post_init__(self) -> None:
        engines = [runner.engine for runner in self.runners]
        object.__setattr__(self, "engine", EngineGroup(engines, self.detector))

    def __call__(self, image: ImageSource) -> FloatArray:
        with metrics.time_stage("decode"):
            batches = self.bundle.preprocess_source(image)
        embedding: FloatArray = self.bundle.compute_embeddings(self.compute_features(batches))[0]
        return embedding

    def compute_features(self, batches: Sequence[PixelArray]) -> FloatArray:
        """Return the bundle's features. `batches` has the same images preprocessed per encoder."""
        pairs = zip(self.runners, batches, strict=True)
        with metrics.time_stage("network"):
            return np.concatenate([runner.compute_features(pixels) for runner, pixels in pairs], 1)

    def compute_quantized_embedding(
        self, jpeg: bytes, cached: Mapping[str, bytes] | None = None
    ) -> bytes:
        """Return the stored form of the embedding of `jpeg`; see `learning.concatenation`.

        A network runs only if its key is not in `cached`.
        """
        # A decode at a shared scale would make the result depend on the bundle's other networks.
        preprocess = cache(lambda preprocessing: preprocessing(jpeg))
        return b"".join(
            (cached or {}).get(runner.cache_key) or _embed_sample(runner, preprocess)
            for runner in self.runners
        )

    def run_reference_check(self) -> None:
        """Raise `EngineFailed` unless every engine still reproduces its reference embeddings."""
        for runner in self.runners:
            try:
                runner.run_reference_check()
            except EngineFailed as error:
                raise EngineFailed(_name_network(self.bundle, runner.encoder, error)) from None
        if network := self.detector.network:
            network.run_reference_check()

    @property
    def loaded_runners(self) -> list[EncoderRunner | DetectorNetwork]:
        """The runner of each network that has an engine."""
        return [*self.runners, *filter(None, [self.detector.network])]

    @property
    def warnings(self) -> tuple[str, ...]:
        """The reason for each fallback to a slower engine."""
        return tuple(text for runner in self.runners for text in self.get_runner_warnings(runner))

    def get_runner_warnings(self, runner: EncoderRunner) -> list[str]:
        """Return the `warnings` of one runner."""
        return [_name_network(self.bundle, runner.encoder, text) for text in runner.warnings]

    @cached_property
    def cache_key(self) -> str:
        """A key that is equal for two extractors only if they compute the same embeddings."""
        return format_extractor_key(
            [
                (r.cache_key, r.encoder.embedding_size, r.encoder.settings.weight)
                for r in self.runners
            ]
        )

    @property
    def embedding_size(self) -> int:
        """The number of dimensions in an embedding."""
        return sum(encoder.embedding_size for encoder in self.bundle.encoders)


def _embed_sample(
    runner: EncoderRunner, preprocess: Callable[[Preprocessing], PixelArray]
) -> bytes:
    """Return one network's quantized embedding of the image that `preprocess` converts."""
    with metrics.time_stage("decode"):
        pixels = preprocess(runner.encoder.preprocessing)
    with metrics.time_stage("network"):
        features = runner.compute_features(pixels[None])
    return quantize_embeddings(runner.encoder.compute_embeddings(features)[0]).tobytes()


def _name_network(bundle: Bundle, encoder: ImageEncoder, message: object) -> str:
    """Return `message`, prefixed with the name of `encoder` if `bundle` has several."""
    return f"{encoder.name}: {message}" if len(bundle.encoders) > 1 else str(message)


def open_extractor(
    bundle: Bundle,
    cache_directory: Path,
    backend: Backend = "auto",
    precision: Precision = "auto",
    detector: DetectorLoader | None = None,
) -> Extractor:
    """Return an extractor with a checked engine for each encoder; see `open_verified_engine`.

    Without `detector`, the default detector is stored in `cache_directory` at its first use.
    """
    default = DefaultDetector(cache_directory / DETECTOR_FILE_NAME)
    detector = detector or DetectorLoader(bundle, default, cache_directory, backend, precision)

    def open_runner(encoder: ImageEncoder) -> EncoderRunner:
        try:
            runner = open_encoder_runner(encoder, cache_directory, backend, precision)
        except EngineFailed as error:
            raise EngineFailed(_name_network(bundle, encoder, error)) from None
        stack.callback(runner.engine.close)
        return runner

    with ExitStack() as stack:
        # A load uses one core. Concurrent builds for a GPU would compete for its memory.
        with ThreadPoolExecutor(1 if tensorrt.is_gpu_present() else CORE_COUNT) as executor:
            runners = list(executor.map(open_runner, bundle.encoders))
        stack.pop_all()
    return Extractor(bundle, runners, detector)
