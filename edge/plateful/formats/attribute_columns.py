"""The mapping from a sheet's columns to attribute fields, by their headings and values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from plateful.domain.attributes import CUSTOM_PREFIX, PRICE_FIELDS, STANDARD_FIELDS
from plateful.errors import BadTable
from plateful.formats import currencies
from plateful.formats import heading_vocabulary as vocabulary
from plateful.formats.allergen_cells import NO_ALLERGENS, parse_mark
from plateful.formats.attribute_headings import (
    ALLERGEN_MARK,
    Heading,
    classify_heading,
    has_quantity_unit,
    normalize_text,
    remove_brackets,
)
from plateful.formats.heading_vocabulary import split_words
from plateful.formats.number_cells import find_decimal_separators
from plateful.formats.tables import Cell, Table, format_column_option

COLUMN_FIELDS = ("label", *STANDARD_FIELDS, ALLERGEN_MARK, "custom", "ignore")
"""What `--column` can assign a column to."""
_REPEATABLE_FIELDS = ("allergens", "barcodes", ALLERGEN_MARK, "custom", "ignore")
_MINOR_UNIT_SYMBOL = re.compile(r"¢|[(\[](in )?(c|p|gr)\.?[)\]]")
_NOUNS = {
    "price": "a price",
    "kcal": "energy",
    "allergens": "allergens",
    ALLERGEN_MARK: "an allergen",
}


@dataclass(eq=False)
class Column:
    """A column of a sheet, and how its cells are read."""

    heading: str
    field: str = ""
    """One of `COLUMN_FIELDS`; empty until it is assigned."""
    cells: Sequence[Cell] = ()
    unit: str = ""
    """For a price, "cents" or nothing; for energy, "kcal", "kJ" or nothing."""
    symbols: Sequence[currencies.CurrencySymbol] = ()
    decimal_separators: frozenset[str] = frozenset()
    allergen: str = ""
    """The allergen that a mark stands for."""
    warning: str = ""

    @property
    def meaning(self) -> Heading:
        """What the heading names."""
        return classify_heading(self.heading)

    @property
    def has_values(self) -> bool:
        """Whether any cell is not empty."""
        return any(cell != "" for cell in self.cells)

    @property
    def has_only_marks(self) -> bool:
        """Whether every cell is a mark or empty."""
        return all(parse_mark(cell) is not None for cell in set(self.cells))

    @property
    def custom_field(self) -> str:
        """The field that stores the cells as custom values."""
        return CUSTOM_PREFIX + self.heading.removeprefix(CUSTOM_PREFIX)

    @property
    def target_field(self) -> str:
        """The field in an update's mask."""
        return {"custom": self.custom_field, ALLERGEN_MARK: "allergens"}.get(self.field, self.field)


def format_heading(cell: Cell, index: int) -> str:
    """Return the name of the column at `index`, whose heading `cell` can be empty."""
    return str(cell) or f"column {index + 1}"


def map_columns(table: Table, assignments: Sequence[tuple[str, str]]) -> list[Column]:
    """Return the columns of `table`. `assignments` are the user's pairs of field and heading."""
    columns = [
        Column(format_heading(heading, index), cells=[row[index] for row in table.rows.values()])
        for index, heading in enumerate(table.headings)
    ]
    _apply_assignments(columns, assignments)
    assigned_columns = {column for column in columns if column.field}
    for name in vocabulary.TERMS_BY_FIELD:
        _assign_text_field(columns, name)
    _assign_number_field(columns, "price")
    _assign_number_field(columns, "kcal")
    _assign_allergens(columns)
    for index, column in enumerate(columns):
        if not column.field and table.headings[index] == "":
            _ignore_unnamed_column(column, columns[index - 1].target_field if index else "")
        column.field = column.field or "custom"
    _check_custom_columns(columns, assigned_columns)
    for column, next_column in pairwise(columns):
        if column.field == "price" and next_column not in assigned_columns:
            _check_no_split_price(column, next_column)
    for column in columns:
        if column.field in (*PRICE_FIELDS, "kcal"):
            _read_units(column)
        if column.field == "kcal" and not column.unit and column in assigned_columns:
            column.unit = "kcal"
    return columns


