"""The engine on a real GPU, against ONNX Runtime in float32."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from plateful.engines.tensorrt import TensorRTEngine, is_gpu_present
from plateful.engines.tensorrt.float32 import convert_to_float32
from plateful.inference.extractor import open_extractor
from support.gpu.sample_graphs import (
    assert_features,
    create_graph,
    create_images,
    create_mean_color_graph,
    create_tiny_graph,
)
from support.random_densenet import create_random_weights

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (is_gpu_present() and find_spec("pycuda"))
        or not (find_spec("tensorrt") or find_spec("tensorrt_rtx")),
        reason="needs an NVIDIA GPU with pycuda, and tensorrt or tensorrt_rtx",
    ),
]
TOLERANCE = 0.02


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.mark.parametrize(
    ("name", "precision"), [("tiny", "float16"), ("tiny", "float32"), ("densenet121", "float16")]
)
def test_features_match_cpu_under_concurrent_calls(cache_directory, name, precision):
    weights = create_random_weights(name)
    inputs = [create_images(count, seed=count, size=224) for count in (1, 2, 3, 8, 11)]
    engine = TensorRTEngine(create_graph(weights, precision, 224), cache_directory)
    with closing(engine), ThreadPoolExecutor(len(inputs)) as pool:
        features = np.concatenate(list(pool.map(engine.compute_features, inputs)))
    assert_features(
        features, create_graph(weights, "float32", 224), np.concatenate(inputs), TOLERANCE
    )


def test_single_image_runs_as_cuda_graph(cache_directory, caplog):
    with closing(TensorRTEngine(create_tiny_graph(), cache_directory)) as engine:
        assert_features(
            engine.compute_features(create_images(1)),
            create_tiny_graph(),
            create_images(1),
            TOLERANCE,
        )
    assert "without a CUDA graph" not in caplog.text


def test_int8_engine_passes_reference_check(cache_directory, bundle):
    extractor = open_extractor(bundle, cache_directory, "tensorrt", "int8")
    with closing(extractor.engine) as engine:
        assert (engine.precision, extractor.warnings) == ("int8", ())


def test_force_float32_engine_matches_float32_reference(cache_directory):
    graph, pixels = create_tiny_graph("float16"), create_images(5)
    float32_graph = replace(graph, read_model=lambda: convert_to_float32(graph.read_model()))
    with closing(TensorRTEngine(graph, cache_directory, force_float32=True)) as engine:
        assert engine.precision == "float32"
        assert_features(engine.compute_features(pixels), float32_graph, pixels, 1e-5)


def test_pooling_large_activations_does_not_overflow(cache_directory):
    graph = create_mean_color_graph("float32")
    with closing(TensorRTEngine(graph, cache_directory)) as engine:
        assert_features(
            engine.compute_features(create_images(8)), graph, create_images(8), TOLERANCE
        )


def test_cached_engine_replaces_running_engine(cache_directory):
    with closing(TensorRTEngine(create_tiny_graph(), cache_directory)) as old_engine:
        expected = old_engine.compute_features(create_images(3))
        new_engine = TensorRTEngine(replace(create_tiny_graph(), read_model=None), cache_directory)
    with closing(new_engine):
        np.testing.assert_array_equal(new_engine.compute_features(create_images(3)), expected)
