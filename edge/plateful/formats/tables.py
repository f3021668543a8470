"""Reading of a table from CSV, with any common separator, or xlsx. Title rows are skipped."""

import csv
import io
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from xml.etree.ElementTree import ParseError

from plateful import limits
from plateful.errors import BadInput, BadTable
from plateful.formats.csv_export import unescape_formula
from plateful.formats.text import decode_text, detect_encoding

Cell = str | Decimal
Rows = list[list[Cell]]

UNCOMPUTED_FORMULA = "#UNCOMPUTED!"
"""The cell of an xlsx formula with no stored result."""
MAX_ROWS = 500_000
"""Non-empty rows under the headings. A heuristic that bounds memory and time."""
MAX_LINES = 2**21
"""All rows, empty ones included: twice as many as a sheet of Excel has."""
MAX_COLUMNS = 2**14
"""As in Excel."""
MAX_CELLS = 4_000_000
"""Non-empty rows times headings. A heuristic."""
MAX_ROW_CHARACTERS = limits.MIB
"""In one CSV row. A heuristic."""
_HEADING_SEARCH_ROWS = 30
"""The heading row must be among this many first rows. A heuristic."""
_ZIP_SIGNATURE = b"PK\x03\x04"
_SIGNATURE_BYTES = 200
_UNSUPPORTED_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an Excel 97-2003 (xls) or password-protected workbook",
    rb"PK\x03\x04.*opendocument": "an OpenDocument (ods) file",
    rb"PK\x03\x04.{26}(Index|Data|Metadata)/": "a Numbers document",
    rb"%PDF": "a PDF document",
    rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)": "HTML or XML",
}


@dataclass(frozen=True)
class HeadingRow:
    """The headings among a table's first rows."""

    cells: list[Cell]
    index: int
    """Of the last row that they occupy."""
    rank: int
    """Of several sheets or separators, the one with the highest rank is read."""


@dataclass(frozen=True)
class Table:
    """A heading row and the non-empty rows below it."""

    headings: list[Cell]
    rows: dict[int, list[Cell]]
    """By 1-based row number in the file, each padded to the length of `headings`."""
    encoding: str
    """Of a CSV file; empty for xlsx."""

    def find_column(self, names: Sequence[str]) -> int | None:
        """Return the column index of the first of `names` that is a heading, or None."""
        normalized = [normalize_heading(heading) for heading in self.headings]
        return next((normalized.index(name) for name in names if name in normalized), None)


def normalize_heading(heading: Cell) -> str:
    """Return `heading` case-folded and without its unit: `price` for `Price (EUR)`."""
    return re.sub(r"[(\[].*", "", str(heading)).strip(" :*€$£¥₹₩₺₽₪฿").casefold()


def format_column_option(field: str, heading: str) -> str:
    """Return the option that reads the column `heading` as `field`, quoted for a shell."""
    return "--column " + shlex.quote(f"{field}={' '.join(heading.split())}")


@contextmanager
def add_error_location(location: object) -> Iterator[None]:
    """Re-raise I/O and parse errors from the block as `BadTable`, prefixed with `location`."""
    try:
        yield
    except OSError as error:
        raise BadTable(f"{location}: {error.strerror or error}") from None
    except (BadInput, KeyError, ParseError) as error:
        raise BadTable(f"{location}: {error}") from None


