"""Batch loading. A batch depends only on the seed and its step, so a run can resume at any step."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from pathlib import Path
from random import Random

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from plateful.domain.arrays import IntArray
from plateful.imaging.decode import decode_image
from plateful.imaging.preprocess import Preprocessing
from plateful_trainer.training.augmentation import DECODE_SIDE, PRESETS

Batch = tuple[Tensor, Tensor]
"""NHWC uint8 pixels, and each image's index in the list of paths."""

_MAX_LOADER_WORKERS = 12


@dataclass
class InferenceBatches(Dataset[Batch]):
    """Every image once and in order, with the daemon's preprocessing."""

    paths: Sequence[Path]
    preprocessing: Preprocessing
    batch_size: int

    def __len__(self) -> int:
        return ceil(len(self.paths) / self.batch_size)

    def __getitem__(self, step: int) -> Batch:
        indices = range(len(self.paths))[step * self.batch_size :][: self.batch_size]
        pixels = np.stack([self.preprocessing(self.paths[i].read_bytes()) for i in indices])
        return torch.from_numpy(pixels), torch.tensor(indices)


@dataclass
class TrainingBatches(Dataset[Batch]):
    """One process's shard of the shuffled and augmented batch of each training step."""

    paths: Sequence[Path]
    preset: str
    image_sizes: Sequence[int]
    """The image size of each epoch."""
    batch_size: int
    seed: int
    rank: int = 0
    world_size: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return ceil(len(self.paths) / (self.batch_size * self.world_size))

    def __len__(self) -> int:
        return self.steps_per_epoch * len(self.image_sizes)

    def plan_step(self, step: int) -> tuple[IntArray, Random, int]:
        """Return the image indices, the augmentation's generator and the image size of `step`."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        start = (step_in_epoch * self.world_size + self.rank) * self.batch_size
        order = _shuffle_indices(len(self.paths), self.seed, epoch)
        indices = order.take(range(start, start + self.batch_size), mode="wrap")
        return indices, Random(f"{self.seed} {step} {self.rank}"), self.image_sizes[epoch]

    def __getitem__(self, step: int) -> Batch:
        (indices, rng, size), augment = self.plan_step(step), PRESETS[self.preset]
        images = (decode_image(self.paths[index].read_bytes(), DECODE_SIDE) for index in indices)
        pixels = np.stack([np.asarray(augment(image, size, rng)) for image in images])
        return torch.from_numpy(pixels), torch.from_numpy(indices)


@lru_cache(1)
def _shuffle_indices(count: int, seed: int, epoch: int) -> IntArray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def load_batches(
    batches: InferenceBatches | TrainingBatches, device: torch.device, start_step: int = 0
) -> Iterator[Batch]:
    """Yield the batches from `start_step`, on `device`.

    Worker processes are used only with a GPU; on a CPU they would compete with training.
    """
    is_gpu = device.type == "cuda"
    cores_per_process = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    loader = DataLoader(
        batches,
        None,
        sampler=range(start_step, len(batches)),
        num_workers=min(cores_per_process, _MAX_LOADER_WORKERS) if is_gpu else 0,
        pin_memory=is_gpu,
    )
    for pixels, indices in loader:
        yield pixels.to(device, non_blocking=True), indices.to(device, non_blocking=True)
