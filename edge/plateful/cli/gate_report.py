"""Formats the promotion gate's report as text."""

from collections.abc import Iterator
from typing import Literal

from plateful.cli.output import Output, message_to_dict, print_line
from plateful.v1.gate_pb2 import (
    ChargeComparison,
    Disagreement,
    GateReport,
    RateComparison,
    ShadowReport,
)

_VERDICT_TEXTS = {
    "better": "passed, better",
    "equivalent": "passed, no worse",
    "inconclusive": "cannot tell",
    "worse": "FAILED",
}
_DEFAULT_ROW_COUNT = 10


def format_verdict(gate: GateReport) -> str:
    """Return the verdict and its reason, in one line."""
    verdict = _VERDICT_TEXTS[gate.verdict] + ", forced" * (gate.forced and gate.verdict == "worse")
    return f"release {gate.release} against {gate.baseline_release}: {verdict}: {gate.reason}"


def format_shadow(shadow: ShadowReport) -> str:
    """Return the counts of shadow mode, in one line."""
    state = f"{shadow.share:.0%} of traffic" if shadow.running else "not running"
    return (
        f"{state}; {shadow.compared_count} compared, {shadow.disagreement_count} differ; "
        f"{shadow.active_charged_count} charged by the active release and "
        f"{shadow.staged_charged_count} by the staged one; corrections support them "
        f"{shadow.supports_active} to {shadow.supports_staged}"
    )


def format_rates(gate: GateReport) -> Iterator[str]:
    """Yield a line for each overall rate."""
    for name, accuracy, rates in (("Samples", "Top-1", gate.items), ("Bills", "Exact", gate.bills)):
        if rates.sample_count:
            yield f"{name:9} {rates.sample_count} unseen; changes in points, with 95% intervals"
            yield f"  Correct charges  {_format_change(rates.correct_charges)}"
            yield f"  False charges    {_format_change(rates.false_charges)}"
            yield f"  {accuracy:15}  {_format_change(rates.accuracy)}"
    if gate.trained_count:
        yield f"Excluded  {gate.trained_count} samples that a release was trained on"


def _format_change(rate: RateComparison) -> str:
    change = rate.difference
    return (
        f"{rate.baseline.value:6.1%} to {rate.candidate.value:6.1%}  "
        f"{100 * change.value:+.1f} ({100 * change.lower:+.1f} to {100 * change.upper:+.1f})"
    )


def _compute_net_change(rates: ChargeComparison) -> tuple[bool, float]:
    change = rates.correct_charges.difference.value - rates.false_charges.difference.value
    return rates.verdict != "worse", change * rates.sample_count


def print_report(output: Output, gate: GateReport, is_complete: bool) -> None:
    """Print the report. Without `is_complete`, each table has only its most important rows."""
    row_count = None if is_complete else _DEFAULT_ROW_COUNT
    for line in (f"Gate      {format_verdict(gate)}", *format_rates(gate)):
        print_line(line)
    if gate.HasField("shadow"):
        print_line(f"Shadow    {format_shadow(gate.shadow)}")
    if classes := sorted(gate.items.classes, key=_compute_net_change)[:row_count]:
        print_line("")
        output.print_table(
            classes,
            message_to_dict,
            {
                "Class": lambda row: row.label,
                "Samples": lambda row: row.sample_count,
                "Correct charges": lambda row: _format_change(row.correct_charges),
                "False charges": lambda row: _format_change(row.false_charges),
                "Verdict": lambda row: "FAILED" * (row.verdict == "worse"),
            },
        )
    if disagreements := gate.shadow.disagreements[:row_count]:
        print_line("")
        output.print_table(
            disagreements,
            message_to_dict,
            {
                "Active": lambda row: _format_charge(row, "active"),
                "Staged": lambda row: _format_charge(row, "staged"),
                "Requests": lambda row: row.count,
                "For active": lambda row: row.supports_active,
                "For staged": lambda row: row.supports_staged,
                "Latest decision": lambda row: row.decision_id,
            },
        )
    if len(classes) < len(gate.items.classes) or len(disagreements) < len(
        gate.shadow.disagreements
    ):
        print_line("These are the worst classes and the commonest disagreements; --all lists all.")


def _format_charge(row: Disagreement, field_name: Literal["active", "staged"]) -> str:
    return (
        (getattr(row, field_name) or "(empty tray)") if row.HasField(field_name) else "(no charge)"
    )
