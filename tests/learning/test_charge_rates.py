import numpy as np
import pytest

from plateful.learning.charge_rates import Outcomes, compare_charges, compare_rate, estimate_rate


def build_outcomes(correct=0, withheld=0, false=0, unknown=0, untaught=()):
    """Return outcomes in that order: `withheld` has the right top-1 class, and no charge."""
    counts = [correct, withheld, false, unknown]
    return Outcomes(
        np.repeat([True, True, False, False], counts),
        np.repeat([True, False, True, False], counts),
        np.array(untaught, bool),
    )


def test_estimate_rate_equals_wilson_interval():
    estimate = estimate_rate(np.arange(263) < 81)
    assert (estimate.lower, estimate.upper) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@pytest.mark.parametrize(("count", "gained", "lost"), [(30, 0.02, 0.2), (200, 0.01, 0.01)])
def test_compare_rate_interval_covers_true_difference(count, gained, lost):
    draws = np.random.default_rng(0).random((500, count))
    intervals = [compare_rate(row < lost, row > 1 - gained).difference for row in draws]
    assert 0.93 < np.mean([i.lower <= gained - lost <= i.upper for i in intervals]) < 0.995


def test_compare_charges_is_worse_for_fewer_charges_despite_higher_accuracy():
    result = compare_charges(build_outcomes(44, 8, 0, 8), build_outcomes(37, 19, 0, 4))
    assert result.accuracy.difference.value > 0
    assert result.verdict == "worse"
    assert result.reason.startswith("correct charges fall from 73.3% to 61.7%")


@pytest.mark.parametrize(
    ("baseline", "candidate", "expected"),
    [
        ((40, 20), (55, 5), "better"),
        ((80, 0, 20), (80, 0, 5, 15), "better"),
        ((0, 900, 0, 100), (800, 100, 30, 70), "better"),
        ((80, 0, 0, 20), (80, 0, 10, 10), "worse"),
        ((8, 0), (0, 8), "worse"),
        ((90, 10), (90, 10), "equivalent"),
        ((1900, 100), (1880, 120), "equivalent"),
        ((30, 10), (28, 12), "inconclusive"),
        ((0, 20), (20, 0), "inconclusive"),
        ((4, 0), (0, 4), "inconclusive"),
        ((), (), "inconclusive"),
    ],
)
def test_compare_charges_selects_verdict(baseline, candidate, expected):
    result = compare_charges(build_outcomes(*baseline), build_outcomes(*candidate))
    assert result.verdict == expected


def test_compare_charges_weights_untaught_images_at_one_tenth():
    baseline = build_outcomes(200, untaught=[False] * 200)
    result = compare_charges(baseline, build_outcomes(200, untaught=[True, False] * 100))
    assert result.false_charges.candidate.value == pytest.approx(0.05)
    assert result.verdict == "worse"


def test_compare_charges_is_worse_if_one_class_collapses():
    labels = ["rice"] * 100 + ["soup"] * 12
    is_correct, rows = np.ones(112, bool), np.arange(112)
    result = compare_charges(
        Outcomes(is_correct, rows >= 50), Outcomes(is_correct, rows < 100), labels
    )
    assert result.correct_charges.difference.lower > 0
    assert (result.verdict, result.classes[1].verdict) == ("worse", "worse")
    assert "'soup'" in result.reason
