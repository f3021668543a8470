"""A test double of `tensorrt` 8.6, 10 or 11. A plan is the ONNX graph, run by ONNX Runtime.

As in TensorRT, a failed call returns `None` or `False`, and reports its cause to the logger.
"""

import enum
import json
import os
from types import SimpleNamespace

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from support.gpu.pycuda_double import create_module, track_resource

_LAYER_TYPES = {
    "GlobalAveragePool": "REDUCE",
    "ReduceL2": "REDUCE",
    "LayerNormalization": "NORMALIZATION",
    "Erf": "UNARY",
} | dict.fromkeys(["Add", "Mul", "Div", "Pow"], "ELEMENTWISE")


def create_onnx_session(graph):
    """Return a single-threaded ONNX Runtime session for the serialized `graph`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def _get_shape(value):
    return tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim)


def create_tensorrt_module(gpu):
    """Return a `tensorrt` module of `gpu.version` that operates on the state `gpu`."""
    major = int(gpu.version.split(".")[0])
    platform = f"{gpu.name} {gpu.version}"

    # Not IntEnums: the real ones need an int() before any arithmetic.
    class Enum(enum.Enum):
        def __int__(self):
            return self.value

    def select_by_version(version_8, version_10, version_11):
        return version_8 if major < 10 else version_10 if major == 10 else version_11

    BuilderFlag = Enum(
        "BuilderFlag",
        select_by_version(
            {"FP16": 0, "INT8": 1, "TF32": 7, "PREFER_PRECISION_CONSTRAINTS": 11},
            {"FP16": 0, "INT8": 1, "TF32": 6, "PREFER_PRECISION_CONSTRAINTS": 10},
            {"TF32": 6},
        ),
    )
    CreationFlag = Enum(
        "NetworkDefinitionCreationFlag",
        select_by_version(
            {"EXPLICIT_BATCH": 0}, {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1}, {"STRONGLY_TYPED": 0}
        ),
    )
    DataType = Enum("DataType", {"FLOAT": 0, "HALF": 1, "INT32": 3, "UINT8": 5})
    LayerType = Enum(
        "LayerType",
        {
            "CONVOLUTION": 0,
            "ELEMENTWISE": 9,
            "UNARY": 11,
            "REDUCE": 14,
            "NORMALIZATION": select_by_version(46, 45, 45),
        },
    )
    MemoryPoolType = Enum("MemoryPoolType", {"WORKSPACE": 0})
    PreviewFeature = Enum("PreviewFeature", {"PROFILE_SHARING_0806": 2} if major < 10 else {})

    def get_dtype(value):
        dtypes = {
            onnx.TensorProto.FLOAT: DataType.FLOAT,
            onnx.TensorProto.FLOAT16: DataType.HALF,
            onnx.TensorProto.UINT8: DataType.UINT8,
        }
        return dtypes.get(value.type.tensor_type.elem_type, DataType.INT32)

    class ILogger:
        Severity = Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

        def __init__(self):
            self._is_initialized = True

    class NativeObject:
        """An object in the current context. As in the real bindings, it keeps its parent alive."""

        def _attach(self, parent, **state):
            self._parent = parent
            self._logger = parent if isinstance(parent, ILogger) else parent._logger
            gpu.require(self._logger._is_initialized, "ILogger.__init__ was not called")
            gpu.require(gpu.context_stack, f"{type(self).__name__} with no current context")
            vars(self).update(state)
            track_resource(gpu, self, type(self).__name__)
            return self

        def _log_failure(self, function_name, problem=False):
            cause = "injected failure" if gpu.should_fail(function_name) else problem
            if cause:
                self._logger.log(ILogger.Severity.ERROR, f"{function_name}: {cause}")
            return bool(cause)

        def _construct(self, logger):
            self._attach(logger)
            if self._log_failure(type(self).__name__):
                raise TypeError("pybind11::init(): factory function returned nullptr")

    class IHostMemory(bytearray):
        def __len__(self):
            raise TypeError("object of type 'IHostMemory' has no len()")

    class ITensor:
        @property
        def dtype(self):
            return self._dtype

    class ILayer:
        __slots__ = ("_output", "_output_type", "num_outputs", "type")
        if major < 11:
            __slots__ += ("precision",)

            def set_output_type(self, index, dtype):
                self._output_type = dtype

        def get_output(self, index):
            return self._output

    def create_layer(node, value):
        layer = ILayer()
        layer.type = LayerType[_LAYER_TYPES.get(node.op_type, "CONVOLUTION")]
        layer.num_outputs, layer._output, layer._output_type = 1, ITensor(), None
        layer._output._dtype = get_dtype(value)
        return layer

    class INetworkDefinition(NativeObject):
        @property
        def num_layers(self):
            return len(self._layers)

        def get_layer(self, index):
            return self._layers[index]

    class OnnxParser(NativeObject):
        def __init__(self, network, logger):
            self._attach(network, _errors=[])

        def parse(self, model):
            try:
                onnx.load_from_string(model)
            except DecodeError:
                self._errors.append("MODEL_DESERIALIZE_FAILED")
            if gpu.should_fail("parse"):
                self._errors.append("parse: injected failure")
            if major < 10 and not self._parent._flags & 1:
                self._errors.append("the network must have an explicit batch")
            if self._errors:
                return False
            graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model)).graph
            values = {value.name: value for value in [*graph.value_info, *graph.output]}
            self._parent._layers = [
                create_layer(node, values[node.output[0]]) for node in graph.node
            ]
            self._parent._model, self._parent._input = model, graph.input[0]
            return True

        def __del__(self):
            self._parent._model = None  # The parser owns the weights.

        @property
        def num_errors(self):
            return len(self._errors)

        def get_error(self, index):
            return self._errors[index]

    class IOptimizationProfile:
        def set_shape(self, input, min, opt, max):
            self._input, self._min, self._max = input, min, max

    class ITimingCache(NativeObject):
        def serialize(self):
            if self._log_failure("serialize"):
                return None
            return IHostMemory(json.dumps([self._platform, self._build_count]).encode())

    class IBuilderConfig(NativeObject):
        def set_flag(self, flag):
            self._flags.add(flag.name)

        def clear_flag(self, flag):
            self._flags.discard(flag.name)

        def set_preview_feature(self, feature, enable):
            gpu.require(feature in PreviewFeature and enable is True, "not a preview feature")

        def set_memory_pool_limit(self, pool, pool_size):
            self._workspace = pool_size

        def add_optimization_profile(self, profile):
            if self._log_failure("add_optimization_profile"):
                return -1
            self._profile = profile
            return 0

        def create_timing_cache(self, serialized_timing_cache):
            if self._log_failure("create_timing_cache"):
                return None
            build_platform, build_count = json.loads(
                serialized_timing_cache or json.dumps([platform, 0])
            )
            return ITimingCache()._attach(
                self._parent, _platform=build_platform, _build_count=build_count
            )

        def set_timing_cache(self, cache, ignore_mismatch):
            is_foreign = cache._platform != platform and not ignore_mismatch
            if self._log_failure("set_timing_cache", is_foreign and "built on another platform"):
                return False
            self._timings = cache
            return True

    def find_build_error(network, config):
        profile = config._profile
        is_strongly_typed = major == 10 and network._flags & 2
        if network._model is None:
            return "the network has no weights"
        if is_strongly_typed and "FP16" in config._flags:
            return "FP16 cannot be set on a strongly typed network"
        if profile is None or profile._input != network._input.name:
            return "a dynamic input has no profile"
        if _get_shape(network._input) != (-1, *profile._max[1:]):
            return "the profile does not match the input shape"
        return None

    class Builder(NativeObject):
        def __init__(self, logger):
            self._construct(logger)

        def create_network(self, flags=0):
            if self._log_failure("create_network"):
                return None
            return INetworkDefinition()._attach(self, _flags=flags, _layers=[], _model=None)

        def create_builder_config(self):
            if self._log_failure("create_builder_config"):
                return None
            state = {"_flags": {"TF32"}, "_workspace": None, "_profile": None, "_timings": None}
            return IBuilderConfig()._attach(self, **state)

        def create_optimization_profile(self):
            return (
                None if self._log_failure("create_optimization_profile") else IOptimizationProfile()
            )

        def build_serialized_network(self, network, config):
            if self._log_failure("build_serialized_network", find_build_error(network, config)):
                return None
            timings = config._timings
            gpu.builds.append(
                SimpleNamespace(
                    flags=config._flags,
                    workspace=config._workspace,
                    previous_build_count=timings and timings._build_count,
                    precision_constraints=[
                        (layer.type.name, layer.precision.name, layer._output_type.name)
                        for layer in network._layers
                        if hasattr(layer, "precision")
                    ],
                )
            )
            if timings:
                timings._build_count += 1
            batch_range = config._profile._min[0], config._profile._max[0]
            header = json.dumps([platform, batch_range, len(network._model)])
            return IHostMemory(header.encode() + b"\n" + network._model)

    class Runtime(NativeObject):
        def __init__(self, logger):
            self._construct(logger)

        def deserialize_cuda_engine(self, serialized_engine):
            header, _, model = bytes(serialized_engine).partition(b"\n")
            try:
                build_platform, batch_range, length = json.loads(header)
                graph = onnx.load_from_string(model).graph
            except (ValueError, DecodeError):
                length = None
            gpu.require(length == len(model), "a corrupt plan was loaded")
            is_foreign = build_platform != platform and "built on another platform"
            if self._log_failure("deserialize_cuda_engine", is_foreign):
                return None
            tensors = {value.name: value for value in [*graph.input, *graph.output]}
            return ICudaEngine()._attach(
                self,
                _session=create_onnx_session(model),
                _batch_range=batch_range,
                _tensors=tensors,
            )

    class ICudaEngine(NativeObject):
        @property
        def num_io_tensors(self):
            return len(self._tensors)

        def get_tensor_name(self, index):
            return list(self._tensors)[index]

        def get_tensor_dtype(self, name):
            return get_dtype(self._tensors[name])

        def create_execution_context(self):
            if self._log_failure("create_execution_context"):
                return None
            return IExecutionContext()._attach(self, _batch_size=-1, _addresses={})

    class IExecutionContext(NativeObject):
        def get_tensor_shape(self, name):
            return self._batch_size, *_get_shape(self._parent._tensors[name])[1:]

        def set_input_shape(self, name, shape):
            min_batch_size, max_batch_size = self._parent._batch_range
            is_in_profile = (
                min_batch_size <= shape[0] <= max_batch_size
                and shape[1:] == self.get_tensor_shape(name)[1:]
            )
            if self._log_failure("set_input_shape", not is_in_profile and "outside the profile"):
                return False
            self._batch_size = shape[0]
            return True

        def set_tensor_address(self, name, memory):
            gpu.require(type(memory) is int, "an address must be an int")
            unknown = name not in self._parent._tensors and "no such tensor"
            if self._log_failure("set_tensor_address", unknown):
                return False
            self._addresses[name] = memory
            return True

        def _get_tensor_view(self, name, dtype):
            shape = self.get_tensor_shape(name)
            size = np.prod(shape) * np.dtype(dtype).itemsize
            memory = gpu.memory.get(self._addresses[name], ())
            gpu.require(size <= len(memory), f"{name} overruns device memory")
            return memory[:size].view(dtype).reshape(shape)

        def execute_async_v3(self, stream_handle):
            gpu.require(stream_handle in gpu.streams, "execution on the default stream")
            is_incomplete = self._batch_size < 0 or set(self._addresses) != set(
                self._parent._tensors
            )
            if self._log_failure(
                "execute_async_v3", is_incomplete and "a shape or address is not set"
            ):
                return False
            session = self._parent._session
            pixels = self._get_tensor_view("pixels", np.uint8)
            outputs = [
                self._get_tensor_view(output.name, np.float32) for output in session.get_outputs()
            ]
            gpu.batches.append(self._batch_size)
            _, queue = gpu.streams[stream_handle]
            queue.append(lambda: [*map(np.copyto, outputs, session.run(None, {"pixels": pixels}))])
            return True

    return create_module(
        "tensorrt",
        *(BuilderFlag, CreationFlag, DataType, LayerType, MemoryPoolType, ILogger, IHostMemory),
        *(PreviewFeature, Builder, IBuilderConfig, IOptimizationProfile, ITimingCache, OnnxParser),
        *(INetworkDefinition, ILayer, ITensor, Runtime, ICudaEngine, IExecutionContext),
        __version__=gpu.version,
        float32=DataType.FLOAT,
        float16=DataType.HALF,
        uint8=DataType.UINT8,
    )
