"""Calibration and validation of a DenseNet's INT8 graph."""

from contextlib import closing
from functools import partial
from math import ceil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from plateful.bundles.networks import ImageEncoder
from plateful.domain.arrays import PixelArray
from plateful.inference import densenet
from plateful.inference.encoder_runner import EncoderRunner, open_encoder_runner
from plateful.inference.graph_writer import Weights
from plateful_trainer.models.backbones import Network
from plateful_trainer.reporting.progress import log_message

_BATCH_SIZE = 16
_MAX_RELATIVE_ERROR = 0.03
"""The maximum mean cosine distance of INT8 from float embeddings, as a fraction of the spread."""


def recalibrate_batch_norm(network: Network, weights: Weights, pixels: PixelArray) -> Weights:
    """Return equivalent weights whose batch norm statistics cover the activations of `pixels`.

    The INT8 ranges derive from these statistics, which fine-tuning leaves stale.
    """
    moments_by_layer: dict[str, list[Tensor]] = {}

    def record_moments(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        moments = [inputs[0].mean((0, 2, 3)), inputs[0].square().mean((0, 2, 3))]
        moments_by_layer.setdefault(name, []).append(torch.stack(moments))

    hooks = [
        module.register_forward_pre_hook(partial(record_moments, name))
        for name, module in network.model.named_modules()
        if isinstance(module, nn.BatchNorm2d)
    ]
    with torch.no_grad():
        for batch in np.array_split(pixels, ceil(len(pixels) / _BATCH_SIZE)):
            network(torch.from_numpy(batch))
    for hook in hooks:
        hook.remove()
    recalibrated = dict(weights)
    for name, batch_moments in moments_by_layer.items():
        mean, mean_square = torch.stack(batch_moments).double().mean(0).numpy()
        # The variance never shrinks: a device sees classes that `pixels` does not cover.
        variance = np.maximum(mean_square - mean**2, weights[f"{name}.running_var"])
        scale, shift = densenet.fold_batch_norm(weights, name)
        recalibrated[f"{name}.running_mean"], recalibrated[f"{name}.running_var"] = mean, variance
        recalibrated[f"{name}.weight"] = scale * np.sqrt(variance + densenet.BN_EPSILON)
        recalibrated[f"{name}.bias"] = shift + scale * mean
    return recalibrated


def validate_int8_graph(
    encoder: ImageEncoder,
    float_runner: EncoderRunner,
    pixels: PixelArray | None,
    cache_directory: Path,
) -> bool:
    """Return whether the INT8 graph passes the reference check, and is accurate on any `pixels`."""
    int8_runner = open_encoder_runner(encoder, cache_directory, "cpu", "int8")
    with closing(int8_runner.engine):
        if int8_runner.warnings:
            log_message(f"Omitting the INT8 graph: {int8_runner.warnings[0]}")
            return False
        if pixels is None:
            return True
        actual, expected = (
            encoder.compute_embeddings(runner.compute_features(pixels))
            for runner in (int8_runner, float_runner)
        )
    relative_error = (1 - np.sum(actual * expected, axis=1).mean()) / encoder.settings.spread
    is_accurate = bool(relative_error <= _MAX_RELATIVE_ERROR)
    log_message(
        f"{'Including' if is_accurate else 'Omitting'} the INT8 graph: its error is "
        f"{relative_error:.1%} of the within-class spread (limit {_MAX_RELATIVE_ERROR:.0%})"
    )
    return is_accurate
