"""Imports the bindings, and makes the GPU's context current on the calling thread."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from plateful.engines.tensorrt.builder import is_rtx
from plateful.engines.tensorrt.diagnostics import log
from plateful.errors import EngineFailed

_MIN_TENSORRT_VERSION = (8, 6)
"""The version in JetPack 6.0."""
_TENSORRT_REMEDY = (
    "On a Jetson, install python3-libnvinfer with apt and create the virtual environment with "
    "--system-site-packages; elsewhere, run `pip install tensorrt` or `pip install tensorrt-rtx`."
)
_PYCUDA_REMEDY = "With NVIDIA's driver installed and nvcc on PATH, run `pip install -U pycuda`."
_DRIVER_REMEDY = (
    "Check that NVIDIA's driver is loaded and that this user may open the GPU: on a Jetson that "
    "requires the groups video and render, and in a container NVIDIA's runtime."
)


@dataclass(frozen=True)
class Gpu:
    """The first GPU, and the modules that control it."""

    trt: Any
    cuda: Any
    name: str
    platform: str
    """The GPU model and TensorRT version, to which plans and timing caches are specific."""
    is_integrated: bool
    """Whether it shares the CPU's memory, as a Jetson's does."""
    driver: Any
    """`cuda.bindings.driver`, or None."""


@contextmanager
def _translate_errors(problem: str, remedy: str) -> Iterator[None]:
    """Convert any exception to an `EngineFailed` that states `problem` and `remedy`."""
    try:
        yield
    except Exception as error:  # A broken installation can raise even UnicodeDecodeError.
        raise EngineFailed(f"{problem} ({type(error).__name__}: {error}). {remedy}") from None


def import_tensorrt() -> Any:
    """Return the module `tensorrt` or, if only that is installed, `tensorrt_rtx`."""
    try:
        return importlib.import_module("tensorrt")
    except ModuleNotFoundError as error:
        if error.name != "tensorrt" or not importlib.util.find_spec("tensorrt_rtx"):
            raise
    return importlib.import_module("tensorrt_rtx")


def open_gpu(teardown: ExitStack) -> Gpu:
    """Push the primary context and return the GPU. Close `teardown` on the same thread."""
    with _translate_errors("tensorrt cannot be imported", _TENSORRT_REMEDY):
        trt = import_tensorrt()
        version = tuple(int(part) for part in trt.__version__.split(".")[:2])
    if version < _MIN_TENSORRT_VERSION and not is_rtx(trt):
        raise EngineFailed(
            f"TensorRT {trt.__version__} is too old. Install 8.6 or later (JetPack 6 or later)."
        )
    with _translate_errors("pycuda cannot be imported", _PYCUDA_REMEDY):
        cuda = importlib.import_module("pycuda.driver")
    with _translate_errors("CUDA cannot start", _DRIVER_REMEDY):
        cuda.init()
        device = cuda.Device(0)
        name = device.name()
        # Jetsons of different sizes share a name and a compute capability.
        multiprocessor_count = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        platform = f"{name} {device.compute_capability()} {multiprocessor_count} {trt.__version__}"
        is_integrated = bool(device.get_attribute(cuda.device_attribute.INTEGRATED))
        context = device.retain_primary_context()
        teardown.callback(context.detach)
        context.push()
        teardown.callback(context.pop)
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        log.warning(
            "Running without a CUDA graph (slower); run `pip install cuda-bindings`: %s", str(error)
        )
        driver = None
    return Gpu(trt, cuda, name, platform, is_integrated, driver)
