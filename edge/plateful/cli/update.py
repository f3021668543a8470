"""The `plateful update` commands."""

import sys
from pathlib import Path

import click

from plateful.cli.gate_report import format_rates, format_verdict, print_report
from plateful.cli.output import EXISTING_FILE, Output, client_command, message_to_dict, print_line
from plateful.cli.status import format_releases
from plateful.client import Client
from plateful.errors import NoSuchRelease
from plateful.v1.operator_pb2 import StageProgress, Status

RELEASE_RANGE = click.IntRange(1, 2**32 - 1)
_force_option = click.option(
    "--force",
    is_flag=True,
    help="Accept a release that fails the gate.",
)
_release_option = click.option(
    "--release", type=RELEASE_RANGE, help="Apply the step only to this release."
)


@click.group("update")
def manage_updates() -> None:
    """Change a running device's bundle. Each step is atomic, and samples are preserved."""


def _print_stage_progress(progress: StageProgress) -> None:
    unit = "images" if progress.step == "extracting" else "steps"
    counts = f"{progress.step.capitalize()}: {progress.done} of {progress.total} {unit}"
    if progress.total and sys.stderr.isatty():
        print(counts, end="\n" if progress.done == progress.total else "\r", file=sys.stderr)
    elif progress.total and progress.step == "extracting":
        print_line(counts, to_stderr=True)
    elif progress.HasField("gate"):
        for line in (f"Gate      {format_verdict(progress.gate)}", *format_rates(progress.gate)):
            print_line(line, to_stderr=True)
    elif progress.step != "staged" and not progress.total:
        print_line(progress.step.capitalize(), to_stderr=True)


def _print_active_release(output: Output, status: Status) -> None:
    output.print_record(
        message_to_dict(status), f"Serving {status.model}, release {format_releases(status)}."
    )


@manage_updates.command("install")
@click.argument("file", type=EXISTING_FILE)
@_force_option
@client_command
def install_bundle(client: Client, output: Output, file: Path, force: bool) -> None:
    """Stage, activate and commit a signed bundle."""
    _print_active_release(output, client.install(file, force=force, progress=_print_stage_progress))


@manage_updates.command("stage")
@click.argument("file", type=EXISTING_FILE)
@_force_option
@click.option(
    "--shadow",
    "shadow_share",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="The share of live traffic that it also classifies, from 0 to 1.  [default: 0.2]",
)
@client_command
def stage_bundle(
    client: Client, output: Output, file: Path, force: bool, shadow_share: float | None
) -> None:
    """Prepare a signed bundle, and compare it with the active release, which keeps serving."""
    staged = client.stage(
        file, force=force, shadow_share=shadow_share, progress=_print_stage_progress
    )
    output.print_record(message_to_dict(staged), f"Staged release {staged.release}.")


@manage_updates.command("gate")
@click.option(
    "--require-pass",
    is_flag=True,
    help="Also exit with 1 if the gate cannot tell, or the release is neither staged nor on trial.",
)
@click.option("--all", "is_complete", is_flag=True, help="List every class and disagreement.")
@client_command
def run_gate(client: Client, output: Output, require_pass: bool, is_complete: bool) -> None:
    """Show whether the staged release charges better than the active one; exit with 1 if worse.

    New samples are compared first. With nothing staged, it shows the latest report.
    """
    gate = client.run_gate()
    if output.as_json:
        output.print_record(message_to_dict(gate), "")
    else:
        print_report(output, gate, is_complete)
    if gate.verdict == "worse" or (require_pass and gate.verdict == "inconclusive"):
        if output.as_json:
            print_line(format_verdict(gate), to_stderr=True)
        sys.exit(1)
    if require_pass:
        status = client.status()
        if gate.release != (status.staged_release or (status.on_trial and status.release)):
            raise NoSuchRelease(f"release {gate.release} is neither staged nor on trial")


@manage_updates.command("activate")
@_release_option
@_force_option
@client_command
def activate_release(client: Client, output: Output, release: int | None, force: bool) -> None:
    """Serve the staged bundle, on trial, unless it fails the gate."""
    _print_active_release(output, client.activate(release or 0, force=force))


@manage_updates.command("commit")
@_release_option
@client_command
def commit_release(client: Client, output: Output, release: int | None) -> None:
    """End the trial of the active release."""
    _print_active_release(output, client.commit(release or 0))


@manage_updates.command("rollback")
@_release_option
@client_command
def roll_back_release(client: Client, output: Output, release: int | None) -> None:
    """Revert to the previous release, or discard the staged --release.

    A running stage is cancelled. With no previous release the command fails; with a --release that
    is already rolled back it changes nothing and succeeds.
    """
    _print_active_release(output, client.roll_back(release or 0))


COMMANDS = [manage_updates]
