"""The trainer's throughput and ablations, on grocery's training images only.

`python -m benchmarks.training speed` compares images per second with a plain timm loop.
`python -m benchmarks.training choices` compares short runs that differ in one setting.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import timm
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks import common
from plateful.bundles.bundle import read_bundle
from plateful.domain.arrays import FloatArray
from plateful.inference.extractor import open_extractor
from plateful_trainer.datasets.records import Dataset, ImageSet
from plateful_trainer.evaluation.metrics import embed_images, predict_from_subset
from plateful_trainer.export.bundle_builder import BundleOptions, build_bundle
from plateful_trainer.models.backbones import get_backbone_info, load_network
from plateful_trainer.training.batches import load_batches
from plateful_trainer.training.config import BASE_BATCH_SIZE, TrainingConfig
from plateful_trainer.training.finetune import Trainer, finetune_network
from plateful_trainer.training.runtime import Runtime, open_runtime

STEPS_PER_ROUND, ROUND_COUNT = 6, 3
CLASS_COUNT = 81
"""The number of classes in grocery."""


def load_training_images() -> ImageSet:
    grocery = common.load_grocery()
    return ImageSet(grocery.train, grocery.get_labels(grocery.train))


def run_baseline_steps() -> Iterator[None]:
    """Yield after each step of a plain timm loop: FP32, all layers, random resized crops, AdamW."""
    model = timm.create_model("densenet201.tv_in1k", pretrained=True, num_classes=CLASS_COUNT)
    transform = timm.data.create_transform(224, is_training=True)
    images = ImageFolder(common.get_dataset_directory() / "grocery/train", transform)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for pixels, labels in DataLoader(images, BASE_BATCH_SIZE, shuffle=True):
        torch.nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def run_trainer_steps(runtime: Runtime, train_all_layers: bool) -> Iterator[None]:
    """Yield after each step of a one-epoch run, which uses the full 224 pixels."""
    images, network = load_training_images(), load_network("densenet201")
    config = TrainingConfig(epochs=1, train_all_layers=train_all_layers)
    config = config.fit_to_hardware(len(images), 0, 1)
    teacher_embeddings: FloatArray = np.random.default_rng(0).random((len(images), 768), np.float32)
    trainer = Trainer(network, CLASS_COUNT, images, teacher_embeddings, config, runtime)
    for step, batch in enumerate(load_batches(trainer.batches, runtime.device)):
        trainer.train_batch(step, batch)
        yield


def measure_throughput(runtime: Runtime) -> None:
    """Print the median images per second of each loop, over interleaved rounds."""
    loops = {
        "Plain timm loop": run_baseline_steps(),
        "Plateful": run_trainer_steps(runtime, train_all_layers=False),
        "Plateful, `--all-layers`": run_trainer_steps(runtime, train_all_layers=True),
    }
    rates: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(ROUND_COUNT):
        for name, loop in loops.items():
            next(loop)  # Warmup.
            start = time.perf_counter()
            image_count = len(list(islice(loop, STEPS_PER_ROUND))) * BASE_BATCH_SIZE
            rates[name].append(image_count / (time.perf_counter() - start))
    medians = {name: np.median(values) for name, values in rates.items()}
    rows = (
        [name, f"{rate:.1f}", f"{rate / medians['Plain timm loop']:.2f}x"]
        for name, rate in medians.items()
    )
    common.print_table(["DenseNet-201 at 224 pixels", "Images per second", "Ratio"], rows)


def split_by_scene(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Return training and holdout images; one of each class's 3 Ward clusters is held out."""
    extractor = open_extractor(common.get_default_bundle(), common.create_temporary_directory())
    embeddings = embed_images(extractor, images).embeddings
    is_holdout = np.zeros(len(images), bool)
    for label in np.unique(images.labels):
        indices = np.flatnonzero(images.labels == label)
        clusters = fcluster(linkage(embeddings[indices], "ward"), 3, "maxclust")
        is_holdout[indices] = clusters == label % 3 + 1
    train = images[np.flatnonzero(~is_holdout)].sample_balanced(900)
    return train, images[np.flatnonzero(is_holdout)]


def run_ablations(runtime: Runtime) -> None:
    """Print the holdout top-1 of the frozen network and of 3-epoch runs."""
    train, holdout = split_by_scene(load_training_images())
    work_directory, empty = common.create_temporary_directory(), train[np.arange(0)]
    classes = list(map(str, range(CLASS_COUNT)))
    dataset = Dataset(classes, train, train.sample_balanced(CLASS_COUNT), empty, empty, [])

    def measure_top1(config: TrainingConfig | None) -> str:
        network, options = load_network("densenet201"), BundleOptions(work_directory / "bundle")
        if config:
            finetune_network(network, dataset, config, runtime, work_directory)
        build_bundle(network, get_backbone_info("densenet201"), None, options, work_directory)
        extractor = open_extractor(read_bundle(options.output_path), work_directory)
        with threadpool_limits(1, "blas"):
            predicted = predict_from_subset(
                extractor.bundle.manifest.learner,
                embed_images(extractor, train),
                np.arange(len(train)),
                embed_images(extractor, holdout).embeddings,
            )
        return f"{100 * np.mean(predicted == holdout.labels):.1f}"

    base = TrainingConfig(epochs=3)
    configs = {"Frozen": None, "Defaults": base, "`--no-distill`": replace(base, distill=False)}
    for preset in ("photometric", "geometric"):
        configs[f"`--augment {preset}`"] = replace(base, augmentation=preset)
    header = [f"3 epochs on {len(train)} images", f"Top-1 on {len(holdout)} others, %"]
    common.print_table(header, ([name, measure_top1(config)] for name, config in configs.items()))


if __name__ == "__main__":
    with open_runtime() as detected_runtime:
        {"speed": measure_throughput, "choices": run_ablations}[sys.argv[1]](detected_runtime)
