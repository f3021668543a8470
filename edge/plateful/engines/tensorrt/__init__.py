"""The GPU engine, for TensorRT 8.6 to 11. `tensorrt` and `pycuda` load when an engine starts."""

from plateful.engines.tensorrt.discovery import is_gpu_present
from plateful.engines.tensorrt.engine import TensorRTEngine

__all__ = ["TensorRTEngine", "is_gpu_present"]
