"""Recognition of what a heading of a sheet of attributes names, and of the heading row."""

import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from plateful.domain.attributes import CUSTOM_PREFIX
from plateful.formats import currencies
from plateful.formats import heading_vocabulary as vocabulary
from plateful.formats.allergen_cells import parse_mark
from plateful.formats.heading_vocabulary import split_words
from plateful.formats.tables import Cell, HeadingRow, Rows

ALLERGEN_MARK = "allergen"
"""The field of a column that has one allergen's marks."""
_MAX_HEADING_LENGTH = 200
"""A heuristic. Longer text is not searched for words."""


@dataclass(frozen=True)
class Heading:
    """What a heading's text says about its column."""

    field: str = ""
    """The field that it names or resembles; empty for any other text."""
    is_certain: bool = True
    """False if it has further words that can change the meaning."""
    is_excluded: bool = False
    """Whether those words say that it is something else, as in "Cost price" or "Gluten free"."""
    rank: int = 0
    """Of several columns for a text field, the one with the lowest rank is used."""


def remove_brackets(text: str) -> str:
    """Return `text` up to its first bracket: `Price` for `Price (EUR)`."""
    return re.split(r"(?<=.)[(\[\uff08]", text, maxsplit=1)[0].strip()


@functools.lru_cache(4096)
def classify_heading(text: str) -> Heading:
    """Return what the heading `text` names."""
    if text.startswith(CUSTOM_PREFIX) or len(text) > _MAX_HEADING_LENGTH:
        return Heading()
    name = re.sub(r"[0-9.,]+ ?%", "", remove_brackets(text))  # A tax rate.
    words = split_words(text)
    symbols = currencies.find_heading_symbols(name)
    units = {word for symbol in symbols for word in split_words(symbol.text)}
    name_words = [word for word in split_words(name) if word not in units]
    for field, terms in vocabulary.TERMS_BY_FIELD.items():
        rank = terms.get_rank(" ".join(name_words) if field == "pinned_price" else name)
        if rank is not None:
            return Heading(field, rank=rank)
    if field := _find_misspelled_field(name_words):
        return Heading(field, is_certain=False)

    def has_only(*term_sets: vocabulary.Terms) -> bool:
        return all(
            word in vocabulary.FILLER_WORDS or any(word in terms for terms in term_sets)
            for word in name_words
        )

    if vocabulary.PRICE_WORDS.intersects(words) or (symbols and not name_words):
        is_certain = has_only(
            vocabulary.PRICE_WORDS,
            vocabulary.PRICE_QUALIFIERS,
            vocabulary.NET_WORDS,
            vocabulary.SALE_WORDS,
            vocabulary.MINOR_UNITS,
        )
        is_excluded = vocabulary.OTHER_PRICE_WORDS.intersects(words)
        code = re.search(r"\(([A-Z]{3})\)", text)
        if code and not (currencies.find_symbol(code[1]) or code[1] in ("NET", "TTC", "VAT")):
            is_certain = False
        return Heading("price", is_certain and not is_excluded, is_excluded)
    energy_terms = (vocabulary.KCAL_WORDS, vocabulary.KILOJOULE_WORDS, vocabulary.ENERGY_WORDS)
    if any(terms.intersects(words) for terms in energy_terms):
        is_per_quantity = has_quantity_unit(text)
        is_certain = has_only(*energy_terms, vocabulary.ENERGY_QUALIFIERS) and "%" not in text
        return Heading("kcal", is_certain and not is_per_quantity, is_per_quantity)
    list_terms = (vocabulary.ALLERGEN_WORDS, vocabulary.CONTAINS_WORDS, vocabulary.TRACE_WORDS)
    is_mark = vocabulary.ALLERGEN_NAMES.intersects(words)
    if text in vocabulary.NO_ALLERGENS_TEXTS:
        return Heading(ALLERGEN_MARK, is_certain=False)
    if is_mark or vocabulary.ALLERGEN_WORDS.intersects(words) or _is_list_heading(name_words):
        name_words = [word for word in name_words if len(word) > 1 and not word.isdigit()]
        is_excluded = (
            vocabulary.is_negated(words) or text.partition(":")[0] in vocabulary.FREE_FROM_HEADINGS
        )
        is_certain = has_only(
            *list_terms, vocabulary.ALLERGEN_NAMES, vocabulary.ALLERGEN_QUALIFIERS
        )
        field = ALLERGEN_MARK if is_mark else "allergens"
        return Heading(field, is_certain and not is_excluded, is_excluded)
    if vocabulary.AMOUNT_WORDS.intersects(words) or (
        re.search("[€£$¥]|\\b(EUR|USD|GBP|CHF)\\b", text) and name_words
    ):
        return Heading("price", is_certain=False, is_excluded=True)
    return Heading()


def _find_misspelled_field(words: list[str]) -> str:
    """Return the field whose usual heading `words` is with its letters transposed, or ""."""
    for heading, field in ("price", "price"), ("calories", "kcal"), ("allergens", "allergens"):
        text = "".join(words)
        if text != heading and text[:1] == heading[0] and sorted(text) == sorted(heading):
            return field
    return ""


