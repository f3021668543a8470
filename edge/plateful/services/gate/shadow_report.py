"""The counts of shadow mode, and what they prove."""

from dataclasses import dataclass, replace

from plateful.learning.charge_rates import compare_counts

DEFAULT_SHADOW_SHARE = 0.2
"""A heuristic: 200 comparisons in a day of 1,000 sales, for a fifth more inference."""
_TOLERANCE = 0.05
"""Above the samples' tolerance, since live traffic has no labels. A heuristic."""
_MAX_DISAGREEMENTS = 200
"""Bounds the stored report. A new pair then replaces the rarest one. A heuristic."""

Charge = str | None
"""The label or the bill's labels, joined by " + "; None if it is unknown or flagged."""


@dataclass(frozen=True)
class Disagreement:
    """The images for which the releases gave one pair of results. The fields mirror the API's."""

    active: Charge
    staged: Charge
    count: int = 0
    supports_active: int = 0
    supports_staged: int = 0
    decision_id: str = ""


@dataclass(frozen=True)
class ShadowReport:
    """The immutable counts of one staged release. The API has the fields of the same names."""

    share: float = 0.0
    offered_count: int = 0
    compared_count: int = 0
    active_charged_count: int = 0
    staged_charged_count: int = 0
    disagreement_count: int = 0
    gained_count: int = 0
    """The compared images that only the staged release charged."""
    correction_count: int = 0
    supports_active: int = 0
    supports_staged: int = 0
    avoided_false_count: int = 0
    """The corrected false charges of the active release that the staged one did not repeat."""
    failure_count: int = 0
    disagreements: tuple[Disagreement, ...] = ()

    def add_comparison(self, active: Charge, staged: Charge, decision_id: str) -> "ShadowReport":
        """Count the results for one image of the traffic."""
        report = replace(
            self,
            compared_count=self.compared_count + 1,
            active_charged_count=self.active_charged_count + (active is not None),
            staged_charged_count=self.staged_charged_count + (staged is not None),
            disagreement_count=self.disagreement_count + (active != staged),
            gained_count=self.gained_count + (active is None and staged is not None),
        )
        return report._add_disagreement(Disagreement(active, staged, 1, decision_id=decision_id))

    def add_correction(self, active: Charge, staged: Charge, claim: Charge) -> "ShadowReport":
        """Count a correction. It supports its `claim` over no charge, and that over another."""
        ranks = [2 if charge == claim else charge is None for charge in (active, staged)]
        pair = Disagreement(active, staged, 0, int(ranks[0] > ranks[1]), int(ranks[1] > ranks[0]))
        return replace(
            self,
            correction_count=self.correction_count + 1,
            supports_active=self.supports_active + pair.supports_active,
            supports_staged=self.supports_staged + pair.supports_staged,
            avoided_false_count=self.avoided_false_count + (not ranks[0] and active != staged),
        )._add_disagreement(pair)

    def _add_disagreement(self, new: Disagreement) -> "ShadowReport":
        if new.active == new.staged:
            return self
        rows = {(row.active, row.staged): row for row in self.disagreements}
        if old := rows.pop((new.active, new.staged), None):
            new = replace(
                new,
                count=old.count + new.count,
                supports_active=old.supports_active + new.supports_active,
                supports_staged=old.supports_staged + new.supports_staged,
                decision_id=new.decision_id or old.decision_id,
            )
        retained = [*list(rows.values())[: _MAX_DISAGREEMENTS - 1], new]
        retained.sort(key=lambda row: -(row.count + row.supports_active + row.supports_staged))
        return replace(self, disagreements=tuple(retained))

    def find_regression(self) -> str:
        """Return the evidence that the staged release is worse, or "" if there is none.

        Nothing here proves it better: customers correct only the active release's mistakes.
        """
        if self.failure_count:
            return f"it failed on {self.failure_count} of the images in shadow mode"
        corrections = compare_counts(
            self.correction_count, 0, self.supports_active, self.supports_staged
        )
        if corrections.has_fallen(_TOLERANCE):
            return (
                f"{self.supports_active} corrections support the active release, "
                f"and {self.supports_staged} the staged one"
            )
        # An uncorrected charge is presumed correct. Every correction is counted, but only a share
        # of the traffic is.
        changed_count = self.disagreement_count - self.gained_count
        corrected_count = (
            self.avoided_false_count * self.compared_count // max(self.offered_count, 1)
        )
        lost_count = max(changed_count - corrected_count, 0)
        charges = compare_counts(self.compared_count, 0, lost_count, self.gained_count)
        if charges.has_fallen(_TOLERANCE):
            return (
                f"of {self.compared_count} images in shadow mode, it drops or changes "
                f"{lost_count} uncorrected charges and adds {self.gained_count}"
            )
        return ""
