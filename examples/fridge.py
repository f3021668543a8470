"""A smart fridge: charges for the items that were taken while its door was open.

python examples/fridge.py BEFORE.jpg AFTER.jpg [BEFORE.jpg AFTER.jpg]...
"""

import asyncio
import sys

from plateful.client.aio import AsyncClient
from plateful.errors import PlatefulError
from plateful.v1.kiosk_pb2 import ReviewReason


async def print_purchase(shelves: list[tuple[str, str]]) -> None:
    """Print the difference over all shelves, and what to charge for it."""
    async with AsyncClient() as client:
        diff = await client.diff_shelves(shelves)
    for action, counts in ("Taken", diff.removed), ("Added", diff.added):
        for entry in counts:
            print(f"{action}: {entry.count} x {entry.label}")
    if diff.needs_review:
        print("Hold the payment for review:", *map(ReviewReason.Name, diff.review_reasons))
    elif diff.removed:
        print(f"Charge {diff.removed_totals.price} {diff.removed_totals.currency}".rstrip())
    elif not diff.added:
        print("Nothing was taken or added.")


if __name__ == "__main__":
    paths = sys.argv[1:]
    if not paths or len(paths) % 2:
        sys.exit(__doc__)
    try:
        asyncio.run(print_purchase(list(zip(paths[::2], paths[1::2], strict=True))))
    except PlatefulError as error:
        sys.exit(f"Error: {error}")
