"""Accuracy through the daemon of the bundles that `plateful-train` builds at its defaults.

`python -m benchmarks.bundles [grocery] [food10] [novel] [siglip2] [fusion]`; an hour in total.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.accuracy import predict_with_daemon
from benchmarks.common import ImageDataset
from benchmarks.timing import time_call
from plateful.bundles.bundle import Bundle, read_bundle

Rows = Iterator[list[str]]


def run_trainer(*arguments: str | Path) -> tuple[Bundle, str]:
    """Return the bundle that `plateful-train` writes, and its run time in minutes."""
    output_path = common.create_temporary_directory() / "bundle.plateful"
    command = [sys.executable, "-m", "plateful_trainer", *arguments, "--out", output_path]
    elapsed_seconds = time_call(lambda: subprocess.run(command, check=True))
    return read_bundle(output_path), f"{elapsed_seconds / 60:.1f}"


def evaluate_bundle(bundle: Bundle | None, dataset: ImageDataset) -> list[str]:
    """Return the `PredictionSummary` of `bundle`, or of the default bundle, as percentages."""
    train_labels = dataset.get_labels(dataset.train)
    predictions = predict_with_daemon(dataset.train, train_labels, dataset.test, bundle)
    return [
        f"{100 * value:.1f}" for value in predictions.summarize(dataset.get_labels(dataset.test))
    ]


def measure_finetuned(dataset: ImageDataset, relative_path: str) -> Rows:
    """Yield the row of a bundle that is fine-tuned on `dataset`."""
    bundle, minutes = run_trainer(
        "finetune", "--model", "fast", common.get_dataset_directory() / relative_path
    )
    yield [f"Fine-tuned on {dataset.name}", minutes, *evaluate_bundle(bundle, dataset)]


def measure_novel_classes() -> Rows:
    """Yield rows for 21 grocery classes, with and without fine-tuning on the other 60."""
    grocery, base_directory = common.load_grocery(), common.create_temporary_directory()
    classes = sorted({path.parent.name for path in grocery.train})
    novel_classes = set(np.random.default_rng(0).choice(classes, 21, replace=False))
    for name in set(classes) - novel_classes:
        (base_directory / name).symlink_to(
            common.get_dataset_directory().resolve() / "grocery/train" / name
        )
    train, test = (
        [path for path in split if path.parent.name in novel_classes]
        for split in (grocery.train, grocery.test)
    )
    novel = ImageDataset("", train, test)
    bundle, minutes = run_trainer("finetune", "--model", "fast", base_directory)
    yield ["The other 21 classes, fine-tuned on 60", minutes, *evaluate_bundle(bundle, novel)]
    yield ["The same 21, default bundle", "", *evaluate_bundle(None, novel)]


def measure_pretrained(name: str, *arguments: str) -> Rows:
    """Yield one row per dataset for the bundle that `arguments` build."""
    bundle, minutes = run_trainer(*arguments)
    for dataset in (common.load_grocery(), common.load_food10()):
        yield [f"{name} on {dataset.name}", minutes, *evaluate_bundle(bundle, dataset)]


if __name__ == "__main__":
    jobs = {
        "grocery": measure_finetuned(common.load_grocery(), "grocery/train"),
        "food10": measure_finetuned(common.load_food10(), "food10"),
        "novel": measure_novel_classes(),
        "siglip2": measure_pretrained("`siglip2`", "bundle", "--backbone", "siglip2"),
        "fusion": measure_pretrained(
            "`densenet201` with `dinov2`", "fuse", "densenet201", "dinov2"
        ),
    }
    common.print_table(
        ["Bundle", "Minutes", "Top-1", "Calibration error", "Coverage", "Selective accuracy"],
        (row for name in sys.argv[1:] or jobs for row in jobs[name]),
    )
