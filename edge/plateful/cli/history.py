"""The `plateful history` and `plateful undo` commands."""

from itertools import islice
from typing import Any

import click

from plateful.cli.output import (
    ID_RANGE,
    Output,
    change_command,
    client_command,
    format_edits,
    message_to_dict,
    print_line,
)
from plateful.client import Client
from plateful.errors import ChangeNotFound
from plateful.v1.common_pb2 import Change

_MAX_EDITS_PER_ROW = 3
"""A heuristic that keeps a row of the table short."""


@click.command("undo")
@click.argument("change_id", metavar="[CHANGE]", type=ID_RANGE, required=False)
@change_command
def undo_change(client: Client, output: Output, change_id: int | None, **options: Any) -> None:
    """Revert your latest change, or the one with the id CHANGE.

    Without CHANGE, corrections and undos are skipped and, where callers have certificates, so are
    other callers' changes. Any change can be undone by id unless a later one conflicts with it;
    `plateful history` shows which. Undoing an undo restores the change.
    """
    output.print_change(client.undo(change_id or 0, **options))


@click.command("history")
@click.argument("change_id", metavar="[CHANGE]", type=ID_RANGE, required=False)
@click.option("--last", "max_count", type=click.IntRange(1), default=50, show_default=True)
@client_command
def list_changes(client: Client, output: Output, change_id: int | None, max_count: int) -> None:
    """List the changes, newest first, with old and new values; or show CHANGE in full."""
    if change_id:
        change = next((change for change in client.history() if change.id <= change_id), None)
        if change is None or change.id != change_id:
            raise ChangeNotFound(f"there is no change {change_id}")
        _print_change_details(output, change)
        return
    output.print_table(
        islice(client.history(), max_count),
        message_to_dict,
        {
            "Change": lambda change: change.id,
            "Time (UTC)": lambda change: change.time.ToDatetime(),
            "By": lambda change: change.actor,
            "Kind": lambda change: change.kind,
            "Summary": lambda change: change.summary,
            "Undone by": lambda change: change.undone_by or "",
            "Can undo": lambda change: "yes" if change.can_undo else "no",
            "Edits": lambda change: "; ".join(format_edits(change, _MAX_EDITS_PER_ROW)),
        },
        "There are no changes.",
    )


def _print_change_details(output: Output, change: Change) -> None:
    output.print_change(change)
    if not output.as_json:
        for phrase in format_edits(change):
            print_line(f"  {phrase}")
        print_line(f"By {change.actor} at {change.time.ToDatetime()} UTC.")
        print_line(f"Can undo: {'yes' if change.can_undo else f'no; {change.undo_error}'}.")


COMMANDS = [undo_change, list_changes]
