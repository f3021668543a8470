"""Compares the published region proposals with the device's detector, on annotated trays."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from plateful.domain import names
from plateful.domain.arrays import FloatArray
from plateful.errors import BadRequest
from plateful.formats.annotations import Annotation, read_annotations
from plateful.imaging.boxes import compute_iou, crop_box
from plateful.imaging.decode import decode_full_image
from plateful.imaging.preprocess import SAMPLE_SIDE_PIXELS, TRAY_SIDE_PIXELS
from plateful.recognition.classification import (
    ClassificationResult,
    ClassifyOptions,
    RequestClassifier,
)
from plateful.services.changes.learn import LearnSamples
from plateful.services.container import Services
from plateful_trainer.comparison import region_proposals
from plateful_trainer.comparison.sliding_windows import SlidingWindowDetector

_MIN_IOU = 0.5
"""The PASCAL VOC criterion for a matching box."""
_MAX_ITEM_IOU = 0.3
"""Of two labelled proposals that overlap more, only the more confident is an item. A heuristic."""

Regions = list[tuple[FloatArray, ClassificationResult]]
"""Boxes, as fractions of the image, with their classification."""


@dataclass(frozen=True)
class _Tray:
    """An annotated image, with its boxes as fractions and its labels as name keys."""

    path: Path
    image: Image.Image
    boxes: FloatArray
    label_keys: list[str]


@dataclass(frozen=True)
class RegionScores:
    """One method's results on the test trays. The field names are JSON keys."""

    method: str
    regions_per_image: float
    recall: float
    """The fraction of the annotated boxes that some region matches, whatever its label."""
    f1: float
    """Of the labelled items, which match in box and label."""


def read_trays(directory: Path) -> list[Annotation]:
    """Return the annotations below `directory`. Raise `BadRequest` if any is unusable."""
    annotated = read_annotations(directory)
    annotations = annotated.annotations
    for path, message in annotated.errors:
        raise BadRequest(f"{path}: {message}")
    if not any(annotation.detections for annotation in annotations):
        raise BadRequest(f"{directory} has no image with annotated boxes")
    return annotations


def compare_regions(
    services: Services,
    training: Sequence[Annotation],
    test: Sequence[Annotation],
    methods: Collection[str],
) -> list[RegionScores]:
    """Teach `training` to the empty device `services`, and score `methods` on `test`."""
    prepare_tray = services.preparer.prepare_tray
    samples = [
        s for a in training for s in prepare_tray(a.detections, "", a.image_path.read_bytes())
    ]
    services.change_runner.apply_change(LearnSamples(samples))
    proposers: dict[str, Callable[[Image.Image], FloatArray]] = {
        "circles": region_proposals.propose_by_hough_circles,
        "colour": region_proposals.propose_by_colour,
        "whole": lambda _: np.array([[0, 0, 1, 1]], np.float32),
    }
    if {"windows", "pooled"} & set(methods):
        trays = list(map(_load_tray, training))
        windows = SlidingWindowDetector([t.image for t in trays], [t.boxes for t in trays])
        proposers["windows"] = windows.propose_boxes
    counts = {method: np.zeros(5, int) for method in methods}
    for tray in map(_load_tray, test):
        regions = {
            name: _classify_boxes(services, tray.image, propose(tray.image))
            for name, propose in proposers.items()
            if name in methods or "pooled" in methods
        }
        regions["pooled"] = [region for source in regions.values() for region in source]
        for method in methods:
            if method == "detector":
                regions[method] = _detect_items(services, tray.path)
            counts[method] += _count_matches(tray, regions[method], method != "detector")
    return [
        RegionScores(method, regions / len(test), covered / boxes, 2 * matches / (items + boxes))
        for method, row in counts.items()
        for regions, boxes, covered, items, matches in [row.tolist()]
    ]


def _load_tray(annotation: Annotation) -> _Tray:
    decoded = decode_full_image(annotation.image_path.read_bytes(), TRAY_SIDE_PIXELS, [])
    boxes = np.reshape(annotation.detections.boxes, (-1, 4)) / (decoded.full_size * 2)
    label_keys = list(map(names.compute_name_key, annotation.detections.labels))
    return _Tray(annotation.image_path, decoded.image, boxes, label_keys)


def _classify_boxes(services: Services, image: Image.Image, boxes: FloatArray) -> Regions:
    snapshot = services.recognizer.snapshot
    bundle, classifier = snapshot.extractor.bundle, RequestClassifier(snapshot, ClassifyOptions())

    def classify_box(box: FloatArray) -> ClassificationResult:
        crop = crop_box(image, (box * (image.size * 2)).tolist(), SAMPLE_SIDE_PIXELS)
        features = snapshot.extractor.compute_features(bundle.preprocess_images([crop]))
        return classifier.classify_embedding(bundle.compute_embeddings(features)[0])

    return [(box, classify_box(box)) for box in boxes]


def _detect_items(services: Services, image_path: Path) -> Regions:
    bill = services.recognizer.compute_bill(image_path.read_bytes(), ClassifyOptions())
    return [(np.divide(i.box, (bill.width, bill.height) * 2), i.result) for i in bill.items]


def _count_matches(tray: _Tray, regions: Regions, suppress_overlaps: bool) -> list[int]:
    """Return the counts of regions, annotated boxes, covered boxes, items and matching items."""
    boxes = np.reshape([box for box, _ in regions], (-1, 4))
    ious, overlaps = compute_iou(boxes, tray.boxes), compute_iou(boxes, boxes)
    candidates = {i: r.candidates[0] for i, (_, r) in enumerate(regions) if not r.unknown_reason}
    item_rows: list[int] = []
    is_unmatched = np.ones(len(tray.boxes), bool)
    for row in sorted(candidates, key=lambda row: -candidates[row][1]):
        if suppress_overlaps and (overlaps[row, item_rows] > _MAX_ITEM_IOU).any():
            continue
        item_rows.append(row)
        has_label = np.array([key == candidates[row][0].key for key in tray.label_keys], bool)
        if (eligible_ious := ious[row] * (has_label & is_unmatched)).max(initial=0) >= _MIN_IOU:
            is_unmatched[eligible_ious.argmax()] = False
    covered_count = int((ious >= _MIN_IOU).any(axis=0).sum())
    return [
        len(regions),
        len(tray.boxes),
        covered_count,
        len(item_rows),
        int((~is_unmatched).sum()),
    ]
