"""Paired comparison of two models' charge rates on the same images, with confidence intervals.

A prediction is *charged* if it is a label, or a bill that needs no review. The *correct charge
rate* is the share of images that are charged correctly, and the *false charge rate* the share that
are charged incorrectly. The images are assumed to be independent.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import hypot, sqrt
from statistics import NormalDist
from typing import Literal

import numpy as np

from plateful.domain.arrays import BoolArray

Verdict = Literal["better", "equivalent", "inconclusive", "worse"]

MIN_SAMPLES = 30
"""The sample count that `better` and `equivalent` need. A heuristic."""
UNTAUGHT_SHARE = 0.1
"""The assumed share of untaught items in the traffic, as in benchmarks/few_shot.py."""
_SIGNIFICANCE_LEVEL = 0.05
_MIN_DISCORDANT_PAIRS = 6
"""The fewest with which the exact sign test can reach `_SIGNIFICANCE_LEVEL`."""
_CORRECT_TOLERANCE, _FALSE_TOLERANCE = 0.02, 0.01
"""Smaller changes of the overall rates are ignored, even if significant. Heuristics."""
_CLASS_TOLERANCE = 0.5
"""The same for one class, whose images are often of a few scenes only. A heuristic."""
_EQUIVALENCE_MARGIN = 0.05
"""`equivalent` needs intervals that exclude a deterioration of this size. A heuristic."""
_FALSE_CHARGE_COST = 10
"""The number of additional correct charges that offset one more false charge. A heuristic."""
_BISECTION_STEPS = 30


@dataclass(frozen=True)
class Outcomes:
    """One model's results, with an element for each image."""

    is_correct: BoolArray
    """Whether the top-1 class, or the whole bill, is correct, charged or not."""
    is_charged: BoolArray
    is_untaught_charged: BoolArray = field(default_factory=lambda: np.zeros(0, bool))
    """For any number of images of no taught class, whether they were charged."""

    def select_rows(self, rows: list[int]) -> "Outcomes":
        """Return the outcomes of `rows`, without the untaught images."""
        return Outcomes(self.is_correct[rows], self.is_charged[rows])


@dataclass(frozen=True)
class Estimate:
    """A value with the bounds of its 95% confidence interval."""

    value: float
    lower: float
    upper: float


@dataclass(frozen=True)
class RateComparison:
    """A rate of both models, and the candidate's minus the baseline's."""

    baseline: Estimate
    candidate: Estimate
    difference: Estimate
    discordant_count: int
    """The number of images that count towards the rate for only one of the models."""

    def has_risen(self, tolerance: float) -> bool:
        """Return whether the candidate's rate is significantly higher, by over `tolerance`."""
        return self._is_significant() and self.difference.value > tolerance

    def has_fallen(self, tolerance: float) -> bool:
        """Return whether the candidate's rate is significantly lower, by over `tolerance`."""
        return self._is_significant() and self.difference.value < -tolerance

    def _is_significant(self) -> bool:
        excludes_zero = self.difference.lower > 0 or self.difference.upper < 0
        return excludes_zero and self.discordant_count >= _MIN_DISCORDANT_PAIRS

    def describe_change(self) -> str:
        """Return both rates and the interval of their difference, in percent."""
        lower, upper = 100 * self.difference.lower, 100 * self.difference.upper
        return (
            f"from {self.baseline.value:.1%} to {self.candidate.value:.1%} "
            f"({lower:+.1f} to {upper:+.1f} points)"
        )


@dataclass(frozen=True)
class ChargeComparison:
    """The result of `compare_charges`. The fields mirror the API's."""

    sample_count: int
    verdict: Verdict
    reason: str
    """The grounds for `verdict`, as a clause; empty for a class."""
    accuracy: RateComparison
    """The share of `Outcomes.is_correct`. It has no effect on `verdict`."""
    correct_charges: RateComparison
    false_charges: RateComparison
    label: str = ""
    classes: "tuple[ChargeComparison, ...]" = ()
    """The same for each label's images, without the untaught ones."""


def compare_charges(
    baseline: Outcomes, candidate: Outcomes, labels: Sequence[str] = ()
) -> ChargeComparison:
    """Return the comparison of two models' outcomes for the same images, of which there may be 0.

    With each image's true label in `labels`, the collapse of one class is `worse` too.
    """
    overall, rows_by_label = _compare_rates(baseline, candidate), dict[str, list[int]]()
    for row, label in enumerate(labels):
        rows_by_label.setdefault(label, []).append(row)
    classes = []
    for label, rows in sorted(rows_by_label.items()):
        pair = baseline.select_rows(rows), candidate.select_rows(rows)
        # Bonferroni's correction: otherwise some of many classes would be worse by chance.
        corrected = _compare_rates(*pair, _SIGNIFICANCE_LEVEL / len(rows_by_label))
        verdict, _ = _select_verdict(corrected, _CLASS_TOLERANCE, _CLASS_TOLERANCE)
        classes.append(replace(_compare_rates(*pair), label=label, verdict=verdict))
    verdict, reason = _select_verdict(overall, _CORRECT_TOLERANCE, _FALSE_TOLERANCE)
    if verdict != "worse" and (worse := next((c for c in classes if c.verdict == "worse"), None)):
        verdict = "worse"
        reason = (
            f"for {worse.label!r}, correct charges go {worse.correct_charges.describe_change()} "
            f"and false charges {worse.false_charges.describe_change()}"
        )
    return replace(overall, verdict=verdict, reason=reason, classes=tuple(classes))


