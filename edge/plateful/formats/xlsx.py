"""Reading of the rows of an xlsx workbook with bounded memory and time.

A small file can decompress to gigabytes of XML, so what openpyxl reads from the archive is metered.
Members that it never opens, such as images and pivot caches, are not counted. The limits are
heuristics; tests/formats/test_table_limits.py checks the memory and CPU time that they allow.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Decimal
from typing import IO, Any

from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.reader.excel import ExcelReader

from plateful.errors import BadTable
from plateful.formats.tables import UNCOMPUTED_FORMULA, Cell
from plateful.limits import MIB

MAX_MEMBERS = 10_000
MAX_XML_BYTES = 96 * MIB
MAX_XML_NODES = 3_000_000
"""Elements and attributes; a cell has about five."""
MAX_METADATA_ELEMENTS = 200_000
"""In the parts that are parsed whole, such as the styles."""
MAX_SHARED_STRING_ELEMENTS = 500_000
"""A distinct string has two. They are all loaded before the first row."""
MAX_ROW_BYTES = 4 * MIB
"""Of the XML from the end of one row to the end of the next, or of the sheet."""
MAX_SPANNED_CELLS = 20_000_000
"""openpyxl pads each row up to its last cell."""
MAX_CHARACTERS = 32 * MIB
"""In all cells; the file stores a repeated string only once."""
_READ_BLOCK_BYTES = 1 << 16
_OVERLAP_BYTES = 1 << 10
_UNCOMPUTED_CELL = re.compile(
    rb'<c r="([A-Z0-9]+)"(?![^<>]*t="str")[^<>]*><f[^<>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>'
)
"""A formula with no stored result, which openpyxl does not distinguish from an empty cell."""
_DTD_DECLARATION = re.compile(rb"<!(ENTITY|ATTLIST)")


def check_no_dtd(xml: bytes) -> None:
    """Raise `BadTable` if `xml`, in UTF-8 or UTF-16, has a declaration that multiplies its size."""
    if _DTD_DECLARATION.search(xml.replace(b"\0", b"")):
        raise BadTable("XML with ENTITY or ATTLIST declarations is not supported")


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise BadTable(
            f"the workbook is too large: over {limit:,} {unit}. Save the one sheet as CSV"
        )


class _MeteredArchive(zipfile.ZipFile):
    """A ZIP archive that raises `BadTable` once too much XML has been read from it."""

    byte_count = node_count = metadata_element_count = string_element_count = 0
    spanned_cell_count = character_count = 0
    is_reading_strings = False
    row_byte_count: int | None = None
    """None until the rows are read."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.uncomputed_cells: set[tuple[str, str]] = set()
        """The member name and the coordinate of each formula with no stored result."""

    def open(self, name: Any, *args: Any, **kwargs: Any) -> Any:
        # zipfile bounds the output of one read for these methods only.
        if self.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadTable(f"{name} has a compression method that xlsx does not allow")
        return _MeteredMember(self, super().open(name, *args, **kwargs))

    def record_read(self, xml: bytes, is_metadata: bool) -> None:
        """Add `xml` to the counters, and raise `BadTable` if one exceeds its limit."""
        element_count = xml.count(b"<") - xml.count(b"</")
        self.byte_count += len(xml)
        self.node_count += element_count + xml.count(b"=")
        self.metadata_element_count += element_count if is_metadata else 0
        _check_limit(self.byte_count, MAX_XML_BYTES, "bytes of XML")
        _check_limit(self.node_count, MAX_XML_NODES, "XML elements and attributes")
        _check_limit(self.metadata_element_count, MAX_METADATA_ELEMENTS, "style and other records")
        if self.is_reading_strings:
            self.string_element_count += element_count
            _check_limit(self.string_element_count, MAX_SHARED_STRING_ELEMENTS, "text elements")
        if self.row_byte_count is not None:
            self.row_byte_count += len(xml)
            _check_limit(self.row_byte_count, MAX_ROW_BYTES, "bytes of XML in one row")


