"""A bundle's metrics, measured with the daemon's decoder, engine and learner."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from plateful.domain.arrays import BoolArray, FloatArray, IntArray
from plateful.inference.extractor import Extractor
from plateful.learning.classifier import Classifier
from plateful.learning.settings import LearnerSettings
from plateful_trainer.datasets.records import Dataset, ImageSet
from plateful_trainer.models.features import extract_features
from plateful_trainer.models.predictions import fit_and_predict, fit_classifier, predict_classes
from plateful_trainer.reporting.progress import track_progress

_CLASS_INCREMENT_COUNT = 8
_SHOT_COUNTS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
_ONLINE_REFIT_FACTOR = 1.15
"""The online evaluation refits whenever the sample count has grown by this factor."""
_MAX_CONFUSED_PAIRS = 6


@dataclass(frozen=True)
class EmbeddedImages:
    """Images with their unmasked features, embeddings and SHA-256 digests."""

    images: ImageSet
    features: FloatArray
    embeddings: FloatArray
    digests: list[bytes]


def embed_images(
    extractor: Extractor,
    images: ImageSet,
    *,
    as_samples: bool = False,
    cache_directory: Path | None = None,
) -> EmbeddedImages:
    """Return `images` with their embeddings. The options are those of `extract_features`."""
    features, digests = extract_features(
        extractor, images.paths, as_samples=as_samples, cache_directory=cache_directory
    )
    return EmbeddedImages(images, features, extractor.bundle.compute_embeddings(features), digests)


def predict_from_subset(
    settings: LearnerSettings, train: EmbeddedImages, indices: IntArray, queries: FloatArray
) -> IntArray:
    """Return the top-1 labels for `queries` of a new device that learns `indices` of `train`."""
    embeddings, labels = train.embeddings[indices], train.images.labels[indices]
    digests = [train.digests[index] for index in indices]
    return fit_and_predict(settings, embeddings, labels, queries, digests).labels


def compute_metrics(
    extractor: Extractor, dataset: Dataset, train: EmbeddedImages, test: EmbeddedImages
) -> tuple[dict[str, Any], Classifier]:
    """Return the JSON report's metrics, as fractions, and the model fitted to all of `train`."""
    manifest = extractor.bundle.manifest
    settings, true_labels = manifest.learner, test.images.labels
    model = fit_classifier(settings, train.embeddings, train.images.labels, train.digests)
    predictions = predict_classes(model, test.embeddings)
    summary = predictions.summarize(true_labels)
    class_curve, forgetting = _evaluate_class_incremental(settings, train, test)
    results = {
        "model": manifest.model,
        "engine": f"{extractor.engine.backend} ({extractor.engine.precision})",
        "learner": settings.variant,
        "features": extractor.embedding_size,
        "taught_photos": len(train.images),
        "test_photos": len(test.images),
        "tested_on": dataset.evaluation_split,
        "top1": summary.top1,
        "top5": np.mean((predictions.ranked_labels[:, :5] == true_labels[:, None]).any(axis=1)),
        "labelled": summary.coverage,
        "right_when_labelled": summary.selective_accuracy if summary.coverage else None,
        "calibration_error": summary.calibration_error,
        "calibration": _compute_reliability_diagram(
            predictions.confidences, predictions.labels == true_labels
        ),
        **_compute_class_metrics(dataset.classes, train.images, test.images, predictions.labels),
        "as_classes_are_added": class_curve,
        "forgetting": forgetting,
        "as_samples_are_added": _evaluate_few_shot(settings, train, test, summary.top1),
        **_evaluate_online(settings, test),
        "left_out": dataset.errors,
        "excluded": list(map(asdict, dataset.exclusions)),
    }
    return results, model


