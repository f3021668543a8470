"""Engine selection and the reference check."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from plateful.bundles.bundle import write_bundle
from plateful.bundles.networks import Blob
from plateful.engines import tensorrt
from plateful.engines.cpu import CpuEngine
from plateful.errors import EngineFailed
from plateful.inference import densenet_int8
from plateful.inference.extractor import open_extractor
from plateful.inference.network_runner import is_int8_faster
from support.gpu.gpu_double import fake_gpu
from support.helpers import create_jpeg
from support.random_densenet import create_random_weights


def test_open_extractor_rejects_engine_that_fails_reference_check(bundle, tmp_path):
    (encoder,) = bundle.encoders
    invalid_encoder = replace(encoder, reference_features=encoder.reference_features[::-1])
    invalid_bundle = replace(bundle, encoders=(invalid_encoder,))
    with pytest.raises(EngineFailed, match="reference embeddings"):
        open_extractor(invalid_bundle, tmp_path)


def test_cpu_engine_gives_identical_features_idle_and_under_load(bundle):
    (encoder,) = bundle.encoders
    engine = CpuEngine(encoder.graph)
    expected = engine.compute_features(encoder.reference_pixels)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(engine.compute_features, [encoder.reference_pixels] * 12))
    assert all(np.array_equal(result, expected) for result in results)
    engine.close()
    engine.close()
    with pytest.raises(EngineFailed, match="closed"):
        engine.compute_features(encoder.reference_pixels)


def test_open_extractor_prefers_gpu_and_warns_on_cpu_fallback(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorrt, "is_gpu_present", lambda: True)
    with fake_gpu():
        gpu_extractor = open_extractor(bundle, tmp_path / "a")
        embedding = gpu_extractor(create_jpeg("rice"))
        gpu_extractor.engine.close()
    assert (gpu_extractor.engine.backend, gpu_extractor.warnings) == ("tensorrt", ())
    with fake_gpu(failing={"build_serialized_network": 2}):
        cpu_extractor = open_extractor(bundle, tmp_path / "b")
    with fake_gpu(failing={"build_serialized_network": 2}), pytest.raises(EngineFailed):
        open_extractor(bundle, tmp_path / "b", "tensorrt")
    assert cpu_extractor.engine.backend == "openvino"
    assert "TensorRT" in cpu_extractor.warnings[0]
    assert cpu_extractor.cache_key != gpu_extractor.cache_key
    assert embedding @ cpu_extractor(create_jpeg("rice")) > 0.999


def test_open_extractor_uses_int8_only_if_verified_and_under_own_cache_key(
    bundle, tmp_path, caplog
):
    if not is_int8_faster(bundle.encoders[0]):
        pytest.skip("needs a CPU with AVX2")
    int8_extractor = open_extractor(bundle, tmp_path)
    assert (int8_extractor.engine.precision, int8_extractor.warnings) == ("int8", ())
    (cache_path,) = tmp_path.iterdir()
    for content in cache_path.read_bytes(), b"corrupt":
        cache_path.unlink()  # An open engine maps it.
        cache_path.write_bytes(content)
        assert np.array_equal(
            open_extractor(bundle, tmp_path)(create_jpeg("rice")),
            int8_extractor(create_jpeg("rice")),
        )
    assert caplog.text.count("is corrupt") == 1

    mismatched_graph = densenet_int8.write_graph(create_random_weights(seed=1))
    encoder = replace(bundle.encoders[0], int8_model=Blob.from_bytes(mismatched_graph))
    mismatched_bundle = write_bundle(tmp_path / "b", bundle.manifest, [encoder])
    float_extractor = open_extractor(mismatched_bundle, tmp_path)
    assert float_extractor.engine.precision != "int8"
    assert "INT8" in float_extractor.warnings[0]
    assert float_extractor.cache_key != int8_extractor.cache_key
    assert float_extractor(create_jpeg("rice")) @ int8_extractor(create_jpeg("rice")) > 0.999
