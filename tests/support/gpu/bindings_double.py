"""A test double of the CUDA graph calls in `cuda.bindings.driver`, which return status codes."""

import enum

from support.gpu.pycuda_double import create_module


def create_bindings_module(gpu):
    """Return a `cuda.bindings.driver` module that operates on the state `gpu`."""
    capturing_streams = set()

    class CUstreamCaptureMode(enum.IntEnum):
        CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1

    class CUstream(int):
        pass

    def create_graph(kind, steps):
        gpu.live_resources[graph := (object(), *steps)] = kind
        return 0, graph

    def cuStreamBeginCapture(hStream, mode):
        gpu.require(not gpu.streams[hStream][1], "stream capture began with work queued")
        if gpu.should_fail("cuStreamBeginCapture"):
            return (1,)
        capturing_streams.add(hStream)
        gpu.live_resources[hStream] = "stream in capture mode"
        return (0,)

    def cuStreamEndCapture(hStream):
        capturing_streams.remove(hStream)
        del gpu.live_resources[hStream]
        steps = (queue := gpu.streams[hStream][1])[:]
        queue.clear()
        return (
            (1, None)
            if gpu.should_fail("cuStreamEndCapture")
            else create_graph("CUDA graph", steps)
        )

    def cuGraphInstantiate(hGraph, flags):
        steps = [] if gpu.should_fail("empty_capture") else hGraph[1:]
        return (
            (1, None)
            if gpu.should_fail("cuGraphInstantiate")
            else create_graph("executable CUDA graph", steps)
        )

    def cuGraphLaunch(hGraphExec, hStream):
        gpu.require(hGraphExec in gpu.live_resources, "a destroyed graph was launched")
        if gpu.should_fail("cuGraphLaunch"):
            return (1,)
        gpu.streams[hStream][1].extend(hGraphExec[1:])
        return (0,)

    def cuGraphDestroy(hGraph):
        gpu.should_fail("cuGraphDestroy")
        del gpu.live_resources[hGraph]
        return (0,)

    def cuGraphExecDestroy(hGraphExec):
        return cuGraphDestroy(hGraphExec)

    capture_functions = cuStreamBeginCapture, cuStreamEndCapture, cuGraphInstantiate
    graph_functions = cuGraphLaunch, cuGraphDestroy, cuGraphExecDestroy
    return create_module(
        "cuda.bindings.driver", CUstreamCaptureMode, CUstream, *capture_functions, *graph_functions
    )
