"""The `Engine` protocol, and its TensorRT and CPU implementations."""