class _MeteredMember(io.BufferedIOBase):
    """An archive member that reports each read to its `_MeteredArchive`."""

    def __init__(self, archive: _MeteredArchive, member: IO[bytes]) -> None:
        self._archive, self._member, self._overlap = archive, member, b""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size >= 0:
            return self._read_block(size, is_metadata=False)
        return b"".join(iter(lambda: self._read_block(_READ_BLOCK_BYTES, is_metadata=True), b""))

    def _read_block(self, size: int, is_metadata: bool) -> bytes:
        block = self._member.read(size)
        check_no_dtd(self._overlap + block)
        xml = self._overlap + block
        for coordinate in _UNCOMPUTED_CELL.findall(xml) if b"<f" in xml else ():
            self._archive.uncomputed_cells.add((self._member.name, coordinate.decode()))
        self._overlap = block[-_OVERLAP_BYTES:]  # A match can span two blocks.
        self._archive.record_read(block, is_metadata)
        return block


class _MeteredReader(ExcelReader):
    """openpyxl's read-only reader, on a `_MeteredArchive`."""

    archive: _MeteredArchive

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
        _check_limit(len(self.valid_files), MAX_MEMBERS, "archive members")
        self.archive = _MeteredArchive(data)

    def read_strings(self) -> None:
        self.archive.is_reading_strings = True
        super().read_strings()
        self.archive.is_reading_strings = False


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise `BadTable` for any error: on malformed input openpyxl raises many built-in ones."""
    try:
        yield
    except (BadTable, MemoryError):
        raise
    except Exception as error:
        raise BadTable(f"it is not a valid xlsx file: {str(error)[:200]}") from None


def read_sheets(data: bytes) -> Iterator[tuple[str, Iterator[list[Cell]]]]:
    """Yield, for each visible sheet, its name and a lazy iterator of its rows."""
    with _translate_errors():
        reader = _MeteredReader(data)
        reader.read()
    archive = reader.archive
    # Loading has scanned each sheet that records no dimensions; its rows must not count twice.
    archive.byte_count = archive.node_count = archive.row_byte_count = 0
    for sheet in reader.wb.worksheets:
        if sheet.sheet_state == "visible":
            yield sheet.title, _read_rows(sheet, archive)


def _read_rows(sheet: Any, archive: _MeteredArchive) -> Iterator[list[Cell]]:
    sheet.reset_dimensions()  # Some programs record a wrong size.
    with _translate_errors():
        for row in sheet.iter_rows():
            archive.row_byte_count = 0
            archive.spanned_cell_count += len(row)
            _check_limit(
                archive.spanned_cell_count, MAX_SPANNED_CELLS, "cells, empty ones included"
            )
            yield ["" if cell is EMPTY_CELL else _convert_cell(cell, archive) for cell in row]


def _convert_cell(cell: Any, archive: _MeteredArchive) -> Cell:
    value = cell.value
    if value is None and (cell.parent._worksheet_path, cell.coordinate) in archive.uncomputed_cells:
        return UNCOMPUTED_FORMULA
    if isinstance(value, bool) or not isinstance(value, int | float):
        text = "" if value is None else str(value)
        archive.character_count += len(text)
        _check_limit(archive.character_count, MAX_CHARACTERS, "characters in its cells")
        # The format escapes control characters, such as a carriage return, as _x000D_.
        return re.sub("_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), text).strip()
    if isinstance(value, int) and re.fullmatch("0{2,255}", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # An SKU's leading zeros.
    number = Decimal(f"{value:.15g}")
    decimals = re.match(r"[^;%]*?0\.(0{2,6})(?![0#E])[^;%]*(;|$)", (cell.number_format or "")[:99])
    if decimals and abs(number) < 10**15 and -int(number.as_tuple().exponent) > len(decimals[1]):
        # A computed price, such as 2.94 * 1.19, is the one that the sheet shows.
        return number.quantize(Decimal(10) ** -len(decimals[1]), ROUND_HALF_UP)
    return number
