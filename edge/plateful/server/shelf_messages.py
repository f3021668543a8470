"""Converts the requests and results of DiffShelves."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from plateful import limits
from plateful.errors import BadRequest
from plateful.recognition.bill import ReviewReason
from plateful.recognition.shelf_diff import CountedItem, ShelfDiff
from plateful.server import messages
from plateful.server.decision_recorder import build_decision_item
from plateful.v1.decisions_pb2 import DecisionItem
from plateful.v1.kiosk_pb2 import ClassCount, DiffShelvesRequest, DiffShelvesResponse


def check_shelves(request: DiffShelvesRequest) -> None:
    """Raise `BadRequest` unless `request` has 1 to `MAX_SHELVES` complete shelves."""
    if not 1 <= len(request.shelves) <= limits.MAX_SHELVES:
        raise BadRequest(f"expected 1 to {limits.MAX_SHELVES} shelves, got {len(request.shelves)}")
    for index, shelf in enumerate(request.shelves):
        if not (shelf.HasField("before") and shelf.HasField("after")):
            raise BadRequest(f"shelves[{index}] needs both `before` and `after`")


def _count_classes(items: list[CountedItem]) -> Iterator[ClassCount]:
    results = [item.item.result for item in items if not item.item.result.unknown_reason]
    records = {result.candidates[0][0].key: result.candidates[0][0] for result in results}
    for key, count in sorted(Counter(result.candidates[0][0].key for result in results).items()):
        attributes = records[key].attributes.resolve_price()
        yield ClassCount(
            label=records[key].label,
            count=count,
            class_id=records[key].uuid,
            attributes=attributes.to_message(),
            total_price=f"{count * Decimal(attributes.price):f}" if attributes.price else "",
        )


def build_diff_response(diff: ShelfDiff) -> DiffShelvesResponse:
    """Return the message for `diff`."""
    removed_totals, added_totals = (
        messages.build_totals_message(diff.build_bill(items).totals)
        for items in (diff.removed, diff.added)
    )
    response = DiffShelvesResponse(
        removed=_count_classes(diff.removed),
        added=_count_classes(diff.added),
        needs_review=removed_totals.needs_review,
        review_reasons=removed_totals.review_reasons,
        confidence=diff.confidence,
        removed_totals=removed_totals,
        added_totals=added_totals,
        revision=diff.revision,
    )
    for reasons in diff.shelf_reasons:
        ordered_reasons = (reason for reason in ReviewReason if reason in reasons)
        response.shelves.add(review_reasons=messages.build_review_reasons(ordered_reasons))
    for field_name, items in ("removed", diff.removed), ("added", diff.added):
        for counted in items:
            message = messages.build_item_message(counted.item)
            message.ClearField("attributes")
            message.ClearField("candidates")
            getattr(response.shelves[counted.shelf_index], field_name).append(message)
    return response


def build_decision_items(diff: ShelfDiff) -> Iterator[DecisionItem]:
    """Yield the logged form of each item of `diff`; an added one has the quantity -1."""
    for quantity, items in (1, diff.removed), (-1, diff.added):
        for counted in items:
            item = build_decision_item(messages.build_item_message(counted.item))
            item.quantity = quantity
            yield item
