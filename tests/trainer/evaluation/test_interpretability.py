"""Occlusion heat maps, first-layer filters and activation maximization."""

import json

import numpy as np
import onnx
import pytest
import torch
from threadpoolctl import threadpool_limits

from plateful.errors import BadBundle
from plateful.inference.extractor import open_extractor
from plateful.learning.settings import LearnerSettings
from plateful_trainer.evaluation.interpretability import (
    compute_heat_map,
    maximize_activation,
    render_first_filters,
)
from plateful_trainer.evaluation.torch_graph import TorchGraph
from plateful_trainer.models.predictions import fit_classifier
from support.helpers import DISH_LABELS, create_jpeg, write_files
from support.random_densenet import create_random_weights


@pytest.fixture(autouse=True)
def _limit_threads():
    """Use one thread: on a tiny network, synchronization would dominate PyTorch's run time."""
    with threadpool_limits(1):
        yield


def load_graph(bundle):
    return onnx.load_from_string(bundle.encoders[0].model.read()).graph


def test_heat_map_peaks_at_the_discriminative_region(second_bundle, tmp_path):
    extractor = open_extractor(second_bundle, tmp_path, "cpu")
    pixels = np.random.default_rng(0).integers(110, 140, (13, 96, 96, 3), np.uint8)
    pixels[6:, 12:28, 68:84] = (255, 0, 0)
    embeddings = second_bundle.compute_embeddings(extractor.compute_features([pixels]))
    model = fit_classifier(LearnerSettings(), embeddings[:12], np.arange(12) // 6)
    class_index, heat_map = compute_heat_map(extractor, model, pixels[12])
    row, column = divmod(heat_map.argmax(), 7)
    assert (class_index, row <= 2, column >= 4) == (1, True, True)
    assert compute_heat_map(extractor, model, pixels[12], 0)[1][row, column] < 0


def test_filter_grid_shows_the_first_convolution(second_bundle):
    (grid,) = render_first_filters(load_graph(second_bundle))
    assert grid.shape == (4 * 8, 16 * 8, 3)
    kernel = create_random_weights(seed=1)["features.conv0.weight"][1].transpose(1, 2, 0)
    assert np.corrcoef(grid[:7, 8:15].ravel(), kernel.ravel())[0, 1] > 0.99


def test_maximized_activation_exceeds_that_of_the_reference_images(second_bundle, tmp_path):
    reference = second_bundle.encoders[0].reference_features
    feature_index = int(reference.mean(axis=0).argsort()[reference.shape[1] // 2])
    pixels = maximize_activation(TorchGraph(load_graph(second_bundle)), 96, feature_index)
    features = open_extractor(second_bundle, tmp_path, "cpu").compute_features([pixels[None]])
    assert features[0, feature_index] > 1.5 * reference[:, feature_index].max()


def test_torch_graph_reproduces_features_and_rejects_unknown_operators(bundle):
    graph, (encoder,) = load_graph(bundle), bundle.encoders
    features = TorchGraph(graph)(torch.tensor(encoder.reference_pixels).float()).numpy()
    assert np.allclose(features, encoder.reference_features, atol=0.01, rtol=0.01)
    graph.node[0].op_type = "Hardmax"
    with pytest.raises(BadBundle, match="Hardmax"):
        TorchGraph(graph)


def test_report_explains_the_requested_image_and_feature(run_trainer, second_bundle, tmp_path):
    labels = dict(zip(DISH_LABELS, ("=1+1", "<b>rice", "salad"), strict=True))
    files = {
        f"dataset/{labels[d]}/{n}.jpg": create_jpeg(d, n) for d in DISH_LABELS for n in range(3)
    }
    write_files(tmp_path, files | {"lunch.jpg": create_jpeg("pizza"), "bad.jpg": b"no"})

    def run_evaluate(*options, exit_code=0):
        options += ("--bundle", second_bundle.path, "--out", tmp_path / "report.html")
        return run_trainer("evaluate", tmp_path / "dataset", *options, exit_code=exit_code)

    assert "expected --feature from 0" in run_evaluate("--feature", 9999, exit_code=1)
    assert "no class 'tea'" in run_evaluate("--label", "tea", exit_code=1)
    assert "bad.jpg: not a JPEG" in run_evaluate("--photo", tmp_path / "bad.jpg", exit_code=1)
    run_evaluate("--photo", tmp_path / "lunch.jpg", "--label", "<B>Rice", "--feature", 7)
    results = json.loads((tmp_path / "report.json").read_text())
    html = (tmp_path / "report.html").read_text()
    (heat_map,) = results["heat_maps"]
    assert (heat_map["photo"], heat_map["label"]) == (str(tmp_path / "lunch.jpg"), "<b>rice")
    assert results["feature"] == 7
    assert {example["label"] for example in results["most_exciting"]} == set(labels.values())
    assert "<figcaption>=1+1</figcaption>" in html
    assert 'alt="Synthetic image"' in html
    assert not any(markup in html for markup in ("<b>rice", "<i>"))
