"""The written DenseNet graph against timm's implementation."""

import numpy as np
import pytest
import safetensors.numpy

from plateful.domain.arrays import l2_normalize
from plateful.engines.cpu import CpuEngine
from plateful.engines.protocol import Graph
from plateful.imaging.preprocess import Preprocessing
from plateful.inference import densenet
from plateful.inference.graph_writer import compute_pooling_weights
from support.helpers import DISH_LABELS, create_jpeg
from support.random_densenet import create_random_weights

timm = pytest.importorskip("timm")
torch = pytest.importorskip("torch")

PIXELS = np.stack([Preprocessing()(create_jpeg(dish)) for dish in DISH_LABELS[:2]])


def compute_graph_features(weights, **options):
    """Return the features that the written graph computes for `PIXELS`."""
    graph = densenet.write_graph(weights, **options)
    feature_count = sum(
        densenet.get_block_widths(weights, options.get("blocks", densenet.ALL_BLOCKS))
    )
    engine = CpuEngine(Graph(lambda: graph, "", 224, feature_count), force_float32=True)
    return engine.compute_features(PIXELS)


def compute_timm_features(name, weights):
    """Return timm's pooled features for `PIXELS`, and its feature map after each block."""
    model = timm.create_model(name, num_classes=0).eval()
    load_result = model.load_state_dict(
        {key: torch.tensor(value) for key, value in weights.items()}, strict=False
    )
    assert not load_result.missing_keys
    feature_maps = []
    for block in densenet.ALL_BLOCKS:
        norm = model.get_submodule(densenet.get_final_norm_name(block))
        norm.register_forward_hook(lambda _, __, output: feature_maps.append(output.numpy()))
    x = (PIXELS / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.no_grad():
        return model(torch.tensor(x).float().permute(0, 3, 1, 2)).numpy(), feature_maps


def compute_min_similarity(actual, expected):
    return np.sum(l2_normalize(actual) * l2_normalize(expected), axis=1).min()


@pytest.mark.parametrize("name", ["densenet121", "densenet169", "densenet201"])
def test_write_graph_matches_timm_at_each_depth(name):
    weights = create_random_weights(name)
    expected = compute_timm_features(name, weights)[0]
    assert np.allclose(
        compute_graph_features(weights, precision="float32", blocks=[4]),
        expected,
        atol=1e-3,
        rtol=1e-3,
    )


def test_write_graph_matches_timm_in_every_block_with_default_weights(pretrained_weights):
    weights = safetensors.numpy.load_file(pretrained_weights)
    pooled, feature_maps = compute_timm_features("densenet201", weights)
    assert compute_min_similarity(compute_graph_features(weights, blocks=[4]), pooled) >= 0.9999
    blocks = np.split(compute_graph_features(weights, pooling_sigma=0.25), [256, 768, 2560], axis=1)
    for actual, feature_map in zip(blocks, feature_maps, strict=True):
        pooling_weights = compute_pooling_weights(feature_map.shape[-1], 0.25)
        assert (
            compute_min_similarity(actual, (feature_map * pooling_weights).sum(axis=(2, 3)))
            >= 0.9999
        )


def test_pooling_weights_sum_to_one_and_peak_at_center():
    assert np.allclose(compute_pooling_weights(7, None), 1 / 49)
    gaussian = compute_pooling_weights(7, 0.25)
    assert np.isclose(gaussian.sum(), 1)
    assert gaussian[3, 3] > gaussian[3, 0] > gaussian[0, 0]
