"""Derives the daily counts from decisions, and detects a jump in unknown items."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from datetime import date, timedelta

from plateful.domain.decisions import CountKey
from plateful.v1 import kiosk_pb2
from plateful.v1.common_pb2 import Box
from plateful.v1.decisions_pb2 import Decision, DecisionItem

SINGLE_ITEM_METHODS = ("Classify", "ClassifyStream")
_CAMERA_REASONS = {
    kiosk_pb2.REVIEW_REASON_DARK_IMAGE,
    kiosk_pb2.REVIEW_REASON_BLURRED_IMAGE,
    kiosk_pb2.REVIEW_REASON_OCCLUDED_IMAGE,
    kiosk_pb2.REVIEW_REASON_OVEREXPOSED_IMAGE,
    kiosk_pb2.REVIEW_REASON_ITEM_CUT_OFF,
}
_MIN_MATCH_IOU = 0.3
"""A corrected box with this overlap is the same item. A heuristic, for boxes drawn by a finger."""
_WINDOW_DECISIONS = 30
_MIN_RATE_INCREASE, _MIN_Z_SCORE = 0.3, 4.5
"""The size and significance of a jump; `benchmarks.status_warnings` measures the false alarms."""


def list_recent_dates(day_count: int) -> list[str]:
    """Return the ISO dates of `day_count` days in the local time zone, from today backwards."""
    today = date.today()
    return [str(today - timedelta(days)) for days in range(day_count)]


def _get_date(decision: Decision) -> str:
    return str(date.fromtimestamp(decision.time.seconds))


def get_nearest_class_id(item: DecisionItem) -> str:
    """Return the item's class or else its first candidate; empty if it has neither."""
    return item.class_id or (item.candidates[0].class_id if item.candidates else "")


def count_items(decision: Decision) -> tuple[int, int]:
    """Return the number of items that had a candidate, and how many of those were unknown."""
    items = [i for i in decision.items if i.quantity > 0 and get_nearest_class_id(i)]
    return sum(i.quantity for i in items), sum(i.quantity for i in items if not i.class_id)


def add_decision_counts(counts: Counter[CountKey], decision: Decision) -> None:
    """Add a decision other than a correction to `counts`."""
    day = _get_date(decision)
    is_bill = decision.method not in SINGLE_ITEM_METHODS
    is_flagged = is_bill and decision.needs_review
    item_count, unknown_count = count_items(decision)
    for kind, count in (
        ("decisions", item_count > 0),
        ("items", item_count),
        ("unknown", unknown_count),
        ("bills", is_bill),
        ("flagged", is_flagged),
    ):
        if count:
            counts[CountKey(day, "", kind)] += count
    for item in decision.items:
        if item.quantity <= 0 or not (class_id := get_nearest_class_id(item)):
            continue
        kinds = ["charged" if item.class_id else "unknown"]
        if item.unknown_reason == kiosk_pb2.OFF_MENU:
            kinds.append("off_menu")
        if is_flagged:
            kinds.append("flagged" if item.class_id else "flagged_unknown")
            if not _CAMERA_REASONS.isdisjoint(decision.review_reasons):
                kinds.append("camera")
        for kind in kinds:
            counts[CountKey(day, class_id, kind)] += item.quantity


def add_correction_counts(
    counts: Counter[CountKey], correction: Decision, overridden: Decision | None
) -> None:
    """Add `correction` to `counts`, in place of any earlier correction of `overridden`.

    With no `overridden` decision, each item is compared with its own first candidate.
    """
    if overridden is None:
        day = _get_date(correction)
        counts.update(
            CountKey(day, item.candidates[0].class_id, "corrected", item.class_id)
            for item in correction.items
            if item.candidates and item.candidates[0].class_id != item.class_id
        )
        return
    if overridden.corrections:
        counts.subtract(_compare_items(overridden, overridden.corrections[-1]))
    counts.update(_compare_items(overridden, correction))


def _compare_items(decision: Decision, correction: Decision) -> Iterator[CountKey]:
    """Yield a key, on the date of `decision`, for each difference between it and `correction`."""
    day, items, claims = _get_date(decision), decision.items, correction.items
    pairs = sorted(
        (
            (_compute_iou(item.box, claim.box), item_index, claim_index)
            for item_index, item in enumerate(items)
            for claim_index, claim in enumerate(claims)
        ),
        reverse=True,
    )
    is_single_item = decision.method in SINGLE_ITEM_METHODS
    is_only_pair = len(pairs) == 1 and not correction.whole_tray
    matches: dict[int, int] = {}
    for iou, item_index, claim_index in pairs:
        is_unmatched = item_index not in matches and claim_index not in matches.values()
        if is_unmatched and (iou >= _MIN_MATCH_IOU or is_single_item or is_only_pair):
            matches[item_index] = claim_index
    for item_index, item in enumerate(items):
        if item_index in matches or correction.whole_tray:
            target_id = claims[matches[item_index]].class_id if item_index in matches else ""
            class_id = get_nearest_class_id(item)
            if class_id and target_id not in (class_id, item.class_id):
                yield CountKey(day, class_id, "corrected", target_id)
                if decision.needs_review:  # The item is already counted as unknown or flagged.
                    yield CountKey(day, class_id, "corrected_reviewed")
    for claim_index, claim in enumerate(claims if correction.whole_tray else ()):
        if claim.class_id and claim_index not in matches.values():
            yield CountKey(day, claim.class_id, "missed")


def _compute_iou(first: Box, second: Box) -> float:
    width = min(first.right, second.right) - max(first.left, second.left)
    height = min(first.bottom, second.bottom) - max(first.top, second.top)
    if width <= 0 or height <= 0:
        return 0
    areas = [(box.right - box.left) * (box.bottom - box.top) for box in (first, second)]
    return width * height / (sum(areas) - width * height)


class UnknownRateMonitor:
    """Compares the share of unknown items in the latest decisions with the share before them."""

    def __init__(self) -> None:
        self._window: deque[tuple[int, int]] = deque(maxlen=_WINDOW_DECISIONS)

    def add_decision(self, item_count: int, unknown_count: int) -> None:
        """Add the `count_items` of a decision."""
        if item_count:
            self._window.append((item_count, unknown_count))

    def describe_jump(self, totals: Counter[str]) -> str:
        """Return a warning, or "". `totals` are the device's counts, the latest ones included."""
        recent_count = len(self._window)
        earlier_count = totals["decisions"] - recent_count
        if min(recent_count, earlier_count) < _WINDOW_DECISIONS:
            return ""
        item_count, unknown_count = map(sum, zip(*self._window, strict=True))
        recent_rate = unknown_count / item_count
        earlier_rate = (totals["unknown"] - unknown_count) / max(totals["items"] - item_count, 1)
        # A two-proportion z-test. Its unit is the decision, as a bill's items are correlated.
        pooled_rate = totals["unknown"] / totals["items"]
        variance = pooled_rate * (1 - pooled_rate) * (1 / recent_count + 1 / earlier_count)
        if recent_rate - earlier_rate < max(_MIN_RATE_INCREASE, _MIN_Z_SCORE * math.sqrt(variance)):
            return ""
        return (
            f"unknown items jumped from {max(earlier_rate, 0):.0%} to {recent_rate:.0%} in "
            f"the last {recent_count} decisions; check the camera, the menu and `plateful stats`"
        )
