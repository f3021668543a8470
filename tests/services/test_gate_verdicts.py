"""The verdict on all of the gate's evidence."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from plateful.learning.charge_rates import Outcomes, compare_charges
from plateful.services.gate.results import GateResult
from plateful.services.gate.shadow_report import ShadowReport
from plateful.system import scheduling


def compare_rates(old_count, new_count, old_top1=100, new_top1=100):
    rows = np.arange(100)
    return compare_charges(
        Outcomes(rows < old_top1, rows < old_count), Outcomes(rows < new_top1, rows < new_count)
    )


def build_shadow(traffic=(), corrections=()):
    """Return the report of (count, active, staged) and (count, active, staged, claim) rows."""
    report = ShadowReport(1.0, sum(row[0] for row in traffic))
    for count, *charges in traffic:
        for _ in range(count):
            report = report.add_comparison(*charges, "")
    for count, *charges in corrections:
        for _ in range(count):
            report = report.add_correction(*charges)
    return report


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "better"),
        ({"bills": compare_rates(80, 60)}, "worse"),
        ({"bills": compare_rates(80, 77)}, "better"),
        ({"items": compare_rates(50, 50, new_top1=70)}, "worse"),
        ({"items": compare_rates(50, 70, new_top1=90)}, "better"),
        ({"items": compare_rates(50, 50)}, "equivalent"),
        ({"lists_training_images": False}, "inconclusive"),
        ({"lists_training_images": False, "items": compare_rates(80, 60)}, "worse"),
        ({"defect": "it would run on the CPU"}, "worse"),
    ],
)
def test_select_verdict_lets_any_regression_decide(fields, expected):
    result = GateResult("", 2, 1, 0, "", compare_rates(60, 80), None, 0, True, "")
    assert replace(result, **fields).select_verdict()[0] == expected


@pytest.mark.parametrize(
    ("traffic", "corrections", "expected"),
    [
        ([(80, "a", "a"), (20, "a", None)], [], "drops or changes 20"),
        ([(80, "a", "a"), (20, "a", "b")], [], "drops or changes 20"),
        ([(80, "a", "a"), (20, "a", "b")], [(18, "a", "b", "b")], ""),
        ([(60, "a", "a"), (20, "a", None), (20, None, "a")], [], ""),
        ([(80, "a", "a"), (20, None, "b")], [(10, None, "b", "a")], "10 corrections support"),
        ([(3, "a", None)], [], ""),
    ],
)
def test_find_regression_presumes_uncorrected_charges_correct(traffic, corrections, expected):
    regression = build_shadow(traffic, corrections).find_regression()
    assert expected in regression
    assert bool(regression) == bool(expected)


def test_shadow_report_retains_most_frequent_disagreements():
    report = build_shadow([(5, "a", "b"), *((1, "a", str(index)) for index in range(300))])
    assert (report.disagreement_count, len(report.disagreements)) == (305, 200)
    assert report.disagreements[0].count == 5


def test_low_priority_task_starts_after_foreground_task_ends(monkeypatch):
    monkeypatch.setattr(scheduling, "_MAX_YIELD_SECONDS", 60)
    events = []

    def run_low_priority_task():
        scheduling.lower_thread_priority()
        with scheduling.cpu_contention.track_task():
            events.append("shadow")

    def run_foreground_task():
        thread.start()
        thread.join(0.2)
        events.append("foreground")

    thread = threading.Thread(target=run_low_priority_task)
    scheduling.run_foreground_task(run_foreground_task)
    thread.join()
    assert events == ["foreground", "shadow"]
