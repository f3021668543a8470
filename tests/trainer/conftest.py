from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from plateful.bundles.bundle import write_bundle
from plateful.bundles.networks import Blob, EncoderSettings, ImageEncoder, create_reference_pixels
from plateful.engines.cpu import CpuEngine
from plateful.engines.protocol import Graph
from plateful.imaging.preprocess import Preprocessing
from plateful.inference import densenet
from plateful_trainer.cli import main
from support.random_densenet import create_random_weights


@pytest.fixture(scope="session")
def second_bundle(bundle, tmp_path_factory):
    """A tiny bundle that differs from `bundle` in size, crop, power, spread and mask."""
    preprocessing, mask = Preprocessing(96, 0.7), np.arange(len(bundle.mask)) % 3 > 0
    graph = densenet.write_graph(create_random_weights(seed=1), size=96, precision="float32")
    pixels = create_reference_pixels(preprocessing)
    features = CpuEngine(
        Graph(lambda: graph, "", 96, len(mask)), force_float32=True
    ).compute_features(pixels)
    manifest = replace(bundle.manifest, model="<i>small")
    settings = EncoderSettings(bundle.encoders[0].settings.blocks, 1.0, preprocessing, spread=0.06)
    encoder = ImageEncoder(manifest.model, settings, Blob.from_bytes(graph), mask, pixels, features)
    manifest = replace(manifest, learner=replace(manifest.learner, spread=0.06))
    path = tmp_path_factory.mktemp("second_bundle") / "<i> small's.plateful"
    return write_bundle(path, manifest, [encoder])


@pytest.fixture
def tiny_densenet():
    """A frozen DenseNet with two layers in each block, and random weights."""
    from support.tiny_backbones import create_tiny_densenet

    return create_tiny_densenet()


@pytest.fixture(scope="session")
def run_trainer():
    """A function that runs `plateful-train` in this process and returns its output."""

    def run_command(*arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run_command