def _apply_assignments(columns: list[Column], assignments: Sequence[tuple[str, str]]) -> None:
    for name, heading in assignments:
        if name not in COLUMN_FIELDS:
            raise BadTable(f"--column: expected one of {', '.join(COLUMN_FIELDS)}, got {name!r}")
        key = normalize_text(heading)
        matches = [
            column
            for number, column in enumerate(columns, 1)
            if key in (normalize_text(column.heading), f"column {number}")
        ]
        if not matches:
            raise BadTable(f"--column: no heading is {heading!r}; it has {_format_list(columns)}")
        for column in matches:
            if column.field not in ("", name):
                raise BadTable(f"--column: {heading!r} is both {column.field} and {name}")
            column.field = name
        assigned = [column for column in columns if column.field == name]
        if len(assigned) > 1 and name not in _REPEATABLE_FIELDS:
            raise BadTable(
                f"--column: {name} takes one column, got {_format_list(assigned)}; "
                f"a column can also be named by its number, as in '{name}=column 3'"
            )


def _get_candidates(columns: list[Column], name: str) -> list[Column]:
    return [column for column in columns if not column.field and column.meaning.field == name]


def _is_assigned(columns: list[Column], name: str) -> bool:
    return any(column.field == name for column in columns)


def _assign_text_field(columns: list[Column], name: str) -> None:
    candidates = _get_candidates(columns, name)
    if name not in _REPEATABLE_FIELDS and candidates:
        if _is_assigned(columns, name):
            return

        def get_rank(column: Column) -> tuple[bool, int]:
            # "Article" beside "Title" can be a column of numbers.
            is_numeric = name == "label" and not any(re.search(r"\D", str(c)) for c in column.cells)
            return is_numeric, column.meaning.rank

        best_rank = min(map(get_rank, candidates))
        candidates = [column for column in candidates if get_rank(column) == best_rank]
        if len(candidates) > 1:
            raise _create_ambiguity_error(candidates, name)
    for column in candidates:
        column.field = name


def _assign_number_field(columns: list[Column], name: str) -> None:
    similar = _get_candidates(columns, name)
    if similar and not _is_assigned(columns, name):
        numeric = [c for c in similar if any(re.search(r"\d", str(cell)) for cell in c.cells)]
        certain = [column for column in similar if column.meaning.is_certain]
        candidates = [
            column
            for column in similar
            if (column in certain and column.has_values)
            or (column in numeric and not column.meaning.is_excluded)
        ] or certain[:1]
        if name == "kcal":  # The same energy is often in both units.
            in_kcal = [c for c in candidates if c in certain and _get_energy_unit(c) == "kcal"]
            candidates = in_kcal or candidates
        if any(column.cells != candidates[0].cells for column in candidates):
            raise _create_ambiguity_error(candidates, name)
        if chosen := next((column for column in candidates if column in certain), None):
            chosen.field = name
        elif candidates or numeric:
            raise _create_uncertainty_error((candidates or numeric)[0], name)
    for column in (column for column in similar if not column.field):
        if name == "price" and vocabulary.PURCHASE_WORDS.intersects(split_words(column.heading)):
            _ignore_purchase_price(column)
        else:
            _keep_as_custom(column)


