"""OWL-ViT's graph: against transformers, on both engines, and under its reference check."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from plateful.bundles.detector import DetectorModel
from plateful.engines import tensorrt
from plateful.engines.cpu import CpuEngine
from plateful.engines.tensorrt.builder import build_plan
from plateful.errors import EngineFailed
from plateful.inference.detector_network import open_network
from support.gpu.gpu_double import fake_gpu
from support.random_owlvit import create_random_owlvit_weights


def test_outputs_match_transformers(tiny_detector, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.OwlViTConfig(
        vision_config=sizes | {"hidden_size": 32, "image_size": 192, "patch_size": 8},
        text_config=sizes,
    )
    model = transformers.OwlViTForObjectDetection(config).eval()
    weights = {name: torch.tensor(array) for name, array in create_random_owlvit_weights().items()}
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    pixels = np.random.default_rng(0).integers(0, 256, (192, 192, 3), np.uint8)
    queries = np.eye(3, 512, dtype=np.float32)
    constants = transformers.utils.constants
    x = (pixels / 255 - constants.OPENAI_CLIP_MEAN) / constants.OPENAI_CLIP_STD
    with torch.no_grad():
        grid = model.image_embedder(torch.tensor(x).float().permute(2, 0, 1)[None])[0]
        tokens = grid.flatten(1, 2)
        centers, box_sizes = model.box_predictor(tokens, grid)[0].split(2, dim=1)
        logits = model.class_predictor(tokens, torch.tensor(queries)[None])[0]

    network = open_network(tiny_detector, tmp_path, "cpu")
    with closing(network.engine):
        actual = network.compute_outputs(Image.fromarray(pixels))
    tolerance = 0.02 if network.engine.precision == "float32" else 0.3
    boxes = np.hstack([centers - box_sizes / 2, centers + box_sizes / 2])
    np.testing.assert_allclose(actual.tokens, tokens[0], atol=tolerance)
    np.testing.assert_allclose(actual.boxes, boxes, atol=tolerance / 5)
    np.testing.assert_allclose(actual.compute_logits(queries), logits[0], rtol=tolerance)


@pytest.mark.parametrize(
    "gpu_options", [{}, {"has_cuda_graphs": True, "integrated": True}], ids=["discrete", "jetson"]
)
def test_tensorrt_engine_returns_every_output(tiny_detector, tmp_path, monkeypatch, gpu_options):
    monkeypatch.setattr(tensorrt, "is_gpu_present", lambda: True)
    with fake_gpu("10.3.0", **gpu_options) as gpu:
        network = open_network(tiny_detector, tmp_path, "tensorrt")
        with closing(network.engine):
            outputs = network.run_engine(tiny_detector.reference_pixels.repeat(2, axis=0))
    assert (network.engine.precision, network.warnings) == ("float16", ())
    assert set(gpu.batches) == {1}
    for name, expected in tiny_detector.reference_outputs.items():
        np.testing.assert_allclose(outputs[name], expected.repeat(2, axis=0), atol=0.1, rtol=0.01)
    float32_layers = Counter(layer_type for layer_type, *_ in gpu.builds[0].precision_constraints)
    assert (float32_layers["NORMALIZATION"], float32_layers["REDUCE"]) == (5, 1)
    assert float32_layers["ELEMENTWISE"]


def test_engines_omit_outputs_that_graph_does_not_list(tiny_detector, tmp_path):
    """A DenseNet from 0.1.0 has such an output."""
    graph = replace(tiny_detector.graph, outputs={"tokens": (576, 32)})
    with fake_gpu():
        for engine in CpuEngine(graph), tensorrt.TensorRTEngine(graph, tmp_path):
            with closing(engine):
                ((name, actual),) = engine.compute_outputs(tiny_detector.reference_pixels).items()
            np.testing.assert_allclose(actual, tiny_detector.reference_outputs[name], atol=0.3)


def test_watchdog_does_not_time_queued_calls(tiny_detector, tmp_path, monkeypatch):
    network, timed_call_counts = open_network(tiny_detector, tmp_path, "cpu"), []
    compute_outputs = network.engine.compute_outputs

    def record_call(pixels):
        timed_call_counts.append(len(network.call_start_times))
        return compute_outputs(pixels)

    monkeypatch.setattr(network.engine, "compute_outputs", record_call)
    with closing(network.engine), ThreadPoolExecutor(4) as pool:
        list(pool.map(network.run_engine, [tiny_detector.reference_pixels] * 8))
    assert timed_call_counts == [1] * 8


def test_real_parser_builds_default_detector(tensorrt_rtx, pretrained_detector):
    plan, _ = build_plan(tensorrt_rtx, pretrained_detector.graph)
    assert plan.precision == "float16"
    assert len(plan.serialized_engine) > 150e6


@pytest.mark.parametrize("name", ["boxes", "tokens", "class_embeddings", "logit_scales"])
def test_reference_check_rejects_any_wrong_output(tiny_detector, tmp_path, name):
    outputs = tiny_detector.reference_outputs
    wrong_model = replace(tiny_detector, reference_outputs=outputs | {name: outputs[name][:, ::-1]})
    with pytest.raises(EngineFailed, match=f"reference check failed.*{name}"):
        open_network(wrong_model, tmp_path, "cpu")


def test_detector_with_missing_output_is_rejected(tiny_detector):
    network = tiny_detector.to_network()
    outputs = {"tokens": network.reference_outputs["tokens"]}
    with pytest.raises(ValueError, match="expected 1 of each detector output"):
        DetectorModel.from_network(replace(network, reference_outputs=outputs))
