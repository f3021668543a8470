"""Shared parts of the benchmarks: the datasets, the default bundle, daemons and table output."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil

from plateful.bundles.bundle import Bundle
from plateful.domain.arrays import IntArray
from plateful.domain.models import ModelName
from plateful.inference.default_bundle import create_default_bundle
from plateful.testing.daemon_process import Daemon, launch_daemon

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="plateful-benchmark-")


@dataclass(frozen=True)
class ImageDataset:
    """The image paths of a training and a test split. An image's directory names its class."""

    name: str
    train: list[Path]
    test: list[Path]

    def get_labels(self, paths: list[Path]) -> IntArray:
        """Return each image's index into the sorted class names of the training split."""
        class_names = sorted({path.parent.name for path in self.train})
        return np.array([class_names.index(path.parent.name) for path in paths])


def get_dataset_directory() -> Path:
    """Return `$PLATEFUL_DATA`, or exit if it is not set."""
    if not (directory := os.environ.get("PLATEFUL_DATA")):
        sys.exit("Set PLATEFUL_DATA to the directory of the datasets; see docs/development.md.")
    return Path(directory)


def load_grocery() -> ImageDataset:
    """Return the Grocery Store Dataset (Klasson, Zhang and Kjellström, WACV 2019)."""
    train, test = (
        sorted(get_dataset_directory().glob(f"grocery/{split}/*/*")) for split in ("train", "test")
    )
    return ImageDataset("grocery", train, test)


def load_food10() -> ImageDataset:
    """Return the ten-class subset of Food-101 (Bossard, Guillaumin and Van Gool, ECCV 2014)."""
    root = get_dataset_directory() / "food10"
    train, test = (
        [root / f"images/{name}.jpg" for name in (root / f"meta/{split}.txt").read_text().split()]
        for split in ("train", "test")
    )
    return ImageDataset("food10", train, test)


def label_by_directory(paths: Iterable[Path]) -> list[tuple[str, Path]]:
    """Return samples for `Client.learn`, each labelled with the name of its directory."""
    return [(path.parent.name, path) for path in paths]


@cache
def get_default_bundle(model: ModelName = "fast") -> Bundle:
    """Return the default bundle of `model`, which is created on the first call."""
    return create_default_bundle(Path(TEMPORARY_DIRECTORY.name, f"{model}.plateful"), model=model)


def create_temporary_directory() -> Path:
    """Return a new directory that is deleted when the process exits."""
    return Path(tempfile.mkdtemp(dir=TEMPORARY_DIRECTORY.name))


def find_free_port() -> int:
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def start_daemon(
    *options: str,
    data_directory: Path | None = None,
    bundle: Bundle | None = None,
    module: str = "plateful",
) -> Iterator[Daemon]:
    """Yield a running daemon; by default on a new data directory, with the fast model.

    Python runs `module`, such as `benchmarks.output_cache`, with the arguments of `plateful`.
    """
    program = "-m", module
    options = ("--bundle", str((bundle or get_default_bundle()).path), *options)
    data_directory = data_directory or create_temporary_directory()
    with launch_daemon(data_directory, *options, log=subprocess.DEVNULL, program=program) as daemon:
        yield daemon


def measure_rss_mb(daemon: Daemon) -> float:
    """Return the daemon's resident set size in MB."""
    return float(psutil.Process(daemon.process.pid).memory_info().rss / 1e6)


def read_process_status_mb(pid: int, field: str) -> float:
    """Return a memory `field` of /proc/PID/status, such as `VmHWM`, in MB."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as soon as `rows` yields it."""
    print("\n|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
