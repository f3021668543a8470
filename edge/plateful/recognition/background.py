"""The background class: images of what is never an item, and trays with their boxes.

It is stored like any other class, so undo, export and backup cover it. The classifier is not fitted
to it, because the image of a dish is mostly background too.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

from plateful import limits
from plateful.domain.arrays import FloatArray
from plateful.domain.catalog import ClassRecord, Tray
from plateful.learning.gallery import ClassSamples, dequantize_embeddings


@dataclass(frozen=True, eq=False)
class Background:
    """The background class's samples, as the detection head and the re-ranking use them."""

    class_record: ClassRecord
    samples: ClassSamples
    trays: list[Tray]
    """Newest first."""

    @cached_property
    def _unannotated_trays(self) -> list[Tray]:
        return [tray for tray in self.trays if not tray.class_ids][: limits.MAX_HEAD_BACKGROUNDS]

    @cached_property
    def training_trays(self) -> list[Tray]:
        """The trays that the detection head is fitted to, in an order set by the images alone."""
        annotated_trays = [tray for tray in self.trays if tray.class_ids][: limits.MAX_HEAD_TRAYS]
        return sorted(annotated_trays + self._unannotated_trays, key=lambda tray: tray.digest)

    @cached_property
    def annotated_tray_count(self) -> int:
        """The number of `training_trays` that have boxes."""
        return sum(bool(tray.class_ids) for tray in self.training_trays)

    @cached_property
    def head_box_counts(self) -> dict[int, int]:
        """By class id, in the order of the head's class channels, the boxes it was fitted to."""
        box_counts = Counter(
            class_id for tray in self.training_trays for class_id in tray.class_ids if class_id
        )
        return dict(box_counts.most_common(limits.MAX_HEAD_CLASSES))

    @cached_property
    def head_class_ids(self) -> list[int]:
        """The class id of each of the detection head's class channels."""
        return list(self.head_box_counts)

    def get_head_channels(self, tray: Tray) -> list[int]:
        """Return each box's index in `head_class_ids`, or -1."""
        return [
            self.head_class_ids.index(class_id) if class_id in self.head_class_ids else -1
            for class_id in tray.class_ids
        ]

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of all in the samples that the detection head depends on."""
        inputs = [(tray.digest, self.get_head_channels(tray)) for tray in self.training_trays]
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    @cached_property
    def embeddings(self) -> FloatArray:
        """The embeddings of the images that show no item."""
        # `samples` has a row for each distinct image, sorted by its digest.
        unannotated_digests = {tray.image_digest for tray in self._unannotated_trays}
        image_digests = sorted({tray.image_digest for tray in self.trays})
        row_mask = [digest in unannotated_digests for digest in image_digests]
        return dequantize_embeddings(self.samples.quantized_embeddings[row_mask])

    @cached_property
    def cooccurrence_counts(self) -> Counter[tuple[int, int]]:
        """For each ordered pair of class ids, the number of trays that have both."""
        class_sets = ({class_id for class_id in tray.class_ids if class_id} for tray in self.trays)
        return Counter(pair for class_ids in class_sets for pair in permutations(class_ids, 2))
