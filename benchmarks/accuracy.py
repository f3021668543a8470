"""Accuracy and calibration of the default learner through the daemon, and of the baselines.

`python -m benchmarks.accuracy [--no-daemon]`
"""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

from benchmarks import common
from benchmarks.common import ImageDataset
from plateful.bundles.bundle import Bundle
from plateful.domain.arrays import FloatArray, IntArray
from plateful.imaging.preprocess import encode_stored_image
from plateful.inference.extractor import open_extractor
from plateful.learning.settings import LearnerSettings
from plateful_trainer.comparison.learners import ABACOC_VARIANTS, BASELINES, DeviceLearner, Learner
from plateful_trainer.models.predictions import Predictions, fit_and_predict

SEED_COUNT = 5

Method = Callable[[list[Path], IntArray, list[Path]], Predictions]
"""A function that learns labelled images in the given order, and then classifies query images."""
Scenario = Callable[[Method, np.random.Generator], list[float]]


def predict_with_daemon(
    paths: list[Path], labels: IntArray, query_paths: list[Path], bundle: Bundle | None = None
) -> Predictions:
    """Return the top candidates of a new daemon that learns `paths` in 10 changes."""
    with common.start_daemon(bundle=bundle) as daemon, ThreadPoolExecutor(8) as pool:
        for batch in np.array_split(np.arange(len(paths)), 10):
            daemon.client.learn((str(labels[index]), paths[index]) for index in batch)
        responses = list(pool.map(daemon.client.classify, query_paths))
    return Predictions(
        np.array([[int(response.candidates[0].label)] for response in responses]),
        np.array([[response.candidates[0].confidence] for response in responses]),
        np.array([bool(response.label) for response in responses]),
    )


class InProcessMethods:
    """Methods that run on a cache of the embeddings that the daemon would compute."""

    def __init__(self) -> None:
        extractor = open_extractor(common.get_default_bundle(), common.create_temporary_directory())
        self._embed_image = cache(
            lambda path, as_sample: extractor(
                encode_stored_image(path.read_bytes()) if as_sample else path.read_bytes()
            )
        )

    def _embed_images(self, paths: list[Path], as_samples: bool = False) -> FloatArray:
        with ThreadPoolExecutor(4) as pool:
            return np.stack(list(pool.map(self._embed_image, paths, [as_samples] * len(paths))))

    def predict_with_baseline(
        self,
        create_learner: Callable[[], Learner],
        paths: list[Path],
        labels: IntArray,
        query_paths: list[Path],
    ) -> Predictions:
        """Return a baseline's top candidates, all accepted, with its scores as confidences."""
        classes, dense_labels = np.unique(labels, return_inverse=True)
        learner = create_learner().learn(self._embed_images(paths, as_samples=True), dense_labels)
        scores = learner(self._embed_images(query_paths))
        return Predictions(
            classes[scores.argmax(axis=1, keepdims=True)],
            scores.max(axis=1, keepdims=True),
            np.ones(len(query_paths), bool),
        )

    def predict_with_default(
        self, paths: list[Path], labels: IntArray, query_paths: list[Path]
    ) -> Predictions:
        """Return the predictions of the device's learner at its default settings."""
        embeddings = self._embed_images(paths, as_samples=True)
        queries = self._embed_images(query_paths)
        return fit_and_predict(LearnerSettings(), embeddings, labels, queries)


