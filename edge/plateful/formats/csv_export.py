"""Writes CSV that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import IO

Cell = str | int | float | Decimal | None
_FORMULA_START = re.compile("'* *[-=+@\t\r\n\uff1d\uff0b\uff0d\uff20]")
"""The characters that start a formula, with their full-width forms (OWASP, "CSV Injection").
Apostrophes before them are escaped too, so that `unescape_formula` is an exact inverse."""


def write_csv(file: IO[bytes], headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Write UTF-8 with a byte order mark, which Excel needs. No `str` cell becomes a formula."""
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    try:
        # Text is quoted, as a spreadsheet may also split an unquoted cell at a semicolon.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        are_headings_plain = all(re.fullmatch(r"\w+", heading) for heading in headings)
        heading_writer = csv.writer(text) if are_headings_plain else writer
        heading_writer.writerow(_escape_formulas(headings))
        writer.writerows(map(_escape_formulas, rows))
    finally:
        text.detach()


def _escape_formulas(row: Sequence[Cell]) -> list[Cell]:
    match = _FORMULA_START.match
    return [f"'{cell}" if cell and isinstance(cell, str) and match(cell) else cell for cell in row]


def unescape_formula(cell: str) -> str:
    """Return `cell` without the apostrophe that `write_csv` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA_START.match(cell) else cell
