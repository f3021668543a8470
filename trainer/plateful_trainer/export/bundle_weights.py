"""Recovery of a PyTorch network from a bundle, so that its training can continue.

The kernels come from the ONNX graph, which has batch normalization folded into them. The
normalization's own parameters come from a small asset or, without one, from the pretrained weights.
"""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.torch
import torch
from torch import nn

from plateful.bundles.bundle import Bundle
from plateful.bundles.networks import Blob, ImageEncoder
from plateful.errors import BadBundle, BadRequest
from plateful_trainer.models.backbones import DenseNet, Network, load_network

_TUNABLE_BACKBONE = re.compile(r"densenet(121|169|201)|inception_v3")
_MIN_SIMILARITY = 0.999
"""Of the recovered network's embeddings to the references. FP16 kernels stay well above it."""


def create_batch_norm_assets(network: Network, encoder: ImageEncoder) -> dict[str, Blob]:
    """Return the asset with what `encoder`'s graph does not preserve of `network`."""
    state = {name: tensor for name, tensor in network.model.state_dict().items() if tensor.ndim < 2}
    return {_get_asset_name(encoder): Blob.from_bytes(safetensors.torch.save(state))}


def _get_asset_name(encoder: ImageEncoder) -> str:
    return f"batch_norm-{encoder.model.sha256[:16]}.safetensors"


def find_tunable_encoder(bundle: Bundle) -> tuple[str, ImageEncoder]:
    """Return the backbone's name and the encoder of the first network that can be fine-tuned."""
    for encoder in bundle.encoders:
        if match := _TUNABLE_BACKBONE.search(encoder.name):
            return match[0], encoder
    raise BadRequest(
        f"expected a bundle with a DenseNet or Inception V3, got model={bundle.manifest.model!r}"
    )


def load_bundle_network(bundle: Bundle, weights_path: Path | None = None) -> Network:
    """Return the frozen network of `find_tunable_encoder`, checked against its references.

    `weights_path` may hold the pretrained weights, for a bundle that lacks the asset.
    """
    backbone, encoder = find_tunable_encoder(bundle)
    asset = bundle.assets.get(_get_asset_name(encoder))
    last_block_only = len(encoder.settings.blocks) == 1
    network = load_network(
        backbone, None if asset else weights_path, last_block_only, pretrained=not asset
    )
    try:
        if asset:
            network.model.load_state_dict(safetensors.torch.load(asset.read()), strict=False)
        _load_kernels(network, onnx.load_from_string(encoder.model.read()).graph)
        features = network(torch.tensor(encoder.reference_pixels)).numpy()
        actual, expected = map(encoder.compute_embeddings, (features, encoder.reference_features))
        if not (similarity := np.sum(actual * expected, axis=1).min()) >= _MIN_SIMILARITY:
            raise ValueError(f"cosine similarity {similarity:.5f} is below {_MIN_SIMILARITY}")
    except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise BadBundle(
            f"cannot recover the {backbone} weights of {bundle.path} ({error}). If it was made "
            "from other weights than the default ones, also pass their directory with --weights"
        ) from None
    return network


def _load_kernels(network: Network, graph: onnx.GraphProto) -> None:
    """Copy the kernels of `graph`, whose convolutions are in the order of the modules."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "Conv"]
    layers: list[Any] = [
        m for m in network.model.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)
    ]
    pairs = [(conv, norm) for conv, norm in pairwise(layers) if isinstance(conv, nn.Conv2d)]
    for node, (conv, norm) in zip(nodes, pairs, strict=True):
        kernel = torch.tensor(onnx.numpy_helper.to_array(initializers[node.input[1]])).float()
        if len(node.input) > 2:  # A bias means that the next normalization is folded in.
            scale = (norm.weight / (norm.running_var + norm.eps).sqrt()).view(-1, 1, 1, 1)
            kernel = torch.where(scale == 0, 0, kernel / scale)
        if isinstance(network, DenseNet) and conv is layers[0]:
            kernel *= network.std
        conv.weight.copy_(kernel)
