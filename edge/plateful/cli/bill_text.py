"""The text for a bill's confidence and review reasons."""

from collections.abc import Iterable

from plateful.v1.kiosk_pb2 import ReviewReason, Totals


def format_review_reasons(reasons: Iterable[int]) -> str:
    """Return `reasons` in words. One that a later daemon added is shown as its number."""
    names: dict[int, str] = {number: name for name, number in ReviewReason.items()}
    return ", ".join(
        names.get(reason, str(reason)).removeprefix("REVIEW_REASON_").replace("_", " ").lower()
        for reason in reasons
    )


def format_review_status(totals: Totals) -> str:
    """Return the bill's confidence, and why it needs review if it does."""
    confidence = f"confidence {totals.confidence:.0%}"
    if not totals.needs_review:
        return confidence
    return f"{confidence}; needs review: {format_review_reasons(totals.review_reasons)}"
