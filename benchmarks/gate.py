"""The promotion gate's estimates beside the rates on test images: `python -m benchmarks.gate`.

A device on the fast model is taught food10 and exported, and the export is fine-tuned on. The
device then gets more samples, and stages the fine-tuned bundle and the accurate model in turn.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.release_factory import ReleaseFactory
from benchmarks.timing import run_command
from plateful.client import Client
from plateful.learning.charge_rates import Outcomes, compare_charges
from plateful.v1.gate_pb2 import GateReport

_IMAGES_PER_CLASS = 100
_EXPORTED_PER_CLASS, _LATER_PER_CLASS, _TESTED_PER_CLASS = 8, 12, 30


def _select_images(paths: Sequence[Path], start: int, count: int) -> list[Path]:
    """Return `count` images of each class, from its index `start`."""
    return [p for i, p in enumerate(paths) if 0 <= i % _IMAGES_PER_CLASS - start < count]


def _classify_images(client: Client, paths: Sequence[Path], staged: bool) -> Outcomes:
    responses = [client.classify(path, staged=staged) for path in paths]
    top_labels = np.array([response.candidates[0].label for response in responses])
    is_charged = np.array([bool(response.label) for response in responses])
    return Outcomes(top_labels == [path.parent.name for path in paths], is_charged)


def _format_row(name: str, client: Client, gate: GateReport, paths: list[Path]) -> tuple[str, ...]:
    baseline, candidate = (_classify_images(client, paths, staged) for staged in (False, True))
    tested = compare_charges(baseline, candidate)
    return (
        name,
        f"{gate.verdict}: {gate.reason}",
        f"{gate.items.accuracy.baseline.value:.1%} to {gate.items.accuracy.candidate.value:.1%}",
        tested.correct_charges.describe_change(),
    )


def measure_gate() -> Iterator[tuple[str, ...]]:
    """Yield a row for each staged bundle and state of the device."""
    releases, food10 = ReleaseFactory(common.create_temporary_directory()), common.load_food10()
    export_path, tuned_path = releases.directory / "export", releases.directory / "tuned.plateful"
    test_paths = _select_images(food10.test, 0, _TESTED_PER_CLASS)
    with common.start_daemon(*releases.trust_arguments, module="benchmarks.output_cache") as daemon:
        client = daemon.client
        client.learn(
            common.label_by_directory(_select_images(food10.train, 0, _EXPORTED_PER_CLASS))
        )
        run_command(client, "export", "folders", export_path)
        arguments = [str(export_path), "--model", "fast", "--no-distill", "--out", str(tuned_path)]
        subprocess.run(
            [sys.executable, "-m", "plateful_trainer", "finetune", *arguments], check=True
        )
        gate = client.stage(releases.sign_release(tuned_path, 1), shadow_share=0).gate
        yield _format_row("Fine-tuned, straight after the export", client, gate, test_paths)
        later_paths = _select_images(food10.train, _EXPORTED_PER_CLASS, _LATER_PER_CLASS)
        client.learn(common.label_by_directory(later_paths))
        yield _format_row("Fine-tuned, with later samples", client, client.run_gate(), test_paths)
        accurate_path = releases.directory / "accurate.plateful"
        shutil.copyfile(common.get_default_bundle("accurate").path, accurate_path)
        gate = client.stage(
            releases.sign_release(accurate_path, 2), force=True, shadow_share=0
        ).gate
        yield _format_row("Accurate", client, gate, test_paths)


if __name__ == "__main__":
    header = ["Staged bundle", "The gate", "Its top-1", "Correct charges on test images"]
    common.print_table(header, measure_gate())
