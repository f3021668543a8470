"""Runs an engine at one batch size, as a CUDA graph on a stream of its own."""

from collections.abc import Callable
from contextlib import ExitStack
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from plateful.engines.protocol import INPUT_TENSOR, Graph, Outputs
from plateful.engines.tensorrt.builder import is_rtx
from plateful.engines.tensorrt.cuda_graphs import capture_cuda_graph
from plateful.engines.tensorrt.diagnostics import check_result, log
from plateful.engines.tensorrt.gpu import Gpu
from plateful.errors import EngineFailed

_FLOAT32_BYTES = 4
_RESTART_REMEDY = "If this happens again, restart Plateful."


def _create_context_options(trt: Any, engine: Any) -> tuple[Any, ...]:
    """Return the arguments for `create_execution_context`."""
    if not is_rtx(trt):
        return ()
    # By default TensorRT-RTX replaces its kernels in the background, which would change the
    # features after the reference check, and leave its slow fallback kernels in a CUDA graph.
    config = check_result(engine.create_runtime_config(), "create a runtime configuration")
    strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    config.dynamic_shapes_kernel_specialization_strategy = strategy
    return (config,)


class FixedBatchExecutor:
    """An execution context with its stream and buffers, until `teardown` is closed.

    A change of input shape would invalidate the CUDA graph, so `batch_size` is constant.
    """

    def __init__(
        self, gpu: Gpu, engine: Any, graph: Graph, batch_size: int, teardown: ExitStack
    ) -> None:
        # The bindings free an object with its last reference: drop them all at teardown, even if
        # something still references the executor.
        teardown.callback(vars(self).clear)
        self.batch_size, self._graph = batch_size, graph
        self._cuda, self._is_zero_copy = gpu.cuda, gpu.is_integrated
        self._stream = gpu.cuda.Stream()
        self._device_buffers: dict[str, Any] = {}
        input_shape = batch_size, graph.image_size, graph.image_size, 3
        self._pixels = self._allocate_buffer(INPUT_TENSOR, input_shape, np.uint8)
        self._outputs = {
            name: self._allocate_buffer(name, (batch_size, *shape), np.float32)
            for name, shape in graph.output_shapes.items()
        }
        self._context = check_result(
            engine.create_execution_context(*_create_context_options(gpu.trt, engine)),
            "create an execution context",
        )
        check_result(self._context.set_input_shape(INPUT_TENSOR, input_shape), f"set {batch_size=}")
        self._bind_tensors(gpu.trt, engine)
        self._launch_cuda_graph: Callable[[], object] | None = None
        if gpu.driver:
            self._capture_cuda_graph(gpu.driver, teardown)

    def launch(self, pixels: NDArray[np.uint8]) -> None:
        """Queue `batch_size` images. Call `wait_for_outputs` next, even if this raises."""
        self._pixels[:] = pixels
        (self._launch_cuda_graph or self._enqueue_work)()

    def wait_for_outputs(self, outputs: Outputs) -> None:
        """Wait for the queued work, and copy its results into `outputs`."""
        self._stream.synchronize()
        for name, buffer in self._outputs.items():
            outputs[name][:] = buffer

    def _allocate_buffer(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """Return a pinned host buffer for the tensor `name`, and record its device memory.

        An integrated GPU maps the buffer (zero-copy); a discrete GPU uses a copy.
        """
        flags = self._cuda.host_alloc_flags.DEVICEMAP if self._is_zero_copy else 0
        host_buffer = self._cuda.pagelocked_empty(shape, dtype, mem_flags=flags)
        self._device_buffers[name] = (
            host_buffer.base.get_device_pointer()
            if self._is_zero_copy
            else self._cuda.mem_alloc(host_buffer.nbytes)
        )
        return host_buffer

    def _bind_tensors(self, trt: Any, engine: Any) -> None:
        """Give each tensor its address, after checking that it fits its buffer."""
        names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        dtypes = {name: engine.get_tensor_dtype(name) for name in names}
        shapes = {name: tuple(self._context.get_tensor_shape(name)) for name in names}
        expected_dtypes = dict.fromkeys(names, trt.float32) | {INPUT_TENSOR: trt.uint8}
        expected_shapes = {name: buffer.shape for name, buffer in self._outputs.items()}
        if dtypes != expected_dtypes or shapes | expected_shapes != shapes:
            raise EngineFailed(
                f"Expected a graph from uint8 pixels to the float32 outputs {expected_shapes}, "
                f"got dtypes={dtypes}, shapes={shapes}. Export the bundle again."
            )
        for name, shape in shapes.items():
            if name not in self._device_buffers:  # TensorRT also writes the unused outputs.
                self._device_buffers[name] = self._cuda.mem_alloc(prod(shape) * _FLOAT32_BYTES)
            address = int(self._device_buffers[name])
            check_result(self._context.set_tensor_address(name, address), f"bind {name}")

    def _enqueue_work(self) -> None:
        if not self._is_zero_copy:
            self._cuda.memcpy_htod_async(
                self._device_buffers[INPUT_TENSOR], self._pixels, self._stream
            )
        is_queued = self._context.execute_async_v3(self._stream.handle)
        check_result(is_queued, "execute the engine", _RESTART_REMEDY)
        if not self._is_zero_copy:
            for name, buffer in self._outputs.items():
                self._cuda.memcpy_dtoh_async(buffer, self._device_buffers[name], self._stream)

    def _capture_cuda_graph(self, driver: Any, teardown: ExitStack) -> None:
        """Capture a CUDA graph, which launches the network's hundreds of small kernels at once."""
        try:
            expected = self._run_probes()  # TensorRT also requires this warm-up before a capture.
            self._launch_cuda_graph = capture_cuda_graph(
                driver, self._stream.handle, self._enqueue_work, teardown
            )
            if not all(map(np.array_equal, expected, self._run_probes())):
                raise EngineFailed("its outputs differ from those of direct execution")
        except Exception as error:  # The CUDA graph is only an optimization.
            log.warning("Running without a CUDA graph (slower): %s", str(error))
            self._launch_cuda_graph = None

    def _run_probes(self) -> list[NDArray[np.float32]]:
        """Return the outputs for two batches of noise, which are the same in every call."""
        arrays: list[NDArray[np.float32]] = []
        for pixels in np.random.default_rng(0).integers(0, 256, (2, *self._pixels.shape), np.uint8):
            outputs = self._graph.allocate_outputs(self.batch_size)
            try:
                self.launch(pixels)
            finally:
                self.wait_for_outputs(outputs)
            arrays += outputs.values()
        return arrays
