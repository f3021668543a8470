"""Pretrained backbones in PyTorch. Like a bundle's graph, each maps uint8 pixels to features."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import timm
import torch
from torch import Tensor, nn

from plateful.errors import BadRequest, NoWeights
from plateful.imaging.preprocess import Preprocessing
from plateful.inference import densenet
from plateful.inference.default_bundle import POOLING_SIGMA
from plateful.inference.graph_writer import compute_pooling_weights
from plateful_trainer.reporting.progress import log_message

_IMAGENET_TERMS = "trained on ImageNet, whose own terms may apply"
_TRANSFORMER_IMAGE_SIZE = 224
"""The input size of `google/siglip2-base-patch16-224`, also used for DINOv2."""


@dataclass(frozen=True)
class BackboneInfo:
    """The metadata of a backbone that goes into a bundle's manifest."""

    name: str
    license: str
    spread: float | None = None
    """`LearnerSettings.spread`, measured on training images of groceries and dishes."""
    is_finetuned: bool = False


BACKBONES = {
    "densenet121": BackboneInfo("timm/densenet121.ra_in1k", f"Apache-2.0; {_IMAGENET_TERMS}"),
    "densenet169": BackboneInfo("timm/densenet169.tv_in1k", f"BSD-3-Clause; {_IMAGENET_TERMS}"),
    "densenet201": BackboneInfo(
        "timm/densenet201.tv_in1k", f"BSD-3-Clause; {_IMAGENET_TERMS}", 0.037
    ),
    "inception_v3": BackboneInfo("timm/inception_v3.tv_in1k", f"BSD-3-Clause; {_IMAGENET_TERMS}"),
    "dinov2": BackboneInfo("facebook/dinov2-small", "Apache-2.0", 0.2),
    "siglip2": BackboneInfo("google/siglip2-base-patch16-224", "Apache-2.0"),
}


class Network(nn.Module):
    """A backbone with input normalization. Its features are a concatenation of blocks."""

    power = 1.0
    """The exponent of the power normalization; see `EncoderSettings.power`."""
    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, mean: Sequence[float], std: Sequence[float], size: int) -> None:
        super().__init__()
        self.model, self.preprocessing = model, Preprocessing(size)
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat(self.extract_blocks(pixels), dim=1)

    def extract_blocks(self, pixels: Tensor) -> list[Tensor]:
        """Return the pooled feature blocks of NHWC uint8 `pixels`."""
        return self._pool_blocks((pixels.float().permute(0, 3, 1, 2) - self.mean) / self.std)

    def _pool_blocks(self, x: Tensor) -> list[Tensor]:
        return [self.model(x)]

    def compute_block_widths(self) -> tuple[int, ...]:
        """Return the feature count of each block."""
        size = self.preprocessing.size
        with torch.no_grad():
            pixels = torch.zeros((1, size, size, 3), dtype=torch.uint8, device=self.mean.device)
            return tuple(block.shape[1] for block in self.extract_blocks(pixels))

    def get_upper_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters of the upper layers, which fine-tuning trains by default."""
        raise BadRequest("only DenseNet and Inception V3 can be fine-tuned")


def _create_pooling_weights(side: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return (
        torch.from_numpy(compute_pooling_weights(side, POOLING_SIGMA)).to(device, dtype).flatten()
    )


_get_resident_pooling_weights = cache(_create_pooling_weights)
"""Not for the CPU, where the ONNX exporter's fake tensors would enter the cache."""


def _pool_center_weighted(x: Tensor) -> Tensor:
    """Return the center-weighted spatial average of the square NCHW feature maps `x`."""
    get_weights = _create_pooling_weights if x.is_cpu else _get_resident_pooling_weights
    return get_weights(x.shape[-1], x.device, x.dtype) @ x.flatten(2).transpose(1, 2)


@cache
def supports_triton(device: torch.device) -> bool:
    """Return whether Triton runs on `device`. It needs Ampere or later, and a C compiler."""
    if device.type != "cuda":
        return False
    if torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton") and which("gcc"):
        return True
    log_message("Training is slower without an Ampere or later GPU, Triton and gcc")
    return False


class DenseNet(Network):
    """DenseNet (Huang et al., CVPR 2017), pooled after each dense block."""

    power = 0.5
    last_block_only = False
    """Whether the features are only the global average pool of the last block."""
    use_fused_blocks = False
    """Whether to run Triton's kernels, which compute no gradient for batch normalization."""

    def _pool_blocks(self, x: Tensor) -> list[Tensor]:
        layers, blocks = self.model.features, []
        x = layers.pool0(layers.norm0(layers.conv0(x)))
        for block_number in densenet.ALL_BLOCKS:
            x = self._run_dense_block(x, block_number)
            blocks.append(_pool_center_weighted(x))
            if block_number < 4:
                transition = layers.get_submodule(f"transition{block_number}")
                x = transition.conv(transition.pool(x))
        return [x.mean(dim=(2, 3))] if self.last_block_only else blocks

    def _run_dense_block(self, x: Tensor, block_number: int) -> Tensor:
        layers = list(self.model.features.get_submodule(f"denseblock{block_number}").values())
        final_norm = self.model.get_submodule(densenet.get_final_norm_name(block_number))
        if self.use_fused_blocks and supports_triton(x.device):
            from plateful_trainer.models.fused_dense_block import run_fused_dense_block

            return run_fused_dense_block(x, layers, final_norm)
        for layer in layers:
            x = torch.cat([x, layer.conv2(layer.norm2(layer.conv1(layer.norm1(x))))], dim=1)
        output: Tensor = final_norm(x)
        return output

    def get_upper_parameters(self) -> Iterable[nn.Parameter]:
        for name in ("denseblock3", "transition3", "denseblock4", "norm5"):
            yield from self.model.features.get_submodule(name).parameters()


