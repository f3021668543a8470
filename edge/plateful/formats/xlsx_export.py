"""Writes xlsx in which text stays text."""

from typing import IO

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

from plateful.formats.tables import Rows


def write_xlsx(file: IO[bytes], rows: Rows) -> None:
    """Write a workbook of one sheet. No `str` cell becomes a formula, a number or a date."""
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for row in rows:
        cells = []
        for value in row:
            if isinstance(value, str):
                text = ILLEGAL_CHARACTERS_RE.sub(lambda match: f"_x{ord(match[0]):04X}_", value)
                cell = WriteOnlyCell(sheet, text or None)
                cell.data_type, cell.number_format = "s", "@"
            else:
                cell = WriteOnlyCell(sheet, float(value))
            cells.append(cell)
        sheet.append(cells)
    workbook.save(file)
