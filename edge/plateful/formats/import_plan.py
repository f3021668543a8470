"""What importing a spreadsheet of attributes would change. It needs no daemon."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from plateful import limits
from plateful.domain import names
from plateful.domain.attributes import STANDARD_FIELDS, Attributes, format_value, normalize_gtin
from plateful.errors import BadTable
from plateful.formats import heading_vocabulary as vocabulary
from plateful.formats.allergen_cells import parse_mark
from plateful.formats.attribute_columns import COLUMN_FIELDS as COLUMN_FIELDS
from plateful.formats.attribute_columns import Column, format_heading, map_columns
from plateful.formats.attribute_headings import ALLERGEN_MARK, find_heading_row, normalize_text
from plateful.formats.attribute_tables import RowParser, check_computed
from plateful.formats.tables import Cell, HeadingRow, Rows, add_error_location, parse_table
from plateful.v1.technician_pb2 import AttributesUpdate, Class

_NO_ATTRIBUTES = Attributes()
_EXPECTED_HEADINGS = (
    "expected a label's, such as Name, Item, Dish or Product, and others such as Price or "
    "Allergens. Name any other with --column 'label=HEADING'"
)


@dataclass(frozen=True)
class ColumnMapping:
    """A column's heading and the field that it sets."""

    heading: str
    field: str
    """One of `COLUMN_FIELDS`, with "custom.KEY" for "custom"."""
    note: str
    """The conversion of its unit, or its currency."""


@dataclass(frozen=True)
class ValueChange:
    """One field of one class. An empty value is an unset field."""

    label: str
    field: str
    old_value: str
    new_value: str


@dataclass(frozen=True)
class SkippedRow:
    """A row that is not imported."""

    row_number: int
    label: str
    reason: str


@dataclass
class ImportPlan:
    """The updates that a spreadsheet yields, and their effect on a device's classes."""

    encoding: str
    """Of a CSV file; empty for xlsx."""
    columns: list[ColumnMapping]
    warnings: list[str]
    changes: list[ValueChange] = field(default_factory=list)
    new_labels: list[str] = field(default_factory=list)
    skipped_rows: list[SkippedRow] = field(default_factory=list)
    updates: list[AttributesUpdate] = field(default_factory=list)
    """The argument of `Client.update_attributes`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the plan without `updates`, as JSON values."""
        return {
            name: [item if isinstance(item, str) else asdict(item) for item in value]
            for name, value in vars(self).items()
            if name not in ("encoding", "updates")
        } | {"encoding": self.encoding}


class ClassIndex:
    """Finds a class as the daemon does: by its label, id, SKU or barcode, in that order."""

    def __init__(self, classes: Iterable[Class]) -> None:
        self._by_key = {names.compute_name_key(entry.label): entry for entry in classes}
        self._by_code: dict[str, Class] = {}
        for entry in self._by_key.values():
            self._by_code |= dict.fromkeys(map(normalize_gtin, entry.attributes.barcodes), entry)
        self._by_code |= {entry.attributes.sku: entry for entry in self._by_key.values()}
        self._by_code |= {entry.id: entry for entry in self._by_key.values()}
        self._by_ascii_pattern = {
            _mask_non_ascii(entry.label): entry for entry in self._by_key.values()
        }

    def find_class(self, label: str) -> Class | None:
        """Return the class that `label` refers to, or None."""
        return (
            self._by_key.get(names.compute_name_key(label))
            or self._by_code.get(label)
            or (self._by_code.get(normalize_gtin(label)) if len(label) >= 8 else None)
        )

    def check_not_garbled(self, label: str, encoding: str) -> None:
        """Raise `BadTable` if the new `label` is a class's label in another code page."""
        if entry := self._by_ascii_pattern.get(_mask_non_ascii(label)):
            for code_page in ("cp1250", "cp1252", "cp1254", "cp1257", "mac-roman"):
                if label.encode(encoding, "replace").decode(code_page, "replace") == entry.label:
                    raise BadTable(
                        f"read as {encoding}, the label is {label!r}, but the device has "
                        f"{entry.label!r}; pass --encoding {code_page}"
                    )


def _mask_non_ascii(label: str) -> bytes:
    return label.encode("ascii", "replace")


