"""INT8 graphs: exact products on every CPU, the transformers' accuracy, and their selection."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
import safetensors.numpy

from plateful.bundles.bundle import read_bundle, write_bundle
from plateful.engines import cpu
from plateful.engines.cpu import CpuEngine
from plateful.engines.protocol import Graph
from plateful.engines.tensorrt.builder import build_plan
from plateful.inference import network_runner, siglip
from plateful.inference.detector_network import open_network
from plateful.inference.quantization import Int8Writer, compute_kernel_scale
from plateful.inference.transformer_int8 import (
    Int8TransformerWriter,
    get_statistics_path,
    write_int8_model,
)
from plateful.inference.weights import OWLVIT, SIGLIP_IMAGE
from support.gpu.sample_graphs import create_images
from support.helpers import wait_until
from support.random_transformer import create_random_siglip_weights


def write_siglip_graph(weights):
    """Return the INT8 graph, for activations that are roughly standard normal."""
    statistics = {
        f"vision_model.encoder.layers.{index}.{name}": np.tile([[0], [1]], width)
        for index in range(2)
        for name, width in (
            *[(name, 32) for name in ("self_attn", "self_attn.out_proj", "mlp.fc1")],
            ("mlp.fc2", 64),
        )
    }
    create_writer = partial(Int8TransformerWriter, statistics=statistics)
    model = siglip.write_graph(weights, create_writer=create_writer)
    return Graph(lambda: model, "", 224, 64, is_quantized=True)


def compute_features(graph, pixels):
    with closing(CpuEngine(graph, force_float32=True)) as engine:
        return engine.compute_features(pixels)


def test_scaled_kernel_has_exact_products_at_extreme_inputs():
    kernel = np.random.default_rng(0).uniform(-1, 1, (16, 48, 1, 1))
    kernel[0], kernel[1] = 1, -1
    kernel = np.rint(kernel / compute_kernel_scale(kernel)[:, None, None, None])
    writer = Int8Writer({}, "float32")
    x = writer.add_reshape(writer.add_centered_input(4, [128 / 255] * 3), 0, -1, 1, 1)
    x = writer.add_node(
        "Conv", writer.add_rounding(x), writer.add_quantized_kernel(kernel, np.ones(16))
    )
    writer.add_output("features", writer.add_node("Flatten", x), 16)
    model = writer.serialize("convolution")
    actual = compute_features(
        Graph(lambda: model, "", 4, 16, is_quantized=True), np.full((1, 4, 4, 3), 255, np.uint8)
    )
    np.testing.assert_array_equal(actual[0], 127 * kernel.sum(axis=(1, 2, 3)))


def test_written_kernels_cannot_saturate_without_vnni(bundle):
    for graph in bundle.encoders[0].int8_graph, write_siglip_graph(create_random_siglip_weights()):
        tensors = onnx.load_from_string(graph.read_model()).graph.initializer
        arrays = map(onnx.numpy_helper.to_array, tensors)
        kernels = [a.astype(int) for a in arrays if a.dtype == np.int8 and a.ndim > 2]
        assert len(kernels) >= 12
        assert max(np.abs(k[:, :-1:2] + k[:, 1::2]).max() for k in kernels) <= 128


@pytest.mark.parametrize("gain", [1, 100], ids=["usual", "beyond the statistics"])
def test_int8_transformer_matches_float_at_any_mlp_activation_scale(gain):
    weights, pixels = create_random_siglip_weights(), create_images(2, size=224)
    weights["vision_model.encoder.layers.0.mlp.fc1.weight"] *= gain
    model = siglip.write_graph(weights)
    expected = compute_features(Graph(lambda: model, "", 224, 64), pixels)
    actual = compute_features(write_siglip_graph(weights), pixels)
    assert 0 < np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_real_parser_builds_int8_transformer(tensorrt_rtx):
    plan, _ = build_plan(tensorrt_rtx, write_siglip_graph(create_random_siglip_weights()))
    assert plan.precision == "int8"


def test_statistics_ship_for_pinned_weights_only():
    for weights_file in SIGLIP_IMAGE, OWLVIT:
        statistics = safetensors.numpy.load_file(get_statistics_path(weights_file.sha256))
        assert len(statistics) == 12 * 4
        assert all(np.isfinite(rows).all() for rows in statistics.values())
    assert write_int8_model(siglip.write_graph, "0" * 64) is None


@pytest.mark.parametrize(
    ("cpu_flags", "expected"),
    [
        ({"avx2", "avx512_vnni", "avx512_bf16", "amx_int8"}, [True, True]),
        ({"avx2", "avx_vnni"}, [True, True]),
        ({"avx2"}, [True, False]),
        ({"asimddp", "bf16"}, [False, False]),
    ],
)
def test_graph_that_can_saturate_needs_vnni(bundle, tmp_path, monkeypatch, cpu_flags, expected):
    (encoder,) = bundle.encoders
    unbounded = replace(encoder, settings=replace(encoder.settings, int8_needs_vnni=True))
    write_bundle(tmp_path / "bundle", bundle.manifest, [encoder, unbounded])
    monkeypatch.setattr(network_runner, "read_cpu_flags", lambda: cpu_flags)
    encoders = read_bundle(tmp_path / "bundle").encoders
    assert list(map(network_runner.is_int8_faster, encoders)) == expected


def test_engine_has_equal_outputs_on_each_stream_and_without_its_cache_file(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_THROUGHPUT_LOAD_DELAY_SECONDS", 0)
    graph, pixels = write_siglip_graph(create_random_siglip_weights()), create_images(8, size=224)
    expected = compute_features(graph, pixels)
    with closing(CpuEngine(graph, tmp_path)) as engine, ThreadPoolExecutor(4) as pool:
        (cache_path,) = tmp_path.iterdir()
        cache_path.unlink()
        wait_until(lambda: engine._throughput_pool or engine.concurrency == 1)
        actual = np.concatenate(list(pool.map(engine.compute_features, pixels[:, None])))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_detector_uses_int8_graph_only_on_request(tiny_detector, tmp_path, precision):
    model = replace(tiny_detector, int8_model=tiny_detector.model)
    with closing(open_network(model, tmp_path, "cpu", precision).engine) as engine:
        assert (engine.precision == "int8") == (precision == "int8")
