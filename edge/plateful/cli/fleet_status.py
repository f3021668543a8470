"""The `plateful fleet status` command."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

from plateful import limits
from plateful.cli.fleet import Fleet, fleet_command, manage_fleet
from plateful.cli.output import Output, message_to_dict, print_line
from plateful.client import Client
from plateful.domain import names
from plateful.errors import PlatefulError
from plateful.fleet import status as fleet_status
from plateful.fleet.sources import open_source
from plateful.fleet.status import CatalogReference, DeviceReport, Severity
from plateful.v1.operator_pb2 import Status


class _MonitorCommand(click.Command):
    """A command whose own errors exit with UNKNOWN, since 1 and 2 describe the devices."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            sys.exit(Severity.UNKNOWN.value)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PlatefulError as error:
            print_line(f"Error: {error}", to_stderr=True)
            sys.exit(Severity.UNKNOWN.value)


@manage_fleet.command("status", cls=_MonitorCommand)
@click.option(
    "--from",
    "location",
    metavar="ADDR|FILE",
    help="The source whose catalog the devices should have. By default, that of the majority.",
)
@click.option(
    "--max-flagged-share",
    type=click.FloatRange(0, 1),
    default=fleet_status.DEFAULT_MAX_FLAGGED_SHARE,
    show_default=True,
    help="Warn if a larger share of a device's recent bills needs review.",
)
@fleet_command
def show_fleet_status(
    fleet: Fleet, output: Output, location: str | None, max_flagged_share: float
) -> None:
    """Show a row for each device, and every warning.

    The exit status is that of a Nagios plugin: 0 if all devices are healthy, 1 if one has a
    warning, 2 if one returned no status, and 3 for a usage error or an unreadable source.
    """
    results = list(fleet.run_operation(Client.status, "Querying"))
    if location is None:
        reference = fleet_status.find_majority_catalog(results)
    else:
        reference = _read_source_catalog(fleet, location)
    source_addresses = set()
    if reference and reference.digest:
        # A source is not synced to its own catalog, so its status does not have that digest.
        unsynced = [r.device for r in results if r.value and not r.value.catalog_digest]
        digests = replace(fleet, devices=unsynced).run_operation(
            fleet_status.fetch_catalog_digest, "Comparing"
        )
        source_addresses = {location} | {
            result.device.address for result in digests if result.value == reference.digest
        }
    reports_by_device = {
        result.device: fleet_status.assess_device(
            result, reference, result.device.address in source_addresses, max_flagged_share
        )
        for result in results
    }
    reports = [reports_by_device[device] for device in fleet.devices]
    severity = max(report.severity for report in reports)
    if location is not None and not reference and severity != Severity.CRITICAL:
        severity = Severity.UNKNOWN
    _print_reports(output, reports, severity)
    sys.exit(severity.value)


def _read_source_catalog(fleet: Fleet, location: str) -> CatalogReference | None:
    """Return the catalog at `location`, or print its error, so that the devices are still shown."""
    try:
        with open_source(location, fleet.identity, fleet.timeout) as source:
            return CatalogReference(source.digest, "the source's")
    except PlatefulError as error:
        print_line(f"Error: cannot read the source: {error}", to_stderr=True)
        return None


def _print_reports(output: Output, reports: list[DeviceReport], severity: Severity) -> None:
    """Print the summary first, as a monitor shows only one line; then the table and warnings."""
    if not output.as_json:
        counts = Counter(report.state for report in reports)
        totals = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
        print_line(f"{severity.name}: {names.format_count(len(reports), 'device')}: {totals}.")
    output.print_table(reports, _build_record, _COLUMNS)
    for report in () if output.as_json else reports:
        for warning in report.warnings:
            print_line(f"{report.result.device.name}: {warning}")


def _build_record(report: DeviceReport) -> dict[str, Any]:
    result = report.result
    record: dict[str, Any] = {
        "device": result.device.name,
        "address": result.device.address,
        "state": report.state,
        "catalog": report.catalog,
        "warnings": report.warnings,
        "status": message_to_dict(result.value) if result.value else None,
    }
    if result.error:
        record |= {"error": str(result.error), "reason": result.error.reason()}
    return record


def _create_column(format_cell: Callable[[Status], object]) -> Callable[[DeviceReport], object]:
    """Return a column that is empty for a device with no status."""
    return lambda report: format_cell(report.result.value) if report.result.value else ""


def _format_disk(status: Status) -> str:
    used_share = status.storage_bytes / max(status.storage_budget_bytes, 1)
    return (
        f"{status.free_disk_bytes / (1024 * limits.MIB):.1f} GiB free, {used_share:.0%} of budget"
    )


_COLUMNS: dict[str, Callable[[DeviceReport], object]] = {
    "Device": lambda report: report.result.device.name,
    "Name": _create_column(lambda status: status.device_name),
    "State": lambda report: report.state,
    "Release": _create_column(lambda s: f"{s.release}{' on trial' if s.on_trial else ''}"),
    "Engine": _create_column(lambda status: f"{status.backend} ({status.precision})"),
    "Catalog": lambda report: report.catalog if report.result.value else "",
    "Flagged": _create_column(
        lambda s: f"{s.flagged_share:.0%} of {s.recent_bills}" if s.recent_bills else "no bills"
    ),
    "Review": _create_column(lambda status: status.review_queue_entries),
    "Disk": _create_column(_format_disk),
    "Warnings": lambda report: len(report.warnings) if report.result.value else "",
}

COMMANDS: list[click.Command] = []
