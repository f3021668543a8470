"""What was removed from a cabinet and added to it."""

from dataclasses import dataclass, replace

from plateful.recognition.bill import Bill, BillItem, ReviewReason


@dataclass(frozen=True)
class CountedItem:
    """A removed item with its box in the first image, or an added one with that in the second."""

    shelf_index: int
    item: BillItem


@dataclass(frozen=True)
class ShelfDiff:
    """The net change over all shelves."""

    removed: list[CountedItem]
    added: list[CountedItem]
    confidence: float
    """An estimate of the probability that `removed` and `added` are exact."""
    reasons: frozenset[ReviewReason]
    """The review reasons other than those that `Bill.totals` adds."""
    shelf_reasons: list[frozenset[ReviewReason]]
    """For each shelf, those of `reasons` that concern its images."""
    revision: int = 0
    currency: str = ""

    def build_bill(self, items: list[CountedItem]) -> Bill:
        """Return a bill of `items`, whose totals have the review reasons of the whole result."""
        all_items = [counted.item for counted in self.removed + self.added]
        bill = Bill(self.revision, 0, 0, all_items, self.currency, self.confidence, self.reasons)
        reasons = frozenset(bill.totals.review_reasons)
        return replace(bill, items=[counted.item for counted in items], detection_reasons=reasons)
