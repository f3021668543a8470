"""The few-shot open-set benchmark, through the daemon: a kiosk's first day.

`python -m benchmarks.few_shot [--model fast] [--dataset food10] [--test-fraction 0.25]`

In split d of five, every fifth class from d on is untaught. The other classes are taught from a few
random training images or from their names, and every test image is classified at default settings.
"""

import argparse
import math
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks import common
from benchmarks.common import ImageDataset
from plateful.client import Client
from plateful.domain.models import ModelName
from plateful.learning.calibration import compute_calibration_error

SPLIT_COUNT = 5
UNTAUGHT_TRAFFIC = 0.1
"""The fraction of a kiosk's images that the false charge rate assumes to be of no taught class."""
_CLIENT_COUNT = 4
_DATASET_LOADERS = {"food10": common.load_food10, "grocery": common.load_grocery}
_OUTCOME_TYPE = np.dtype(
    [("is_taught", bool), ("is_correct", bool), ("is_charged", bool), ("confidence", float)]
)


@dataclass(frozen=True)
class Scenario:
    """One row of the results."""

    title: str
    images_per_class: int | None
    """0 to teach by name, and None for all training images."""
    is_open_set: bool


SCENARIOS = (
    Scenario("Five photos", 5, is_open_set=True),
    Scenario("One photo", 1, is_open_set=True),
    Scenario("Names alone", 0, is_open_set=True),
    Scenario("One photo, every class", 1, is_open_set=False),
    Scenario("All photos, every class", None, is_open_set=False),
)


def get_label(path: Path) -> str:
    """Return the name of the image's directory, as a menu would write it."""
    return path.parent.name.replace("_", " ").replace("-", " ")


def shuffle_by_class(paths: Sequence[Path], seed: int) -> dict[str, list[Path]]:
    """Return each class's paths in a random order, with the classes sorted by directory name."""
    groups: dict[str, list[Path]] = {}
    for path in sorted(paths, key=lambda path: path.parent.name):
        groups.setdefault(get_label(path), []).append(path)
    for group in groups.values():
        random.Random(seed).shuffle(group)
    return groups


def run_split(
    client: Client, training: dict[str, list[Path]], count: int | None, queries: Sequence[Path]
) -> np.typing.NDArray[np.void]:
    """Teach `count` images of each class, and return each query's outcome. The change is undone."""
    if count == 0:
        client.teach_by_name(list(training))
    else:
        client.learn([(label, path) for label, paths in training.items() for path in paths[:count]])
    with ThreadPoolExecutor(_CLIENT_COUNT) as pool:
        responses = list(pool.map(client.classify, queries))
    client.undo()
    rows = [
        (label in training, top.label == label, bool(response.label), top.confidence)
        for label, response in zip(map(get_label, queries), responses, strict=True)
        for top in response.candidates[:1]
    ]
    return np.array(rows, _OUTCOME_TYPE)


def measure_scenario(
    client: Client, dataset: ImageDataset, test_paths: list[Path], scenario: Scenario
) -> list[str]:
    """Return the cells of the scenario's row, pooled over its splits."""
    not_food_paths = sorted(common.get_dataset_directory().glob("not_food/*"))
    food_outcomes, not_food_outcomes = [], []
    for split in range(SPLIT_COUNT if scenario.images_per_class is not None else 1):
        classes = enumerate(shuffle_by_class(dataset.train, seed=split).items())
        training = dict(
            item
            for index, item in classes
            if index % SPLIT_COUNT != split or not scenario.is_open_set
        )
        rows = run_split(client, training, scenario.images_per_class, test_paths + not_food_paths)
        food_outcomes.append(rows[: len(test_paths)])
        not_food_outcomes.append(rows[len(test_paths) :])
    outcomes = np.concatenate(food_outcomes)
    taught, untaught = outcomes[outcomes["is_taught"]], outcomes[~outcomes["is_taught"]]
    false_rate = np.mean(taught["is_charged"] & ~taught["is_correct"])
    if scenario.is_open_set:
        false_rate += UNTAUGHT_TRAFFIC * (untaught["is_charged"].mean() - false_rate)
    fractions = [
        np.mean(taught["is_charged"] & taught["is_correct"]),
        false_rate,
        taught["is_correct"].mean(),
        compute_calibration_error(taught["confidence"], taught["is_correct"]),
        1 - np.concatenate(not_food_outcomes)["is_charged"].mean(),
    ]
    return [scenario.title, *(f"{100 * fraction:.1f}" for fraction in fractions)]


def generate_rows(
    client: Client, dataset: ImageDataset, model: ModelName, test_fraction: float
) -> Iterator[list[str]]:
    """Yield the row of each scenario that `model` supports."""
    groups = shuffle_by_class(dataset.test, seed=0).values()
    test_paths = [
        path for paths in groups for path in paths[: math.ceil(test_fraction * len(paths))]
    ]
    for scenario in SCENARIOS:
        if scenario.images_per_class != 0 or model == "accurate":
            yield measure_scenario(client, dataset, test_paths, scenario)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=get_args(ModelName), default="accurate")
    parser.add_argument("--dataset", choices=_DATASET_LOADERS, help="default: each one")
    parser.add_argument("--test-fraction", type=float, default=1, help="of each class's images")
    arguments = parser.parse_args()
    columns = ["Correct", "False", "Top-1", "Calibration error", "not_food rejected"]
    bundle = common.get_default_bundle(arguments.model)
    with common.start_daemon(bundle=bundle, module="benchmarks.output_cache") as daemon:
        for name in [arguments.dataset] if arguments.dataset else _DATASET_LOADERS:
            dataset = _DATASET_LOADERS[name]()
            rows = generate_rows(daemon.client, dataset, arguments.model, arguments.test_fraction)
            common.print_table([f"{name}, {arguments.model}, %", *columns], rows)


if __name__ == "__main__":
    main()