def _select_verdict(
    rates: ChargeComparison, correct_tolerance: float, false_tolerance: float
) -> tuple[Verdict, str]:
    correct, false = rates.correct_charges, rates.false_charges
    max_false_rise = max(false_tolerance, correct.difference.value / _FALSE_CHARGE_COST)
    if correct.has_fallen(correct_tolerance):
        return "worse", f"correct charges fall {correct.describe_change()}"
    if false.has_risen(max_false_rise):
        return "worse", f"false charges rise {false.describe_change()}"
    if rates.sample_count < MIN_SAMPLES:
        return "inconclusive", f"too few to tell (a verdict needs {MIN_SAMPLES})"
    if correct.has_risen(correct_tolerance) and false.difference.value <= max_false_rise:
        return "better", f"correct charges rise {correct.describe_change()}"
    if false.has_fallen(false_tolerance) and correct.difference.value >= -correct_tolerance:
        return "better", f"false charges fall {false.describe_change()}"
    changes = (
        f"correct charges go {correct.describe_change()} "
        f"and false charges {false.describe_change()}"
    )
    if max(-correct.difference.lower, false.difference.upper) <= _EQUIVALENCE_MARGIN:
        return "equivalent", changes
    return "inconclusive", changes


def _compare_rates(
    baseline: Outcomes, candidate: Outcomes, significance_level: float = _SIGNIFICANCE_LEVEL
) -> ChargeComparison:
    """Return the rates, with no verdict yet."""

    def compare_selected(select: Callable[[Outcomes], BoolArray]) -> RateComparison:
        return compare_rate(select(baseline), select(candidate), significance_level)

    false_charges = compare_selected(lambda o: o.is_charged & ~o.is_correct)
    if len(baseline.is_untaught_charged):
        untaught = compare_selected(lambda o: o.is_untaught_charged)
        false_charges = RateComparison(
            _mix_estimates(false_charges.baseline, untaught.baseline),
            _mix_estimates(false_charges.candidate, untaught.candidate),
            _mix_estimates(false_charges.difference, untaught.difference),
            false_charges.discordant_count + untaught.discordant_count,
        )
    accuracy = compare_selected(lambda o: o.is_correct)
    correct_charges = compare_selected(lambda o: o.is_charged & o.is_correct)
    sample_count = len(baseline.is_correct)
    return ChargeComparison(
        sample_count, "inconclusive", "", accuracy, correct_charges, false_charges
    )


def _mix_estimates(taught: Estimate, untaught: Estimate) -> Estimate:
    """Return the mean at `UNTAUGHT_SHARE`, by MOVER (Zou and Donner, Stat. Med., 2008)."""
    terms = (1 - UNTAUGHT_SHARE, taught), (UNTAUGHT_SHARE, untaught)
    value = sum(weight * term.value for weight, term in terms)
    return Estimate(
        value,
        value - hypot(*(weight * (term.value - term.lower) for weight, term in terms)),
        value + hypot(*(weight * (term.upper - term.value) for weight, term in terms)),
    )


def compare_rate(
    baseline: BoolArray, candidate: BoolArray, significance_level: float = _SIGNIFICANCE_LEVEL
) -> RateComparison:
    """Return the comparison of the shares of True in two paired arrays."""
    shared, lost, gained = baseline & candidate, baseline & ~candidate, candidate & ~baseline
    counts = int(shared.sum()), int(lost.sum()), int(gained.sum())
    return compare_counts(len(baseline), *counts, significance_level)


def compare_counts(
    count: int, shared: int, lost: int, gained: int, significance_level: float = _SIGNIFICANCE_LEVEL
) -> RateComparison:
    """Return `compare_rate` of `count` pairs, given those that are True for both or for one."""
    z_score = NormalDist().inv_cdf(1 - significance_level / 2)
    difference = Estimate(
        (gained - lost) / max(count, 1),
        _compute_lower_bound(gained, lost, count, z_score),
        -_compute_lower_bound(lost, gained, count, z_score),
    )
    return RateComparison(
        _compute_wilson_interval(shared + lost, count, z_score),
        _compute_wilson_interval(shared + gained, count, z_score),
        difference,
        gained + lost,
    )


def estimate_rate(flags: BoolArray) -> Estimate:
    """Return the share of True in `flags`."""
    return compare_rate(flags, flags).baseline


def _compute_wilson_interval(true_count: int, count: int, z_score: float) -> Estimate:
    """Return a proportion with its score interval (Wilson, JASA, 1927)."""
    rate = true_count / max(count, 1)
    centre = (count * rate + z_score**2 / 2) / (count + z_score**2)
    radius = z_score * sqrt(count * rate * (1 - rate) + z_score**2 / 4) / (count + z_score**2)
    return Estimate(rate, max(centre - radius, 0.0), min(centre + radius, 1.0))


@lru_cache(maxsize=1024)  # Most classes have the same small counts.
def _compute_lower_bound(gained: int, lost: int, count: int, z_score: float) -> float:
    """Return the lower bound of a paired difference's score interval (Tango, Stat. Med., 1998)."""
    lower, upper = -1.0, (gained - lost) / count if count else -1.0
    for _ in range(_BISECTION_STEPS):
        bound = (lower + upper) / 2
        # The maximum likelihood estimate of the share of lost pairs, if the difference is `bound`.
        linear_term = (2 * count - gained + lost) * bound - gained - lost
        discriminant = linear_term**2 + 8 * count * lost * bound * (1 - bound)
        lost_share = (sqrt(max(discriminant, 0)) - linear_term) / (4 * max(count, 1))
        variance = count * (2 * lost_share + bound * (1 - bound))
        if gained - lost - count * bound > z_score * sqrt(max(variance, 0)):
            lower = bound
        else:
            upper = bound
    return lower
