"""The gate's result for a release, and its stored form."""

from dataclasses import dataclass
from sqlite3 import Connection
from typing import TypeVar

import msgspec

from plateful.learning.charge_rates import ChargeComparison, Verdict
from plateful.services.gate.shadow_report import ShadowReport
from plateful.storage import state

T = TypeVar("T")

_VERDICT_PHRASES: dict[Verdict, str] = {
    "better": "passed the gate as better",
    "equivalent": "passed the gate as no worse",
    "inconclusive": "the gate cannot tell",
    "worse": "failed the gate",
}
_MAX_ACCURACY_DROP = 0.02
"""The tolerated loss of top-1 accuracy, unless the charges are better. A heuristic."""


@dataclass(frozen=True)
class GateResult:
    """The evidence on one bundle. The field names are stored JSON keys."""

    sha256: str
    release: int
    baseline_release: int
    time: int
    """In Unix seconds."""
    inputs_digest: str
    """Identifies the active release and the samples that were compared."""
    items: ChargeComparison
    bills: ChargeComparison | None
    trained_count: int
    """The samples that were not scored, because a release was trained on them."""
    lists_training_images: bool
    """False for a fine-tuned bundle that does not, so that any sample may be a training image."""
    defect: str
    """A failure that needs no statistics, such as a fallback to the CPU."""
    forced: bool = False

    @property
    def is_accuracy_worse(self) -> bool:
        """Whether the top-1 accuracy falls significantly, by over `_MAX_ACCURACY_DROP`."""
        return self.items.accuracy.has_fallen(_MAX_ACCURACY_DROP)

    def select_verdict(self, shadow: ShadowReport | None = None) -> tuple[Verdict, str]:
        """Return the verdict on all the evidence, and its reason. Any regression decides it."""
        if self.defect:
            return "worse", self.defect
        reasons: dict[Verdict, str] = {}
        for name, comparison in ("trays", self.bills), ("samples", self.items):
            if comparison and comparison.sample_count:
                reasons[comparison.verdict] = (
                    f"on {comparison.sample_count} unseen {name}, {comparison.reason}"
                )
        if "worse" in reasons:
            return "worse", reasons["worse"]
        if self.is_accuracy_worse and "better" not in reasons:
            return "worse", f"top-1 accuracy falls {self.items.accuracy.describe_change()}"
        if regression := shadow and shadow.find_regression():
            return "worse", regression
        if not self.lists_training_images:
            return "inconclusive", "the bundle is fine-tuned, and does not list its training images"
        for verdict in ("better", "equivalent"):
            if verdict in reasons:
                return verdict, reasons[verdict]
        reason = reasons.get("inconclusive", "the device has no unseen samples to compare on")
        excluded = f"; {self.trained_count} training images are excluded" * bool(self.trained_count)
        return "inconclusive", reason + excluded

    def describe_verdict(self, shadow: ShadowReport | None = None) -> str:
        """Return `select_verdict` as a clause for the history and for errors."""
        verdict, reason = self.select_verdict(shadow)
        forced_text = ", but is forced" if self.forced and verdict == "worse" else ""
        return f"{_VERDICT_PHRASES[verdict]}{forced_text}: {reason}"


def get_record(db: Connection, key: str, record_type: type[T]) -> T | None:
    """Return the record under `key` of the `state` table, or None if it is missing or invalid."""
    try:
        return msgspec.json.decode(state.get_value(db, key) or b"", type=record_type)
    except msgspec.DecodeError:
        return None


def put_record(db: Connection, key: str, record: object) -> None:
    """Replace the record under `key`; None deletes it."""
    state.put_value(db, key, msgspec.json.encode(record))