def read_headings(data: bytes, encoding: str | None = None, sheet: str | None = None) -> list[str]:
    """Return the headings that `plan_import`'s `columns` can name, even if none is a label's."""

    def find_headings(rows: Rows) -> HeadingRow | None:
        counts = [len(row) - row.count("") for row in rows]
        if not any(counts):
            return None
        index = counts.index(max(counts))
        return find_heading_row(rows, (), 1) or HeadingRow(rows[index], index, -1)

    table = parse_table(data, find_headings, _EXPECTED_HEADINGS, encoding=encoding, sheet=sheet)
    return [format_heading(cell, index) for index, cell in enumerate(table.headings)]


def plan_import(
    data: bytes,
    classes: Iterable[Class] = (),
    *,
    device_currency: str = "",
    encoding: str | None = None,
    sheet: str | None = None,
    columns: Sequence[tuple[str, str]] = (),
    require_attributes: bool = True,
) -> ImportPlan:
    """Return the plan for `data`, a CSV or xlsx file, on a device with `classes`.

    `columns` are pairs of one of `COLUMN_FIELDS` and a heading. An empty cell clears its field,
    but a row with several attribute cells, all empty, is skipped as a section title. Without
    `require_attributes`, the sheet may have labels alone. Raise `BadTable` for any doubtful value.
    """
    label_headings = {normalize_text(heading) for name, heading in columns if name == "label"}
    table = parse_table(
        data,
        lambda rows: find_heading_row(rows, label_headings, 1 + require_attributes),
        f"none is {min(label_headings)!r}" if label_headings else _EXPECTED_HEADINGS,
        max_rows=limits.MAX_REQUEST_ITEMS,
        encoding=encoding,
        sheet=sheet,
    )
    mapped_columns = map_columns(table, columns)
    plan = ImportPlan(
        table.encoding,
        [_describe_column(c) for c in mapped_columns if c.field != "ignore" or c.has_values],
        [column.warning for column in mapped_columns if column.warning],
    )
    builder = _PlanBuilder(plan, mapped_columns, ClassIndex(classes), device_currency)
    is_guessed = not (encoding or data.isascii() or table.encoding.lower()[:3] in ("", "utf"))
    if is_guessed:
        plan.warnings.append(
            f"The file is not Unicode, and was read as {table.encoding}. If a letter is wrong, "
            "pass --encoding, or save it as CSV UTF-8."
        )
    builder.add_rows(list(table.rows), require_attributes, is_guessed)
    return plan


def _describe_column(column: Column) -> ColumnMapping:
    notes = [symbol.text for symbol in column.symbols]
    notes += {"cents": ["divided by 100"], "kJ": ["converted from kJ"]}.get(column.unit, [])
    name = column.custom_field if column.field == "custom" else column.field
    return ColumnMapping(column.heading, name, column.allergen or ", ".join(notes))


def _is_weight_unit(column: Column, cell: Cell) -> bool:
    """Return whether `cell` says that its row's price is for a weight."""
    if column.field != "custom" or column.heading == column.custom_field:
        return False
    if column.heading in vocabulary.SOLD_BY_WEIGHT_HEADINGS:
        return bool(parse_mark(cell))
    return column.heading in vocabulary.UNIT_HEADINGS and str(cell).lower() in ("kg", "lb")


