"""The trainer's throughput on a GPU beside timm's loop, with generated images and random weights.

`python -m benchmarks.gpu_training` needs no dataset and no download. It first checks that the
GPU's training step computes the gradients of a plain float32 step.
"""

import copy
import gc
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import click
import numpy as np
import timm
import torch
from torch.nn import functional

from plateful.imaging.preprocess import encode_jpeg
from plateful.imaging.synthetic_dishes import DISHES, draw_dish
from plateful_trainer.datasets.records import ImageSet
from plateful_trainer.models.backbones import Network, load_network
from plateful_trainer.training.augmentation import DECODE_SIDE
from plateful_trainer.training.config import TrainingConfig
from plateful_trainer.training.device_batches import load_training_batches
from plateful_trainer.training.finetune import Trainer
from plateful_trainer.training.runtime import Runtime, open_runtime

BACKBONE, CLASS_COUNT, TEACHER_WIDTH = "densenet201", 101, 768
WARMUP_STEP_COUNT, STEPS_PER_ROUND, ROUND_COUNT = 3, 8, 3
MIN_GRADIENT_SIMILARITY = 0.99
"""Between the GPU and the CPU, both in float32. A heuristic."""


def generate_images(directory: Path, image_count: int) -> ImageSet:
    """Write 20 JPEGs of each synthetic dish, and return `image_count` images that repeat them."""
    paths = []
    for seed in range(20):
        for dish in DISHES:
            paths.append(directory / f"{dish}-{seed}.jpg")
            image = draw_dish(dish, seed).resize((DECODE_SIDE, DECODE_SIDE))
            paths[-1].write_bytes(encode_jpeg(image, DECODE_SIDE))
    indices = np.arange(image_count) % len(paths)
    return ImageSet([paths[index] for index in indices], indices % len(DISHES))


def create_trainer(
    network: Network, images: ImageSet, config: TrainingConfig, runtime: Runtime
) -> Trainer:
    """Return a trainer of a copy of `network`, with a random teacher embedding for each class."""
    teacher = np.random.default_rng(0).random((len(DISHES), TEACHER_WIDTH), np.float32)
    config = config.fit_to_hardware(len(images), runtime.gpu_bytes, 1)
    network = copy.deepcopy(network)
    return Trainer(network, CLASS_COUNT, images, teacher[images.labels], config, runtime)


def compare_gradients(network: Network, images: ImageSet, runtime: Runtime) -> float:
    """Return the cosine similarity of the third step's gradients to the CPU's in float32."""
    config = TrainingConfig(epochs=3, batch_size=8, learning_rate=1e-12)
    actual, expected = (
        create_trainer(network, images[np.arange(8)], config, each)
        for each in (runtime, Runtime(torch.device("cpu"), torch.float32))
    )
    for step, (pixels, indices) in enumerate(load_training_batches(actual.batches, runtime)):
        expected.student.load_state_dict(actual.student.state_dict())
        actual.train_batch(step, (pixels, indices))
    expected.compute_gradients(pixels.cpu(), indices.cpu())
    actual_gradient, expected_gradient = (
        torch.cat([p.grad.flatten() for p in t.student.network.parameters() if p.grad is not None])
        .cpu()
        .double()
        for t in (actual, expected)
    )
    similarity = functional.cosine_similarity(actual_gradient, expected_gradient, 0).item()
    difference = (pixels.cpu().int() - expected.batches[step][0]).abs().float().mean()
    click.echo(
        f"{runtime.precision}: gradient cosine {similarity:.4f}, pixel error {difference:.2f}"
    )
    return similarity


def run_trainer_steps(trainer: Trainer) -> Iterator[None]:
    """Yield after each training step, which includes the augmentation."""
    for step, batch in enumerate(load_training_batches(trainer.batches, trainer.runtime)):
        trainer.train_batch(step, batch)
        yield


def run_timm_steps(runtime: Runtime, batch_size: int) -> Iterator[None]:
    """Yield after each step on all layers: mixed precision, channels-last and fused AdamW.

    Its one batch is already on the GPU, so no data loader can limit it.
    """
    model = timm.create_model(BACKBONE, num_classes=CLASS_COUNT)
    model.to(runtime.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    pixels = torch.randn(batch_size, 224, 224, 3, device=runtime.device).permute(0, 3, 1, 2)
    labels = torch.randint(CLASS_COUNT, [batch_size], device=runtime.device)
    for _ in count():
        with runtime.autocast():
            loss = functional.cross_entropy(model(pixels), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def measure_rate(name: str, steps: Iterator[None], batch_size: int) -> float:
    """Print a table row, and return the median images per second; 0 if memory runs out."""
    torch.cuda.empty_cache()
    durations = []
    try:
        for step_count in (WARMUP_STEP_COUNT, *[STEPS_PER_ROUND] * ROUND_COUNT):
            start = time.perf_counter()
            assert len(list(islice(steps, step_count))) == step_count
            torch.cuda.synchronize()
            durations.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        click.echo(f"| {name} | {batch_size} | Out of memory | |")
        return 0
    rate = STEPS_PER_ROUND * batch_size / float(np.median(durations[1:]))
    click.echo(f"| {name} | {batch_size} | {rate:.0f} | {durations[0]:.1f} |")
    return rate


@click.command()
@click.option("--images", "image_count", default=16384, show_default=True)
@click.option("--timm-batch", "timm_batch_sizes", multiple=True, default=(256, 512, 128))
@click.option("--all-layers", is_flag=True, help="Train all of Plateful's layers, as timm does.")
def main(image_count: int, timm_batch_sizes: tuple[int, ...], all_layers: bool) -> None:
    """Print the images per second of both loops, for DenseNet-201 at 224 pixels."""
    with open_runtime() as runtime, tempfile.TemporaryDirectory() as directory:
        click.echo(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
        torch.manual_seed(0)
        network = load_network(BACKBONE, pretrained=False)
        images = generate_images(Path(directory), image_count)
        similarity = compare_gradients(network, images, replace(runtime, precision=torch.float32))
        compare_gradients(network, images, runtime)
        click.echo("| Loop | Batch size | Images/s | Start-up, s |\n| --- | --- | --- | --- |")
        config = TrainingConfig(epochs=1, train_all_layers=all_layers)
        trainer = create_trainer(network, images, config, runtime)
        rate = measure_rate("Plateful", run_trainer_steps(trainer), trainer.batches.batch_size)
        del trainer
        gc.collect()
        timm_rate = max(
            measure_rate("timm", run_timm_steps(runtime, n), n) for n in timm_batch_sizes
        )
        click.echo(f"Plateful trains {rate / timm_rate:.2f}x the images per second of timm's best")
        if not similarity >= MIN_GRADIENT_SIMILARITY:
            raise click.ClickException(f"expected a gradient cosine >= {MIN_GRADIENT_SIMILARITY}")


if __name__ == "__main__":
    main()
