"""The options and the output of the commands that read a spreadsheet of attributes."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plateful import limits
from plateful.cli.output import Output, print_line
from plateful.client import Client
from plateful.domain import names

if TYPE_CHECKING:
    from plateful.formats.import_plan import ImportPlan


@dataclass(frozen=True)
class SpreadsheetOptions:
    """How to read a spreadsheet, as in `plan_import`."""

    encoding: str | None = None
    sheet: str | None = None
    columns: tuple[tuple[str, str], ...] = ()


def add_spreadsheet_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --encoding, --sheet and --column, and pass `command` them as `spreadsheet_options`."""

    @click.option(
        "--encoding",
        metavar="NAME",
        help="A CSV file's, such as cp1252. By default it is detected.",
    )
    @click.option("--sheet", metavar="NAME", help="The sheet to read, if a workbook has several.")
    @click.option(
        "--column",
        "columns",
        metavar="FIELD=HEADING",
        multiple=True,
        help="Read a column as label, price, another attribute, allergen (a column of marks), "
        "custom or ignore. May be repeated.",
    )
    @functools.wraps(command)
    def run_with_options(
        *arguments: Any,
        encoding: str | None,
        sheet: str | None,
        columns: tuple[str, ...],
        **options: Any,
    ) -> None:
        spreadsheet_options = SpreadsheetOptions(
            encoding, sheet, tuple(map(_parse_column, columns))
        )
        command(*arguments, spreadsheet_options=spreadsheet_options, **options)

    return run_with_options


def _parse_column(argument: str) -> tuple[str, str]:
    """Return the field and the heading in FIELD=HEADING, or in HEADING=FIELD."""
    from plateful.formats.attribute_columns import COLUMN_FIELDS

    orders = [argument.partition("=")[::2], argument.rpartition("=")[::-2]]
    # In "Price=ignore" both sides name a field, but only one as it is spelled.
    for normalize in (str.strip, lambda text: text.strip().lower()):
        for field, heading in orders:
            if normalize(field) in COLUMN_FIELDS and heading:
                return normalize(field), heading
    raise click.UsageError(
        f"expected --column FIELD=HEADING, with one of the fields {', '.join(COLUMN_FIELDS)}; "
        f"got {argument!r}"
    )


def read_plan(
    client: Client, path: Path, options: SpreadsheetOptions, require_attributes: bool = True
) -> "ImportPlan":
    """Return the plan for importing the file at `path`, and print its warnings to stderr."""
    from plateful.formats.import_plan import plan_import
    from plateful.formats.tables import add_error_location, read_file

    currency, classes = client.status().currency, list(client.classes(include_empty=True))
    with add_error_location(names.format_path(path)):
        plan = plan_import(
            read_file(path, limits.MAX_TABLE_BYTES),
            classes,
            device_currency=currency,
            require_attributes=require_attributes,
            **asdict(options),
        )
    for warning in plan.warnings:
        print_line(warning, to_stderr=True)
    for reason in dict.fromkeys(row.reason for row in plan.skipped_rows):
        rows = (row for row in plan.skipped_rows if row.reason == reason)
        texts = (repr(row.label) if row.label else f"row {row.row_number}" for row in rows)
        print_line(f"Skipped the rows with {reason}: {', '.join(texts)}", to_stderr=True)
    return plan


def print_plan(plan: "ImportPlan") -> None:
    """Print the column mapping, each old and new value, and the new classes, as text."""
    output = Output(as_json=False)
    print_line("")
    output.print_table(
        plan.columns,
        asdict,
        {
            "Column": lambda column: column.heading,
            "Read as": lambda column: column.field,
            "Note": lambda column: column.note,
        },
    )
    print_line("")
    output.print_table(
        plan.changes,
        asdict,
        {
            "Class": lambda change: change.label,
            "Field": lambda change: change.field,
            "Old": lambda change: change.old_value or "(unset)",
            "New": lambda change: change.new_value or "(unset)",
        },
        "No value changes.",
    )
    if plan.new_labels:
        print_line("")
        print_line(f"New classes: {', '.join(map(repr, plan.new_labels))}")
