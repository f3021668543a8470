"""Batch norm recalibration and validation of the INT8 graph."""

import numpy as np
import torch

from plateful.bundles.bundle import read_bundle
from plateful.bundles.networks import create_reference_pixels
from plateful.inference import densenet
from plateful_trainer.export.bundle_builder import BundleOptions, build_bundle
from plateful_trainer.export.onnx_graph import get_weights
from plateful_trainer.export.quantization import recalibrate_batch_norm
from plateful_trainer.models.backbones import BackboneInfo


def test_recalibration_changes_the_statistics_but_not_the_transform(load_backbone):
    network = load_backbone("densenet121")
    original, pixels = get_weights(network), create_reference_pixels(network.preprocessing)
    recalibrated = recalibrate_batch_norm(network, original, pixels)
    for layer in "features.norm0", "features.denseblock3.denselayer2.norm2", "features.norm5":
        expected, actual = (
            densenet.fold_batch_norm(weights, layer) for weights in (original, recalibrated)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        key = f"{layer}.running_mean"
        assert not np.allclose(recalibrated[key], original[key])


def test_int8_graph_is_included_only_if_accurate(tiny_densenet, tmp_path):
    network, info = tiny_densenet, BackboneInfo("tiny", "", spread=0.037)
    options = BundleOptions(tmp_path / "bundle")
    build_bundle(network, info, None, options, tmp_path)
    assert read_bundle(options.output_path).encoders[0].int8_graph

    # An equivalent network whose statistics underestimate the activation ranges 20 times.
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            variance = module.running_var + module.eps
            module.running_var /= 400
            module.weight *= ((module.running_var + module.eps) / variance).sqrt()
    build_bundle(network, info, None, options, tmp_path)
    assert read_bundle(options.output_path).encoders[0].int8_graph is None
