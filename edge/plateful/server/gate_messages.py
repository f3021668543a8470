"""Converts the promotion gate's results to messages."""

from dataclasses import replace

import msgspec
from google.protobuf.timestamp_pb2 import Timestamp

from plateful.device.stage_jobs import StageProgress
from plateful.device.updater import Updater
from plateful.services.gate.results import GateResult
from plateful.v1 import gate_pb2, operator_pb2


def build_gate_report(
    updater: Updater, result: GateResult, is_complete: bool = True
) -> gate_pb2.GateReport:
    """Return the report of `result`. Without `is_complete` it has no classes or disagreements."""
    shadow, staged = updater.gate.get_shadow_report(result), updater.releases.staged
    verdict, reason = result.select_verdict(shadow)
    report = gate_pb2.GateReport(
        release=result.release,
        baseline_release=result.baseline_release,
        verdict=verdict,
        reason=reason,
        forced=result.forced,
        time=Timestamp(seconds=result.time),
        trained_count=result.trained_count,
        items=msgspec.to_builtins(
            result.items if is_complete else replace(result.items, classes=())
        ),
        bills=msgspec.to_builtins(result.bills),
    )
    if shadow:
        fields = msgspec.to_builtins(shadow if is_complete else replace(shadow, disagreements=()))
        names = fields.keys() & gate_pb2.ShadowReport.DESCRIPTOR.fields_by_name.keys()
        report.shadow.CopyFrom(gate_pb2.ShadowReport(**{name: fields[name] for name in names}))
        if staged and staged.sha256 == result.sha256:
            report.shadow.running = bool(updater.gate.model and shadow.share)
            report.shadow.pending_count = updater.services.shadow.pending_count
    return report


def build_stage_progress(updater: Updater, progress: StageProgress) -> operator_pb2.StageProgress:
    """Return the message for `progress`."""
    message = operator_pb2.StageProgress(
        step=progress.step, release=progress.release, done=progress.done, total=progress.total
    )
    if result := progress.result:
        message.gate.CopyFrom(build_gate_report(updater, result))
        comparison, accuracy = message.comparison, result.items.accuracy
        comparison.samples = count = result.items.sample_count
        comparison.old_right = round(count * accuracy.baseline.value)
        comparison.new_right = round(count * accuracy.candidate.value)
        comparison.clearly_worse = result.is_accuracy_worse
    return message


def add_gate_status(updater: Updater, status: operator_pb2.Status) -> None:
    """Set the `gate` of `status`, and warn of a staged release that fails it or does not load."""
    staged = updater.releases.staged
    if staged and (error := updater.gate.load_error):
        status.warnings.append(f"shadow mode cannot run release {staged.release}: {error}")
    if result := updater.gate.get_result(staged):
        status.gate.CopyFrom(gate := build_gate_report(updater, result, is_complete=False))
        if staged and gate.verdict == "worse" and not gate.forced:
            status.warnings.append(
                f"the staged release {gate.release} failed the gate: {gate.reason}"
            )
