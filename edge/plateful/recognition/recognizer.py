"""The read path: Classify and ClassifyItems on the current snapshot."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from plateful.domain.arrays import l2_normalize
from plateful.errors import EngineFailed
from plateful.imaging.decode import ImageSource
from plateful.recognition.bill import Bill
from plateful.recognition.billing import compute_bill
from plateful.recognition.classification import (
    ClassificationResult,
    ClassifyOptions,
    RequestClassifier,
)
from plateful.recognition.shelf_diff import ShelfDiff
from plateful.recognition.snapshot import Snapshot
from plateful.system import metrics

T = TypeVar("T")


class Recognizer:
    """Classifies images. Thread-safe; it takes no lock and runs no SQL.

    The write path publishes a change by assigning `snapshot`, after the change has committed.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def classify_item(
        self, views: Sequence[ImageSource], options: ClassifyOptions
    ) -> ClassificationResult:
        """Return one result for one or more images of the same item."""

        def classify_views(snapshot: Snapshot) -> ClassificationResult:
            embeddings = [snapshot.extractor(view) for view in views]
            embedding = l2_normalize(np.sum(embeddings, axis=0)) if views[1:] else embeddings[0]
            with metrics.time_stage("learner"):
                return RequestClassifier(snapshot, options).classify_embedding(embedding, views)

        return self.run_with_snapshot(classify_views)

    def compute_bill(self, source: ImageSource, options: ClassifyOptions) -> Bill:
        """Return every item in the image `source`."""
        return self.run_with_snapshot(lambda snapshot: compute_bill(snapshot, source, options))

    def diff_shelves(
        self, shelves: Sequence[tuple[ImageSource, ImageSource]], options: ClassifyOptions
    ) -> ShelfDiff:
        """Return what was removed and added between the (before, after) images of `shelves`."""
        from plateful.recognition.shelf_images import diff_shelves  # Importing OpenCV is slow.

        return self.run_with_snapshot(lambda snapshot: diff_shelves(snapshot, shelves, options))

    def run_with_snapshot(self, function: Callable[[Snapshot], T]) -> T:
        """Return `function(snapshot)`, retried if an update closes the engine during the call."""
        while True:
            snapshot = self.snapshot
            try:
                return function(snapshot)
            except EngineFailed:
                if self.snapshot.extractor is snapshot.extractor:
                    raise
