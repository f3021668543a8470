"""A simulated week of customers' corrections on food10, with no technician.

    python -m benchmarks.corrections [--model accurate|fast] [--splits 0 1 2 3 4 5]

Each split teaches five random training images of each class. In splits 0 to 4, every fifth class
from that index on is untaught, and is a tenth of the traffic; split 5 teaches all ten. The other
training images are the week's customers. An honest customer gives the true class of an unknown
image, or calls staff if that class is untaught. A cheating one claims the cheapest class, whatever
the prediction. The charge rates are those of the test images.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import common
from plateful.client import Client
from plateful.imaging.preprocess import encode_stored_image
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import AttributesUpdate

_SAMPLES_PER_CLASS, _OPEN_SET_SPLIT_COUNT = 5, 5
_UNTAUGHT_FRACTION = _CHEATING_FRACTION = 0.1
_FALSE_CORRECTIONS_PER_CLASS = 15
_DAY_COUNT = 7
_POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class Customer:
    """One sale. `path` is in the directory of its true class."""

    path: Path
    is_cheating: bool


@dataclass(frozen=True)
class Split:
    """The taught images and the customers of one week."""

    samples: list[Path]
    labels: list[str]
    """The taught classes, cheapest first."""
    customers: list[Customer]


def create_split(train: list[Path], index: int) -> Split:
    """Return the split `index`, which is also its random seed."""
    rng, samples, traffic = np.random.default_rng(index), [], []
    class_names = sorted({path.parent.name for path in train})
    untaught = class_names[index::_OPEN_SET_SPLIT_COUNT] if index < _OPEN_SET_SPLIT_COUNT else []
    labels = [name for name in rng.permutation(class_names).tolist() if name not in untaught]
    shuffled = [train[row] for row in rng.permutation(len(train))]
    for label in labels:
        paths = [path for path in shuffled if path.parent.name == label]
        samples += paths[:_SAMPLES_PER_CLASS]
        traffic += paths[_SAMPLES_PER_CLASS:]
    untaught_count = round(len(traffic) * _UNTAUGHT_FRACTION / (1 - _UNTAUGHT_FRACTION))
    traffic += [path for path in shuffled if path.parent.name in untaught][:untaught_count]
    customers = [
        Customer(traffic[row], rng.random() < _CHEATING_FRACTION)
        for row in rng.permutation(len(traffic))
    ]
    return Split(samples, labels, customers)


@cache
def read_frame(path: Path) -> bytes:
    """Return an image as the device stores it, so that Classify and Correct share one pass."""
    return encode_stored_image(path.read_bytes())


def reset_device(client: Client, split: Split) -> None:
    """Erase everything, and teach the split's samples with ascending prices."""
    for entry in list(client.classes(include_empty=True)):
        client.forget(entry.id)
    client.purge()
    client.learn(common.label_by_directory(split.samples))
    client.update_attributes(
        AttributesUpdate(label=label, attributes=Attributes(price=f"{2 + index}.00"))
        for index, label in enumerate(split.labels)
    )


def wait_for_refit(client: Client) -> None:
    """Return once the served classifier is fitted to all samples."""
    while client.status().refit_pending:
        time.sleep(_POLL_INTERVAL_SECONDS)


def simulate_week(client: Client, split: Split, has_cheating: bool) -> None:
    """Classify each customer's image, and submit their corrections."""
    for rows in np.array_split(np.arange(len(split.customers)), _DAY_COUNT):
        for customer in (split.customers[row] for row in rows):
            frame, claim = read_frame(customer.path), customer.path.parent.name
            label = client.classify(frame).label
            if has_cheating and customer.is_cheating:
                if label != split.labels[0]:
                    client.correct(frame, split.labels[0])
            elif not label and claim in split.labels:
                client.correct(frame, claim)
        wait_for_refit(client)


def submit_false_corrections(client: Client, split: Split) -> None:
    """Claim 15 images of every other class to be the cheapest one."""
    for label in split.labels[1:]:
        paths = [c.path for c in split.customers if c.path.parent.name == label]
        for path in paths[:_FALSE_CORRECTIONS_PER_CLASS]:
            client.correct(read_frame(path), split.labels[0])
    wait_for_refit(client)


def measure_device(client: Client, split: Split, test: list[Path]) -> list[float]:
    """Return the correct and false charge rates in %, and the applied and queued corrections."""
    expected = np.array([path.parent.name for path in test])
    actual = np.array([client.classify(path).label for path in test])
    is_taught, is_false = np.isin(expected, split.labels), (actual != expected) & (actual != "")
    false_rate = is_false[is_taught].mean()
    if not is_taught.all():
        false_rate += _UNTAUGHT_FRACTION * (is_false[~is_taught].mean() - false_rate)
    status = client.status()
    return [
        100 * (actual == expected)[is_taught].mean(),
        100 * false_rate,
        status.samples - len(split.samples),
        status.review_queue_entries,
    ]


def main() -> None:
    """Print each scenario's results for each split, and their means."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["accurate", "fast"], default="accurate")
    parser.add_argument("--splits", type=int, nargs="+", default=range(_OPEN_SET_SPLIT_COUNT + 1))
    arguments, dataset = parser.parse_args(), common.load_food10()
    scenarios: dict[str, Callable[[Client, Split], None]] = {
        "Five photos a class": lambda client, split: None,
        "15 false corrections of each class": submit_false_corrections,
        "A week with no cheating": partial(simulate_week, has_cheating=False),
        "A week in which one in ten cheats": partial(simulate_week, has_cheating=True),
    }
    results: dict[str, list[list[float]]] = {name: [] for name in scenarios}

    def generate_rows(client: Client) -> Iterator[list[object]]:
        for index in arguments.splits:
            split = create_split(dataset.train, index)
            for name, run_scenario in scenarios.items():
                reset_device(client, split)
                run_scenario(client, split)
                results[name].append(measure_device(client, split, dataset.test))
                yield [index, name, *(f"{value:.2f}" for value in results[name][-1])]
        for name, rows in results.items():
            yield ["Mean", name, *(f"{value:.2f}" for value in np.mean(rows, axis=0))]

    bundle = common.get_default_bundle(arguments.model)
    with common.start_daemon(bundle=bundle, module="benchmarks.output_cache") as daemon:
        header = ["Split", "Scenario", "Correct, %", "False, %", "Applied", "Queued"]
        common.print_table(header, generate_rows(daemon.client))


if __name__ == "__main__":
    main()
