"""The TensorRT engine, and the thread that owns its GPU resources.

pycuda has a context stack per thread. An object freed on another thread leaks, and a context left
on a stack aborts the process. So one thread creates, uses and frees every GPU object, and exchanges
only NumPy arrays and strings with the callers.
"""

import atexit
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from plateful.engines.protocol import Engine, Graph, Outputs
from plateful.engines.tensorrt.batch_queue import BatchQueue, Job
from plateful.engines.tensorrt.diagnostics import format_error, log
from plateful.engines.tensorrt.gpu import open_gpu
from plateful.engines.tensorrt.runner import Runner
from plateful.errors import EngineFailed


class TensorRTEngine(Engine):
    """An `Engine` on the first GPU. Its plan is cached in `cache_directory`."""

    backend = "tensorrt"

    def __init__(self, graph: Graph, cache_directory: Path, *, force_float32: bool = False) -> None:
        """Build or load the plan. `force_float32` computes in FP32 even if the graph is FP16."""
        self._force_float32 = force_float32
        self._image_shape = (graph.image_size, graph.image_size, 3)
        self._empty_outputs = graph.allocate_outputs(0)
        self.concurrency = graph.max_batch_size
        self._queue = BatchQueue(graph.max_batch_size)
        self._startup: Future[tuple[str, str]] = Future()
        # daemon=True: Python joins other threads before it runs exit handlers, and would deadlock.
        self._thread = threading.Thread(
            target=self._run_gpu_thread,
            args=(graph, cache_directory),
            name="plateful-gpu",
            daemon=True,
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            raise EngineFailed(format_error(error)) from None
        atexit.register(self.close)
        try:
            self.device, self.precision = self._startup.result()
        except BaseException:
            self.close()
            raise

    def compute_outputs(self, pixels: NDArray[np.uint8]) -> Outputs:
        """Return the outputs for a batch of any length. Thread-safe."""
        # Validate each call separately, so that it cannot fail the other calls in its batch.
        if pixels.dtype != np.uint8 or pixels.shape[1:] != self._image_shape:
            raise EngineFailed(
                f"Expected a batch of uint8 images of shape {self._image_shape}, "
                f"got dtype={pixels.dtype}, shape={pixels.shape}."
            )
        parts = [self._empty_outputs, *self._queue.submit_and_wait(pixels)]
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if not all(np.isfinite(batch).all() for batch in outputs.values()):
            raise EngineFailed(
                f"The graph overflowed in {self.precision}. Use another bundle, or the CPU."
            )
        return outputs

    def close(self) -> None:
        """Wait for the calls in progress, and release the GPU. Idempotent."""
        self._queue.close()
        self._thread.join()
        atexit.unregister(self.close)

    def _run_gpu_thread(self, graph: Graph, cache_directory: Path) -> None:
        try:
            with ExitStack() as teardown:
                self._serve_batches(graph, cache_directory, teardown)
        except Exception as error:
            log.warning("The GPU was not released cleanly: %s", format_error(error))

    def _serve_batches(self, graph: Graph, cache_directory: Path, teardown: ExitStack) -> None:
        """Run batches until closed. Catch every exception, so no traceback outlives the context."""
        try:
            gpu = open_gpu(teardown)
            runner = Runner(gpu, graph, cache_directory, self._force_float32, teardown)
        except Exception as error:
            self._startup.set_exception(EngineFailed(format_error(error)))
            return
        self._startup.set_result((gpu.name, runner.precision))
        while jobs := self._queue.take_batch():
            _run_jobs(jobs, runner)


def _run_jobs(jobs: list[Job], runner: Runner) -> None:
    """Run `jobs` as one batch, and complete each job's future."""
    try:
        results = runner.run_batch([job.pixels for job in jobs])
    except Exception as error:
        message = format_error(error)
        for job in jobs:
            job.outputs.set_exception(EngineFailed(message))
    else:
        for job, outputs in zip(jobs, results, strict=True):
            job.outputs.set_result(outputs)
