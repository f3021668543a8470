"""The builder, against the real parser and builder of TensorRT-RTX and against the double."""

import sys
from contextlib import closing
from dataclasses import replace

import pytest

from plateful.engines.tensorrt import TensorRTEngine
from plateful.engines.tensorrt.builder import build_plan, is_rtx
from plateful.engines.tensorrt.diagnostics import get_tensorrt_logger
from plateful.engines.tensorrt.gpu import import_tensorrt
from plateful.errors import EngineFailed
from plateful.inference.extractor import open_extractor
from support.gpu.gpu_double import fake_gpu
from support.gpu.sample_graphs import (
    assert_features,
    create_graph,
    create_images,
    create_mean_color_graph,
    create_tiny_graph,
)
from support.random_densenet import create_random_weights


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("tiny", "float16"),
        ("tiny", "float32"),
        ("densenet121", "float16"),
        ("densenet169", "float16"),
        ("densenet201", "float16"),
    ],
)
def test_rtx_plan_contains_the_weights(tensorrt_rtx, name, precision):
    graph = create_graph(create_random_weights(name), precision, size=224)
    plan, _ = build_plan(tensorrt_rtx, graph)
    assert plan.precision == precision
    assert len(plan.serialized_engine) > 0.9 * len(graph.read_model())


def test_rtx_build_ignores_timing_cache(tensorrt_rtx):
    plan, timings = build_plan(tensorrt_rtx, create_tiny_graph(), b"invalid" * 40)
    assert plan.serialized_engine
    assert timings == b""


def test_rtx_parses_global_average_pooling_as_a_reduction(tensorrt_rtx):
    builder = tensorrt_rtx.Builder(get_tensorrt_logger(tensorrt_rtx))
    network = builder.create_network()
    parser = tensorrt_rtx.OnnxParser(network, get_tensorrt_logger(tensorrt_rtx))
    assert parser.parse(create_mean_color_graph("float16").read_model())
    layer_types = [network.get_layer(index).type for index in range(network.num_layers)]
    assert layer_types.count(tensorrt_rtx.LayerType.REDUCE) == 1


def test_rtx_parse_failure_reports_cause(tensorrt_rtx):
    with pytest.raises(EngineFailed, match=r"parse the graph \(.*Failed to parse.*opset 17"):
        build_plan(tensorrt_rtx, replace(create_tiny_graph(), read_model=lambda: b"not a graph"))


def test_rtx_build_failure_reports_profile_mismatch(tensorrt_rtx):
    with pytest.raises(EngineFailed, match=r"build the engine \(.*profile"):
        build_plan(tensorrt_rtx, replace(create_tiny_graph(), image_size=64))


def build_engine(version, precision, cache_directory):
    """Start and close an engine. Return it, and the double's record of its build."""
    with fake_gpu(version) as gpu:
        engine = TensorRTEngine(create_mean_color_graph(precision), cache_directory)
        engine.close()
    return engine, *gpu.builds


@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize("version", ["8.6.1", "10.3.0"])
def test_weakly_typed_build_uses_float16_but_pools_in_float32(version, precision, tmp_path):
    engine, record = build_engine(version, precision, tmp_path)
    assert engine.precision == "float16"
    assert record.flags == {"TF32", "FP16", "PREFER_PRECISION_CONSTRAINTS"}
    assert record.precision_constraints == [("REDUCE", "FLOAT", "FLOAT")]
    assert record.workspace <= 1 << 30


@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_strongly_typed_build_uses_graph_precision(precision, tmp_path):
    engine, record = build_engine("11.4.0", precision, tmp_path)
    assert engine.precision == precision
    assert record.flags == {"TF32"}


@pytest.mark.parametrize("version", ["8.6.1", "10.3.0", "11.4.0"])
def test_force_float32_builds_float16_graph_in_float32(version, tmp_path):
    graph, pixels = create_tiny_graph("float16"), create_images(2)
    with fake_gpu(version) as gpu:
        TensorRTEngine(graph, tmp_path).close()
        with closing(TensorRTEngine(graph, tmp_path, force_float32=True)) as engine:
            assert engine.precision == "float32"
            assert_features(engine.compute_features(pixels), graph, pixels)
    assert gpu.builds[1].flags == set()


def test_rtx_builds_float32_plan_from_float16_graph(tensorrt_rtx):
    float16_plan, _ = build_plan(tensorrt_rtx, create_tiny_graph("float16"))
    float32_plan, _ = build_plan(tensorrt_rtx, create_tiny_graph("float16"), force_float32=True)
    assert (float16_plan.precision, float32_plan.precision) == ("float16", "float32")
    float16_weight_bytes = len(create_tiny_graph("float16").read_model())
    assert (
        len(float32_plan.serialized_engine) - len(float16_plan.serialized_engine)
        > 0.9 * float16_weight_bytes
    )


@pytest.mark.parametrize("version", ["10.3.0", "11.4.0"])
def test_failed_float16_reference_check_falls_back_to_float32_on_gpu(
    version, bundle, tmp_path, monkeypatch
):
    compute_features = TensorRTEngine.compute_features

    def compute_with_float16_fault(engine, pixels):
        return compute_features(engine, 255 - pixels if engine.precision == "float16" else pixels)

    monkeypatch.setattr(TensorRTEngine, "compute_features", compute_with_float16_fault)
    monkeypatch.setattr("plateful.engines.tensorrt.is_gpu_present", lambda: True)
    with fake_gpu(version):
        extractor = open_extractor(bundle, tmp_path)
        extractor.engine.close()
    assert (extractor.engine.backend, extractor.engine.precision) == ("tensorrt", "float32")
    assert "reference" in extractor.warnings[0]


def test_tensorrt_rtx_is_imported_only_if_tensorrt_is_missing(tensorrt_rtx, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", tensorrt_rtx)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert import_tensorrt() is tensorrt_rtx
    assert is_rtx(tensorrt_rtx)

    monkeypatch.delitem(sys.modules, "tensorrt")
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvdla_compiler.so')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="libnvdla_compiler"):
        import_tensorrt()
