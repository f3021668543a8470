"""Feature extraction with a bundle's engine, and its on-disk cache."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

from plateful.domain.arrays import FloatArray, NamedArrays
from plateful.imaging.preprocess import encode_stored_image
from plateful.inference.extractor import Extractor
from plateful.system.files import write_file_atomically
from plateful_trainer.reporting.progress import map_in_parallel


def extract_features(
    extractor: Extractor,
    paths: Sequence[Path],
    *,
    as_samples: bool = False,
    cache_directory: Path | None = None,
) -> tuple[FloatArray, list[bytes]]:
    """Return the unmasked features and the SHA-256 digest of each image.

    With `as_samples`, each image is re-encoded and decoded as a device does for a sample.
    """
    cache_path = cache_directory / _get_cache_filename(extractor) if cache_directory else None
    features_by_digest: NamedArrays = {}
    if cache_path:
        with suppress(OSError, safetensors.SafetensorError):
            features_by_digest = safetensors.numpy.load(cache_path.read_bytes())
    cached_count = len(features_by_digest)

    def extract_image(path: Path) -> str:
        data = encode_stored_image(path.read_bytes()) if as_samples else path.read_bytes()
        if (digest := hashlib.sha256(data).hexdigest()) not in features_by_digest:
            batches = (
                [encoder.preprocessing(data)[None] for encoder in extractor.bundle.encoders]
                if as_samples
                else extractor.bundle.preprocess_source(data)
            )
            features_by_digest[digest] = extractor.compute_features(batches)[0]
        return digest

    digests = list(map_in_parallel(extract_image, paths, "Extracting features"))
    if cache_path and len(features_by_digest) > cached_count:
        with write_file_atomically(cache_path) as file:
            file.write(safetensors.numpy.save(features_by_digest))
    features = np.stack([features_by_digest[digest] for digest in digests])
    return features, list(map(bytes.fromhex, digests))


def _get_cache_filename(extractor: Extractor) -> str:
    key = [
        (r.encoder.model.sha256, r.encoder.preprocessing, r.engine.backend, r.engine.precision)
        for r in extractor.runners
    ]
    return f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.safetensors"
