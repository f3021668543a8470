"""From the changed items of all shelves to those that were removed or added.

An item of a first image and one of a second cancel if they are probably one product that moved. The
constants are heuristics, chosen on synthetic pairs from coolers/teach.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import linear_sum_assignment

from plateful.detection.changed_items import ChangedItem
from plateful.domain.arrays import FloatArray
from plateful.recognition.bill import BillItem

MIN_CORRELATION = 0.85
"""On the synthetic pairs, 91% of moved items exceed this, and 0.2% of pairs with two labels."""
_MIN_MOVED_SCORE = 0.25
"""One box of a pair needs this score, since two regions of an empty shelf also correlate."""
_MOVE_PRIOR_ODDS = 6
"""The weight of one moved product, against a removal and an unrelated addition."""


@dataclass(frozen=True)
class ShelfItem:
    """A classified box in a changed region. `odds` are those that it shows an item."""

    shelf_index: int
    detection: ChangedItem
    item: BillItem
    odds: float

    @property
    def probabilities(self) -> dict[int, float]:
        """The probability of each candidate, by class id."""
        return {record.id: value for record, value in self.item.result.candidates}


@dataclass(frozen=True)
class NetChange:
    """The items that do not cancel, and the probabilities that their count and labels are right."""

    items: list[ShelfItem]
    count_confidence: float
    label_confidence: float


def _find_best_pairs(gains: FloatArray) -> list[tuple[int, int]]:
    """Return the one-to-one (row, column) pairs with positive `gains` and the largest sum."""
    rows, columns = linear_sum_assignment(gains.clip(0), maximize=True)
    return [
        (row, column) for row, column in zip(rows, columns, strict=True) if gains[row, column] > 0
    ]


def find_moved_items(items: Sequence[ChangedItem]) -> list[ChangedItem]:
    """Return the `items` that pair with one of another image by their pixels alone."""
    before, after = ([item for item in items if item.is_after == side] for side in (False, True))
    correlations = [
        max(a.score, b.score) >= _MIN_MOVED_SCORE and a.patch.compute_correlation(b.patch)
        for a, b in product(before, after)
    ]
    gains = np.reshape(correlations, (len(before), len(after))) - MIN_CORRELATION
    return [
        item for row, column in _find_best_pairs(gains) for item in (before[row], after[column])
    ]


def _compute_agreement(before: ShelfItem, after: ShelfItem) -> float:
    """Return the probability that two items have the same class."""
    others = after.probabilities
    return sum(value * others.get(key, 0) for key, value in before.probabilities.items())


def compute_net_change(items: Sequence[ShelfItem]) -> NetChange:
    """Return the most probable explanation of `items`.

    An explanation's weight is a product: 1 for a box that is no item, its `odds` for a removed or
    added item, and for a pair both odds, their agreement and the prior odds of a move. The
    confidence compares the best explanation with those that differ in one box or one pair.
    """
    moved = find_moved_items([item.detection for item in items if item.odds > 1])
    items = [item for item in items if item.detection not in moved]
    before, after = (
        [item for item in items if item.detection.is_after == side] for side in (False, True)
    )
    # Each pair's weight, relative to the best explanation of its two boxes alone.
    ratios = np.reshape(
        [
            _MOVE_PRIOR_ODDS * _compute_agreement(a, b) * min(a.odds, 1) * min(b.odds, 1)
            for a, b in product(before, after)
        ],
        (len(before), len(after)),
    )
    rows, columns = set(range(len(before))), set(range(len(after)))
    count_confidence = 1.0
    for row, column in _find_best_pairs(np.log(ratios + 1e-12)):
        a, b = before[row], after[column]
        agreement = _compute_agreement(a, b)
        no_change_weight = 1 + _MOVE_PRIOR_ODDS * agreement * a.odds * b.odds
        change_weight = a.odds + b.odds + (1 - agreement) * a.odds * b.odds
        count_confidence *= no_change_weight / (no_change_weight + change_weight)
        rows.remove(row)
        columns.remove(column)
    count_confidence /= 1 + sum(ratios[pair] for pair in product(rows, columns))
    unpaired = [*(before[row] for row in sorted(rows)), *(after[i] for i in sorted(columns))]
    count_confidence *= np.prod([max(item.odds, 1) / (1 + item.odds) for item in unpaired])
    changed = [item for item in unpaired if item.odds > 1]
    label_confidence = np.prod([max(item.probabilities.values(), default=0) for item in changed])
    return NetChange(changed, float(count_confidence), float(label_confidence))
