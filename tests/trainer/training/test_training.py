"""Augmentation, batch sharding and the student's loss."""

from random import Random

import numpy as np
import pytest
import torch

from plateful.imaging.synthetic_dishes import draw_dish
from plateful_trainer.training.augmentation import PRESETS
from plateful_trainer.training.batches import TrainingBatches
from plateful_trainer.training.student import Student, compute_loss
from support.helpers import DISH_LABELS, create_jpeg, write_files


@pytest.mark.parametrize("preset", PRESETS)
def test_augmentation_depends_only_on_the_seed(preset):
    first, same_seed, other_seed = (
        PRESETS[preset](draw_dish("pizza", 0), 160, Random(seed)) for seed in (1, 1, 2)
    )
    assert (first.size, first.mode) == ((160, 160), "RGB")
    assert first.tobytes() == same_seed.tobytes() != other_seed.tobytes()


def test_shards_partition_each_epoch(tmp_path):
    paths = sorted(
        write_files(tmp_path, {f"{n}.jpg": create_jpeg("pizza", n) for n in range(12)}).iterdir()
    )
    shards = [TrainingBatches(paths, "crops", [32, 64], 3, 0, rank, 2) for rank in (0, 1)]
    for epoch_steps in ((0, 1), (2, 3)):
        indices = torch.cat([shard[step][1] for shard in shards for step in epoch_steps])
        assert sorted(indices.tolist()) == list(range(12))
    assert shards[0][3][0].shape == (3, 64, 64, 3)


@pytest.mark.parametrize("name", ["densenet121", "inception_v3"])
def test_steps_reduce_the_loss_and_train_only_the_upper_layers(name, load_backbone):
    network = load_backbone(name)
    torch.manual_seed(0)
    student = Student(network, 2, 4, train_all_layers=False)
    images = [draw_dish(dish, 0).resize((96, 96)) for dish in DISH_LABELS]
    pixels, labels = torch.tensor(np.stack(images)), torch.tensor([0, 1, -1])
    optimizer, losses = torch.optim.AdamW(student.parameters(), 1e-6), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(compute_loss(*student(pixels), labels, torch.eye(3, 4)))
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > losses[1] > losses[2]
    kernels = [parameter for parameter in network.parameters() if parameter.ndim == 4]
    assert kernels[0].grad is None
    assert kernels[-1].grad.abs().sum() > 0