def _compute_class_metrics(
    classes: list[str], train: ImageSet, test: ImageSet, predicted_labels: IntArray
) -> dict[str, Any]:
    """Return per-class precision, recall and F1, the confusion matrix and its largest errors."""
    class_indices = range(len(classes))
    precision, recall, f1, support = precision_recall_fscore_support(
        test.labels, predicted_labels, labels=class_indices, average=None, zero_division=0
    )
    matrix = confusion_matrix(test.labels, predicted_labels, labels=class_indices)
    error_counts, confused_pairs = matrix - np.diag(matrix.diagonal()), []
    pair_count = min(_MAX_CONFUSED_PAIRS, np.count_nonzero(error_counts))
    for flat_index in np.argsort(-error_counts, axis=None, kind="stable")[:pair_count]:
        expected, predicted = divmod(int(flat_index), len(classes))
        misclassified = np.flatnonzero((test.labels == expected) & (predicted_labels == predicted))
        confused_pairs.append(
            {
                "label": classes[expected],
                "taken_for": classes[predicted],
                "count": len(misclassified),
                "mistaken": test[misclassified[:3]].paths,
                "taught": train[np.flatnonzero(train.labels == predicted)[:3]].paths,
            }
        )
    keys = ("label", "precision", "recall", "f1", "test_photos")
    rows = zip(classes, precision, recall, f1, support, strict=True)
    return {
        "macro_f1": f1[support > 0].mean(),
        "classes": [dict(zip(keys, row, strict=True)) for row in rows],
        "confusion_matrix": matrix,
        "worst_pairs": confused_pairs,
    }


def _compute_reliability_diagram(
    confidences: FloatArray, is_correct: BoolArray
) -> list[dict[str, Any]]:
    """Return the mean confidence, accuracy and size of each non-empty bin of 10."""
    bins = np.minimum(confidences * 10, 9).astype(int)
    return [
        {
            "confidence": confidences[in_bin].mean(),
            "right": is_correct[in_bin].mean(),
            "photos": in_bin.sum(),
        }
        for in_bin in (bins == index for index in np.unique(bins))
    ]


def _evaluate_class_incremental(
    settings: LearnerSettings, train: EmbeddedImages, test: EmbeddedImages
) -> tuple[list[dict[str, Any]], float]:
    """Return top-1 on the classes learned after each increment, and the average forgetting.

    Forgetting is a class's drop from its best recall to its last (Chaudhry et al., ECCV 2018).
    """
    class_order = np.random.default_rng(0).permutation(np.unique(test.images.labels))
    boundaries = np.linspace(0, len(class_order), _CLASS_INCREMENT_COUNT + 1)
    class_counts = np.unique(boundaries.round().astype(int).clip(2))
    curve, recalls = [], np.full((len(class_counts), len(class_order)), np.nan)
    for step, count in enumerate(track_progress(class_counts, len(class_counts), "Adding classes")):
        classes = class_order[:count]
        train_indices = np.flatnonzero(np.isin(train.images.labels, classes))
        is_query = np.isin(test.images.labels, classes)
        expected = test.images.labels[is_query]
        predicted = predict_from_subset(settings, train, train_indices, test.embeddings[is_query])
        curve.append({"classes": len(classes), "top1": np.mean(predicted == expected)})
        recalls[step, :count] = [np.mean(predicted[expected == c] == c) for c in classes]
    # The classes of the last increment have no earlier recall.
    recalls = recalls[:, : class_counts[max(len(class_counts) - 2, 0)]]
    return curve, float(np.mean(np.nanmax(recalls, axis=0) - recalls[-1]))


def _evaluate_few_shot(
    settings: LearnerSettings, train: EmbeddedImages, test: EmbeddedImages, full_top1: float
) -> list[dict[str, Any]]:
    """Return top-1 by the number of samples per class, ending with `full_top1` for all of them."""
    ranks, curve = train.images.rank_within_class(), []
    for shot_count in (count for count in _SHOT_COUNTS if count <= ranks.max()):
        indices = np.flatnonzero(ranks < shot_count)
        predicted = predict_from_subset(settings, train, indices, test.embeddings)
        curve.append(
            {"photos_a_class": shot_count, "top1": np.mean(predicted == test.images.labels)}
        )
    return [*curve, {"photos_a_class": ranks.max() + 1, "top1": full_top1}]


def _evaluate_online(settings: LearnerSettings, stream: EmbeddedImages) -> dict[str, Any]:
    """Return the prequential (test-then-train) accuracy of an empty device (Dawid, 1984)."""
    order = np.random.default_rng(0).permutation(len(stream.images))
    curve, seen_count, correct_count = [], 1, 0
    while seen_count < len(order):
        batch = order[seen_count : max(round(seen_count * _ONLINE_REFIT_FACTOR), seen_count + 1)]
        queries = stream.embeddings[batch]
        predicted = predict_from_subset(settings, stream, order[:seen_count], queries)
        seen_count += len(batch)
        correct_count += int(np.sum(predicted == stream.images.labels[batch]))
        curve.append({"photos": seen_count, "accuracy": correct_count / seen_count})
    return {"online_accuracy": correct_count / seen_count, "online": curve}
