"""The engine's use of CUDA on a real GPU, with only TensorRT replaced; see kernel_double.py."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from plateful.engines.tensorrt import TensorRTEngine, is_gpu_present
from plateful.engines.tensorrt.gpu import open_gpu
from plateful.errors import EngineFailed
from support.gpu.kernel_double import replace_tensorrt_with_kernel
from support.gpu.sample_graphs import create_images, create_mean_color_graph

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (is_gpu_present() and find_spec("pycuda")), reason="needs an NVIDIA GPU with pycuda"
    ),
]
GRAPH = create_mean_color_graph("float32")


@pytest.fixture(params=[False, True], ids=["copies", "zero-copy"])
def gpu(request, monkeypatch):
    """Yield the double's state. Mapped host memory works on a discrete GPU too."""
    monkeypatch.setattr(
        "plateful.engines.tensorrt.engine.open_gpu",
        lambda teardown: replace(open_gpu(teardown), is_integrated=request.param),
    )
    with replace_tensorrt_with_kernel() as gpu:
        yield gpu


@pytest.fixture
def engine(gpu, tmp_path):
    with closing(TensorRTEngine(GRAPH, tmp_path)) as engine:
        yield engine


def assert_mean_colors(engine, pixels):
    np.testing.assert_allclose(engine.compute_features(pixels), pixels.mean(axis=(1, 2)), rtol=1e-6)


def test_concurrent_calls_of_any_length_get_their_own_features(engine):
    inputs = [create_images(1 + seed % 11, seed) for seed in range(200)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda pixels: assert_mean_colors(engine, pixels), inputs))


def test_batches_replay_cuda_graphs_without_calling_tensorrt(gpu, engine):
    gpu.batches.clear()
    for seed in range(5):
        assert_mean_colors(engine, create_images(1, seed))
        assert_mean_colors(engine, create_images(3, seed))
    assert not gpu.batches


def test_failed_batch_does_not_affect_the_next(gpu, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)  # No CUDA graphs.
    with closing(TensorRTEngine(GRAPH, tmp_path)) as engine:
        gpu.failing["execute_async_v3"] = 1
        with pytest.raises(EngineFailed):
            engine.compute_features(create_images(2))
        assert_mean_colors(engine, create_images(2, seed=1))


def test_engine_serves_while_others_capture_graphs_and_close(engine, tmp_path):
    def swap_engines():
        for seed in range(10):
            with closing(TensorRTEngine(GRAPH, tmp_path)) as successor:
                assert_mean_colors(successor, create_images(1, seed))

    with ThreadPoolExecutor(1) as pool:
        swaps, seed = pool.submit(swap_engines), 0
        while not swaps.done():
            assert_mean_colors(engine, create_images(1 + seed % 3, seed := seed + 1))
        swaps.result()


def test_closed_engines_release_device_memory(gpu, tmp_path, caplog):
    with ExitStack() as teardown:
        cuda, free_bytes = open_gpu(teardown).cuda, []
        for _ in range(40):
            TensorRTEngine(GRAPH, tmp_path).close()
            free_bytes.append(cuda.mem_get_info()[0])
    assert free_bytes[-1] >= free_bytes[4]
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_process_exits_cleanly_with_an_open_engine(tmp_path):
    script = f"""
import pathlib
from plateful.engines.tensorrt import TensorRTEngine
from support.gpu.kernel_double import replace_tensorrt_with_kernel
from support.gpu.sample_graphs import create_images, create_mean_color_graph
replacement = replace_tensorrt_with_kernel()
replacement.__enter__()
engine = TensorRTEngine(create_mean_color_graph("float32"), pathlib.Path({str(tmp_path)!r}))
print(engine.compute_features(create_images(2)).shape)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stdout) == (0, "(2, 3)\n"), result.stderr
    assert "PyCUDA" not in result.stderr
