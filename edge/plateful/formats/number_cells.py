"""Parsing of prices and energy values, in any European or English number format."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

from babel.numbers import NumberFormatError, parse_decimal

from plateful.errors import BadTable
from plateful.formats import currencies
from plateful.formats import heading_vocabulary as vocabulary
from plateful.formats.tables import Cell

_KILOJOULES_PER_KCAL = Decimal("4.184")
_MAX_PLAUSIBLE_ENERGY = 20_000
"""Of one item, in kcal or kJ. A heuristic: `90.000` is 90 with three decimal places."""
_LOCALES_BY_DECIMAL_SEPARATOR = {".": ("en", "en_IN"), ",": ("de",)}
_MAX_CELL_LENGTH = 60
_UNIT = r"[^0-9\s.,+-]+\.?"
_NUMBER_WITH_UNITS = re.compile(
    rf"\+?(-?) ?({_UNIT})? ?(-?)([0-9]+|(?=[.,][0-9]))((?:[ '.,][0-9]+)*[.,]?) ?({_UNIT})?"
)


@dataclass(frozen=True)
class Number:
    """A cell's possible values by decimal separator, and the units beside it."""

    text: str
    values: dict[str, Decimal]
    units: list[str]

    def resolve_value(self, field: str, decimal_separators: Collection[str]) -> Decimal:
        """Return the value; an ambiguous one needs exactly one of `decimal_separators`."""
        if len(set(self.values.values())) == 1:
            return next(iter(self.values.values()))
        if len(decimal_separators) == 1:
            return self.values[next(iter(decimal_separators))]
        fraction, integer = sorted(self.values.values(), key=abs)
        raise BadTable(
            f"the {field} {self.text!r} is ambiguous: write {integer}, "
            f"or {fraction}0 for a fraction"
        )


def parse_number(cell: Cell, field: str) -> Number:
    """Return the number in the non-empty `cell`, or raise `BadTable` that names `field`."""
    if isinstance(cell, Decimal):
        if cell.is_finite() and abs(cell) < 10**12:
            return Number(str(cell), dict.fromkeys(".,", round(cell, 6)), [])
    elif len(cell) <= _MAX_CELL_LENGTH and (number := _parse_text(cell)):
        return number
    raise BadTable(f"the {field} {str(cell)[:30]!r} is not a number")


@functools.lru_cache(4096)
def _parse_text(cell: str) -> Number | None:
    if any(unicodedata.category(character) == "No" for character in cell):
        return None  # NFKC would turn a superscript into a further digit.
    text = unicodedata.normalize("NFKC", cell).replace("\u2019", "'")
    text = re.sub(" +", " ", re.sub("[\u2212\u2013\u2014]", "-", text)).strip()
    if re.fullmatch(r"-?[0-9]([.,][0-9]+)?[Ee][+-]?0?[0-9]", text):
        return Number(cell, dict.fromkeys(".,", Decimal(text.replace(",", "."))), [])
    text = re.sub(r"(?<=[0-9])([.,]) ?--?(?![0-9])", r"\g<1>00", text).removesuffix(":-")  # 3,-
    text = re.sub(r"^([0-9]+) ?€ ?([0-9]{2})$", r"\1,\2€", text)  # 3€50
    if not (match := _NUMBER_WITH_UNITS.fullmatch(text)):
        return None
    sign, prefix, inner_sign, first_digits, other_digits, suffix = match.groups()
    digits, values = sign + inner_sign + first_digits + other_digits, {}
    has_spaces = bool(re.search("[ ']", digits))
    for decimal_separator, group_separator in (".,", ",."):
        if has_spaces and group_separator in digits:
            continue
        grouped = re.sub("[ ']", group_separator, digits)
        if group_separator in grouped.partition(decimal_separator)[2]:
            continue
        for locale in _LOCALES_BY_DECIMAL_SEPARATOR[decimal_separator]:
            with suppress(NumberFormatError, ArithmeticError):
                values[decimal_separator] = parse_decimal(grouped, locale, strict=True)
                break
    if not values or any(abs(value) >= 10**12 for value in values.values()):
        return None
    return Number(cell, values, list(filter(None, (prefix, suffix))))


def find_decimal_separators(cells: Iterable[Cell], is_energy: bool = False) -> set[str]:
    """Return the decimal separators that the unambiguous numbers among `cells` have."""
    separators: set[str] = set()
    for cell in set(cells) - {""}:
        with suppress(BadTable):
            values = parse_number(cell, "").values
            if is_energy:
                values = {key: v for key, v in values.items() if v < _MAX_PLAUSIBLE_ENERGY}
            if len(values) == 1:
                separators |= values.keys()
    return separators


def format_price(price: Decimal) -> str:
    """Return `price` with two decimal places, or more if it has more significant ones."""
    return f"{price:.2f}" if price * 100 % 1 == 0 else f"{price.normalize():f}"


def resolve_price(
    number: Number, field: str, decimal_separators: Collection[str], codes: Collection[str]
) -> Decimal:
    """Return a price, by its column's `decimal_separators` or else its possible currencies."""
    if not decimal_separators and len(set(number.values.values())) > 1:
        group_separator = min(number.values, key=lambda key: abs(number.values[key]))
        if currencies.is_group_separator(group_separator, codes):
            return max(number.values.values(), key=abs)
    return number.resolve_value(field, decimal_separators)


def parse_kcal(cell: Cell, unit: str = "kcal", decimal_separators: Collection[str] = ()) -> float:
    """Return the energy in `cell` in kcal. `unit` is the column's: "kcal", "kJ" or "" for none."""
    if isinstance(cell, str) and (pair := re.fullmatch(r"(.+) ?[/(|] ?([^)]+)\)?", cell[:99])):
        units = {_get_energy_unit(part): part.strip() for part in pair.groups()}
        if units.keys() == {"kcal", "kJ"}:  # As on a package: 1046 kJ / 250 kcal
            cell, unit = units["kcal"], "kcal"
    number = parse_number(cell, "kcal")
    if not number.units and not unit:
        raise BadTable(f"the energy {number.text!r} has no unit: add (kcal) or (kJ) to its heading")
    for text in number.units:
        unit = unit or _get_energy_unit(text)
        if not unit or _get_energy_unit(text) != unit:
            raise BadTable(f"the energy {number.text!r} is not in {unit or 'kcal or kJ'}")
    if len(decimal_separators) != 1:  # Energy is not stated to three decimal places.
        plausible = {key: v for key, v in number.values.items() if v < _MAX_PLAUSIBLE_ENERGY}
        decimal_separators = sorted(plausible, key=plausible.__getitem__)[-1:]
    value = number.resolve_value("kcal", decimal_separators)
    return float(round(value / _KILOJOULES_PER_KCAL, 1) if unit == "kJ" else value)


def _get_energy_unit(text: str) -> str:
    words = vocabulary.split_words(text)[-1:]
    if vocabulary.KCAL_WORDS.intersects(words):
        return "kcal"
    return "kJ" if vocabulary.KILOJOULE_WORDS.intersects(words) else ""
