"""What the trackers report. Each `time` is that of a frame, on the source's clock."""

from dataclasses import dataclass, field
from typing import Any

from plateful.domain.arrays import PixelArray
from plateful.v1.kiosk_pb2 import (
    REVIEW_REASON_OCCLUDED_IMAGE,
    ClassifyItemsResponse,
    DiffShelvesResponse,
    Totals,
)

ALARM_REASONS = (
    "camera_unavailable",
    "daemon_unavailable",
    "frozen",
    "dark",
    "occluded",
    "webhook_unavailable",
    "mqtt_unavailable",
    "door_unavailable",
    "outbox_full",
    "outbox_failed",
)


@dataclass(frozen=True)
class Bill:
    """A tray's bill. It replaces every lower `revision` of the same `tray_id`."""

    tray_id: str
    revision: int
    time: float
    response: ClassifyItemsResponse
    pixels: PixelArray = field(repr=False, compare=False)


@dataclass(frozen=True)
class Departure:
    """A tray has left, so its bill of `revision` is final."""

    tray_id: str
    revision: int
    time: float


@dataclass(frozen=True)
class ShelfDiff:
    """What was removed and added between the opening and the closing of a fridge's door."""

    time: float
    response: DiffShelvesResponse


@dataclass(frozen=True)
class MissedSale:
    """A tray or an opening of the door that could not be evaluated."""

    time: float | None
    message: str


@dataclass(frozen=True)
class Alarm:
    """The start or the end of a fault, whose `reason` is one of `ALARM_REASONS`."""

    reason: str
    is_active: bool
    time: float | None = None
    message: str = ""


Event = Bill | Departure | ShelfDiff | MissedSale | Alarm
Record = dict[str, Any]
"""An event as a JSON object."""


def flag_as_occluded(*results: Totals | DiffShelvesResponse) -> None:
    """Mark `results` for review, for a defect that one image alone does not show to the daemon."""
    for result in results:
        result.review_reasons[:] = sorted({*result.review_reasons, REVIEW_REASON_OCCLUDED_IMAGE})
        result.needs_review = True
        if isinstance(result, Totals):
            result.price_incomplete = result.kcal_incomplete = result.allergens_incomplete = True
