"""CUDA graphs, zero-copy buffers, INT8 and the GPU benchmark, on the test doubles."""

import enum
import inspect
from contextlib import closing

import pytest

from benchmarks import gpu as benchmark
from plateful.engines import tensorrt
from plateful.engines.tensorrt import TensorRTEngine
from plateful.engines.tensorrt.builder import build_plan
from plateful.errors import EngineFailed
from plateful.inference.extractor import open_extractor
from support.gpu.bindings_double import create_bindings_module
from support.gpu.gpu_double import fake_gpu
from support.gpu.sample_graphs import assert_features, create_images, create_tiny_graph

pytestmark = pytest.mark.usefixtures("disable_garbage_collector")


@pytest.mark.parametrize("integrated", [False, True])
def test_every_batch_size_launches_only_cuda_graphs(tmp_path, integrated):
    graph = create_tiny_graph()
    with (
        fake_gpu(has_cuda_graphs=True, integrated=integrated) as gpu,
        closing(TensorRTEngine(graph, tmp_path)) as engine,
    ):
        assert bool(gpu.calls["memcpy_htod_async"] + gpu.calls["memcpy_dtoh_async"]) != integrated
        gpu.calls.clear()
        for seed, count in enumerate([1, 3, 1, 8, 1]):
            assert_features(
                engine.compute_features(create_images(count, seed)),
                graph,
                create_images(count, seed),
            )
        assert (gpu.calls["cuGraphLaunch"], gpu.calls["execute_async_v3"]) == (6, 0)
        gpu.failing["cuGraphLaunch"] = 1
        with pytest.raises(EngineFailed, match="launch the CUDA graph"):
            engine.compute_features(create_images(1))


@pytest.mark.parametrize(
    "call",
    [
        *("cuStreamBeginCapture", "cuStreamEndCapture", "cuGraphInstantiate", "cuGraphLaunch"),
        *("execute_async_v3", "empty_capture"),
    ],
)
def test_failed_or_incorrect_capture_is_logged_and_not_used(tmp_path, caplog, call):
    with (
        fake_gpu(has_cuda_graphs=True, failing=[call]) as gpu,
        closing(TensorRTEngine(create_tiny_graph(), tmp_path)) as engine,
    ):
        gpu.calls.clear()
        assert_features(
            engine.compute_features(create_images(1)), create_tiny_graph(), create_images(1)
        )
        assert not gpu.calls["cuGraphLaunch"]
    assert "without a CUDA graph" in caplog.text


def test_bindings_double_matches_real_names_values_and_parameters():
    real_module = pytest.importorskip("cuda.bindings.driver")
    for name, member in vars(create_bindings_module(None)).items():
        if inspect.isfunction(member):
            actual, expected = (
                inspect.signature(function).parameters
                for function in (member, getattr(real_module, name))
            )
            assert list(actual) == list(expected)
        elif isinstance(member, enum.EnumMeta):
            assert all(getattr(getattr(real_module, name), value.name) == value for value in member)
    assert int(real_module.CUstream(1 << 40)) == 1 << 40


def test_rtx_builds_plan_from_int8_graph(tensorrt_rtx, bundle):
    plan, _ = build_plan(tensorrt_rtx, bundle.encoders[0].int8_graph)
    assert plan.precision == "int8"
    assert len(plan.serialized_engine) > 0.5 * len(bundle.encoders[0].int8_graph.read_model())


@pytest.mark.parametrize(("version", "has_int8_flag"), [("10.3.0", True), ("11.4.0", False)])
def test_open_extractor_uses_int8_on_gpu_only_on_request(
    bundle, tmp_path, monkeypatch, version, has_int8_flag
):
    monkeypatch.setattr(tensorrt, "is_gpu_present", lambda: True)
    with fake_gpu(version) as gpu:
        default_extractor, int8_extractor = (
            open_extractor(bundle, tmp_path, precision=precision) for precision in ("auto", "int8")
        )
        for extractor in default_extractor, int8_extractor:
            extractor.engine.close()
    assert (default_extractor.engine.precision, int8_extractor.engine.precision) == (
        "float16",
        "int8",
    )
    assert (int8_extractor.engine.backend, int8_extractor.warnings) == ("tensorrt", ())
    assert ["INT8" in record.flags for record in gpu.builds] == [False, has_int8_flag]
    assert default_extractor.cache_key != int8_extractor.cache_key


def test_benchmark_methods_compute_equivalent_features(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorrt, "is_gpu_present", lambda: True)
    with fake_gpu(has_cuda_graphs=True, integrated=True):
        rows = benchmark.compare_latencies(bundle, tmp_path, round_count=1, calls_per_round=2)
    assert len(rows) == 3
    assert all(float(row[-1]) > 0.99 for row in rows)
