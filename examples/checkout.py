"""A checkout kiosk: prints a tray's bill, and asks the customer about ambiguous items.

python examples/checkout.py TRAY.jpg [MENU]
"""

import sys
from decimal import Decimal

from plateful.client import Client, boxed
from plateful.errors import PlatefulError
from plateful.v1.kiosk_pb2 import (
    REVIEW_REASON_UNKNOWN_ITEM,
    TOO_CLOSE,
    Candidate,
    Item,
    ReviewReason,
)


def resolve_item(client: Client, image_path: str, item: Item, menu: str) -> Candidate | None:
    """Return the item's class, as predicted or as selected by the customer; None if unknown."""
    if item.label:
        return item.candidates[0]
    if item.unknown_reason != TOO_CLOSE:
        return None
    choices = {str(number): candidate for number, candidate in enumerate(item.candidates, 1)}
    print("Which is it?", ", ".join(f"{number}: {c.label}" for number, c in choices.items()))
    if selected := choices.get(sys.stdin.readline().strip()):
        # The device learns from the crop at once, or queues it for a technician.
        client.correct(boxed(image_path, item.box), selected.label, menu=menu)
    return selected


def print_bill(client: Client, image_path: str, menu: str = "") -> bool:
    """Print the bill, and return whether it can be charged without staff."""
    bill = client.classify_items(image_path, menu=menu, candidates=3)
    # The customer can resolve an unknown item. Every other review reason needs staff.
    reasons = [r for r in bill.totals.review_reasons if r != REVIEW_REASON_UNKNOWN_ITEM]
    total, is_complete = Decimal("0.00"), not reasons
    for item in bill.items:
        candidate = resolve_item(client, image_path, item, menu)
        price = candidate.attributes.price if candidate else ""
        print(f"{candidate.label if candidate else 'Unknown item':<24}{price or '?':>8}")
        total += Decimal(price or 0)
        is_complete &= bool(price)
    total_line = f"{'Total':<24}{total:>8} {bill.totals.currency}".rstrip()
    print(total_line if is_complete else "Please wait for staff.")
    details = f"Confidence {bill.totals.confidence:.0%}", *map(ReviewReason.Name, reasons)
    print(*details, file=sys.stderr)  # For the staff's log.
    return is_complete


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    try:
        with Client(timeout=30) as client:
            sys.exit(0 if print_bill(client, *sys.argv[1:]) else 1)
    except PlatefulError as error:
        sys.exit(f"Please wait for staff: {error}")
