"""The engine on the test doubles. `fake_gpu` also fails if a thread or a GPU object leaks."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from plateful.engines.tensorrt import TensorRTEngine, is_gpu_present
from plateful.errors import EngineFailed
from support.gpu.gpu_double import fake_gpu
from support.gpu.sample_graphs import (
    IMAGE_SIZE,
    assert_features,
    create_graph,
    create_images,
    create_tiny_graph,
)
from support.helpers import wait_until
from support.random_densenet import create_random_weights

VERSIONS = ["8.6.1", "10.3.0", "11.4.0"]
TIMEOUT_SECONDS = 60

pytestmark = pytest.mark.usefixtures("disable_garbage_collector")


@pytest.fixture
def gpu():
    with fake_gpu() as gpu:
        yield gpu


@pytest.fixture
def engine(gpu, tmp_path):
    with closing(TensorRTEngine(create_tiny_graph(), tmp_path)) as engine:
        yield engine


@contextmanager
def queue_calls(gpu, engine, first_input, *other_inputs):
    """Block the GPU in the first call while the others queue in order. Yield all the futures."""
    resume_event = threading.Event()
    gpu.hooks["synchronize"] = lambda: resume_event.wait(TIMEOUT_SECONDS)
    with ThreadPoolExecutor(1 + len(other_inputs)) as pool:
        try:
            calls = [pool.submit(engine.compute_features, first_input)]
            wait_until(lambda: gpu.calls["synchronize"])
            for pixels in other_inputs:
                calls.append(pool.submit(engine.compute_features, pixels))
                wait_until(lambda: len(engine._queue._pending_jobs) == len(calls) - 1)
            yield calls
        finally:
            resume_event.set()


@pytest.mark.parametrize("version", VERSIONS)
def test_compute_features_accepts_batches_of_any_length(version, tmp_path):
    graph = create_tiny_graph()
    with fake_gpu(version) as gpu, closing(TensorRTEngine(graph, tmp_path)) as engine:
        assert (engine.backend, engine.precision, engine.device) == ("tensorrt", "float16", "Orin")
        inputs = [create_images(count, seed=count) for count in (1, 8, 19, 2)]
        # Compare only at the end, to detect a later batch that overwrites an earlier result.
        for pixels, features in [(pixels, engine.compute_features(pixels)) for pixels in inputs]:
            assert_features(features, graph, pixels)
    assert gpu.batches == [1, 8, 8, 8, 2, 1, 2]


def test_empty_batch_never_reaches_gpu(gpu, engine):
    features = engine.compute_features(create_images(0))
    assert (features.shape, features.dtype) == ((0, create_tiny_graph().outputs), np.float32)
    assert not gpu.batches


def test_compute_features_accepts_non_contiguous_pixels(engine):
    pixels = create_images(6)[::2, :, ::-1]
    assert_features(engine.compute_features(pixels), create_tiny_graph(), pixels.copy())


@pytest.mark.parametrize(
    "pixels",
    [
        create_images(1)[0],
        create_images(1, size=IMAGE_SIZE + 1),
        create_images(1).astype(np.float32),
    ],
)
def test_invalid_pixels_are_rejected_before_batching(gpu, engine, pixels):
    with pytest.raises(EngineFailed, match="uint8 images"):
        engine.compute_features(pixels)
    assert not gpu.batches


def test_pending_calls_are_batched_and_each_gets_its_own_features(gpu, engine):
    inputs = [create_images(count, seed) for seed, count in enumerate([1, 1, 3, 4, 2, 5, 2])]
    with queue_calls(gpu, engine, *inputs) as calls:
        pass
    assert gpu.batches == [1, 8, 4, 2, 1, 2]
    for pixels, call in zip(inputs, calls, strict=True):
        assert_features(call.result(), create_tiny_graph(), pixels)


def test_parts_of_batch_are_all_queued_before_any_is_awaited(gpu, engine):
    queued_counts = []
    gpu.hooks["synchronize"] = lambda: queued_counts.append(len(gpu.batches))
    engine.compute_features(create_images(7))
    assert (gpu.batches, queued_counts) == ([4, 2, 1], [3, 3, 3])


def test_engine_uses_smaller_batches_if_gpu_has_no_memory_for_larger_ones(gpu, tmp_path, caplog):
    def fail_third_context():
        gpu.failing["create_execution_context"] = int(gpu.calls["create_execution_context"] == 3)

    gpu.hooks["create_execution_context"] = fail_third_context
    with closing(TensorRTEngine(create_tiny_graph(), tmp_path)) as engine:
        features = engine.compute_features(create_images(8))
    assert_features(features, create_tiny_graph(), create_images(8))
    assert gpu.batches == [2, 1, 2, 1, 2]
    assert "without batch_size=4" in caplog.text


def test_single_image_does_not_wait_for_whole_long_call(gpu, engine):
    with queue_calls(gpu, engine, create_images(24), create_images(1)):
        pass
    assert gpu.batches == [8, 1, 8, 8]


def test_compute_features_is_thread_safe(engine):
    inputs = [create_images(1 + seed % 11, seed) for seed in range(48)]
    with ThreadPoolExecutor(12) as pool:
        features = np.concatenate(list(pool.map(engine.compute_features, inputs)))
    assert_features(features, create_tiny_graph(), np.concatenate(inputs))


def test_close_finishes_active_calls_and_rejects_new_ones(gpu, engine):
    inputs = create_images(20), create_images(2, seed=1)
    closing_thread = threading.Thread(target=engine.close)
    with queue_calls(gpu, engine, *inputs) as calls:
        closing_thread.start()
        wait_until(lambda: engine._queue._is_closed)
        with pytest.raises(EngineFailed, match="closed"):
            engine.compute_features(create_images(1))
        assert closing_thread.is_alive()
    closing_thread.join()
    assert not gpu.live_resources
    for pixels, call in zip(inputs, calls, strict=True):
        assert_features(call.result(), create_tiny_graph(), pixels)


def test_engine_keeps_running_after_its_predecessor_closes(engine, tmp_path):
    graph = create_tiny_graph(seed=1)
    with closing(TensorRTEngine(graph, tmp_path)) as successor:
        assert_features(
            engine.compute_features(create_images(1)), create_tiny_graph(), create_images(1)
        )
        engine.close()
        assert_features(successor.compute_features(create_images(1)), graph, create_images(1))


TENSORRT_STARTUP_CALLS = [
    *("create_network", "parse", "create_builder_config", "create_optimization_profile"),
    *("add_optimization_profile", "build_serialized_network", "deserialize_cuda_engine"),
    *("create_execution_context", "set_input_shape", "set_tensor_address"),
]
PYCUDA_STARTUP_CALLS = [
    *("init", "Device", "retain_primary_context", "push"),
    *("Stream", "pagelocked_empty", "mem_alloc"),
]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "call", [*TENSORRT_STARTUP_CALLS, *PYCUDA_STARTUP_CALLS, "Builder", "Runtime"]
)
def test_failed_startup_reports_cause_and_leaks_nothing(version, call, tmp_path, caplog):
    caplog.set_level("DEBUG")
    cause = (
        f"{call}: injected failure" if call in TENSORRT_STARTUP_CALLS else f"{call} failed|nullptr"
    )
    with fake_gpu(version, failing=[call]), pytest.raises(EngineFailed, match=cause):
        TensorRTEngine(create_tiny_graph(), tmp_path)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "call",
    [
        "memcpy_htod_async",
        "execute_async_v3",
        "memcpy_dtoh_async",
        "synchronize",
    ],
)
def test_failed_batch_does_not_affect_next_batch_or_teardown(version, call, tmp_path):
    with fake_gpu(version) as gpu, closing(TensorRTEngine(create_tiny_graph(), tmp_path)) as engine:
        for seed in range(2):
            assert_features(
                engine.compute_features(create_images(3, seed)),
                create_tiny_graph(),
                create_images(3, seed),
            )
            gpu.failing[call] = 1
            with pytest.raises(EngineFailed, match=call):
                engine.compute_features(create_images(2))


def test_failed_batch_fails_every_call_in_it(gpu, engine):
    with queue_calls(gpu, engine, create_images(1), create_images(2), create_images(3)) as calls:
        gpu.failing["execute_async_v3"] = 1
    assert [type(call.exception()) for call in calls] == [type(None), EngineFailed, EngineFailed]


def test_retained_stack_frame_does_not_leak_gpu_resources(gpu, tmp_path):
    frames = []
    gpu.hooks["init"] = lambda: frames.append(sys._getframe())
    TensorRTEngine(create_tiny_graph(), tmp_path).close()
    assert frames
    assert not gpu.live_resources


def test_failed_teardown_is_logged(gpu, engine, caplog):
    gpu.failing["pop"] = 1
    engine.close()
    assert "not released cleanly" in caplog.text


@pytest.mark.parametrize(
    ("module", "remedy"), [("tensorrt", "python3-libnvinfer"), ("pycuda.driver", "nvcc")]
)
def test_missing_module_error_names_remedy(module, remedy, tmp_path, monkeypatch):
    with fake_gpu():
        sys.modules[module] = None
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
        with pytest.raises(EngineFailed, match=remedy):
            TensorRTEngine(create_tiny_graph(), tmp_path)


def test_unexpected_driver_error_names_driver_remedy(gpu, tmp_path):
    gpu.hooks["init"] = b"\xff".decode
    with pytest.raises(EngineFailed, match=r"UnicodeDecodeError.*driver is loaded"):
        TensorRTEngine(create_tiny_graph(), tmp_path)


def test_unsupported_tensorrt_version_is_rejected(tmp_path):
    with fake_gpu("8.5.2.2"), pytest.raises(EngineFailed, match="too old"):
        TensorRTEngine(create_tiny_graph(), tmp_path)


@pytest.mark.parametrize("feature_count", [8, 4096])
def test_graph_with_wrong_feature_count_is_rejected(gpu, feature_count, tmp_path):
    with pytest.raises(EngineFailed, match=rf"'features': \(1, {feature_count}\)"):
        TensorRTEngine(replace(create_tiny_graph(), outputs=feature_count), tmp_path)


def test_non_finite_features_are_rejected(gpu, tmp_path):
    weights = create_random_weights()
    weights["features.norm5.bias"][0] = np.inf
    engine = TensorRTEngine(create_graph(weights), tmp_path)
    with closing(engine), pytest.raises(EngineFailed, match="overflowed"):
        engine.compute_features(create_images(1))


def run_script(script):
    """Run `script` in a new interpreter, and return its output."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(
        command, env=environment, text=True, timeout=TIMEOUT_SECONDS
    ).strip()


