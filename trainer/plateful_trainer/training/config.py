"""The hyperparameters of a fine-tuning run."""

import math
from dataclasses import dataclass, replace

import numpy as np

BASE_BATCH_SIZE, _BASE_LEARNING_RATE = 16, 1e-4
"""Chosen on training images, on a CPU."""
_MAX_BATCH_SIZE = 256
_MIN_STEPS_PER_EPOCH = 64
"""A heuristic, which keeps a small dataset from getting too few updates."""
_GPU_BYTES_PER_IMAGE = 300 * 10**6
"""About twice the activations of DenseNet-201 with `train_all_layers`; decoded images need room."""


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters that `plateful-train finetune` exposes, with their defaults."""

    epochs: int = 12
    batch_size: int = 0
    """Images per step, for each process. For 0, `fit_to_hardware` chooses."""
    learning_rate: float = 0
    """The backbone's peak learning rate. For 0, `fit_to_hardware` chooses."""
    augmentation: str = "crops"
    """A key of `augmentation.PRESETS`. Chosen on training images: `benchmarks.training choices`."""
    distill: bool = True
    """Chosen on food10's training images; see docs/benchmarks.md."""
    train_all_layers: bool = False
    seed: int = 0

    def fit_to_hardware(
        self, image_count: int, gpu_bytes: int, world_size: int
    ) -> "TrainingConfig":
        """Return a copy with a batch size and a learning rate. `gpu_bytes` is 0 on a CPU."""
        limit = min(
            image_count / (_MIN_STEPS_PER_EPOCH * world_size),
            gpu_bytes / _GPU_BYTES_PER_IMAGE,
            _MAX_BATCH_SIZE,
        )
        batch_size = self.batch_size or 2 ** int(math.log2(max(limit, BASE_BATCH_SIZE)))
        learning_rate = _BASE_LEARNING_RATE * compute_learning_rate_scale(batch_size * world_size)
        return replace(
            self, batch_size=batch_size, learning_rate=self.learning_rate or learning_rate
        )

    def compute_image_sizes(self, full_size: int) -> list[int]:
        """Return each epoch's image size under progressive resizing (Tan and Le, ICML 2021).

        It grows from 5/7 of `full_size` in steps of 32, between 40% and 80% of the run.
        """
        scales = np.interp(np.arange(1, self.epochs + 1) / self.epochs, [0.4, 0.8], [5 / 7, 1])
        return [full_size - 32 * round((1 - scale) * full_size / 32) for scale in scales]


def compute_learning_rate_scale(total_batch_size: int) -> float:
    """Return Adam's square-root scaling (Malladi et al., NeurIPS 2022), and at least 1."""
    return math.sqrt(max(total_batch_size / BASE_BATCH_SIZE, 1))
