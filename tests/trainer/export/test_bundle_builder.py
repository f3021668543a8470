"""Each backbone's bundle, on the CPU engine and in TensorRT-RTX's parser and builder."""

import re
import shutil
from dataclasses import replace

import onnx
import pytest
import torch

from plateful.bundles.bundle import read_bundle
from plateful.engines.tensorrt.builder import build_plan
from plateful.errors import BadRequest, EngineFailed
from plateful.inference.extractor import open_extractor
from plateful.learning.settings import LearnerSettings
from plateful_trainer.evaluation.torch_graph import TorchGraph
from plateful_trainer.export import bundle_builder
from plateful_trainer.export.bundle_builder import BundleOptions, build_bundle
from plateful_trainer.export.bundle_weights import load_bundle_network
from plateful_trainer.export.onnx_graph import export_graph
from plateful_trainer.models.backbones import get_backbone_info
from support.helpers import create_jpeg


@pytest.fixture(
    scope="module",
    params=["densenet121", "inception_v3", "dinov2", "siglip2", "resnet18.a1_in1k"],
)
def exported_bundle(request, load_backbone, tmp_path_factory):
    directory, name = tmp_path_factory.mktemp("export"), request.param
    options = BundleOptions(directory / "bundle")
    network, info = load_backbone(name), get_backbone_info(name)
    if name == "dinov2":  # Every further layer exports to the same operators.
        del network.model.encoder.layer[2:]
    if name == "siglip2":
        del network.model.encoder.layers[2:]
    if not name.startswith("resnet"):  # Estimating a spread needs many images, so one model does.
        info = replace(info, spread=info.spread or LearnerSettings.spread)
    build_bundle(network, info, None, options, directory)
    yield read_bundle(options.output_path)
    shutil.rmtree(directory)


def test_embeddings_separate_classes_on_the_cpu_engine(exported_bundle, tmp_path):
    extractor = open_extractor(exported_bundle, tmp_path, "cpu")
    anchor, positive, negative = map(
        extractor, [create_jpeg("pizza"), create_jpeg("pizza", 1), create_jpeg("rice")]
    )
    assert anchor @ positive > anchor @ negative


def test_torch_graph_reproduces_the_reference_embedding(exported_bundle):
    (encoder,) = exported_bundle.encoders
    graph = TorchGraph(onnx.load_from_string(encoder.graph.read_model()).graph)
    features = graph(torch.tensor(encoder.reference_pixels[:1]).float()).numpy()
    expected = exported_bundle.compute_embeddings(encoder.reference_features)[0]
    assert exported_bundle.compute_embeddings(features)[0] @ expected > 0.9999


def test_tensorrt_builds_the_exported_graph(exported_bundle, tensorrt_rtx):
    opsets = onnx.load_from_string(exported_bundle.encoders[0].graph.read_model()).opset_import
    # An arbitrary timm model may need a later opset, which the export reports.
    if not exported_bundle.manifest.model.startswith("resnet"):
        assert [(opset.domain, opset.version) for opset in opsets] == [("", 17)]
    assert (
        len(build_plan(tensorrt_rtx, exported_bundle.encoders[0].graph)[0].serialized_engine)
        > 10**7
    )


def test_only_a_densenet_has_an_int8_graph(exported_bundle):
    (encoder,) = exported_bundle.encoders
    assert bool(encoder.int8_graph) == ("densenet" in encoder.name)


def test_load_bundle_network_recovers_the_tunable_weights(exported_bundle, load_backbone):
    match = re.search("densenet121|inception_v3", exported_bundle.manifest.model)
    if not match:
        with pytest.raises(BadRequest, match="expected a bundle with a DenseNet"):
            load_bundle_network(exported_bundle)
        return
    # Without its assets, it is like a bundle of an earlier release.
    bundle = replace(exported_bundle, assets={}) if match[0] == "densenet121" else exported_bundle
    actual, expected = load_bundle_network(bundle), load_backbone(match[0])
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-3, atol=5e-3)


def test_graph_that_differs_from_pytorch_is_not_written(tiny_densenet, tmp_path, monkeypatch):
    network, options = tiny_densenet, BundleOptions(tmp_path / "bundle")
    graph = export_graph(network)
    monkeypatch.setattr(bundle_builder, "export_graph", lambda _: graph)
    network.mean += 20
    with pytest.raises(EngineFailed, match="differs from PyTorch"):
        build_bundle(network, get_backbone_info("x"), None, options, tmp_path)
    assert not options.output_path.exists()
