"""A bill's totals and review reasons, as the API reports them."""

import pytest

from plateful import limits
from plateful.domain.attributes import Attributes
from plateful.domain.catalog import ClassRecord
from plateful.learning.classifier import UnknownReason
from plateful.recognition.bill import Bill, BillItem, ReviewReason
from plateful.recognition.classification import ClassificationResult
from plateful.server import messages
from plateful.v1 import kiosk_pb2


def create_item(price="2.50", unknown_reason=None):
    attributes = Attributes(price=price, kcal=100, no_allergens=True)
    record = ClassRecord(1, "rice", "rice", attributes, 1, "uuid", "")
    return BillItem((0, 0, 9, 9), ClassificationResult(1, unknown_reason, [(record, 0.9)]))


def compute_totals(items, *reasons):
    bill = Bill(1, 64, 64, items, "EUR", 0.75, frozenset(reasons))
    return messages.build_items_response(bill).totals


def test_totals_are_complete_without_review_reasons():
    assert compute_totals([create_item(), create_item()]) == kiosk_pb2.Totals(
        count=2, price="5.00", kcal=200, currency="EUR", confidence=0.75
    )


@pytest.mark.parametrize("reason", [r for r in ReviewReason if r is not ReviewReason.MISSING_PRICE])
def test_detection_reason_marks_every_sum_incomplete(reason):
    totals = compute_totals([create_item()], reason)
    assert totals.needs_review
    assert totals.price_incomplete
    assert totals.kcal_incomplete
    assert totals.allergens_incomplete
    assert len(totals.review_reasons) == 1


def test_missing_price_marks_only_price_incomplete():
    totals = compute_totals([create_item(), create_item(price="")])
    assert totals.review_reasons == [kiosk_pb2.REVIEW_REASON_MISSING_PRICE]
    assert totals.needs_review
    assert totals.price_incomplete
    assert not totals.kcal_incomplete
    assert not totals.allergens_incomplete


def test_unknown_item_needs_review_but_is_not_a_missing_price():
    totals = compute_totals([create_item(unknown_reason=UnknownReason.UNFAMILIAR)])
    assert totals.review_reasons == [kiosk_pb2.REVIEW_REASON_UNKNOWN_ITEM]


def test_review_reasons_match_api_enum_in_order():
    assert messages.build_review_reasons(ReviewReason) == kiosk_pb2.ReviewReason.values()[1:]


def test_largest_bill_fits_default_grpc_limit():
    def create_result(index):
        attributes = Attributes(allergens=tuple(f"{index} {n:0180}" for n in range(20)))
        record = ClassRecord(index, "", "\N{SUSHI}" * 200, attributes, 1, "u" * 36, "")
        matches = [(2**31, 0.5)] * limits.MAX_MATCHES
        return ClassificationResult(1, None, [(record, 0.5)] * 5, matches)

    items = [BillItem((0, 0, 9, 9), create_result(i)) for i in range(limits.MAX_DETECTIONS)]
    response = messages.build_items_response(Bill(1, 64, 64, items, ""))
    assert all(item.candidates for item in response.items)
    assert response.ByteSize() < 4 * limits.MIB
