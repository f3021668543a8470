"""The `plateful attributes` commands, and the attributes' columns in a table."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from plateful.cli.csv_output import open_export_file
from plateful.cli.output import (
    EXISTING_FILE,
    Output,
    change_command,
    client_command,
    format_allergens,
    format_change_title,
    format_price,
    message_to_dict,
    print_line,
)
from plateful.cli.spreadsheets import (
    SpreadsheetOptions,
    add_spreadsheet_options,
    print_plan,
    read_plan,
)
from plateful.cli.teach_names import warn_about_edited_names
from plateful.client import Client
from plateful.v1.kiosk_pb2 import MenuItem
from plateful.v1.technician_pb2 import AttributesUpdate, Class, UpdateAttributesResponse

ATTRIBUTE_COLUMNS: dict[str, Callable[[Class | MenuItem], object]] = {
    "SKU": lambda entry: entry.attributes.sku,
    "Price": lambda entry: format_price(entry.attributes.price, entry.attributes.currency),
    "Pinned price": lambda entry: format_price(
        entry.attributes.pinned_price, entry.attributes.currency
    ),
    "kcal": lambda entry: f"{entry.attributes.kcal:g}" if entry.attributes.HasField("kcal") else "",
    "Allergens": lambda entry: format_allergens(entry.attributes),
    "Barcodes": lambda entry: ", ".join(entry.attributes.barcodes),
    "Description": lambda entry: entry.attributes.description,
    "Other": lambda entry: ", ".join(map("=".join, sorted(entry.attributes.custom.items()))),
}


def parse_assignments(
    label: str, assignments: tuple[str, ...], device_currency: str
) -> AttributesUpdate:
    """Return the update of class `label` for arguments of the form KEY=VALUE."""
    from plateful.formats.attribute_tables import parse_attributes_update, parse_field_name

    cells = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals):
            raise click.UsageError(f"expected each attribute as KEY=VALUE, got {assignment!r}")
        if (field := parse_field_name(key)) in cells:
            raise click.UsageError(f"{field} is given twice; separate a list's entries with commas")
        cells[field] = value
    return parse_attributes_update(label, cells, device_currency)


@click.group("attributes")
def manage_attributes() -> None:
    """Set the SKU, price, kcal, allergens and other attributes of classes."""


@manage_attributes.command("import")
@click.argument("file", type=EXISTING_FILE)
@add_spreadsheet_options
@change_command
def import_attributes(
    client: Client,
    output: Output,
    file: Path,
    spreadsheet_options: SpreadsheetOptions,
    **options: Any,
) -> None:
    """Import attributes from a CSV or xlsx file with one row per class.

    It prints how each column is read, and each old and new value. An empty cell clears its
    attribute, but a row whose cells are all empty is skipped, unless the file has only one
    attribute column.
    """
    plan = read_plan(client, file, spreadsheet_options)
    response = client.update_attributes(plan.updates, **options)
    change = response.change
    output.print_record(
        message_to_dict(change) | {"plan": plan.to_dict()}, format_change_title(change)
    )
    if not output.as_json:
        print_plan(plan)
    _print_warnings(client, response)


@manage_attributes.command("export")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True), default="-")
@client_command
def export_attributes(client: Client, output: Output, file: str) -> None:
    """Write every class's attributes to FILE, or to standard output, for editing and importing.

    A FILE that ends in .xlsx is a workbook, and any other is CSV. Pinned prices are omitted.
    """
    from plateful.formats import attribute_export

    if file.lower().endswith((".xls", ".ods", ".numbers")):
        raise click.UsageError(f"expected a FILE that ends in .xlsx or .csv, got {file!r}")
    data = attribute_export.export_attributes(
        client.classes(include_empty=True), "xlsx" if file.lower().endswith(".xlsx") else "csv"
    )
    with open_export_file(output, file) as stream:
        stream.write(data)


@manage_attributes.command("set")
@click.argument("label")
@click.argument("assignments", metavar="KEY=VALUE...", nargs=-1, required=True)
@change_command
def set_attributes(
    client: Client, output: Output, label: str, assignments: tuple[str, ...], **options: Any
) -> None:
    """Set a class's attributes, as in `price=3.50EUR allergens=milk,egg`. `KEY=` clears one.

    The keys are sku, barcodes, price, pinned_price, currency, kcal, allergens, description and
    by_name; any other is a custom attribute. `allergens=none` states that there are none, and
    `allergens=` that they are not stated. `by_name=no` stops recognition by name.
    """
    update = parse_assignments(label, assignments, client.status().currency)
    response = client.update_attributes([update], **options)
    output.print_change(response.change)
    _print_warnings(client, response)


def _print_warnings(client: Client, response: UpdateAttributesResponse) -> None:
    warn_about_edited_names(client, response.change)
    if response.untaught:
        verb = "Stored" if response.change.id else "Would be stored"
        labels = ", ".join(map(repr, response.untaught))
        print_line(f"{verb} for classes not yet taught: {labels}", to_stderr=True)


COMMANDS = [manage_attributes]
