"""`tensorrt` replaced by one real CUDA kernel, for a GPU that TensorRT does not support.

pycuda, `cuda-bindings` and the driver are real. Every plan computes each image's mean color, as
the graph of `create_mean_color_graph` does. A `TensorRTEngine` works inside
`with replace_tensorrt_with_kernel():`.
"""

import sys
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

from support.gpu.gpu_double import FakeGpuState
from support.gpu.tensorrt_double import create_tensorrt_module

_KERNEL_SOURCE = """
__global__ void compute_means(const unsigned char *pixels, float *features, int pixel_count) {
    const unsigned char *channel = pixels + 3 * blockIdx.x * pixel_count + threadIdx.x;
    float sum = 0;
    for (int index = 0; index < pixel_count; index++) sum += channel[3 * index];
    features[3 * blockIdx.x + threadIdx.x] = sum / pixel_count;
}
"""


class _RealContextGpu(FakeGpuState):
    """The double's state, with the real driver's current context in place of its own stack."""

    @property
    def context_stack(self):
        from pycuda import driver

        context = driver.Context.get_current()
        return [context.handle] if context else []


@contextmanager
def replace_tensorrt_with_kernel():
    """Yield the double's state. On exit, fail if an object leaked or had no current context."""
    from pycuda import compiler, driver

    gpu = _RealContextGpu("10.3.0", "kernel", multiprocessor_count=1, failing=(), integrated=False)
    tensorrt = create_tensorrt_module(gpu)
    streams = weakref.WeakValueDictionary()

    class Stream(driver.Stream):
        def __init__(self):
            super().__init__()
            streams[self.handle] = self

    def launch_kernel(context, stream_handle):
        if gpu.should_fail("execute_async_v3"):
            return False
        if not hasattr(context, "_module"):
            context._module = compiler.SourceModule(_KERNEL_SOURCE)
        batch_size, height, width, _ = context.get_tensor_shape("pixels")
        addresses = [np.uintp(context._addresses[name]) for name in ("pixels", "features")]
        context._module.get_function("compute_means")(
            *addresses,
            np.int32(height * width),
            block=(3, 1, 1),
            grid=(batch_size, 1),
            stream=streams[stream_handle],
        )
        gpu.batches.append(batch_size)
        return True

    tensorrt.IExecutionContext.execute_async_v3 = launch_kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", tensorrt)
        patch.setattr(driver, "Stream", Stream)
        yield gpu
    gpu.assert_no_violations_or_leaks()