def read_file(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`, which may be a pipe, unless it exceeds `max_bytes`."""
    with path.open("rb") as file:
        if len(data := file.read(max_bytes + 1)) > max_bytes:
            raise BadTable(f"it is over {max_bytes // limits.MIB} MiB")
    return data


def read_table(path: Path, key_headings: Sequence[str], common_headings: Collection[str]) -> Table:
    """Return the table in the CSV or xlsx file at `path`.

    Its heading row is the first that has one of `key_headings` and another cell; a row that also
    has one of `common_headings` takes precedence.
    """

    def find_headings(rows: Rows) -> HeadingRow | None:
        candidates = []
        for index, row in enumerate(rows):
            headings = {normalize_heading(cell) for cell in row if cell != ""}
            if len(headings) > 1 and not headings.isdisjoint(key_headings):
                candidates.append(HeadingRow(row, index, not headings.isdisjoint(common_headings)))
        return max(candidates, key=lambda candidate: candidate.rank, default=None)

    expected = (
        f"one of {', '.join(key_headings)}, and at least one more such as "
        f"{', '.join(common_headings)}"
    )
    return parse_table(read_file(path, limits.MAX_TABLE_BYTES), find_headings, expected)


def parse_table(
    data: bytes,
    find_headings: Callable[[Rows], HeadingRow | None],
    expected_headings: str,
    *,
    max_rows: int = MAX_ROWS,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Return the table in `data`, the content of a CSV or xlsx file.

    `find_headings` gets the first rows of each sheet, or of the CSV with each separator. If it
    finds none, the error describes `expected_headings`.
    """
    _check_format(data)
    if is_workbook := data.startswith(_ZIP_SIGNATURE):
        encoding, sources = "", _read_workbook(data, sheet)
    elif sheet is not None:
        raise BadTable("--sheet needs an xlsx file")
    else:
        try:
            encoding = encoding or detect_encoding(data)
            utf8 = decode_text(data, encoding).encode(errors="replace")
        except BadInput as error:
            raise BadTable(f"{error}. Expected xlsx, or CSV in the --encoding") from None
        sources = ((separator, _read_csv_rows(utf8, separator)) for separator in ",;\t|")
    best: tuple[tuple[int, int], HeadingRow, Iterator[list[Cell]]] | None = None
    best_names: list[str] = []
    errors = []
    for name, rows in sources:
        top_rows: Rows = []
        try:
            top_rows.extend(islice(rows, _HEADING_SEARCH_ROWS))
        except BadTable as error:
            if is_workbook:
                raise
            errors.append(error)  # It matters only if this is the file's separator.
            rows = _raise_on_iteration(error)
        if heading_row := find_headings(top_rows):
            rank = (heading_row.rank, 0 if is_workbook else len(heading_row.cells))
            if not best or rank > best[0]:
                best = rank, heading_row, chain(top_rows[heading_row.index + 1 :], rows)
                best_names = []
            if rank == best[0]:
                best_names.append(name)
    if not best:
        raise errors[0] if errors else BadTable(f"no row has headings: {expected_headings}")
    if is_workbook and len(best_names) > 1:
        raise BadTable(
            f"several sheets have matching headings: {', '.join(map(repr, best_names[:10]))}; "
            "save one as a separate file, or select it with --sheet"
        )
    return _build_table(best[1], best[2], max_rows, encoding)


def _check_format(data: bytes) -> None:
    if len(data) > limits.MAX_TABLE_BYTES:
        raise BadTable(f"it is over {limits.MAX_TABLE_BYTES // limits.MIB} MiB")
    if not data.strip():
        raise BadTable("it is empty")
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, data[:_SIGNATURE_BYTES], re.DOTALL):
            raise BadTable(f"it is {description}; save or export it as xlsx or CSV")


def _read_workbook(data: bytes, sheet: str | None) -> Iterator[tuple[str, Iterator[list[Cell]]]]:
    from plateful.formats.xlsx import read_sheets  # openpyxl loads NumPy and Pillow.

    other_names = []
    for name, rows in read_sheets(data):
        if sheet is None or name.casefold() == sheet.casefold():
            yield name, rows
            if sheet is not None:
                return
        other_names.append(name)
    if sheet is not None:
        raise BadTable(f"there is no sheet {sheet!r}; it has {str(other_names[:10])[1:-1]}")


def _raise_on_iteration(error: Exception) -> Iterator[list[Cell]]:
    yield from ()
    raise error


def _build_table(
    heading_row: HeadingRow, rows: Iterator[list[Cell]], max_rows: int, encoding: str
) -> Table:
    """Return the table up to its last heading and one more column, which a value can spill into."""
    headings = heading_row.cells
    last_index = max(index for index, cell in enumerate(headings) if cell != "")
    column_count = min(last_index + 2, len(headings))
    body = {}
    for row_number, row in enumerate(rows, heading_row.index + 2):
        if row_number > MAX_LINES:
            raise BadTable(f"it has over {MAX_LINES:,} rows, empty ones included")
        if row.count("") == len(row) or row == headings:
            continue
        if (extra_cells := row[len(headings) :]).count("") < len(extra_cells):
            raise BadTable(
                f"row {row_number}: it has more cells than headings; is a comma unquoted?"
            )
        body[row_number] = row[:column_count] + [""] * (column_count - len(row))
        if len(body) > max_rows:
            raise BadTable(f"it has over {max_rows:,} rows; split it into several files")
        if len(body) * column_count > MAX_CELLS:
            raise BadTable(
                f"it has over {MAX_CELLS:,} cells, with {column_count:,} columns in each row"
            )
    if not body:
        raise BadTable("there are no rows under the headings")
    return Table(headings[:column_count], body, encoding)


def _read_csv_rows(utf8: bytes, separator: str) -> Iterator[list[Cell]]:
    row_number, row_length, is_exhausted = 1, 0, False

    def read_lines() -> Iterator[str]:
        nonlocal row_length, is_exhausted
        for line in io.TextIOWrapper(io.BytesIO(utf8), "utf-8", newline=""):
            row_length += len(line)  # With quoted line breaks, a row has several lines.
            if row_length > MAX_ROW_CHARACTERS:
                raise BadTable(f"row {row_number}: it has over {MAX_ROW_CHARACTERS:,} characters")
            yield "\n" if line.startswith("```") and row_length == len(line) else line
        is_exhausted = True

    try:
        for row in csv.reader(read_lines(), delimiter=separator, skipinitialspace=True):
            if is_exhausted:  # The reader looks past a row's last line only inside quotes.
                raise BadTable(f"row {row_number}: a quotation mark is not closed")
            if len(row) > MAX_COLUMNS:
                raise BadTable(f"row {row_number}: it has over {MAX_COLUMNS:,} columns")
            row_number, row_length = row_number + 1, 0
            yield [unescape_formula(cell.strip()) for cell in row]
    except csv.Error as error:
        raise BadTable(f"row {row_number}: {error}") from None
