"""The CPU engine: OpenVINO, at the processor's fastest precision."""

import logging
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plateful.engines import engine_cache
from plateful.engines.protocol import Engine, Graph, Outputs, read_cpu_flags
from plateful.errors import EngineFailed
from plateful.limits import MIB
from plateful.system import memory
from plateful.system.scheduling import CORE_COUNT, cpu_contention

# Importing OpenVINO's model converter sends a telemetry event. This entry makes that import fail,
# which OpenVINO tolerates, so its telemetry package is never loaded.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino  # noqa: E402
import openvino.opset13  # noqa: E402

log = logging.getLogger(__name__)

ModelLoader = Callable[[dict[str, Any]], Any]
"""A function that returns a compiled model for the given OpenVINO properties."""
_PRECISION_NAMES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_THROUGHPUT_PROPERTIES = {"NUM_STREAMS": CORE_COUNT, "PERFORMANCE_HINT": "THROUGHPUT"}
_LATENCY_PROPERTIES = {"NUM_STREAMS": 1, "PERFORMANCE_HINT": "LATENCY"}
_LARGE_MATRIX_BYTES = MIB
"""A heuristic: a linear layer of ViT-B is larger, and no constant of a DenseNet's matmuls is."""
_MAX_THROUGHPUT_MODEL_BYTES = 128 * MIB
"""The weights of the largest model that is compiled twice. A heuristic that excludes ViT-B, whose
second compilation takes 340 MB and whose large matmuls already use every core well."""
_THROUGHPUT_LOAD_DELAY_SECONDS = 5
"""Leaves the cores to the other networks' loads and to the first calls. A heuristic."""
_CORE = openvino.Core()
"""The process's only `Core`, which is never freed.

A `Core` installs an alternate signal stack on the thread that first uses it. Freeing it on another
thread unmaps that stack, and the next signal would crash the process.
"""
_heap_lock = threading.Lock()
"""Serializes loading and freeing engines: doing both at once fragments the heap."""


