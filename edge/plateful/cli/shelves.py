"""The `plateful shelf` commands."""

from pathlib import Path
from typing import Any

import click

from plateful.cli.bill_text import format_review_reasons
from plateful.cli.output import Output, client_command, format_price, message_to_dict, print_line
from plateful.client import Client
from plateful.v1.kiosk_pb2 import DiffShelvesResponse


@click.group("shelf")
def compare_shelves() -> None:
    """Compare images of a fridge's shelves."""


@compare_shelves.command("diff")
@click.argument(
    "paths",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="BEFORE AFTER [BEFORE AFTER]...",
)
@click.option("--menu", default="", metavar="NAME", help="Choose among this menu's classes.")
@click.option(
    "--caution",
    type=click.Choice(["low", "normal", "high"]),
    default="normal",
    help="The confidence that a result requires in order to need no review.",
)
@click.option(
    "--transaction",
    "transaction_id",
    default="",
    metavar="ID",
    help="Your own id for the sale, by which `plateful decisions` finds it.",
)
@client_command
def diff_shelves(client: Client, output: Output, paths: tuple[Path, ...], **options: Any) -> None:
    """List what was removed and added between two images of each shelf.

    An item that moved, on its shelf or to another one of the same command, is not listed.
    """
    if len(paths) % 2:
        raise click.UsageError(
            f"expected a BEFORE and an AFTER image for each shelf, got {len(paths)} in total"
        )
    shelves = zip(paths[::2], paths[1::2], strict=True)
    response = client.diff_shelves(shelves, **options)
    if output.as_json:
        output.print_record(message_to_dict(response), "")
    else:
        for line in format_shelf_diff(response):
            print_line(line)


def format_shelf_diff(response: DiffShelvesResponse) -> list[str]:
    """Return the lines of text that describe `response`."""
    lines = []
    for action, counts, totals in (
        ("Removed", response.removed, response.removed_totals),
        ("Added", response.added, response.added_totals),
    ):
        for entry in counts:
            price = format_price(entry.total_price, totals.currency)
            lines.append(f"{action}: {entry.count} x {entry.label}{price and f', {price}'}")
        if totals.unknown:
            lines.append(f"{action}: {totals.unknown} x unknown item")
        if any(entry.total_price for entry in counts):
            price = format_price(totals.price, totals.currency)
            lines.append(f"{action} in total: {price}{' (incomplete)' * totals.price_incomplete}")
    if response.needs_review:
        return [*lines, f"Needs review: {format_review_reasons(response.review_reasons)}."]
    return lines or ["Nothing was removed or added."]


COMMANDS = [compare_shelves]
