"""Converts an FP16 ONNX graph to FP32."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper


def convert_to_float32(serialized_model: bytes) -> bytes:
    """Return the model with every FP16 weight, cast and declared tensor type changed to FP32.

    TensorRT computes in the types that the graph declares, whatever the builder's flags.
    """
    model = onnx.load_from_string(serialized_model)
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in graph.value_info:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    serialized: bytes = model.SerializeToString()
    return serialized