def _assign_allergens(columns: list[Column]) -> None:
    for column in _get_candidates(columns, "allergens"):
        has_marks = column.has_only_marks and any(map(parse_mark, column.cells))
        if column.meaning.is_excluded or not (column.meaning.is_certain or column.has_values):
            _keep_as_custom(column)
        elif re.search(r": *\w", column.heading) and has_marks:  # Such as "Allergen: Kiwi".
            column.field = ALLERGEN_MARK
        elif column.meaning.is_certain:
            column.field = "allergens"
        else:
            raise _create_uncertainty_error(column, "allergens")
    candidates = _get_candidates(columns, ALLERGEN_MARK)
    is_matrix = sum(column.meaning.is_certain for column in candidates) > 1
    for column in candidates:
        if column.meaning.is_certain:
            column.field = ALLERGEN_MARK
        elif column.meaning.is_excluded or not (column.has_only_marks or is_matrix):
            _keep_as_custom(column)
        elif is_matrix:
            column.field = ALLERGEN_MARK
        else:
            raise _create_uncertainty_error(column, ALLERGEN_MARK)
    indices = [index for index, column in enumerate(columns) if column.field == ALLERGEN_MARK]
    unknown_columns = {
        column
        for column in columns
        if not (column.field or column.heading == column.custom_field)
        and column.has_only_marks
        and (column.has_values if indices else not {"x", "X", "✓", "✔"}.isdisjoint(column.cells))
    }
    # Menus in Central Europe name the allergens by letter or number.
    code_columns = {c for c in unknown_columns if re.fullmatch("[A-R]|[0-9]{1,2}", c.heading)}
    for index, column in enumerate(columns):
        if column.field == ALLERGEN_MARK:
            column.allergen = _get_allergen_name(column.heading)
        elif column in unknown_columns:
            is_enclosed = bool(indices) and indices[0] < index < indices[-1]
            if is_enclosed or (len(code_columns) > 1 and column in code_columns):
                raise _create_uncertainty_error(column, ALLERGEN_MARK)
            column.warning = (
                f"The column {column.heading!r} has marks, but is not a known allergen, so it is "
                f"a custom value. If it is one, pass "
                f"{format_column_option('allergen', column.heading)}."
            )


def _get_allergen_name(heading: str) -> str:
    """Return `Milk` for `Milk`, `Contains milk?`, `Allergen: Milk` and `Allergens (Milk)`."""
    if heading in vocabulary.NO_ALLERGENS_TEXTS:
        return NO_ALLERGENS
    heading = " ".join(re.sub(r"(?i)[(\[](x|y(es)?/no?|j/n)[)\]]|\?", "", heading).split())
    match = re.fullmatch(r"([^\W_]+)[\s:_-]+(?:\((.+)\)|(.+))", heading)
    if match and (match[1] in vocabulary.ALLERGEN_WORDS or match[1] in vocabulary.CONTAINS_WORDS):
        return match[2] or match[3]
    return heading


def _keep_as_custom(column: Column) -> None:
    column.field = "custom"
    if column.has_values:
        column.warning = (
            f"The column {column.heading!r} looks like {_NOUNS[column.meaning.field]}, but is "
            "kept as a custom value, which kiosks get. "
            f"{format_column_option('ignore', column.heading)} omits it."
        )


def _ignore_purchase_price(column: Column) -> None:
    column.field = "ignore"
    if column.has_values:
        column.warning = (
            f"The column {column.heading!r} looks like a purchase price, so it is ignored. "
            f"{format_column_option('custom', column.heading)} keeps it, and gives it to kiosks."
        )


def _ignore_unnamed_column(column: Column, previous_field: str) -> None:
    column.field = "ignore"
    if column.has_values and previous_field in (*PRICE_FIELDS, "kcal", "allergens"):
        raise BadTable(
            f"{column.heading} has values but no heading; is a comma in the {previous_field} "
            f"unquoted? Add a heading, or pass {format_column_option('ignore', column.heading)}"
        )
    if column.has_values:
        column.warning = f"The values in {column.heading} are ignored, as it has no heading."


def _check_custom_columns(columns: list[Column], assigned_columns: set[Column]) -> None:
    has_price, fields = _is_assigned(columns, "price"), set()
    for column in (column for column in columns if column.field == "custom"):
        if column.custom_field in fields:
            raise BadTable(f"it has the same heading twice: {column.heading[:60]!r}")
        fields.add(column.custom_field)
        is_explicit = column in assigned_columns or column.heading == column.custom_field
        if not (has_price or is_explicit) and _has_only_prices(column):
            raise _create_uncertainty_error(column, "price")


