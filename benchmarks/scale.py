"""The learner's time and memory with many classes and samples: `python -m benchmarks.scale`.

The stored samples are synthetic embeddings of the default bundle's width. Each timed Learn call
sends five real images to the daemon. Corrections are applied in process, so that their time
excludes the network's, and their bytes are all that the process writes.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil

from benchmarks import common
from benchmarks.timing import measure_latencies_during, time_call
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.domain.arrays import FloatArray, l2_normalize
from plateful.learning.gallery import quantize_embeddings
from plateful.recognition.classification import ClassifyOptions, RequestClassifier
from plateful.services.changes.learn import CorrectSamples, LearnSamples
from plateful.services.changes.undo import UndoChange
from plateful.storage.samples import NewSample

Rows = Iterator[tuple[str, str]]

# Heuristics that make the synthetic classes overlap.
_NOISE_RANK = 64
_FACTOR_SCALE_DIVISOR = 50
_CLASS_MEAN_STANDARD_DEVIATION = 0.016
_INDEPENDENT_NOISE_STANDARD_DEVIATION = 0.17

_STORED_IMAGE_BYTES = 60_000
"""The size of a correction's image, whose content is random."""
_SECONDS_PER_DAY = 86_400


class LearnerCost(NamedTuple):
    """The in-process durations of learning all samples and of classifying all queries."""

    learn_seconds: float
    classify_seconds: float
    top1: float


class CallCost(NamedTuple):
    """What one call cost the whole process."""

    wall_seconds: float
    cpu_seconds: float
    written_bytes: int
    """Passed to write calls, so the WAL and its checkpoint both count."""


def measure_call(function: Callable[..., object], *arguments: object) -> CallCost:
    """Return the cost of `function(*arguments)`."""
    process = psutil.Process()
    start_bytes, start_cpu_seconds = process.io_counters().write_chars, time.process_time()
    wall_seconds = time_call(function, *arguments)
    cpu_seconds = time.process_time() - start_cpu_seconds
    return CallCost(wall_seconds, cpu_seconds, process.io_counters().write_chars - start_bytes)


def format_costs(costs: Sequence[CallCost]) -> str:
    """Return the median of each measure, and its maximum if there are several `costs`."""
    template = "{:.3f} s, {:.3f} s of CPU, {:.2f} MB"
    table = np.array(costs) / (1, 1, 1e6)
    maximum = f" (maximum {template.format(*table.max(axis=0))})" if costs[1:] else ""
    return template.format(*np.median(table, axis=0)) + maximum


def generate_embeddings(
    class_count: int, count_per_class: int, seed: int
) -> Iterator[tuple[str, FloatArray]]:
    """Yield labelled embeddings whose noise is correlated between features, as a network's is.

    `seed` determines only the noise, so every seed samples the same classes.
    """
    width = int(common.get_default_bundle().mask.sum())
    class_rng, noise_rng = np.random.default_rng(0), np.random.default_rng(seed)
    factors = class_rng.standard_normal((_NOISE_RANK, width), np.float32) / _FACTOR_SCALE_DIVISOR
    for class_index in range(class_count):
        mean = 1 + _CLASS_MEAN_STANDARD_DEVIATION * class_rng.standard_normal(width, np.float32)
        noise = noise_rng.standard_normal((count_per_class, _NOISE_RANK), np.float32) @ factors
        independent_noise = noise_rng.standard_normal((count_per_class, width), np.float32)
        noise += _INDEPENDENT_NOISE_STANDARD_DEVIATION * independent_noise
        yield from ((f"class {class_index}", embedding) for embedding in l2_normalize(mean + noise))


def measure_learner(
    data_directory: Path, class_count: int, samples_per_class: int, queries_per_class: int
) -> LearnerCost:
    """Return the cost of learning synthetic samples, which remain in `data_directory`.

    The queries are classified one at a time.
    """
    queries = list(generate_embeddings(class_count, queries_per_class, seed=2))
    with open_device(DeviceOptions(data_directory, common.get_default_bundle().path)) as device:
        recognizer, runner = device.services.recognizer, device.services.change_runner
        cache_key = recognizer.snapshot.extractor.cache_key
        embeddings = generate_embeddings(class_count, samples_per_class, seed=1)
        samples = [
            NewSample(
                label, "", str(index).encode(), quantize_embeddings(embedding).tobytes(), cache_key
            )
            for index, (label, embedding) in enumerate(embeddings)
        ]
        learn_seconds = time_call(runner.apply_change, LearnSamples(samples))
        start = time.perf_counter()
        results = [
            RequestClassifier(recognizer.snapshot, ClassifyOptions()).classify_embedding(embedding)
            for _, embedding in queries
        ]
        classify_seconds = time.perf_counter() - start
    is_correct = [
        result.candidates[0][0].label == label
        for result, (label, _) in zip(results, queries, strict=True)
    ]
    return LearnerCost(learn_seconds, classify_seconds, float(np.mean(is_correct)))


