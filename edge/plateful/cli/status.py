"""The `plateful status` command."""

from contextlib import suppress

import click

from plateful import limits
from plateful.cli.gate_report import format_shadow, format_verdict
from plateful.cli.output import Output, client_command, message_to_dict, print_line
from plateful.client import Client
from plateful.domain import names
from plateful.errors import TimedOut
from plateful.v1.operator_pb2 import Status


@click.command("status")
@click.option(
    "--wait",
    "wait_seconds",
    type=click.IntRange(1, 86400),
    metavar="SECONDS",
    help="Wait up to this long for a starting daemon.",
)
@client_command
def show_status(client: Client, output: Output, wait_seconds: int | None) -> None:
    """Show the daemon's model, engine and contents."""
    if wait_seconds:
        with suppress(TimedOut):  # The next call raises an error with the remedy.
            client.wait_until_ready(wait_seconds)
    status = client.status()
    if output.as_json:
        output.print_record(message_to_dict(status), "")
        return
    used_mib, budget_mib = (
        status.storage_bytes / limits.MIB,
        status.storage_budget_bytes / limits.MIB,
    )
    latency_text = (
        f", {status.classify_milliseconds:.0f} ms per image" if status.classify_milliseconds else ""
    )
    print_line(f"Plateful  {status.version} at {client.target}")
    print_line(f"Device    {status.device_name or 'unnamed'}")
    print_line(f"Model     {status.model}, {status.features} features")
    print_line(f"Release   {format_releases(status)}")
    if status.HasField("gate"):
        print_line(f"Gate      {format_verdict(status.gate)}")
    if status.HasField("staged_release") and status.gate.HasField("shadow"):
        print_line(f"Shadow    {format_shadow(status.gate.shadow)}")
    print_line(f"Engine    {status.backend} ({status.precision}) on {status.device}{latency_text}")
    print_line(f"Detector  {status.detector_engine or status.detector_state}")
    refit_text = "; a refit is pending" if status.refit_pending else ""
    print_line(
        f"Learner   {status.learner}, {names.format_count(status.balls, 'ball')}{refit_text}"
    )
    print_line(f"Classes   {status.classes}, with {names.format_count(status.samples, 'sample')}")
    print_line(f"Review    {status.review_queue_entries} pending")
    print_line(f"Currency  {status.currency or 'unspecified'}")
    if status.default_menu:
        print_line(f"Menu      {status.default_menu}, by default")
    if status.catalog_digest:
        modified_text = ", modified since" if status.catalog_modified else ""
        print_line(
            f"Catalog   {status.catalog_digest[:12]}, from change {status.catalog_change_id}"
            f"{modified_text}"
        )
    print_line(f"Revision  {status.revision}")
    print_line(
        f"Storage   {used_mib:.1f} of {budget_mib:.0f} MiB; "
        f"{status.free_disk_bytes // limits.MIB} MiB free on disk"
    )
    print_line(
        f"Directory {status.data_directory_bytes / limits.MIB:.1f} MiB, with the WAL, bundles, "
        "engines and replaced databases"
    )
    if status.recent_items or status.recent_bills:
        items = names.format_count(status.recent_items, "item")
        bills = names.format_count(status.recent_bills, "bill")
        print_line(
            f"Traffic   {items}, {status.unknown_share:.0%} unknown; {bills}, "
            f"{status.flagged_share:.0%} flagged (today and yesterday)"
        )
    if days := status.decision_image_days:
        print_line(
            f"Images    classified images are retained for {names.format_count(days, 'day')}"
        )
    for warning in status.warnings:
        print_line(f"Warning   {warning}")


def format_releases(status: Status) -> str:
    """Return the active release number, with its trial state and the staged and previous ones."""
    text = f"{status.release}{', on trial' if status.on_trial else ''}"
    text += f"; {status.staged_release} is staged" if status.HasField("staged_release") else ""
    rollback_text = (
        f"; can roll back to {status.previous_release}"
        if status.HasField("previous_release")
        else ""
    )
    return text + rollback_text


COMMANDS = [show_status]
