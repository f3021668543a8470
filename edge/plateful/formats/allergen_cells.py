"""Parsing of allergens from a cell with a list, or from a mark in an allergen's own column."""

import re

from plateful.errors import BadTable
from plateful.formats import heading_vocabulary as vocabulary
from plateful.formats.tables import Cell, format_column_option

NO_ALLERGENS = "none"
"""The entry that states that there are no allergens."""
_DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2212"
_CHECK_MARKS = "✓✔☑✅√●•■⚫🗸\u00d7+*\uf0fcü"
"""The last two are a check mark in the font Wingdings."""
_EMPTY_BOXES = "☐□"
_LIST_ENTRY = re.compile(
    r"(?:\((?:[^()]|\([^()]*\))*\)|\[[^\[\]]*\]|\uff08[^\uff08\uff09]*\uff09"
    r"|\bw/|[^,;|/\r\n•\u3001\uff0c\uff1b])+"
)
"""Text up to a separator that is outside brackets."""


def parse_allergen_list(cell: Cell) -> list[str]:
    """Return the entries of `cell`: none if it states nothing, and `NO_ALLERGENS` for "None"."""
    text = str(cell).strip()
    if not isinstance(cell, str) and "." in text:
        raise BadTable(f"a spreadsheet has turned the allergens into the number {text}")
    if re.fullmatch(r"""\[\s*(["'][^\[\]]*["'])?\s*\]""", text):  # A JSON or Python list.
        text = re.sub(r"""^\[\s*["']?|["']?\s*\]$|["'](?=\s*,)|(?<=,)\s*["']""", "", text)
    # A formula that refers to an empty cell gives 0.
    if text in vocabulary.UNKNOWN_TEXTS or text == "0" or not text.strip("?"):
        return []
    if text in vocabulary.NO_TEXTS and len(text) > 1:  # A single character is a legend's code.
        return [NO_ALLERGENS]
    if not text.strip(f"{_CHECK_MARKS}xX") or (text in vocabulary.YES_TEXTS and len(text) > 1):
        raise BadTable(f"expected a list of allergens, got the mark {text!r}")
    return [
        NO_ALLERGENS
        if not entry.strip(_DASHES) or entry in vocabulary.NO_ALLERGENS_TEXTS
        else entry
        for match in _LIST_ENTRY.finditer(text)
        if (entry := " ".join(match[0].split()))
    ]


def parse_mark(cell: Cell) -> bool | None:
    """Return whether `cell` marks its column as applying, or None if it is not a mark."""
    text = str(cell).replace("\ufe0f", "")
    if text and not text.strip(_CHECK_MARKS):
        return True
    if not text.strip(_DASHES + _EMPTY_BOXES):
        return False
    if not re.fullmatch(r"\w+\.?", text):  # Such as "(x)" or "no?", which qualify the mark.
        return None
    if text in vocabulary.NO_TEXTS or text in vocabulary.NO_ALLERGENS_TEXTS:
        return False
    return True if text in vocabulary.YES_TEXTS or text in vocabulary.CONTAINS_WORDS else None


def parse_allergen_mark(cell: Cell, allergen: str) -> list[str]:
    """Return the entry, if any, for `cell` in the column of `allergen`."""
    if (is_marked := parse_mark(cell)) is not None:
        return [allergen] * is_marked
    words = vocabulary.split_words(text := str(cell))
    if text.casefold() == "(x)":
        return [f"{allergen} (may contain)"]
    is_detail = vocabulary.ALLERGEN_NAMES.intersects(words) or vocabulary.TRACE_WORDS.intersects(
        words
    )
    if is_detail and not vocabulary.is_negated(words):
        return [allergen if words == vocabulary.split_words(allergen) else f"{allergen} ({text})"]
    raise BadTable(
        f"expected x, yes, no or nothing under the allergen {allergen!r}, got {text[:30]!r}; "
        f"if the column is not an allergen, pass {format_column_option('custom', allergen)}"
    )
