"""Loads a graph's plan onto the GPU and runs one batch at a time."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plateful.engines.protocol import Graph, Outputs
from plateful.engines.tensorrt.builder import build_plan
from plateful.engines.tensorrt.cache import BuildCache
from plateful.engines.tensorrt.diagnostics import check_result, get_tensorrt_logger, log
from plateful.engines.tensorrt.fixed_batch import FixedBatchExecutor
from plateful.engines.tensorrt.gpu import Gpu


def _load_engine(
    gpu: Gpu, graph: Graph, cache_directory: Path, force_float32: bool
) -> tuple[Any, str]:
    """Return the TensorRT engine and its precision, from the cache or else from a new build."""
    cache = BuildCache(cache_directory, graph, gpu.platform, force_float32)
    runtime = gpu.trt.Runtime(get_tensorrt_logger(gpu.trt))
    if plan := cache.load_plan():
        engine = runtime.deserialize_cuda_engine(plan.serialized_engine)
        if engine is not None:
            return engine, plan.precision
        log.warning("TensorRT rejected the cached plan")
    log.info("Building a TensorRT engine for %s, which can take minutes", gpu.name)
    plan, timings = build_plan(gpu.trt, graph, cache.load_timings(), force_float32)
    cache.store_build(plan, timings)
    engine = runtime.deserialize_cuda_engine(plan.serialized_engine)
    return check_result(engine, "deserialize the engine"), plan.precision


class Runner:
    """The owner of an engine's GPU objects, until `teardown` is closed.

    A batch is split into powers of two, each with its own executor, so that no input shape ever
    changes. The parts run on separate streams, where one's transfers overlap another's compute.
    It must be created and used on the thread that opened `gpu`.
    """

    def __init__(
        self,
        gpu: Gpu,
        graph: Graph,
        cache_directory: Path,
        force_float32: bool,
        teardown: ExitStack,
    ) -> None:
        # The bindings keep a runtime alive for as long as its engine, and that for its contexts.
        engine, self.precision = _load_engine(gpu, graph, cache_directory, force_float32)
        self._graph = graph
        self._executors = [FixedBatchExecutor(gpu, engine, graph, 1, teardown)]
        """In descending order of batch size."""
        try:
            while (batch_size := 2 * self._executors[0].batch_size) <= graph.max_batch_size:
                executor = FixedBatchExecutor(gpu, engine, graph, batch_size, teardown)
                self._executors.insert(0, executor)
        except Exception as error:  # Smaller batches compute the same outputs.
            log.warning("Running without batch_size=%d (slower): %s", batch_size, str(error))

    def run_batch(self, inputs: Sequence[NDArray[np.uint8]]) -> list[Outputs]:
        """Return the outputs for each of `inputs`."""
        pixels = inputs[0] if len(inputs) == 1 else np.concatenate(inputs)
        outputs, start = self._graph.allocate_outputs(len(pixels)), 0
        while start < len(pixels):
            start = _run_parts(self._executors, pixels, outputs, start)
        return [
            {name: array[start:stop] for name, array in outputs.items()}
            for start, stop in pairwise([0, *accumulate(map(len, inputs))])
        ]


def _run_parts(
    executors: Sequence[FixedBatchExecutor], pixels: NDArray[np.uint8], outputs: Outputs, start: int
) -> int:
    """Launch each of `executors` that the images from `start` on fill, and then wait for them all.

    Return the index of the first image that is left.
    """
    for index, executor in enumerate(executors):
        if (stop := start + executor.batch_size) <= len(pixels):
            try:
                executor.launch(pixels[start:stop])
                return _run_parts(executors[index + 1 :], pixels, outputs, stop)
            finally:  # After a failure too: queued work still uses the buffers.
                executor.wait_for_outputs(
                    {name: rows[start:stop] for name, rows in outputs.items()}
                )
    return start
