"""Export of a PyTorch backbone to ONNX."""

import logging
import warnings
from typing import Any

import torch

from plateful.inference import densenet
from plateful.inference.default_bundle import POOLING_SIGMA
from plateful.inference.graph_writer import OPSET, Weights
from plateful_trainer.models.backbones import DenseNet, Network
from plateful_trainer.reporting.progress import log_message


def export_graph(network: Network) -> bytes:
    """Return the serialized ONNX model of `network`, from "pixels" to "features"."""
    if isinstance(network, DenseNet):
        return densenet.write_graph(get_weights(network), **get_graph_options(network))
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    size = network.preprocessing.size
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        program = torch.onnx.export(
            network,
            (torch.zeros((2, size, size, 3), dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=["features"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # They hold stack traces with local paths.
    if max(opset.version for opset in model.opset_import) > OPSET:
        log_message(
            f"This network cannot be converted to ONNX opset {OPSET}; TensorRT 8.6 may reject it."
        )
    return bytes(model.SerializeToString())


def get_graph_options(network: DenseNet) -> dict[str, Any]:
    """Return the keyword arguments of the DenseNet graph writers for `network`."""
    blocks, pooling_sigma = (
        ((4,), None) if network.last_block_only else (densenet.ALL_BLOCKS, POOLING_SIGMA)
    )
    mean, std = ((buffer.flatten() / 255).tolist() for buffer in (network.mean, network.std))
    size = network.preprocessing.size
    return {
        "size": size,
        "blocks": blocks,
        "pooling_sigma": pooling_sigma,
        "mean": mean,
        "std": std,
    }


def get_weights(network: Network) -> Weights:
    """Return the backbone's state dict as NumPy arrays."""
    return {name: tensor.numpy() for name, tensor in network.model.state_dict().items()}