class Inception(Network):
    """Inception V3 (Szegedy et al., CVPR 2016), pooled after Mixed_6e and Mixed_7c."""

    power = 0.5

    def _pool_blocks(self, x: Tensor) -> list[Tensor]:
        middle = self.model.forward_preaux(x)
        return [
            _pool_center_weighted(middle),
            _pool_center_weighted(self.model.forward_postaux(middle)),
        ]

    def get_upper_parameters(self) -> Iterable[nn.Parameter]:
        for name, parameter in self.model.named_parameters():
            if name.startswith(("Mixed_6", "Mixed_7")):
                yield parameter


class VisionTransformer(Network):
    """DINOv2 (Oquab et al., 2023) or SigLIP 2 (Tschannen et al., 2025).

    The blocks are the model's pooler output and the center-weighted average of its patch tokens.
    """

    def _pool_blocks(self, x: Tensor) -> list[Tensor]:
        output = self.model(pixel_values=x)
        side = self.preprocessing.size // self.model.config.patch_size
        patches = output.last_hidden_state[:, -side * side :].transpose(1, 2)
        return [output.pooler_output, _pool_center_weighted(patches.unflatten(2, (side, side)))]


def get_backbone_info(name: str, is_customized: bool = False) -> BackboneInfo:
    """Return the metadata of backbone `name`.

    `is_customized` means other weights or pooling, to which the measured spread does not apply.
    """
    info = BACKBONES.get(name) or BackboneInfo(name, "see the model's card on the model hub")
    return replace(info, name=name, spread=None) if is_customized else info


def load_network(
    name: str,
    weights_path: Path | None = None,
    last_block_only: bool = False,
    *,
    pretrained: bool = True,
) -> Network:
    """Return a frozen backbone, from the model hub or from `weights_path`.

    A timm model that is not `pretrained` has random weights.
    """
    hub_name = get_backbone_info(name).name.removeprefix("timm/")
    is_transformer = name in ("dinov2", "siglip2")
    if not is_transformer and not timm.is_model(hub_name):
        raise BadRequest(
            f"backbone {name!r} is not one of {', '.join(BACKBONES)}, nor a timm model"
        )
    try:
        if is_transformer:
            network = _load_transformer(name, weights_path or hub_name)
        else:
            network = _load_timm_model(hub_name, weights_path, pretrained)
    except Exception as error:  # huggingface_hub propagates its HTTP library's exceptions.
        raise NoWeights(
            f"could not load {weights_path or hub_name} ({error}); pass a directory with --weights"
        ) from error
    if last_block_only:
        if not isinstance(network, DenseNet):
            raise BadRequest(f"--last-layer requires a DenseNet, got backbone {name!r}")
        network.last_block_only = True
    return network.eval().requires_grad_(False)


def _load_timm_model(name: str, weights_path: Path | None, pretrained: bool) -> Network:
    if weights_path and weights_path.is_dir():
        weights_path /= "model.safetensors"
    overlay = {"file": str(weights_path)} if weights_path else None
    model = timm.create_model(name, pretrained, num_classes=0, pretrained_cfg_overlay=overlay)
    architecture, config = name.partition(".")[0], model.pretrained_cfg
    densenets = dict.fromkeys(("densenet121", "densenet169", "densenet201"), DenseNet)
    network_class = {**densenets, "inception_v3": Inception}.get(architecture, Network)
    return network_class(model, config["mean"], config["std"], config["input_size"][-1])


def _load_transformer(name: str, source: Path | str) -> Network:
    import transformers

    transformers.logging.set_verbosity_error()  # It would list the unused text tower's weights.
    transformers.logging.disable_progress_bar()
    size = _TRANSFORMER_IMAGE_SIZE
    if name == "siglip2":
        model = transformers.SiglipVisionModel.from_pretrained(source)
        return VisionTransformer(model, (0.5,) * 3, (0.5,) * 3, size)
    model = transformers.Dinov2Model.from_pretrained(source)
    # The position embeddings are for 518 pixels. Interpolating once keeps that out of the graph.
    embeddings, token_count = model.embeddings, (size // model.config.patch_size) ** 2 + 1
    tokens = torch.zeros(1, token_count, model.config.hidden_size)
    positions = embeddings.interpolate_pos_encoding(tokens, size, size).detach()
    embeddings.position_embeddings = nn.Parameter(positions)
    return VisionTransformer(model, densenet.IMAGENET_MEAN, densenet.IMAGENET_STD, size)
