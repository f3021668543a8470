"""Single-image GPU latency against a plain TensorRT script: `python -m benchmarks.gpu [BUNDLE]`.

The baseline runs the same FP16 plan as typical examples do: copy in, enqueue, copy out,
synchronize. The methods are interleaved. It needs only the installed package, and no images.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from plateful.bundles.bundle import Bundle, read_bundle
from plateful.bundles.networks import ImageEncoder
from plateful.domain.arrays import FloatArray, PixelArray
from plateful.engines.protocol import FEATURES_TENSOR, INPUT_TENSOR
from plateful.engines.tensorrt.cache import BuildCache
from plateful.engines.tensorrt.diagnostics import get_tensorrt_logger
from plateful.engines.tensorrt.gpu import open_gpu
from plateful.errors import PlatefulError
from plateful.inference.default_bundle import create_default_bundle
from plateful.inference.encoder_runner import open_encoder_runner


class BaselineRunner:
    """The baseline: the cached plan, without a CUDA graph, zero-copy buffers or a GPU thread."""

    def __init__(self, encoder: ImageEncoder, cache_directory: Path, teardown: ExitStack) -> None:
        gpu = open_gpu(teardown)
        teardown.callback(vars(self).clear)
        plan = BuildCache(cache_directory, encoder.graph, gpu.platform).load_plan()
        assert plan
        engine = gpu.trt.Runtime(get_tensorrt_logger(gpu.trt)).deserialize_cuda_engine(
            plan.serialized_engine
        )
        self.cuda, self.stream = gpu.cuda, gpu.cuda.Stream()
        self.context = engine.create_execution_context()
        self.context.set_input_shape(INPUT_TENSOR, encoder.reference_pixels[:1].shape)
        self.host_buffers: dict[str, Any] = {}
        self.device_buffers: dict[str, Any] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = tuple(self.context.get_tensor_shape(name))
            self.host_buffers[name] = self.cuda.pagelocked_empty(
                shape, "u1" if name == INPUT_TENSOR else "f4"
            )
            self.device_buffers[name] = self.cuda.mem_alloc(self.host_buffers[name].nbytes)
            self.context.set_tensor_address(name, int(self.device_buffers[name]))

    def __call__(self, pixels: PixelArray) -> FloatArray:
        self.host_buffers[INPUT_TENSOR][:] = pixels
        self.cuda.memcpy_htod_async(
            self.device_buffers[INPUT_TENSOR], self.host_buffers[INPUT_TENSOR], self.stream
        )
        self.context.execute_async_v3(self.stream.handle)
        self.cuda.memcpy_dtoh_async(
            self.host_buffers[FEATURES_TENSOR], self.device_buffers[FEATURES_TENSOR], self.stream
        )
        self.stream.synchronize()
        return np.array(self.host_buffers[FEATURES_TENSOR])


def compare_latencies(
    bundle: Bundle, cache_directory: Path, round_count: int = 10, calls_per_round: int = 100
) -> list[list[str]]:
    """Return a table row for each method: name, median, p99, speedup and cosine similarity."""
    encoder = bundle.encoders[0]
    pixels = encoder.reference_pixels[:1]
    with ExitStack() as stack:
        engines = [
            stack.enter_context(
                closing(open_encoder_runner(encoder, cache_directory, "tensorrt", precision).engine)
            )
            for precision in ("float", "int8")
        ]
        print(engines[0].device)
        methods: dict[str, Callable[[PixelArray], FloatArray]] = {
            "Plain script": BaselineRunner(encoder, cache_directory, stack)
        }
        methods |= {f"Plateful, {engine.precision}": engine.compute_features for engine in engines}
        latencies_ms: dict[str, list[float]] = {name: [] for name in methods}
        for name in [name for name in methods for _ in range(calls_per_round)] * round_count:
            start_time = time.perf_counter()
            methods[name](pixels)
            latencies_ms[name].append(1000 * (time.perf_counter() - start_time))
        rows, baseline_median = [], np.median(latencies_ms["Plain script"])
        for name, compute_features in methods.items():
            median, p99 = np.percentile(latencies_ms[name], [50, 99])
            similarity = (
                encoder.compute_embeddings(compute_features(pixels))[0]
                @ encoder.compute_embeddings(encoder.reference_features)[0]
            )
            columns = (
                f"{median:.2f}",
                f"{p99:.2f}",
                f"{baseline_median / median:.2f}x",
                f"{similarity:.5f}",
            )
            rows.append([name, *columns])
        return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        try:
            custom_bundle = read_bundle(Path(sys.argv[1])) if sys.argv[1:] else None
            table = compare_latencies(
                custom_bundle or create_default_bundle(Path(directory, "bundle"), model="fast"),
                Path(directory),
            )
        except PlatefulError as error:
            sys.exit(str(error))
    for row in [["Batch 1", "Median, ms", "p99, ms", "Speedup", "Cosine to FP32"], *table]:
        print("{:20}{:>12}{:>12}{:>8}{:>16}".format(*row))
