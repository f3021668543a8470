"""CUDA graph capture of a pycuda stream through `cuda-bindings`, because pycuda has none."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from plateful.errors import EngineFailed


def _check_status(result: tuple[Any, ...], action: str) -> Any:
    """Return the value in `result`, or raise `EngineFailed` if its status code is not 0."""
    if int(result[0]):
        raise EngineFailed(f"CUDA could not {action} ({result[0]!r}).")
    return result[-1]


def capture_cuda_graph(
    driver: Any, stream_handle: int, enqueue: Callable[[], object], teardown: ExitStack
) -> Callable[[], object]:
    """Capture the work that `enqueue` queues, and return a function that launches it as a graph."""
    stream = driver.CUstream(stream_handle)
    # The global capture mode would forbid the CUDA calls of another engine that is serving.
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    _check_status(driver.cuStreamBeginCapture(stream, mode), "begin stream capture")
    with ExitStack() as cleanup:
        try:
            enqueue()
        finally:
            graph = _check_status(driver.cuStreamEndCapture(stream), "end stream capture")
            cleanup.callback(driver.cuGraphDestroy, graph)
        executable_graph = _check_status(
            driver.cuGraphInstantiate(graph, 0), "instantiate the CUDA graph"
        )
    teardown.callback(driver.cuGraphExecDestroy, executable_graph)
    return lambda: _check_status(
        driver.cuGraphLaunch(executable_graph, stream), "launch the CUDA graph"
    )
