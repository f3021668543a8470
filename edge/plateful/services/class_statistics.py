"""Ranks the classes by their daily counts, and selects each one's likely remedy."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from plateful.domain.catalog import BACKGROUND_LABEL, ClassRecord
from plateful.domain.decisions import CountKey
from plateful.v1 import decisions_pb2 as pb

_Z_SCORE = 1.96
"""For the 95% Wilson score interval."""
_MIN_PROBLEM_RATE = 0.05
"""A class with a lower rate gets no remedy. It is the error rate that CAUTION_NORMAL targets."""
_MAX_LISTED_TARGETS = 20


def rank_classes(
    counts: Mapping[CountKey, int], logged_labels: Mapping[str, str], catalog: Sequence[ClassRecord]
) -> list[pb.ClassStatistics]:
    """Return an entry for each date and class in `counts`: newest date first, then worst first."""
    records = {record.uuid: record for record in catalog}
    labels = {**logged_labels, **{r.uuid: r.label for r in catalog}, "": BACKGROUND_LABEL}
    kind_counts = defaultdict[tuple[str, str], Counter[str]](Counter)
    target_counts = defaultdict[tuple[str, str], Counter[str]](Counter)
    for key, count in counts.items():
        kind_counts[key.date, key.class_id][key.kind] += count
        if key.kind == "corrected":
            target_counts[key.date, key.class_id][key.target_id] += count
    ranked_entries = []
    for (date, class_id), kinds in kind_counts.items():
        problem_count = sum(kinds[kind] for kind in ("unknown", "flagged", "corrected", "missed"))
        problem_count = max(problem_count - kinds["corrected_reviewed"], 0)
        # A correction that names no decision can concern an item that was never counted.
        item_count = max(kinds["charged"] + kinds["unknown"], kinds["corrected"]) + kinds["missed"]
        problem_rate = min(problem_count / max(item_count, 1), 1)
        entry = pb.ClassStatistics(
            class_id=class_id,
            label=labels.get(class_id, ""),
            date=date,
            charged=kinds["charged"],
            unknown=kinds["unknown"],
            flagged=kinds["flagged"] + kinds["flagged_unknown"],
            corrected=kinds["corrected"],
            missed=kinds["missed"],
            problem_rate=problem_rate,
        )
        for target_id, count in target_counts[date, class_id].most_common(_MAX_LISTED_TARGETS):
            entry.corrected_to.add(class_id=target_id, label=labels.get(target_id), count=count)
        if class_id in records and problem_rate >= _MIN_PROBLEM_RATE:
            entry.remedy, entry.remedy_description = _select_remedy(entry, kinds, records[class_id])
        ranked_entries.append((date, _compute_wilson_bound(problem_rate, item_count), entry))
    ranked_entries.sort(key=lambda ranked: (ranked[2].label.casefold(), ranked[2].class_id))
    ranked_entries.sort(key=lambda ranked: ranked[:2], reverse=True)
    return [entry for _, _, entry in ranked_entries]


def _compute_wilson_bound(rate: float, count: int) -> float:
    """Return the lower bound of the Wilson score interval (Wilson, JASA, 1927)."""
    if not rate:
        return 0
    spread = _Z_SCORE**2 / count
    margin = math.sqrt(spread * (rate * (1 - rate) + spread / 4))
    return (rate + spread / 2 - margin) / (1 + spread)


def _select_remedy(
    entry: pb.ClassStatistics, kinds: Counter[str], record: ClassRecord
) -> tuple[pb.Remedy.ValueType, str]:
    """Return the remedy for the cause that explains the most items; the first of equal ones."""
    target = next((t for t in entry.corrected_to if t.class_id), pb.CorrectionCount())
    removed_count = sum(t.count for t in entry.corrected_to if not t.class_id)
    has_price = bool(record.attributes.resolve_price().price)
    _, remedy, description = max(
        (0 if has_price else kinds["flagged"], pb.REMEDY_SET_PRICE, "set its price"),
        (kinds["camera"], pb.REMEDY_CHECK_CAMERA, "check the camera's light, focus and aim"),
        (
            target.count,
            pb.REMEDY_SEPARATE_CLASSES,
            f"confused with {target.label!r}: check its samples and teach both, or merge them",
        ),
        (kinds["off_menu"], pb.REMEDY_ADD_TO_MENU, "an item is off the menu: update the menu"),
        (
            entry.unknown - kinds["off_menu"],
            pb.REMEDY_ADD_SAMPLES,
            f"teach more images from the kiosk's camera (it has {record.sample_count}), "
            "or the new item that resembles it",
        ),
        (removed_count, pb.REMEDY_TEACH_TRAYS, "charged where there is no item: teach background"),
        (max(entry.missed, kinds["flagged"]), pb.REMEDY_TEACH_TRAYS, "teach whole trays with it"),
        key=lambda cause: cause[0],
    )
    return remedy, description
