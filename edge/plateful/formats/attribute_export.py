"""Writing of the classes' attributes as a spreadsheet that `plan_import` reads back."""

import io
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal

from plateful.domain.attributes import CUSTOM_PREFIX, STANDARD_FIELDS, Attributes, format_value
from plateful.formats import heading_vocabulary as vocabulary
from plateful.formats.attribute_headings import classify_heading
from plateful.formats.csv_export import write_csv
from plateful.formats.tables import Cell, Rows
from plateful.v1.technician_pb2 import Class

_EXPORTED_FIELDS = [name for name in STANDARD_FIELDS if name != "pinned_price"]
_ROW_HEADINGS = (
    vocabulary.VARIATION_HEADINGS,
    vocabulary.SOLD_BY_WEIGHT_HEADINGS,
    vocabulary.UNIT_HEADINGS,
)
"""Custom columns that affect how their row is read."""


def _build_rows(classes: Iterable[Class]) -> tuple[list[str], Rows]:
    """Return the headings, and a row for each class. Pinned prices are omitted."""
    values = {
        entry.label: Attributes.from_message(entry.attributes).to_values() for entry in classes
    }
    custom_fields = sorted(set().union(*values.values()) - set(STANDARD_FIELDS))
    rows: Rows = [
        [label, *(_format_cell(name, row.get(name)) for name in _EXPORTED_FIELDS + custom_fields)]
        for label, row in values.items()
    ]
    return ["label", *_EXPORTED_FIELDS, *map(_format_custom_heading, custom_fields)], rows


def export_attributes(classes: Iterable[Class], file_format: Literal["csv", "xlsx"]) -> bytes:
    """Return a file with a row for each class, in which no text can become a formula."""
    headings, rows = _build_rows(classes)
    file = io.BytesIO()
    if file_format == "csv":
        write_csv(file, headings, rows)
    else:
        from plateful.formats.xlsx_export import write_xlsx  # openpyxl loads NumPy and Pillow.

        write_xlsx(file, [list(headings), *rows])
    return file.getvalue()


def _format_custom_heading(field: str) -> str:
    """Return the custom key; with its prefix, if an import would give it another meaning."""
    key = field.removeprefix(CUSTOM_PREFIX)
    is_special = (
        classify_heading(key).field or len(key) <= 2 or any(key in terms for terms in _ROW_HEADINGS)
    )
    return field if is_special or key.startswith(CUSTOM_PREFIX) else key


def _format_cell(field: str, value: object) -> Cell:
    text = format_value(value)
    if field not in ("price", "kcal") or not text:
        return text
    # With exactly three decimal places, the point could be a thousands separator.
    return Decimal(f"{text}0" if re.search(r"\.[0-9]{3}$", text) else text)