def measure_corrections(
    data_directory: Path, name: str, burst_count: int = 25, burst_size: int = 40
) -> Rows:
    """Yield the rows of a day of corrections to the samples that `measure_learner` stored.

    The clock is simulated. The corrections arrive in evenly spaced bursts, each followed by a
    refit, and the day ends with a shutdown.
    """
    monotonic, skipped_seconds, rng = time.monotonic, 0.0, np.random.default_rng(0)

    def get_simulated_time() -> float:
        return monotonic() + skipped_seconds

    with (
        mock.patch("time.monotonic", get_simulated_time),
        open_device(DeviceOptions(data_directory, common.get_default_bundle().path)) as device,
    ):
        services, snapshot = device.services, device.services.recognizer.snapshot
        apply_change, refitter = services.change_runner.apply_change, services.refitter
        class_count = sum(record.label.startswith("class ") for record in snapshot.classes)
        count_per_class = burst_count * burst_size // class_count + 1
        embeddings = list(generate_embeddings(class_count, count_per_class, seed=3))

        def create_samples(count: int) -> list[NewSample]:
            return [
                NewSample(
                    embeddings[index][0],
                    "",
                    rng.bytes(_STORED_IMAGE_BYTES),
                    quantize_embeddings(embeddings[index][1]).tobytes(),
                    snapshot.extractor.cache_key,
                )
                for index in rng.choice(len(embeddings), count, replace=False)
            ]

        learn_cost = measure_call(apply_change, LearnSamples(create_samples(1)))
        yield f"{name}: learning one sample", format_costs([learn_cost])
        yield f"{name}: undoing it", format_costs([measure_call(apply_change, UndoChange())])

        corrections, refits, stores = [], [], []
        for _ in range(burst_count):
            for sample in create_samples(burst_size):
                corrections.append(measure_call(apply_change, CorrectSamples([sample])))
            refits.append(measure_call(refitter.refit_models))
            refitter.run_due_tasks()  # Starts the debounce interval.
            skipped_seconds += _SECONDS_PER_DAY / burst_count
            stores.append(measure_call(refitter.run_due_tasks))
        services.database.closed_event.set()
        stores.append(measure_call(refitter.run_until_closed))
    stores = [cost for cost in stores if cost.written_bytes]
    yield f"{name}: a correction", format_costs(corrections)
    yield f"{name}: a background refit", format_costs(refits)
    yield f"{name}: storing the model, {len(stores)} times", format_costs(stores)
    total_bytes = sum(cost.written_bytes for cost in corrections + refits + stores)
    yield f"{name}: a day of {len(corrections):,} corrections", f"{total_bytes / 1e6:.0f} MB"


def measure_daemon(data_directory: Path, name: str, learn_count: int) -> Rows:
    """Yield the rows of a daemon on `data_directory`: start-up, Learn, Classify and memory."""
    grocery = common.load_grocery()
    query_image, start = grocery.test[0].read_bytes(), time.perf_counter()
    with common.start_daemon(data_directory=data_directory) as daemon:
        client = daemon.client
        client.classify(query_image)
        yield f"{name}: start to the first response", f"{time.perf_counter() - start:.1f} s"
        learn_seconds: list[float] = []

        def learn_new_class() -> None:
            index = len(learn_seconds)
            samples = [(f"new {index}", path) for path in grocery.train[100 * index :][:5]]
            learn_seconds.append(time_call(client.learn, samples))

        for _ in range(learn_count):
            learn_new_class()
        yield (
            f"{name}: learning five images",
            f"{learn_seconds[0]:.2f} s at first, then {median(learn_seconds[1:]):.2f} s",
        )
        idle_ms = [1000 * time_call(client.classify, query_image) for _ in range(100)]
        busy_ms = measure_latencies_during(client, query_image, learn_new_class)
        yield f"{name}: the same under continuous Classify", f"{learn_seconds[-1]:.2f} s"
        yield (
            f"{name}: Classify meanwhile, median and maximum",
            f"{median(busy_ms):.0f} and {max(busy_ms):.0f} ms (idle: {median(idle_ms):.0f} ms)",
        )
        peak_mb = common.read_process_status_mb(daemon.process.pid, "VmHWM")
        yield f"{name}: RSS", f"{common.measure_rss_mb(daemon):.0f} MB, peak {peak_mb:.0f} MB"


def generate_rows() -> Rows:
    """Yield the rows of a typical device, of Food-101's dimensions and of a large device."""
    data_directory = common.create_temporary_directory()
    measure_learner(data_directory, class_count=100, samples_per_class=50, queries_per_class=1)
    yield from measure_daemon(data_directory, "100 classes, 5,000 samples", learn_count=6)

    data_directory = common.create_temporary_directory()
    measure_learner(data_directory, class_count=81, samples_per_class=33, queries_per_class=1)
    yield from measure_corrections(data_directory, "81 classes, 2,673 samples")

    data_directory = common.create_temporary_directory()
    cost = measure_learner(
        data_directory, class_count=101, samples_per_class=750, queries_per_class=250
    )
    yield (
        "Food-101's dimensions: learning 75,750 and classifying 25,250",
        f"{cost.learn_seconds:.1f} + {cost.classify_seconds:.1f} s (top-1 {cost.top1:.0%})",
    )

    name, data_directory = "1,000 classes, 100,000 samples", common.create_temporary_directory()
    cost = measure_learner(
        data_directory, class_count=1000, samples_per_class=100, queries_per_class=2
    )
    query_ms = 1000 * cost.classify_seconds / (1000 * 2)
    yield f"{name}: the learner's time per Classify", f"{query_ms:.2f} ms"
    yield from measure_daemon(data_directory, name, learn_count=2)
    yield from measure_corrections(data_directory, name)


if __name__ == "__main__":
    common.print_table(["Case", "Cost"], generate_rows())
