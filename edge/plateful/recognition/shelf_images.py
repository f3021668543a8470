"""Connects the comparison of shelves to a snapshot's detector and classifier."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from plateful.domain.arrays import FloatArray
from plateful.errors import BadInput
from plateful.imaging.decode import ImageSource
from plateful.recognition.bill import BillItem, ReviewReason
from plateful.recognition.classification import ClassifyOptions
from plateful.recognition.regions import RegionClassifier
from plateful.recognition.scene_image import decode_scene
from plateful.recognition.shelf_comparison import ClassifiedBox, compare_shelves
from plateful.recognition.shelf_diff import ShelfDiff
from plateful.recognition.snapshot import Snapshot

_MIN_PRIOR_LOGIT, _PRIOR_ONLY_SCORE = 1.0, 0.08
"""The score of a box that only the detection head rejects: its class may be new. Heuristics."""


class SnapshotShelfImage:
    """The `ShelfImage` of one image of a request."""

    def __init__(self, snapshot: Snapshot, options: ClassifyOptions, source: ImageSource) -> None:
        self._snapshot, self._options, self._scene = snapshot, options, decode_scene(source)
        self.image = self._scene.image

    @cached_property
    def _classifier(self) -> RegionClassifier:
        return RegionClassifier(self._snapshot, self._options, self.image)

    @property
    def boxes(self) -> FloatArray:
        return self._classifier.candidates.boxes

    @property
    def scores(self) -> FloatArray:
        candidates = self._classifier.candidates
        is_plausible = candidates.prior_logits > _MIN_PRIOR_LOGIT
        return np.asarray(np.maximum(candidates.scores, _PRIOR_ONLY_SCORE * is_plausible))

    def classify_boxes(self, indices: Sequence[int]) -> list[ClassifiedBox]:
        classifier, scene = self._classifier, self._scene
        regions = classifier.classify_cells(indices)
        fractions = scene.project_boxes(np.array([region.box for region in regions]))
        results = classifier.request_classifier.apply_barcodes(
            scene.full_source,
            fractions,
            np.array([region.embedding for region in regions]),
            list(map(classifier.build_result, regions)),
        )
        boxes = (fractions * (scene.full_size * 2)).tolist()
        return [
            ClassifiedBox(
                BillItem(tuple(box), result),
                0 if region.is_background else float(region.prediction.confidences.sum()),
            )
            for box, result, region in zip(boxes, results, regions, strict=True)
        ]


def diff_shelves(
    snapshot: Snapshot, shelves: Sequence[tuple[ImageSource, ImageSource]], options: ClassifyOptions
) -> ShelfDiff:
    """Return the net change over `shelves`, which are decoded one at a time to bound memory."""

    def decode_image(source: ImageSource, name: str) -> SnapshotShelfImage:
        try:
            return SnapshotShelfImage(snapshot, options, source)
        except BadInput as error:
            raise type(error)(f"{name}: {error}") from None

    snapshot.get_menu_mask(options.menu)  # Raises `MenuNotFound` even if nothing is classified.
    images = (
        (decode_image(before, f"shelves[{i}].before"), decode_image(after, f"shelves[{i}].after"))
        for i, (before, after) in enumerate(shelves)
    )
    diff = compare_shelves(images, options.caution)
    if snapshot.is_head_missing and (diff.removed or diff.added):
        diff = replace(diff, reasons=diff.reasons | {ReviewReason.UNCERTAIN_COUNT})
    return replace(diff, revision=snapshot.revision, currency=snapshot.currency)
