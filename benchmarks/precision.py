"""Accuracy of INT8 against float32: `python -m benchmarks.precision [BUNDLE [grocery|food10]]`."""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import common
from benchmarks.common import ImageDataset
from plateful.bundles.bundle import Bundle, read_bundle
from plateful.engines.cpu import CpuEngine
from plateful.inference.detector_loader import DefaultDetector, DetectorLoader
from plateful.inference.encoder_runner import EncoderRunner
from plateful.inference.extractor import Extractor
from plateful_trainer.models.features import extract_features
from plateful_trainer.models.predictions import fit_and_predict


def compare_precisions(bundle: Bundle, dataset: ImageDataset) -> Iterator[str]:
    """Yield the dataset's name, top-1 in float32 and in INT8, and their mean cosine similarity."""
    encoder = bundle.encoders[0]
    if bundle.encoders[1:] or not (int8_graph := encoder.int8_graph):
        sys.exit(f"expected one image encoder, with an INT8 graph, in {bundle.path}")
    yield dataset.name
    test_embeddings = []
    detector = DetectorLoader(bundle, DefaultDetector(Path()), Path())  # It is never loaded.
    for engine in CpuEngine(encoder.graph, force_float32=True), CpuEngine(int8_graph):
        extractor = Extractor(bundle, [EncoderRunner(encoder, engine)], detector)
        with closing(engine):
            train = bundle.compute_embeddings(
                extract_features(extractor, dataset.train, as_samples=True)[0]
            )
            test = bundle.compute_embeddings(extract_features(extractor, dataset.test)[0])
        test_embeddings.append(test)
        train_labels = dataset.get_labels(dataset.train)
        predictions = fit_and_predict(bundle.manifest.learner, train, train_labels, test)
        yield f"{100 * predictions.summarize(dataset.get_labels(dataset.test)).top1:.1f}"
    yield f"{np.sum(test_embeddings[0] * test_embeddings[1], axis=1).mean():.4f}"


def main() -> None:
    bundle = read_bundle(Path(sys.argv[1])) if sys.argv[1:] else common.get_default_bundle()
    names = sys.argv[2:] or ["grocery", "food10"]
    datasets = [
        dataset
        for dataset in (common.load_grocery(), common.load_food10())
        if dataset.name in names
    ]
    with threadpool_limits(1):
        header = ["Top-1, %", "float32", "int8", "Mean cosine"]
        common.print_table(header, (list(compare_precisions(bundle, d)) for d in datasets))


if __name__ == "__main__":
    main()