def test_open_engine_is_closed_at_exit(tmp_path):
    script = f"""
import atexit, pathlib, weakref
from plateful.engines.tensorrt import TensorRTEngine
from support.gpu.gpu_double import fake_gpu
from support.gpu.sample_graphs import create_tiny_graph
double = fake_gpu()
gpu = double.__enter__()
graph = create_tiny_graph()
# The first finalizer registers weakref's exit handler, which must run after the others.
weakref.finalize(atexit, int)
atexit.register(lambda: print(len(gpu.builds), gpu.live_resources, gpu.violations))
engine = TensorRTEngine(graph, pathlib.Path({str(tmp_path)!r}))
"""
    assert run_script(script) == "1 {} []"


def test_package_import_loads_no_runtime():
    script = """
import sys, plateful.engines.tensorrt as package
package.is_gpu_present()
print([name for name in ("tensorrt", "pycuda", "onnx") if name in sys.modules])
"""
    assert run_script(script) == "[]"


def create_pci_files(vendor, device_class):
    """Return the sysfs files of a PCI device."""
    return {"sys/bus/pci/devices/0/vendor": vendor, "sys/bus/pci/devices/0/class": device_class}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, False),
        ({"dev/nvidia0": ""}, True),
        ({"dev/nvidiactl": ""}, False),
        ({"dev/nvgpu/igpu0/ctrl": ""}, True),
        ({"etc/nv_tegra_release": "# R36"}, True),
        (create_pci_files("0x10de\n", "0x030200\n"), True),
        (create_pci_files("0x10de\n", "0x060400\n"), False),
        (create_pci_files("0x8086\n", "0x030000\n"), False),
        ({"sys/bus/pci/devices/0/irq": ""}, False),
    ],
)
def test_is_gpu_present_detects_device_files_and_pci_devices(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert is_gpu_present(tmp_path) is expected