def _check_no_split_price(prices: Column, next_column: Column) -> None:
    """Raise `BadTable` if an unquoted decimal comma has moved cents into a column of words."""
    is_free_text = next_column.field in ("custom", "description")
    if not is_free_text or not any(re.fullmatch(r"\D+", str(c)) for c in next_column.cells):
        return
    for price, text in zip(prices.cells, next_column.cells, strict=True):
        if isinstance(price, str) and re.fullmatch(r"\D{0,4}\d+,\d\d", joined := f"{price},{text}"):
            raise BadTable(
                f"the price {price!r} is followed by {text!r} under {next_column.heading!r}; is "
                f"{joined} unquoted? If not, pass "
                f"{format_column_option(next_column.field, next_column.heading)}"
            )


def _has_only_prices(column: Column) -> bool:
    """Return whether the values are numbers with a currency."""
    matches = (
        re.fullmatch(r"([^\d\s]{0,4})\s?\d[\d.,]*\s?([^\d\s]{0,4})", str(cell))
        for cell in column.cells
        if cell != ""
    )
    return column.has_values and all(
        match and currencies.find_symbol(match[1] + match[2]) for match in matches
    )


def _get_energy_unit(column: Column) -> str:
    """Return "kcal" or "kJ"; "" if the heading has neither or both."""
    for text in (column.heading.removeprefix(remove_brackets(column.heading)), column.heading):
        words = split_words(text)  # The brackets decide in "Calories (kJ)".
        is_kcal = vocabulary.KCAL_WORDS.intersects(words)
        if is_kcal != vocabulary.KILOJOULE_WORDS.intersects(words):
            return "kcal" if is_kcal else "kJ"
    return ""


def _read_units(column: Column) -> None:
    """Set what the heading and the other cells say about each number in `column`."""
    words, is_energy = split_words(column.heading), column.field == "kcal"
    other_units = [vocabulary.OTHER_ENERGY_UNITS]
    if not is_energy:
        other_units = [vocabulary.SCALE_UNITS, vocabulary.KCAL_WORDS, vocabulary.KILOJOULE_WORDS]
    if (
        has_quantity_unit(column.heading)
        or "(%)" in column.heading
        or any(units.intersects(words) for units in other_units)
    ):
        raise BadTable(
            f"the unit of the column {column.heading!r} is not supported: expected the "
            f"{column.field} of one item. Convert it, or pass "
            f"{format_column_option('custom', column.heading)}"
        )
    column.decimal_separators = frozenset(find_decimal_separators(column.cells, is_energy))
    if is_energy:
        column.unit = _get_energy_unit(column)
        return
    column.symbols = currencies.find_heading_symbols(column.heading)
    if vocabulary.MINOR_UNITS.intersects(words) or _MINOR_UNIT_SYMBOL.search(column.heading):
        column.unit = "cents"
    if vocabulary.NET_WORDS.intersects(words):
        column.warning = f"The column {column.heading!r} is charged as it is, with no tax added."


def _format_list(columns: list[Column]) -> str:
    return ", ".join(repr(column.heading[:60]) for column in columns[:12])


def _create_ambiguity_error(columns: list[Column], name: str) -> BadTable:
    return BadTable(
        f"several columns could be the {name}: {_format_list(columns)}. Select one, as in "
        f"{format_column_option(name, columns[0].heading)}"
    )


def _create_uncertainty_error(column: Column, name: str) -> BadTable:
    if name in ("price", "kcal"):
        _read_units(Column(column.heading, name))  # An unsupported unit is the better explanation.
    return BadTable(
        f"the column {column.heading!r} looks like {_NOUNS[name]}, but that is not certain. Pass "
        f"{format_column_option(name, column.heading)}, or else "
        f"{format_column_option('custom', column.heading)}"
    )
