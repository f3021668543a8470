"""Compiles an ONNX graph into a TensorRT plan."""

from dataclasses import dataclass
from typing import Any

from plateful.engines.protocol import INPUT_TENSOR, Graph
from plateful.engines.tensorrt.diagnostics import check_result, get_tensorrt_logger, log

BUILDER_VERSION = 1
"""Part of each plan's cache key. Increment it when a change here invalidates cached plans."""
_MAX_WORKSPACE_BYTES = 512 << 20
"""The builder's workspace limit. A heuristic: a Jetson's GPU shares its memory with the CPU."""


@dataclass(frozen=True)
class Plan:
    """A serialized engine, and the precision in which it computes."""

    serialized_engine: bytes
    precision: str


def is_rtx(trt: Any) -> bool:
    """Return whether the module `trt` is TensorRT-RTX, which compiles kernels at load time."""
    return hasattr(trt, "DynamicShapesKernelSpecializationStrategy")


def build_plan(
    trt: Any, graph: Graph, timings: bytes = b"", force_float32: bool = False
) -> tuple[Plan, bytes]:
    """Return the plan, and `timings` (a serialized timing cache) updated by this build.

    With `force_float32`, every layer computes in FP32, without TF32, even if the graph is FP16.
    """
    # Up to TensorRT 10, the builder selects each layer's precision; from 11, the graph's types do.
    is_weakly_typed = hasattr(trt.BuilderFlag, "FP16")
    flags = trt.NetworkDefinitionCreationFlag
    flag = flags.EXPLICIT_BATCH if is_weakly_typed else flags.STRONGLY_TYPED
    builder = trt.Builder(get_tensorrt_logger(trt))
    network = check_result(builder.create_network(1 << int(flag)), "create a network")
    # The parser owns the weights, so it must outlive the build.
    parser = trt.OnnxParser(network, get_tensorrt_logger(trt))
    check_result(
        parser.parse(_read_as_float32(graph) if force_float32 else graph.read_model()),
        "parse the graph",
        "Export the bundle at opset 17, or install a newer TensorRT.",
        (str(parser.get_error(index)) for index in range(parser.num_errors)),
    )
    layers = [network.get_layer(index) for index in range(network.num_layers)]

    config = check_result(builder.create_builder_config(), "create a builder configuration")
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _MAX_WORKSPACE_BYTES)
    _add_batch_profile(builder, config, graph)
    if trt.__version__.startswith("8."):  # From 10, execution contexts share a profile by default.
        config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    uses_float16 = any(_has_output_type(layer, trt.float16) for layer in layers) or (
        is_weakly_typed and not force_float32
    )
    if is_weakly_typed and uses_float16:
        _enable_float16(trt, config, layers)
    if force_float32:
        config.clear_flag(trt.BuilderFlag.TF32)  # On by default; it has FP16's 10-bit mantissa.
    if is_weakly_typed and graph.is_quantized:
        config.set_flag(trt.BuilderFlag.INT8)
    # TensorRT-RTX times no kernels while it builds, and deprecates the timing cache.
    timing_cache = None if is_rtx(trt) else _attach_timing_cache(config, timings)

    serialized_engine = check_result(
        builder.build_serialized_network(network, config), "build the engine"
    )
    updated_timings = None if timing_cache is None else timing_cache.serialize()
    plan = Plan(
        bytes(serialized_engine),
        "int8" if graph.is_quantized else "float16" if uses_float16 else "float32",
    )
    return plan, b"" if updated_timings is None else bytes(updated_timings)


def _read_as_float32(graph: Graph) -> bytes:
    from plateful.engines.tensorrt.float32 import convert_to_float32  # Importing onnx is slow.

    return convert_to_float32(graph.read_model())


def _has_output_type(layer: Any, *dtypes: Any) -> bool:
    return layer.num_outputs > 0 and layer.get_output(0).dtype in dtypes


def _add_batch_profile(builder: Any, config: Any, graph: Graph) -> None:
    profile = check_result(builder.create_optimization_profile(), "create an optimization profile")
    image_shape = graph.image_size, graph.image_size, 3
    min_shape, max_shape = (1, *image_shape), (graph.max_batch_size, *image_shape)
    # opt=min_shape optimizes for the latency of a single image.
    profile.set_shape(INPUT_TENSOR, min=min_shape, opt=min_shape, max=max_shape)
    check_result(
        config.add_optimization_profile(profile) >= 0,
        f"accept batches of 1 to {graph.max_batch_size}",
        "Export the bundle with a dynamic batch.",
    )


def _enable_float16(trt: Any, config: Any, layers: list[Any]) -> None:
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    for layer in _select_float32_layers(trt, layers):
        layer.precision = trt.float32
        layer.set_output_type(0, trt.float32)


def _select_float32_layers(trt: Any, layers: list[Any]) -> list[Any]:
    """Return the layers that overflow if a weakly typed builder computes them in FP16."""
    types = trt.LayerType
    # Global average pooling is parsed as a reduction. Its sum of 56 x 56 values exceeds FP16's
    # maximum of 65,504 once their mean reaches 21. So does layer normalization's variance.
    sums = types.REDUCE, types.NORMALIZATION
    # A transformer in mixed precision also declares FP32 for its residuals, powers and norms.
    is_mixed_transformer = any(layer.type == types.NORMALIZATION for layer in layers) and any(
        _has_output_type(layer, trt.float16) for layer in layers
    )
    arithmetic = (types.ELEMENTWISE, types.UNARY) if is_mixed_transformer else ()
    return [
        layer
        for layer in layers
        if (layer.type in sums and _has_output_type(layer, trt.float16, trt.float32))
        or (layer.type in arithmetic and _has_output_type(layer, trt.float32))
    ]


def _attach_timing_cache(config: Any, timings: bytes) -> Any:
    """Attach and return a timing cache, or None. The caller must hold it until the build ends."""
    for serialized_cache in dict.fromkeys([timings, b""]):
        timing_cache = config.create_timing_cache(serialized_cache)
        if timing_cache is not None and config.set_timing_cache(timing_cache, False):
            return timing_cache
        log.warning("TensorRT rejected a timing cache, so it will time its kernels again")
    return None
