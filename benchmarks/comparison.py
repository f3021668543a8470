"""The results in docs/comparison.md, measured with the code of `plateful-train compare`.

`python -m benchmarks.comparison fusion|thesis|augmentation [CACHE]`
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageOps
from threadpoolctl import threadpool_limits

from benchmarks import common
from plateful.domain.arrays import FloatArray
from plateful.imaging.decode import decode_image
from plateful.inference.extractor import open_extractor
from plateful.learning.concatenation import fuse_embeddings
from plateful.learning.settings import FUSIONS, LearnerSettings
from plateful_trainer.comparison.experiment import FeatureSet, combine_feature_sets
from plateful_trainer.comparison.learners import ABACOC_VARIANTS, DeviceLearner
from plateful_trainer.comparison.methods import Comparison, NetworkFeatures
from plateful_trainer.datasets.records import ImageSet
from plateful_trainer.export.bundle_fusion import compute_member_weights, fuse_settings
from plateful_trainer.models.predictions import fit_and_predict
from plateful_trainer.reporting.progress import map_in_parallel
from plateful_trainer.training.augmentation import (
    DECODE_SIDE,
    DISTORTIONS,
    PRESETS,
    Augmentation,
    Distortion,
    sample_crop,
)

Results = Iterator[tuple[str, str]]
"""Pairs of a row name and its formatted value."""

VIEWS_PER_SAMPLE = 3
SHOTS_BY_CLASS_COUNT = {81: 5, 10: 20}
"""Samples per class in the augmentation benchmark, for grocery and food10."""


def require_features(comparison: Comparison, backbone: str) -> NetworkFeatures:
    """Return the features of `backbone`, or exit with the error."""
    if isinstance(features := comparison.get_features(backbone), str):
        sys.exit(features)
    return features


def measure_fusion(comparison: Comparison) -> Results:
    """Yield the `PredictionSummary` of each network and each fusion rule."""
    members = [require_features(comparison, name) for name in ("densenet201", "dinov2")]
    bundles, experiment = [member.bundle for member in members], comparison.experiment
    member_embeddings = [member.compute_embeddings() for member in members]

    def format_summary(settings: LearnerSettings, embeddings: FeatureSet) -> str:
        labels = experiment.train.labels
        predictions = fit_and_predict(settings, embeddings.train, labels, embeddings.test)
        summary = predictions.summarize(experiment.test.labels)
        return ", ".join(f"{100 * value:.1f}" for value in summary)

    for bundle, embeddings in zip(bundles, member_embeddings, strict=True):
        yield bundle.manifest.model, format_summary(bundle.manifest.learner, embeddings)
    fused = combine_feature_sets(
        member_embeddings, partial(fuse_embeddings, weights=compute_member_weights(bundles))
    )
    for rule in FUSIONS:
        yield rule, format_summary(fuse_settings(bundles, rule), fused)


def measure_thesis_methods(comparison: Comparison) -> Results:
    """Yield the top-1 of each learner, and of ORB words with each classical classifier."""
    for result in [*comparison.evaluate_learners(), *comparison.evaluate_classical(["ORB words"])]:
        yield result.name, result.why_not or f"{result.top1:.1%}"


def measure_augmentation(comparison: Comparison) -> Results:
    """Yield the few-shot top-1 of the default learner and AUTO-ADJ under each augmentation."""
    network, experiment = require_features(comparison, "densenet201"), comparison.experiment
    extractor, train = (
        open_extractor(network.bundle, common.create_temporary_directory()),
        experiment.train,
    )
    original = network.compute_embeddings()
    shot_count = SHOTS_BY_CLASS_COUNT[train.labels.max() + 1]
    indices = np.flatnonzero(train.rank_within_class() < shot_count)

    def format_top1(embeddings: FloatArray) -> str:
        labels = np.resize(train.labels[indices], len(embeddings))
        learners = map(DeviceLearner, (LearnerSettings(), ABACOC_VARIANTS["AUTO-ADJ"]))
        score_matrices = (learner.learn(embeddings, labels)(original.test) for learner in learners)
        return ", ".join(f"{100 * experiment.compute_top1(s):.1f}" for s in score_matrices)

    def embed_views(augment: Augmentation) -> FloatArray:
        def extract_view(seed: int) -> FloatArray:
            path = train.paths[indices[seed % len(indices)]]
            image = augment(decode_image(path.read_bytes(), DECODE_SIDE), 256, Random(seed))
            return extractor.compute_features(network.bundle.preprocess_images([image]))

        seeds = range(VIEWS_PER_SAMPLE * len(indices))
        features = np.concatenate(list(map_in_parallel(extract_view, seeds, "Augmenting")))
        return network.bundle.compute_embeddings(features)

    def to_augmentation(distort: Distortion) -> Augmentation:
        return lambda image, size, rng: distort(ImageOps.fit(image, (size, size)), rng)

    augmentations: dict[str, Augmentation] = {
        "crop to 90%": lambda image, size, rng: image.resize(
            (size, size), Image.Resampling.BICUBIC, sample_crop(image.size, rng, 0.9)
        ),
        **{name: to_augmentation(distort) for name, distort in DISTORTIONS.items()},
        **PRESETS,
    }
    yield "none", format_top1(original.train[indices])
    for name, augment in augmentations.items():
        yield name, format_top1(np.vstack([original.train[indices], embed_views(augment)]))


def main(job: str, cache_directory: str = common.TEMPORARY_DIRECTORY.name) -> None:
    measure = {
        "fusion": measure_fusion,
        "thesis": measure_thesis_methods,
        "augmentation": measure_augmentation,
    }[job]
    columns = {}
    for dataset in (common.load_grocery(), common.load_food10()):
        train, test = (ImageSet(p, dataset.get_labels(p)) for p in (dataset.train, dataset.test))
        comparison = Comparison(train, test, ["densenet201"], [], Path(cache_directory))
        columns[dataset.name] = dict(measure(comparison))
    rows = ([name, *(column[name] for column in columns.values())] for name in columns["grocery"])
    common.print_table(["%", *columns], rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(*sys.argv[1:])
