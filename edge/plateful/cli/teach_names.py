"""`plateful teach --by-name`, and the texts for a name's status."""

import os.path
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from plateful.cli.output import Output, message_to_dict, print_line
from plateful.cli.spreadsheets import SpreadsheetOptions, print_plan, read_plan
from plateful.client import Client
from plateful.domain import names
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Attributes, Change

NAME_STATUS_TEXTS = {
    pb.NAME_STATUS_UNSPECIFIED: "",
    pb.NAME_STATUS_SUFFICIENT: "yes",
    pb.NAME_STATUS_UNRECOGNIZED: "no: not a known food",
    pb.NAME_STATUS_AMBIGUOUS: "no: too like another class",
    pb.NAME_STATUS_UNAVAILABLE: "no: unavailable on this device",
}
_SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx")
_NAME_FIELDS = ("label", "description", "by_name")


def teach_names(
    client: Client,
    output: Output,
    arguments: Sequence[str],
    description: str | None,
    menu: str,
    spreadsheet_options: SpreadsheetOptions | None = None,
    **options: Any,
) -> None:
    """Teach the labels and the rows of the spreadsheets in `arguments`, and print the report."""
    updates, plans = [], []
    for argument in arguments:
        if argument.lower().endswith(_SPREADSHEET_SUFFIXES):
            read_options = spreadsheet_options or SpreadsheetOptions()
            plans.append(read_plan(client, Path(argument), read_options, require_attributes=False))
            updates += plans[-1].updates
        elif os.path.isfile(argument) or (os.sep in argument and os.path.isdir(argument)):  # noqa: PTH112, PTH113
            raise click.UsageError(
                f"--by-name takes labels or {', '.join(_SPREADSHEET_SUFFIXES)} files, but "
                f"{names.format_path(argument)} is another path; teach photos without --by-name"
            )
        else:
            updates.append(pb.AttributesUpdate(label=names.normalize_name(argument)))
    if description is not None:
        if len(updates) != 1 or updates[0].fields:
            raise click.UsageError("--description needs exactly one label")
        if names.format_path(description) != description:
            raise click.UsageError("--description is not valid Unicode")
        updates[0].attributes.CopyFrom(Attributes(description=description))
        updates[0].fields.append("description")
    menu = menu and names.normalize_name(menu, "menu's name")
    response = client.teach_by_name(updates, menu=menu, **options)
    if output.as_json:
        record = message_to_dict(response) | {"plans": [plan.to_dict() for plan in plans]}
        output.print_record(record, "")
        return
    columns = {
        "Class": lambda report: report.label,
        "Samples": lambda report: report.samples or "",
        "By name": lambda report: NAME_STATUS_TEXTS[report.status],
    }
    output.print_table(response.classes, message_to_dict, columns)
    output.print_change(response.change)
    for plan in plans:
        print_plan(plan)
    _print_photo_requests(report.label for report in response.classes if report.needs_photos)


def warn_about_edited_names(client: Client, change: Change) -> None:
    """If `change` edited a name, ask for photos of the classes whose name is not enough."""
    if change.id and any(edit.field in _NAME_FIELDS for edit in change.edits):
        _print_photo_requests(
            entry.label
            for entry in client.classes()
            if not entry.samples and entry.name_status != pb.NAME_STATUS_SUFFICIENT
        )


def _print_photo_requests(labels: Iterable[str]) -> None:
    if listed_labels := ", ".join(map(repr, labels)):
        print_line(
            f"The name is not enough for {listed_labels}. Until a class has photos "
            "(`plateful teach --label LABEL PHOTO...`) or a description that is enough, it is "
            "never charged.",
            to_stderr=True,
        )
