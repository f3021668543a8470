"""Training batches that are cropped on the GPU, from images that were decoded once."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plateful.domain.arrays import PixelArray
from plateful.imaging.decode import decode_image
from plateful_trainer.reporting.progress import map_in_parallel
from plateful_trainer.training.augmentation import DECODE_SIDE, sample_crop_and_flip
from plateful_trainer.training.batches import Batch, TrainingBatches, load_batches
from plateful_trainer.training.fast_paths import try_fast_path
from plateful_trainer.training.runtime import Runtime

_MAX_MEMORY_FRACTION = 0.4
"""The fraction of a GPU's memory that decoded images may take. A heuristic."""
_MAX_PIXEL_ERROR = 10
"""The mean over a batch, in 8-bit levels. A heuristic, which allows for resampling twice."""


def load_training_batches(
    batches: TrainingBatches, runtime: Runtime, start_step: int = 0
) -> Iterator[Batch]:
    """Yield the batches from `start_step`, cropped on the GPU if the preset and memory allow.

    The loader's batches are used instead if the first crops fail, or differ from the loader's.
    """
    required_bytes = len(batches.paths) * 3 * DECODE_SIDE**2
    fits_in_memory = required_bytes <= _MAX_MEMORY_FRACTION * runtime.gpu_bytes
    if batches.preset == "crops" and fits_in_memory and start_step < len(batches):
        cropped, first_batches = crop_on_device(batches, runtime.device, start_step), list[Batch]()

        def check_first_batch() -> None:
            first_batches.append(next(cropped))
            error = (first_batches[0][0].cpu().float() - batches[start_step][0]).abs().mean()
            if error > _MAX_PIXEL_ERROR:
                raise ArithmeticError(
                    f"the mean pixel error is {error:.1f}; expected at most {_MAX_PIXEL_ERROR}"
                )

        if try_fast_path("crops on the GPU", check_first_batch):
            return chain(first_batches, cropped)
    return load_batches(batches, runtime.device, start_step)


def crop_on_device(
    batches: TrainingBatches, device: torch.device, start_step: int = 0
) -> Iterator[Batch]:
    """Yield the same crops as `batches` does with the preset "crops", computed on `device`."""
    shape = len(batches.paths), DECODE_SIDE, DECODE_SIDE, 3
    images, sizes = torch.zeros(shape, dtype=torch.uint8, device=device), []
    decoded = map_in_parallel(_decode_to_fit, batches.paths, "Decoding images")
    for index, (pixels, size) in enumerate(decoded):
        images[index, : pixels.shape[0], : pixels.shape[1]] = torch.from_numpy(pixels)
        sizes.append(size)
    for step in range(start_step, len(batches)):
        indices, rng, output_side = batches.plan_step(step)
        full_sizes = np.array([sizes[index] for index in indices])
        boxes = np.array([sample_crop_and_flip(sizes[index], rng) for index in indices])
        stored_sizes = np.minimum(full_sizes, DECODE_SIDE)
        axes = np.hstack([boxes * np.tile(stored_sizes / full_sizes, 2), stored_sizes])
        axes_on_device, indices_on_device = (
            torch.from_numpy(array).to(device, non_blocking=True)
            for array in (axes.astype(np.float32), indices)
        )
        yield (
            _resize_crops(images[indices_on_device], axes_on_device, output_side),
            indices_on_device,
        )


def _decode_to_fit(path: Path) -> tuple[PixelArray, tuple[int, int]]:
    """Return the pixels with each side reduced to at most `DECODE_SIDE`, and the size before."""
    image = decode_image(path.read_bytes(), DECODE_SIDE)
    size = min(image.width, DECODE_SIDE), min(image.height, DECODE_SIDE)
    return np.array(image.resize(size, Image.Resampling.BICUBIC)), image.size


def _resize_crops(images: Tensor, axes: Tensor, side: int) -> Tensor:
    """Return a crop of each NHWC image, resized to `side` by two matrix products.

    A row of `axes` is the crop's left, top, right and bottom, and the image's width and height.
    """
    dtype = torch.float16 if images.is_cuda else torch.float32
    x_weights, y_weights = (
        _compute_bicubic_weights(axes[:, axis::2], side).to(dtype) for axis in (0, 1)
    )
    rows = y_weights @ images.flatten(2).to(dtype)
    crops = x_weights @ rows.unflatten(2, (-1, 3)).transpose(1, 2).flatten(2)
    pixels: Tensor = crops.round_().clamp_(0, 255).byte().unflatten(2, (-1, 3))
    return pixels.transpose(1, 2).contiguous()


def _compute_bicubic_weights(ranges: Tensor, side: int) -> Tensor:
    """Return the `side` x `DECODE_SIDE` resampling matrix of each row of start, stop and length.

    The kernel is Keys's (1981) with a = -0.5, widened when downscaling, as in Pillow.
    """
    start, stop, length = ranges[:, :, None, None].unbind(1)
    step = (stop - start) / side
    centers = start + step * (torch.arange(side, device=ranges.device)[:, None] + 0.5)
    sources = torch.arange(DECODE_SIDE, device=ranges.device) + 0.5
    x = ((sources - centers) / step.abs().clamp(min=1)).abs_().clamp_(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) ** 2)
    weights *= sources < length
    return weights.div_(weights.sum(2, keepdim=True))
