"""The GPU's kernels and augmentation, run on the CPU, and the hyperparameters for a GPU."""

import numpy as np
import pytest
import torch

from plateful.imaging.synthetic_dishes import draw_dish
from plateful_trainer.models import backbones
from plateful_trainer.training.batches import TrainingBatches
from plateful_trainer.training.config import TrainingConfig
from plateful_trainer.training.device_batches import crop_on_device


def test_fused_dense_blocks_match_the_plain_features_and_gradients(tiny_densenet, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    network = tiny_densenet.to(memory_format=torch.channels_last)
    kernels = [p.requires_grad_() for p in network.get_upper_parameters() if p.ndim > 1]
    pixels = torch.randint(256, (2, 64, 64, 3), generator=torch.Generator().manual_seed(0)).byte()

    def compute_features_and_gradients():
        features = network(pixels)
        return features, torch.autograd.grad(features.square().mean(), kernels)

    expected = compute_features_and_gradients()
    monkeypatch.setattr(backbones, "supports_triton", lambda _: True)
    network.use_fused_blocks = True
    torch.testing.assert_close(compute_features_and_gradients(), expected, rtol=1e-3, atol=1e-5)


def test_crop_on_device_matches_the_loader_from_any_step(tmp_path):
    sizes = [(384, 384), (200, 130), (520, 390), (390, 700)]
    paths = [tmp_path / f"{index}.jpg" for index in range(len(sizes))]
    for seed, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        draw_dish("pizza", seed).resize(size).save(path)
    batches = TrainingBatches(paths, "crops", [64, 96, 224], 4, seed=0)
    actual = list(crop_on_device(batches, torch.device("cpu"), start_step=1))
    for step, (pixels, indices) in zip((1, 2), actual, strict=True):
        expected_pixels, expected_indices = batches[step]
        assert indices.tolist() == expected_indices.tolist()
        assert (pixels.float() - expected_pixels).abs().mean(dim=(1, 2, 3)).max() < 1


def test_pooling_weights_are_copied_to_a_device_once(tiny_densenet, monkeypatch):
    network, pixels = tiny_densenet.to("meta"), torch.empty(1, 64, 64, 3, device="meta")
    expected_shape = network(pixels).shape
    monkeypatch.delattr(backbones, "compute_pooling_weights")
    assert network(pixels).shape == expected_shape


@pytest.mark.parametrize(
    ("config", "image_count", "gpu_gigabytes", "world_size", "expected"),
    [
        (TrainingConfig(), 70_000, 0, 1, (16, 1e-4)),
        (TrainingConfig(), 70_000, 80, 1, (256, 4e-4)),
        (TrainingConfig(), 70_000, 24, 4, (64, 4e-4)),
        (TrainingConfig(), 5000, 80, 1, (64, 2e-4)),
        (TrainingConfig(), 300, 80, 1, (16, 1e-4)),
        (TrainingConfig(batch_size=4), 70_000, 80, 1, (4, 1e-4)),
        (TrainingConfig(learning_rate=0.5), 70_000, 80, 1, (256, 0.5)),
    ],
)
def test_fit_to_hardware_chooses_the_unset_values(
    config, image_count, gpu_gigabytes, world_size, expected
):
    fitted = config.fit_to_hardware(image_count, gpu_gigabytes * 10**9, world_size)
    np.testing.assert_allclose((fitted.batch_size, fitted.learning_rate), expected)