class _PlanBuilder:
    """Adds a sheet's rows to an `ImportPlan`."""

    def __init__(
        self, plan: ImportPlan, columns: list[Column], classes: ClassIndex, device_currency: str
    ) -> None:
        self._plan, self._classes = plan, classes
        self._parser = RowParser(device_currency, is_spreadsheet=True)
        self._label_column = next((column for column in columns if column.field == "label"), None)
        self._variation_columns = [
            c for c in columns if c.field != "label" and c.heading in vocabulary.VARIATION_HEADINGS
        ]
        self._columns = [column for column in columns if column.field not in ("label", "ignore")]
        self._standard_columns = [c for c in self._columns if c.target_field in STANDARD_FIELDS]
        self._has_marks = any(column.field == ALLERGEN_MARK for column in columns)
        self._earlier_rows: dict[str, tuple[int, AttributesUpdate]] = {}
        self._request_bytes = 0

    def add_rows(self, row_numbers: list[int], require_attributes: bool, is_guessed: bool) -> None:
        """Add every row. `is_guessed` is whether the file's code page was detected."""
        are_empty = [
            all(column.cells[index] == "" for column in self._columns)
            for index in range(len(row_numbers))
        ]
        keeps_empty_rows = len(self._columns) <= 1 or (all(are_empty) and not require_attributes)
        for index, (row_number, label) in enumerate(
            zip(row_numbers, self._get_labels(), strict=True)
        ):
            with add_error_location(f"row {row_number}"):
                if label is None or (are_empty[index] and not keeps_empty_rows):
                    self._skip_row(row_number, label or "", "no values")
                    continue
                check_computed(label, "label")
                entry = self._classes.find_class(label := names.normalize_name(label))
                if not entry and label in vocabulary.TOTAL_LABELS:
                    self._skip_row(row_number, label, "a total")
                    continue
                if not entry and is_guessed:
                    self._classes.check_not_garbled(label, self._plan.encoding)
                self._add_row(index, row_number, label, entry, require_attributes)
            if self._request_bytes > limits.MAX_MESSAGE_BYTES:
                raise BadTable(
                    f"its rows and headings exceed the {limits.MAX_MESSAGE_BYTES // limits.MIB} "
                    "MiB of one request; split it into several files"
                )
        if not self._plan.updates:
            raise BadTable("no row has values")
        self._plan.warnings += [
            f"{warning}: {names.format_labels(labels)}."
            for warning, labels in self._parser.labels_by_warning.items()
        ]

    def _skip_row(self, row_number: int, label: str, reason: str) -> None:
        self._plan.skipped_rows.append(SkippedRow(row_number, label[:200], reason))

    def _get_labels(self) -> list[str | None]:
        """Return each row's label, or None for a row that only continues or groups others.

        An item with several rows of variations gets labels such as `Coffee (Large)`.
        """
        if not self._label_column:
            raise BadTable("--column leaves no column for the label; add --column 'label=HEADING'")
        rows: list[tuple[str, str, bool]] = []
        for index, cell in enumerate(self._label_column.cells):
            variation = ", ".join(
                filter(None, (str(c.cells[index]) for c in self._variation_columns))
            )
            has_values = any(column.cells[index] != "" for column in self._standard_columns)
            label = str(cell) or (rows[-1][0] if rows and variation else "")
            rows.append((label, variation, has_values))
        counts = Counter(label for label, _, _ in rows)
        varied = {label for label, variation, _ in rows if variation and counts[label] > 1} - {""}
        labels: list[str | None] = []
        for label, variation, has_values in rows:
            if label in varied and variation:
                labels.append(f"{label} ({variation})")
            else:
                labels.append(label if has_values or (label and label not in varied) else None)
        return labels

    def _add_row(
        self, index: int, row_number: int, label: str, entry: Class | None, require_attributes: bool
    ) -> None:
        stored = Attributes.from_message(entry.attributes) if entry else _NO_ATTRIBUTES
        row = [(column, column.cells[index]) for column in self._columns]
        if any(_is_weight_unit(column, cell) for column, cell in row):
            row = [(column, "" if column.field == "price" else cell) for column, cell in row]
            self._parser.add_warning("The price is by weight, so none is stored", label)
        if len(row) > 1 and all(cell == "" for _, cell in row):
            row = []  # A list of names in an unfilled template clears nothing.
        update = self._parser.parse_row(label, row, stored)
        self._request_bytes += update.ByteSize()  # Each update repeats the headings.
        label = entry.label if entry else label
        earlier_number, earlier = self._earlier_rows.setdefault(
            names.compute_name_key(label), (row_number, update)
        )
        if earlier is not update:
            if earlier.attributes != update.attributes:
                raise BadTable(
                    f"{update.label!r} is also in an earlier row, {earlier_number}, with "
                    "different values"
                )
            return
        self._plan.updates.append(update)
        updated = Attributes.from_message(update.attributes)
        if entry:
            updated = stored.update_fields(updated, update.fields)
        old_values, new_values = stored.to_values(), updated.to_values()
        if not entry and (new_values or not require_attributes):
            self._plan.new_labels.append(label)
        for name in old_values | new_values:
            old, new = format_value(old_values.get(name)), format_value(new_values.get(name))
            if old != new:
                self._plan.changes.append(ValueChange(label, name, old, new))
        self._check_losses(label, stored, updated)

    def _check_losses(self, label: str, stored: Attributes, updated: Attributes) -> None:
        warnings = {
            "The price is cleared": stored.price and not updated.price,
            "An allergen is removed or renamed": set(map(str.casefold, stored.allergens))
            - set(map(str.casefold, updated.allergens)),
            'No allergen is marked, which counts as "not stated" and not as "none"': (
                self._has_marks and not (updated.allergens or updated.no_allergens)
            ),
            "The SKU loses its leading zeros": stored.sku != updated.sku == stored.sku.lstrip("0"),
        }
        for warning in filter(warnings.get, warnings):
            self._parser.add_warning(warning, label)