class Scenarios:
    """The scenarios on one dataset. Each returns the fractions that `list_scenarios` names."""

    def __init__(self, dataset: ImageDataset) -> None:
        self.dataset = dataset
        self.train_labels = dataset.get_labels(dataset.train)
        self.test_labels = dataset.get_labels(dataset.test)
        self.class_count = self.train_labels.max() + 1
        self.all_indices = np.arange(len(self.train_labels))

    def _run_method(
        self, method: Method, indices: IntArray, labels: IntArray | None = None
    ) -> Predictions:
        labels = self.train_labels if labels is None else labels
        return method([self.dataset.train[i] for i in indices], labels[indices], self.dataset.test)

    def _measure_top1(
        self, method: Method, indices: IntArray, labels: IntArray | None = None
    ) -> float:
        return float(np.mean(self._run_method(method, indices, labels).labels == self.test_labels))

    def _sample_shots(
        self, rng: np.random.Generator, classes: IntArray, shot_count: int
    ) -> IntArray:
        groups = (np.flatnonzero(self.train_labels == label) for label in classes)
        return np.concatenate([rng.choice(group, shot_count, replace=False) for group in groups])

    def measure_full_dataset(self, method: Method, rng: np.random.Generator) -> list[float]:
        ood_paths, test_count = (
            sorted(common.get_dataset_directory().glob("not_food/*")),
            len(self.test_labels),
        )
        predictions = method(self.dataset.train, self.train_labels, self.dataset.test + ood_paths)
        ood_rejection_rate = 1 - predictions.is_accepted[test_count:].mean()
        return [*predictions[:test_count].summarize(self.test_labels), ood_rejection_rate]

    def measure_shuffled_order(self, method: Method, rng: np.random.Generator) -> list[float]:
        return [self._measure_top1(method, rng.permutation(self.all_indices))]

    def measure_few_shot(
        self, shot_count: int, method: Method, rng: np.random.Generator
    ) -> list[float]:
        indices = self._sample_shots(rng, np.arange(self.class_count), shot_count)
        return [self._measure_top1(method, indices)]

    def measure_new_classes(self, method: Method, rng: np.random.Generator) -> list[float]:
        new_classes = rng.choice(self.class_count, 10, replace=False)
        old_indices = np.flatnonzero(~np.isin(self.train_labels, new_classes))
        all_indices = np.append(old_indices, self._sample_shots(rng, new_classes, 5))
        correct_before = self._run_method(method, old_indices).labels == self.test_labels
        correct_after = self._run_method(method, all_indices).labels == self.test_labels
        is_new = np.isin(self.test_labels, new_classes)
        forgetting = correct_before[~is_new].mean() - correct_after[~is_new].mean()
        return [correct_after[is_new].mean(), forgetting]

    def measure_label_noise(self, method: Method, rng: np.random.Generator) -> list[float]:
        labels, noisy_indices = self.train_labels.copy(), rng.permutation(self.all_indices)[::10]
        offsets = rng.integers(1, self.class_count, len(noisy_indices))
        labels[noisy_indices] = (labels[noisy_indices] + offsets) % self.class_count
        return [self._measure_top1(method, self.all_indices, labels)]

    def measure_open_set(self, method: Method, rng: np.random.Generator) -> list[float]:
        ood_classes = rng.choice(self.class_count, round(self.class_count / 4), replace=False)
        indices = np.flatnonzero(~np.isin(self.train_labels, ood_classes))
        predictions = self._run_method(method, indices)
        is_ood, confidences = np.isin(self.test_labels, ood_classes), predictions.confidences
        u_statistic = mannwhitneyu(confidences[~is_ood], confidences[is_ood]).statistic
        auroc = u_statistic / (is_ood.sum() * (~is_ood).sum())
        return [auroc, 1 - predictions.is_accepted[is_ood].mean()]

    def list_scenarios(self) -> Iterator[tuple[Scenario, int, list[str]]]:
        """Yield each scenario, its seed count and its metric names; `*` means Plateful only."""
        yield (
            self.measure_full_dataset,
            1,
            [
                "top-1",
                "calibration error*",
                "coverage*",
                "selective accuracy*",
                "not_food rejected*",
            ],
        )
        yield self.measure_label_noise, SEED_COUNT, ["top-1 with 10% label noise"]
        yield self.measure_open_set, SEED_COUNT, ["AUROC against OOD foods", "OOD foods rejected*"]
        if self.dataset.name == "grocery":
            yield self.measure_shuffled_order, 1, ["top-1, learned in shuffled order"]
            yield partial(self.measure_few_shot, 5), SEED_COUNT, ["top-1, 5 samples per class"]
            yield partial(self.measure_few_shot, 1), SEED_COUNT, ["top-1, 1 sample per class"]
            names = ["recall of 10 new classes", "top-1 drop of the old classes"]
            yield self.measure_new_classes, SEED_COUNT, names


def main() -> None:
    in_process = InProcessMethods()
    plateful_methods: dict[str, Method] = (
        {} if "--no-daemon" in sys.argv else {"Daemon, first seed": predict_with_daemon}
    )
    plateful_methods |= {"Plateful": in_process.predict_with_default}
    baselines: dict[str, Callable[[], Learner]] = {
        "AUTO-ADJ": partial(DeviceLearner, ABACOC_VARIANTS["AUTO-ADJ"]),
        **BASELINES,
    }
    methods: dict[str, Method] = plateful_methods | {
        name: partial(in_process.predict_with_baseline, create_learner)
        for name, create_learner in baselines.items()
    }

    def generate_rows(scenarios: Scenarios) -> Iterator[list[str]]:
        for scenario, seed_count, metric_names in scenarios.list_scenarios():
            means = {}
            for name, method in methods.items():
                seeds = range(1 if method is predict_with_daemon else seed_count)
                values = [scenario(method, np.random.default_rng(seed)) for seed in seeds]
                means[name] = 100 * np.mean(values, axis=0)
            for index, metric_name in enumerate(metric_names):
                applicable = plateful_methods if metric_name.endswith("*") else methods
                cells = [f"{means[n][index]:.1f}" if n in applicable else "" for n in methods]
                yield [metric_name.rstrip("*"), *cells]

    for dataset in (common.load_grocery(), common.load_food10()):
        common.print_table([f"{dataset.name}, %", *methods], generate_rows(Scenarios(dataset)))


if __name__ == "__main__":
    main()
