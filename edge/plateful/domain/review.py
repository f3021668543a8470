"""The records of the review queue."""

from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Literal

from plateful.domain.detections import Box

ReviewScope = Literal["corrections", "items", "trays"]
"""What the queue receives. Each value includes the earlier ones."""


class QueueReason(Enum):
    """Why an entry waits for review. The values are stored; the names are those of the API."""

    CONTRADICTS_PREDICTION = "contradicts_prediction"
    CONTRADICTS_SAMPLES = "contradicts_samples"
    NOT_A_CANDIDATE = "not_a_candidate"
    TEACHES_BACKGROUND = "teaches_background"
    CHANGES_BOXES = "changes_boxes"
    UNKNOWN_ITEM = "unknown_item"
    FLAGGED_TRAY = "flagged_tray"


@dataclass(frozen=True)
class ReviewItem:
    """One predicted or claimed item. The field names are stored JSON keys."""

    class_id: int | None
    """The class's row id. For an unknown item it is the first candidate's, if there is one."""
    price: str = ""
    """The price to charge when the entry was queued, or empty if the class had none."""
    box: Box | None = None
    """On a tray, in pixels of the entry's image."""
    confidence: float = 0.0
    is_unknown: bool = False


@dataclass(frozen=True)
class ReviewContent:
    """The prediction and the claim for one image. The field names are stored JSON keys."""

    width: int
    height: int
    predicted: list[ReviewItem] | None
    """None if the detector was unavailable."""
    claimed: list[ReviewItem] | None = None
    """None unless the entry is a correction."""
    is_tray: bool = False
    tighten: bool = False
    """Whether the claimed boxes are shrunk to their foreground."""
    currency: str = ""
    decision_id: str = ""

    @property
    def items(self) -> list[ReviewItem]:
        """The predicted and the claimed items."""
        return [*(self.predicted or ()), *(self.claimed or ())]

    @property
    def price_difference(self) -> str:
        """The claim's total minus the prediction's, or empty if either is not known."""
        if self.predicted is None or self.claimed is None or not all(i.price for i in self.items):
            return ""
        claimed, predicted = (
            sum((Decimal(item.price) for item in items), Decimal())
            for items in (self.claimed, self.predicted)
        )
        return f"{claimed - predicted:f}"


@dataclass(frozen=True)
class ReviewEntry:
    """A stored entry, without its image."""

    id: int
    time: int
    """Unix time, in seconds."""
    actor: str
    reason: QueueReason
    change_id: int
    """The correction that queued it, or 0."""
    cluster_id: int
    """The id of the first entry of its cluster, or 0 for a correction or a whole tray."""
    image_key: bytes
    """Equal for all corrections of one image; see `services.review.images.compute_image_key`."""
    content: ReviewContent


@dataclass(frozen=True)
class QueueBounds:
    """The limits beyond which entries are erased."""

    max_entries: int
    max_bytes: int
    max_age_seconds: int


@dataclass(frozen=True)
class CorrectionOutcome:
    """What a correction did. It is stored as JSON, for retries."""

    queue_reason: QueueReason | None = None
    """None if the correction was applied."""
    entry_id: int = 0
    is_replacement: bool = False
    class_uuids: tuple[str, ...] = ()
    """The claimed class of each item."""
