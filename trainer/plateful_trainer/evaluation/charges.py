"""The charge rates of a bundle, alone and against a baseline, as a device's gate defines them."""

from dataclasses import asdict
from typing import Any

from plateful.domain.arrays import IntArray
from plateful.inference.extractor import Extractor
from plateful.learning.charge_rates import Outcomes, compare_charges, estimate_rate
from plateful_trainer.datasets.records import Dataset
from plateful_trainer.evaluation.metrics import EmbeddedImages
from plateful_trainer.models.predictions import fit_and_predict


def compute_outcomes(extractor: Extractor, train: EmbeddedImages, test: EmbeddedImages) -> Outcomes:
    """Return the results on `test` of a new device that has learned `train`."""
    settings, labels = extractor.bundle.manifest.learner, train.images.labels
    predictions = fit_and_predict(
        settings, train.embeddings, labels, test.embeddings, train.digests
    )
    return Outcomes(predictions.labels == test.images.labels, predictions.is_accepted)


def summarize_charges(
    dataset: Dataset, true_labels: IntArray, outcomes: Outcomes, baseline: Outcomes | None = None
) -> dict[str, Any]:
    """Return the JSON report's charge rates, and its comparison with any `baseline`."""
    labels = [dataset.classes[label] for label in true_labels]
    return {
        "correct_charges": asdict(estimate_rate(outcomes.is_charged & outcomes.is_correct)),
        "false_charges": asdict(estimate_rate(outcomes.is_charged & ~outcomes.is_correct)),
        "comparison": asdict(compare_charges(baseline, outcomes, labels)) if baseline else None,
    }