class _RequestPool:
    """A compiled model's inference requests, one per stream. A call blocks until one is free."""

    def __init__(self, compiled_model: Any) -> None:
        self._request_count = int(compiled_model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        self._idle_requests: SimpleQueue[Any] = SimpleQueue()
        for _ in range(self._request_count):
            self._idle_requests.put(compiled_model.create_infer_request())

    def __call__(self, image: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        request = self._idle_requests.get()
        try:
            if request is None:
                raise EngineFailed("the engine is closed")
            request.get_input_tensor().data[0] = image
            request.start_async()
            request.wait()
            return [tensor.data[0].copy() for tensor in request.output_tensors]
        finally:
            self._idle_requests.put(request)

    def close(self) -> None:
        """Wait for the requests in progress, and replace each request with None."""
        for _ in [self._idle_requests.get() for _ in range(self._request_count)]:
            self._idle_requests.put(None)


class CpuEngine(Engine):
    """An `Engine` on the CPU.

    A single image uses every core, for latency; concurrent images use one each, for throughput.
    """

    backend = "openvino"

    def __init__(
        self, graph: Graph, cache_directory: Path | None = None, *, force_float32: bool = False
    ) -> None:
        """Compile `graph`. An INT8 graph compiles slowly, so it is cached in `cache_directory`."""
        self._graph, self._cache_directory = graph, cache_directory
        self.concurrency = CORE_COUNT if graph.max_batch_size > 1 else 1
        self._throughput_pool: _RequestPool | None = None
        self._blobs: list[Any] = []
        self._properties: dict[str, Any] = {"ENABLE_CPU_PINNING": False}
        if force_float32 or graph.is_quantized:
            self._properties["INFERENCE_PRECISION_HINT"] = "f32"
        with _translate_errors():
            self.device = str(_CORE.get_property("CPU", "FULL_DEVICE_NAME")).strip()
            compiled_model, load_model = self._load_model()
            float_precision = _PRECISION_NAMES[
                compiled_model.get_property("INFERENCE_PRECISION_HINT").to_string()
            ]
            self.precision = "int8" if graph.is_quantized else float_precision
            self._latency_pool = _RequestPool(compiled_model)
        # The throughput model loads in the background, which halves the time to the first result.
        self._background_loader = ThreadPoolExecutor(1)
        self._load_timer: threading.Timer | None = None
        if load_model and self.concurrency > 1 and not force_float32:
            self._load_timer = timer = threading.Timer(
                _THROUGHPUT_LOAD_DELAY_SECONDS, self._submit_throughput_load, [load_model]
            )
            timer.daemon = True
            timer.start()

    def _load_model(self) -> tuple[Any, ModelLoader | None]:
        """Return the latency model, and a loader for other properties unless it is too large."""
        graph, properties = self._graph, self._properties | _LATENCY_PROPERTIES
        if not graph.is_quantized:
            model = _read_model(graph)
            load_model = partial(_CORE.compile_model, model, "CPU")
            constants = (node for node in model.get_ops() if node.get_type_name() == "Constant")
            is_small = (
                sum(node.get_byte_size() for node in constants) <= _MAX_THROUGHPUT_MODEL_BYTES
            )
            return load_model(properties), load_model if is_small else None
        platform = self.device, sorted(read_cpu_flags()), openvino.__version__
        output_names = list(graph.output_shapes)
        cache_key = engine_cache.compute_cache_key(graph.sha256, output_names, platform)
        cache_path = self._cache_directory and self._cache_directory / f"openvino-{cache_key}.blob"
        if cached := self._import_cache_file(cache_path, properties):
            return cached
        compiled_model = _CORE.compile_model(_read_model(graph), "CPU", properties)
        blob = compiled_model.export_model().getvalue()
        del compiled_model  # Free it before the import, which would otherwise raise peak memory.
        if cache_path:
            engine_cache.write_cache_file(cache_path, blob, graph.network_count)
        return self._import_cache_file(cache_path, properties) or self._import_blob(
            bytearray(engine_cache.DIGEST_BYTES) + blob, properties
        )

    def _import_cache_file(
        self, path: Path | None, properties: dict[str, Any]
    ) -> tuple[Any, ModelLoader] | None:
        if path and (mapping := engine_cache.map_cache_file(path)):
            with suppress(RuntimeError):  # The blob needs another instruction set.
                return self._import_blob(mapping, properties)
        return None

    def _import_blob(
        self, buffer: mmap.mmap | bytearray, properties: dict[str, Any]
    ) -> tuple[Any, ModelLoader]:
        """Import a `buffer` with a cache file's layout, and return as `_load_model` does.

        The compiled models share their weights with the tensor, which must outlive them.
        """
        array = np.frombuffer(buffer, np.uint8, offset=engine_cache.DIGEST_BYTES)
        self._blobs.append(tensor := openvino.Tensor(array, shared_memory=True))

        def load_model(properties: dict[str, Any]) -> Any:
            compiled_model = _CORE.import_model(tensor, "CPU", properties)
            if isinstance(buffer, mmap.mmap):  # Most weights are repacked, and never read again.
                buffer.madvise(mmap.MADV_DONTNEED)
            return compiled_model

        return load_model(properties), load_model

    def _cancel_load_timer(self) -> None:
        timer, self._load_timer = self._load_timer, None  # Its arguments refer to the weights.
        if timer:
            timer.cancel()

    def _submit_throughput_load(self, load_model: ModelLoader) -> None:
        self._cancel_load_timer()
        with suppress(RuntimeError):  # The engine is closed, or the process is exiting.
            self._background_loader.submit(self._load_throughput_model, load_model)

    def _load_throughput_model(self, load_model: ModelLoader) -> None:
        """Enable the throughput model if each of its streams is bit-identical to the latency model.

        A prediction must not depend on the request load.
        """
        size = self._graph.image_size
        probe = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
        try:
            with (
                _heap_lock,
                _translate_errors(),
                cpu_contention.track_task(),
                ThreadPoolExecutor(CORE_COUNT) as executor,
            ):
                throughput_pool = _RequestPool(
                    load_model(self._properties | _THROUGHPUT_PROPERTIES)
                )
                expected = self._latency_pool(probe)
                results = executor.map(throughput_pool, [probe] * CORE_COUNT)
                if all(all(map(np.array_equal, outputs, expected)) for outputs in results):
                    self._throughput_pool = throughput_pool
        except EngineFailed as error:
            log.warning("the CPU engine will process one image at a time: %s", str(error))
        memory.trim_heap()

    def compute_outputs(self, pixels: NDArray[np.uint8]) -> Outputs:
        """Return the outputs for a batch of any length. Thread-safe."""
        outputs = self._graph.allocate_outputs(len(pixels))
        for index, image in enumerate(pixels):
            with _translate_errors(), cpu_contention.track_task() as is_only_task:
                pool = None if is_only_task else self._throughput_pool
                results = (pool or self._latency_pool)(image)
            for batch, result in zip(outputs.values(), results, strict=True):
                batch[index] = result
        return outputs

    def close(self) -> None:
        """Wait for the inferences in progress, and free the models. Idempotent."""
        self._cancel_load_timer()
        self._background_loader.shutdown()
        with _heap_lock:
            for pool in self._latency_pool, self._throughput_pool:
                if pool:
                    pool.close()
        self._blobs.clear()


def _read_model(graph: Graph) -> Any:
    """Return the model for one image, without the cost of the outputs that `graph` omits."""
    model = _CORE.read_model(graph.read_model())
    model.reshape([1, graph.image_size, graph.image_size, 3])
    _convert_to_float32(model)
    outputs = {name: model.output(name) for name in graph.output_shapes}
    for name, shape in graph.output_shapes.items():
        if (actual_shape := tuple(outputs[name].shape)) != (1, *shape):
            raise EngineFailed(
                f"expected the output {name!r} to have shape {(1, *shape)}, got {actual_shape}"
            )
    results = [model.get_results()[model.get_result_index(o)] for o in outputs.values()]
    return openvino.Model(results, model.get_parameters())


def _is_large_matrix(node: Any) -> bool:
    """Return whether `node` is a large constant that only multiplies activations."""
    if node.get_type_name() != "Constant" or node.get_byte_size() < _LARGE_MATRIX_BYTES:
        return False
    # OpenVINO 2026.4 corrupts an unfolded product of two constants after the first inference.
    return all(
        product.get_type_name() == "MatMul"
        and any(x.get_node().get_type_name() != "Constant" for x in product.input_values())
        for product in (target.get_node() for target in node.output(0).get_target_inputs())
    )


def _convert_to_float32(model: Any) -> None:
    """Convert FP16 to FP32 in place. Each compilation would do so; this way they share one copy.

    Large matrices stay in FP16, because a compiled model keeps them beside its own repacked copy.
    """
    for node in model.get_ordered_ops():
        if node.get_output_element_type(0) != openvino.Type.f16:
            continue
        if _is_large_matrix(node):
            targets, convert = (
                node.output(0).get_target_inputs(),
                openvino.opset13.convert(node, "f32"),
            )
            convert.get_rt_info()["decompression_0"] = ""  # Prevents constant folding.
            for target in targets:
                target.replace_source_output(convert.output(0))
        elif node.get_type_name() == "Constant":
            constant = openvino.op.Constant(node.data.astype(np.float32))
            node.output(0).replace(constant.output(0))
        elif node.get_type_name() == "Convert":
            node.set_attribute("destination_type", "f32")
    model.validate_nodes_and_infer_types()


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert OpenVINO's `RuntimeError` to `EngineFailed`."""
    try:
        yield
    except RuntimeError as error:
        raise EngineFailed(f"OpenVINO failed: {error}") from error
