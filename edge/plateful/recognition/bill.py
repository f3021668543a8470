"""The bill: the items of one image, and their totals."""

from dataclasses import dataclass
from decimal import Decimal
from enum import Enum

from plateful.domain.detections import Box
from plateful.recognition.classification import ClassificationResult


class ReviewReason(Enum):
    """A reason that a person must check a bill.

    The names, without their prefix, and the order are those of the API's `ReviewReason`. The
    values are metric labels.
    """

    UNKNOWN_ITEM = "unknown_item"
    UNCERTAIN_ITEM = "uncertain_item"
    UNCERTAIN_COUNT = "uncertain_count"
    ITEM_CUT_OFF = "item_cut_off"
    DARK_IMAGE = "dark_image"
    BLURRED_IMAGE = "blurred_image"
    OCCLUDED_IMAGE = "occluded_image"
    MISSING_PRICE = "missing_price"
    EMPTY_TRAY_UNCONFIRMED = "empty_tray_unconfirmed"
    OVEREXPOSED_IMAGE = "overexposed_image"
    UNEXPLAINED_CHANGE = "unexplained_change"
    SHELF_MISMATCH = "shelf_mismatch"
    BACKGROUND_CONFLICT = "background_conflict"


@dataclass(frozen=True)
class BillItem:
    """One detection with its classification."""

    box: Box
    result: ClassificationResult


@dataclass(frozen=True)
class Totals:
    """The sums over a bill's items. The fields are those of the API's `Totals`."""

    count: int
    unknown: int
    price: str
    kcal: float
    price_incomplete: bool
    kcal_incomplete: bool
    currency: str
    allergens: list[str]
    allergens_incomplete: bool
    confidence: float
    needs_review: bool
    review_reasons: list[ReviewReason]


@dataclass(frozen=True)
class Bill:
    """The items of an image of `width` x `height` pixels, at one revision."""

    revision: int
    width: int
    height: int
    items: list[BillItem]
    currency: str
    confidence: float = 0.0
    """The probability that `items` has exactly the true labels and counts."""
    detection_reasons: frozenset[ReviewReason] = frozenset()
    """The review reasons other than `UNKNOWN_ITEM` and `MISSING_PRICE`, which `totals` adds."""

    @property
    def totals(self) -> Totals:
        """The totals; a sum is incomplete if `items` is uncertain or one lacks the attribute."""
        labelled_attributes = [
            i.result.candidates[0][0].attributes.resolve_price()
            for i in self.items
            if not i.result.unknown_reason
        ]
        prices = [
            Decimal(attributes.price) for attributes in labelled_attributes if attributes.price
        ]
        kcal = [
            attributes.kcal for attributes in labelled_attributes if attributes.kcal is not None
        ]
        allergens = [name for attributes in labelled_attributes for name in attributes.allergens]
        count, price = len(self.items), f"{sum(prices, Decimal()):f}"
        reasons = set(self.detection_reasons)
        if len(labelled_attributes) < count:
            reasons.add(ReviewReason.UNKNOWN_ITEM)
        are_items_uncertain = bool(reasons)
        if len(prices) < len(labelled_attributes):
            reasons.add(ReviewReason.MISSING_PRICE)
        return Totals(
            count=count,
            unknown=count - len(labelled_attributes),
            price=price,
            kcal=sum(kcal),
            price_incomplete=bool(reasons),
            kcal_incomplete=are_items_uncertain or len(kcal) < count,
            currency=self.currency,
            allergens=sorted({name.casefold(): name for name in allergens}.values()),
            allergens_incomplete=are_items_uncertain
            or not all(a.allergens or a.no_allergens for a in labelled_attributes),
            confidence=self.confidence,
            needs_review=bool(reasons),
            review_reasons=[reason for reason in ReviewReason if reason in reasons],
        )