def _is_list_heading(words: list[str]) -> bool:
    """Return whether `words` are such as "Contains" or "May contain traces of"."""
    words = [word for word in words if word not in vocabulary.FILLER_WORDS]
    return words not in ([], ["may"]) and all(
        word in vocabulary.CONTAINS_WORDS or word in vocabulary.TRACE_WORDS for word in words
    )


def has_quantity_unit(text: str) -> bool:
    """Return whether the heading `text` has a unit of weight or volume, as in `per 100 g`."""
    words = split_words(text)
    return vocabulary.QUANTITY_UNITS.intersects(words) or bool(
        re.search(r"(?i)(/|\b(per|pro|par|por) ) ?([0-9]|l\b(?!'))", text)
    )


def normalize_text(text: str) -> str:
    """Return the form in which a heading is compared with a `--column` argument."""
    return " ".join(text.split()).casefold()


def find_heading_row(
    rows: Rows, label_headings: Collection[str], min_column_count: int
) -> HeadingRow | None:
    """Return the first row with a label's heading, preferring one that names other fields.

    `label_headings`, if any, replace the usual ones.
    """
    candidates = []
    for index, row in enumerate(rows):
        texts = [str(cell) for cell in row]
        headings = [classify_heading(text) for text in texts]
        label_indices = [
            column
            for column, text in enumerate(texts)
            if (
                normalize_text(text) in label_headings
                if label_headings
                else headings[column].field == "label"
            )
        ]
        if label_indices and (cell_count := len(row) - row.count("")) >= min_column_count:
            fields = {heading.field for heading in headings if heading.is_certain} - {"", "label"}
            rank = 2 if fields else int(cell_count > 1)
            candidates.append((rank, len(fields), index, label_indices))
    if not candidates:
        return None
    best = max(candidates, key=lambda candidate: candidate[0])
    # A row of group names, such as "Product" and "Price", can be above the headings.
    rank, _, index, label_indices = next(
        (other for other in candidates if other[2] == best[2] + 1 and other[1] > best[1]), best
    )
    cells = rows[index]
    if index + 1 < len(rows) and _is_subheading_row(rows[index + 1], label_indices):
        return HeadingRow(_merge_subheadings(cells, rows[index + 1]), index + 1, rank)
    if index:
        cells = _merge_group_names(rows[index - 1], cells, rows[index + 1 :])
    return HeadingRow(cells, index, rank)


def _is_subheading_row(row: list[Cell], label_indices: list[int]) -> bool:
    """Return whether `row` has units or further headings, and so no label and no values."""
    texts = [str(cell) for cell in row if cell != ""]
    return (
        bool(texts)
        and all(index >= len(row) or row[index] == "" for index in label_indices)
        and sum(classify_heading(text).field == ALLERGEN_MARK for text in texts) != 1
        and not any(re.search("[0-9]", text) and not has_quantity_unit(text) for text in texts)
    )


def _pair_with_groups(
    upper_row: list[Cell], lower_row: list[Cell]
) -> Iterator[tuple[str, str, str]]:
    """Yield each column's upper cell, the upper cell that spans it, and its lower cell."""
    group = ""
    for upper, lower in zip_longest(map(str, upper_row), map(str, lower_row), fillvalue=""):
        group = upper or group
        yield upper, group, lower


def _is_allergen_group(text: str) -> bool:
    return classify_heading(text).field == "allergens" or text in vocabulary.FREE_FROM_HEADINGS


def _merge_subheadings(heading_row: list[Cell], lower_row: list[Cell]) -> list[Cell]:
    """Return headings such as `Price (EUR)` and `Allergens: Milk`."""
    headings: list[Cell] = []
    for upper, group, lower in _pair_with_groups(heading_row, lower_row):
        if not lower:
            headings.append(upper)
        elif _is_allergen_group(group):
            headings.append(f"{group}: {lower}")
        elif not group or (not upper and classify_heading(lower).field):
            headings.append(lower)
        else:
            headings.append(f"{group} ({lower.strip('()[]')})")
    return headings


def _merge_group_names(upper_row: list[Cell], heading_row: list[Cell], body: Rows) -> list[Cell]:
    """Return `heading_row` with the names above it that change a column's meaning.

    A name in the first column is the sheet's title.
    """
    headings = list(heading_row)
    has_price = any(classify_heading(str(cell)).field == "price" for cell in heading_row)
    groups = _pair_with_groups(["", *upper_row[1:]], heading_row)
    for index, (_, group, heading) in enumerate(groups):
        if not (group and heading):
            continue
        field = classify_heading(heading).field
        if _is_allergen_group(group) and field in ("", ALLERGEN_MARK):
            cells = (row[index] for row in body if index < len(row))
            if field or all(parse_mark(cell) is not None for cell in cells):
                headings[index] = f"{group}: {heading}"
        elif field in ("price", "kcal") and has_quantity_unit(group):
            headings[index] = f"{heading} ({group})"
        elif not (field or has_price) and classify_heading(group).field == "price":
            headings[index] = f"{group} {heading}"
    return headings
