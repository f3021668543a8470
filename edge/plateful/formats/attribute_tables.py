"""Parsing of one class's attributes from a row of a spreadsheet or from typed text."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from plateful import limits
from plateful.domain import names
from plateful.domain.attributes import (
    CUSTOM_PREFIX,
    PRICE_FIELDS,
    STANDARD_FIELDS,
    Attributes,
    format_value,
    is_valid_gtin,
)
from plateful.errors import BadTable
from plateful.formats import allergen_cells, currencies, number_cells
from plateful.formats import heading_vocabulary as vocabulary
from plateful.formats.attribute_columns import Column
from plateful.formats.attribute_headings import ALLERGEN_MARK
from plateful.formats.tables import UNCOMPUTED_FORMULA, Cell, normalize_heading
from plateful.v1.technician_pb2 import AttributesUpdate

_FIELD_BY_KEY = {field: field for field in STANDARD_FIELDS} | {
    "calories": "kcal",
    "allergen": "allergens",
    "allergies": "allergens",
    "by name": "by_name",
    "pinned price": "pinned_price",
    **dict.fromkeys(("barcode", "gtin", "ean"), "barcodes"),
}
_ERROR_VALUE = re.compile(r"#(N/[AD]|NV|N/B|[¡¿]?[A-ZÄÖÜ/0]{3,12}[!?]|##+)|Err:5[0-9]{2}")
"""Such as #N/A, #REF! and #WERT!, in Excel and LibreOffice."""
_DATE_VALUE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2} 00:00:00")
"""An xlsx date, which is what Excel makes of `1/3` or `3-4`."""
_ROUNDED_CODE = re.compile(r"[1-9][0-9]{5}0{6,}")
"""A code of 12 or more digits after Excel has saved its six significant ones."""


def parse_field_name(key: str) -> str:
    """Return the standard field that the typed `key` names, or else a custom field's name."""
    return _FIELD_BY_KEY.get(normalize_heading(key), f"{CUSTOM_PREFIX}{key}")


def parse_attributes_update(
    label: str, cells: Mapping[str, Cell], device_currency: str = ""
) -> AttributesUpdate:
    """Return the update of class `label` for `cells`, the user's input by field name.

    An ambiguous currency symbol must be able to denote `device_currency`, if that is given.
    """
    row = [
        (Column(name, name if name in STANDARD_FIELDS else "custom", unit=_get_unit(name)), cell)
        for name, cell in cells.items()
    ]
    return RowParser(device_currency, is_spreadsheet=False).parse_row(label, row, Attributes())


def _get_unit(field: str) -> str:
    return "kcal" if field == "kcal" else ""


