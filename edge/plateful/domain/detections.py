"""`Box` and `Detections`: the one representation of boxes in an image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels of the upright image."""


@dataclass(frozen=True)
class Detections:
    """The boxes of one image, from an annotation file or a request.

    `labels` is empty or has one entry for each box. Iterating over labelled detections
    yields `(label, box)` pairs, as `Client.learn` takes them.

    >>> detections = Detections.from_labelled_boxes([("rice", (0, 0, 40, 30))])
    >>> list(detections)
    [('rice', (0, 0, 40, 30))]
    """

    boxes: Sequence[Box] = ()
    labels: Sequence[str] = ()

    @classmethod
    def from_labelled_boxes(cls, labelled_boxes: Iterable[tuple[str, Box]]) -> "Detections":
        """Return the detections with these `(label, box)` pairs."""
        pairs = list(labelled_boxes)
        return cls([box for _, box in pairs], [label for label, _ in pairs])

    def __len__(self) -> int:
        return len(self.boxes)

    def __iter__(self) -> Iterator[tuple[str, Box]]:
        return zip(self.labels, self.boxes, strict=True)