class RowParser:
    """A parser of the rows of one request, whose prices must be in one currency."""

    def __init__(self, device_currency: str, is_spreadsheet: bool) -> None:
        self._resolver = currencies.CurrencyResolver(device_currency)
        self._is_spreadsheet = is_spreadsheet
        self.labels_by_warning: dict[str, list[str]] = {}

    def parse_row(
        self, label: str, row: Iterable[tuple[Column, Cell]], stored: Attributes
    ) -> AttributesUpdate:
        """Return the update of class `label`, whose attributes are now `stored`."""
        label = names.normalize_name(label)
        values: dict[str, Any] = {}
        price_cells, stored_values = [], stored.to_values()
        for column, cell in row:
            name, text = column.target_field, str(cell).strip()
            values.setdefault(name, None)
            if column.field == "custom":
                values[name] = str(cell) or None
            elif not text:
                continue
            elif len(text) > limits.MAX_ATTRIBUTES_BYTES:
                raise BadTable(f"the {name} is over {limits.MAX_ATTRIBUTES_BYTES:,} characters")
            elif name in PRICE_FIELDS:
                check_computed(text, name)
                price_cells.append((column, cell))
            elif column.field in ("sku", "barcodes") and text == format_value(
                stored_values.get(name)
            ):
                values[name] = stored_values[name]  # Even if it looks rounded.
            else:
                check_computed(text, name)
                self._parse_cell(label, column, cell, values)
        currency = self._parse_prices(label, price_cells, values)
        if allergens := values.get("allergens"):
            values["allergens"] = _combine_allergens(allergens)
        elif "allergens" in values:
            values["allergens"] = None
        attributes = Attributes.from_values(values | {"currency": currency})
        return AttributesUpdate(label=label, attributes=attributes.to_message(), fields=values)

    def add_warning(self, warning: str, label: str) -> None:
        """Record that `warning` applies to the class `label`."""
        self.labels_by_warning.setdefault(warning, []).append(label)

    def _parse_cell(self, label: str, column: Column, cell: Cell, values: dict[str, Any]) -> None:
        name, text = column.target_field, str(cell).strip()
        if column.field == ALLERGEN_MARK:
            entries = allergen_cells.parse_allergen_mark(cell, column.allergen)
            values[name] = [*(values[name] or ()), *entries]
        elif name == "allergens":
            entries = allergen_cells.parse_allergen_list(cell)
            if vocabulary.TRACE_WORDS.intersects(vocabulary.split_words(column.heading)):
                entries = [
                    f"{entry} ({column.heading.lower()})"
                    for entry in entries
                    if entry != allergen_cells.NO_ALLERGENS
                ]
            values[name] = [*(values[name] or ()), *entries]
        elif name == "kcal":
            if text.strip("-\u2013\u2014") and text not in vocabulary.UNKNOWN_TEXTS:
                values[name] = number_cells.parse_kcal(cell, column.unit, column.decimal_separators)
        elif name == "by_name":
            if (is_marked := allergen_cells.parse_mark(cell)) is None:
                raise BadTable(f"expected yes or no for {name}, got {text[:30]!r}")
            values[name] = is_marked
        elif name == "barcodes":
            self._parse_barcodes(label, column, text, values)
        elif name == "sku" and self._is_spreadsheet:
            values[name] = _restore_code(text, "SKU")
        else:
            values[name] = str(cell)

    def _parse_barcodes(
        self, label: str, column: Column, text: str, values: dict[str, Any]
    ) -> None:
        if re.fullmatch(r"[0-9]{1,3}([.,][0-9]{3}){2,4}", text):  # With thousands separators.
            text = re.sub("[.,]", "", text)
        is_one_number = re.fullmatch(r"[0-9](,[0-9]+)?[Ee]\+[0-9]+|[0-9]+,0+", text)
        for part in [text] if is_one_number else re.split(r"[,;|\r\n]", text):
            code = part.strip()
            if self._is_spreadsheet:
                code = _restore_code(code, "barcode")
            if is_valid_gtin(digits := re.sub(r"[\s-]", "", code)):
                code = digits
            elif len(code) == 11 and is_valid_gtin(f"0{code}"):  # A UPC that was a number.
                code = f"0{code}"
            elif self._is_spreadsheet and code and not re.fullmatch(r"[0-9]{7,14}", code):
                # Point-of-sale systems also keep their own short codes in this column.
                values[column.custom_field] = text
                self.add_warning(
                    f"The {column.heading!r} is not a GTIN, so it is kept as a custom value", label
                )
                continue
            if code and code not in (barcodes := values["barcodes"] or []):
                values["barcodes"] = [*barcodes, code]

    def _parse_prices(
        self, label: str, cells: list[tuple[Column, Cell]], values: dict[str, Any]
    ) -> str:
        """Set the prices in `values`, and return the code of their currency, if it is stated."""
        currency_text = (values.get("currency") or "").strip()
        symbols = [currencies.parse_symbol(currency_text)] if currency_text else []
        numbers = []
        for column, cell in cells:
            if self._is_spreadsheet and str(cell) in vocabulary.VARIABLE_PRICE_TEXTS:
                self.add_warning("The price is variable, so none is stored", label)
                continue
            number = number_cells.parse_number(cell, column.field)
            for unit in number.units:
                if not (symbol := currencies.find_unit_symbol(unit)):
                    raise BadTable(
                        f"the {column.field} {number.text!r} is not a number: "
                        f"{unit!r} is not an ISO 4217 code such as EUR"
                    )
                symbols.append(symbol)
            symbols += column.symbols
            numbers.append((column, number))
        currency = self._resolver.resolve_symbols(symbols)
        for column, number in numbers:
            codes = self._resolver.find_codes(symbols)
            price = number_cells.resolve_price(
                number, column.field, column.decimal_separators, codes
            )
            if column.unit == "cents":
                if price % 1 or number.units:
                    raise BadTable(f"the price {number.text!r} is not a whole number of cents")
                price /= Decimal(100)
            values[column.field] = number_cells.format_price(price)
        if currency_text and not currency:
            if not numbers:
                raise BadTable(
                    f"the currency {currency_text!r} is ambiguous: write its ISO 4217 code"
                )
            del values["currency"]  # Otherwise the stored currency would be cleared.
        return currency


def check_computed(text: str, field: str) -> None:
    """Raise `BadTable` if a spreadsheet has put an error or a date in place of the value `text`."""
    if text == UNCOMPUTED_FORMULA:
        raise BadTable(
            f"the {field} is a formula with no stored result; open the file in a spreadsheet "
            "program and save it"
        )
    if _ERROR_VALUE.fullmatch(text):
        raise BadTable(f"the {field} is the spreadsheet error {text[:30]}")
    if _DATE_VALUE.fullmatch(text):
        raise BadTable(f"a spreadsheet has turned the {field} into the date {text[:10]}")


def _combine_allergens(entries: list[str]) -> list[str]:
    """Return the distinct `entries`; an empty list if they state that there are no allergens."""
    distinct: dict[str, str] = {}
    for entry in entries:
        distinct.setdefault(entry.casefold(), entry)
    if distinct.pop(allergen_cells.NO_ALLERGENS, None) and distinct:
        raise BadTable(f"'none' contradicts the allergen {next(iter(distinct.values()))[:30]!r}")
    return list(distinct.values())


def _restore_code(text: str, noun: str) -> str:
    """Return an SKU or a barcode without what spreadsheets add, or raise if it has lost digits."""
    if match := re.fullmatch(r"""'([0-9]+)|="([^"]*)"|([0-9]{8,})[.,]0+""", text):
        text = match[1] or match[2] or match[3] or ""
    exponent_match = re.fullmatch(r"([0-9])[.,]?([0-9]*)[Ee]\+([0-9]{1,3})", text)
    if exponent_match and len(exponent_match[2]) == int(exponent_match[3]):
        text, exponent_match = exponent_match[1] + exponent_match[2], None
    if exponent_match or _ROUNDED_CODE.fullmatch(text):
        raise BadTable(
            f"a spreadsheet has rounded the {noun} {text[:30]!r}, as it does with long barcodes; "
            "format the column as text, and enter or export the codes again"
        )
    return text
