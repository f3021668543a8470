"""The `plateful catalog` commands, and `plateful fleet sync`."""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from plateful.cli.fleet import Fleet, fleet_command, manage_fleet
from plateful.cli.output import (
    EXISTING_FILE,
    ID_RANGE,
    Output,
    client_command,
    json_option,
    message_to_dict,
    print_line,
)
from plateful.client import Client
from plateful.domain import names
from plateful.fleet import sources
from plateful.fleet.runner import DeviceResult
from plateful.fleet.sync import SyncResult, sync_device
from plateful.v1.catalog_pb2 import CatalogDifference

_UNREACHABLE_EXIT_STATUS = 3
_VERSION_HELP = "Greater than that of every catalog file that the devices have accepted."
_KEY_HELP = "NAME.key from `plateful keygen`."


def _add_sync_options(command: Callable[..., None]) -> Callable[..., None]:
    force_option = click.option(
        "--force", is_flag=True, help="Accept a catalog that withdraws most of a device's classes."
    )
    dry_run_option = click.option(
        "--dry-run", is_flag=True, help="Show the differences, and change nothing."
    )
    return force_option(dry_run_option(command))


@manage_fleet.command("sync")
@click.option(
    "--from",
    "location",
    required=True,
    metavar="ADDR|FILE",
    help="The source: a device, or a pack or catalog file.",
)
@_add_sync_options
@fleet_command
def sync_fleet(fleet: Fleet, output: Output, location: str, **options: Any) -> None:
    """Make devices match one catalog, each by one change that can be undone.

    A site keeps its own classes, samples, menus and pinned prices. The exit status is 1 if the
    source or a device failed, and otherwise 3 if a device was unreachable.
    """
    counts: Counter[str] = Counter()
    with sources.open_source(location, fleet.identity, fleet.timeout) as source:
        operation = partial(sync_device, source=source, **options)
        for result in fleet.run_operation(operation, "Syncing"):
            counts[_print_device_result(output, result)] += 1
    if not output.as_json:
        totals = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
        prefix = "Dry run, nothing was changed. " if options["dry_run"] else ""
        print_line(f"{prefix}{names.format_count(len(fleet.devices), 'device')}: {totals}.")
    if counts["failed"] or counts["unreachable"]:
        sys.exit(1 if counts["failed"] else _UNREACHABLE_EXIT_STATUS)


def _print_device_result(output: Output, result: DeviceResult[SyncResult]) -> str:
    """Print one device's result, and return its state."""
    record = {"device": result.device.name, "address": result.device.address}
    if result.value:
        return _print_sync_result(output, result.value, f"{result.device.name}: ", record)
    assert result.error
    state = "unreachable" if result.is_unreachable else "failed"
    record |= {"state": state, "error": str(result.error), "reason": result.error.reason()}
    output.print_record(record, f"{result.device.name}: {state}: {result.error}")
    return state


def _print_sync_result(
    output: Output, result: SyncResult, prefix: str, fields: dict[str, Any]
) -> str:
    """Print a sync's report with the further JSON `fields`, and return the device's state."""
    report, change = result.report, result.report.change
    if change.id:
        state, text = "changed", f"change {change.id}, {change.summary}"
    elif report.HasField("change"):
        state, text = "different", f"would be {change.summary}"
    elif result.is_source:
        state, text = "source", "skipped, as it is the source"
    else:
        state, text = "unchanged", "already matches the catalog"
    record = {
        **fields,
        "state": state,
        "changed": bool(change.id),
        "change_id": change.id,
        "summary": change.summary,
        **{key: value for key, value in message_to_dict(report).items() if key != "change"},
        "sent_images": result.sent_images,
        "sent_bytes": result.sent_bytes,
    }
    output.print_record(record, f"{prefix}{text}.")
    if not output.as_json:
        if state == "different":
            for difference in report.differences:
                print_line(f"  {_format_difference(difference)}")
            if omitted_count := report.difference_count - len(report.differences):
                print_line(f"  and {omitted_count} more")
        for warning in report.warnings:
            print_line(f"  Warning: {warning}")
    return state


def _format_difference(difference: CatalogDifference) -> str:
    action, label, menu = difference.action, difference.label, difference.menu
    old, new = difference.old_value, difference.new_value
    subject = repr(label) if label else f"the menu {menu!r}" if menu else "the device"
    if action == "match":
        return f"match the site's {old!r} to {subject}"
    if action == "merge":
        return f"merge {subject} into {new!r}"
    if action == "change":
        values = f": {old!r} -> {new!r}" if old or new else ""
        return f"change {difference.field} of {subject}{values}"
    if difference.field == "samples":
        return f"{action} {names.format_count(int(old or new), 'sample')} of {subject}"
    preposition = "to" if action == "add" else "from"
    return f"{action} {subject}" + (f" {preposition} the menu {menu!r}" if label and menu else "")


@click.group("catalog")
def manage_catalog_files() -> None:
    """Deliver a catalog as a signed file, to devices that `fleet sync` cannot reach."""


def _print_catalog_file(output: Output, file: Path) -> None:
    with sources.open_file_source(file) as source:
        classes, name = source.manifest.classes, names.format_path(file)
    sample_count = sum(len(entry.samples) for entry in classes)
    signature = f"signed as version {source.version}" if source.version else "unsigned"
    output.print_record(
        {
            "file": name,
            "version": source.version,
            "digest": source.digest,
            "classes": len(classes),
            "samples": sample_count,
        },
        f"{name} is catalog {source.digest[:12]}, {signature}. Classes: {len(classes)}; "
        f"samples: {sample_count}.",
    )


@manage_catalog_files.command("export")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--key", type=EXISTING_FILE, help=f"Sign it with {_KEY_HELP}")
@click.option("--version", type=ID_RANGE, help=_VERSION_HELP)
@client_command
def export_catalog(
    client: Client, output: Output, file: Path, key: Path | None, version: int | None
) -> None:
    """Write a device's catalog to a file."""
    if bool(key) != bool(version):
        raise click.UsageError("expected both --key and --version, or neither")
    with sources.open_device_source(client) as source:
        source.write_file(file, key, version or 0)
    _print_catalog_file(output, file)


@manage_catalog_files.command("sign")
@click.argument("file", type=EXISTING_FILE)
@click.option("--key", type=EXISTING_FILE, required=True, help=_KEY_HELP)
@click.option("--version", type=ID_RANGE, required=True, help=_VERSION_HELP)
@json_option
def sign_catalog(file: Path, key: Path, version: int, as_json: bool) -> None:
    """Set the version of a catalog file or a pack and sign it, in place.

    A pack loses its unreviewed samples.
    """
    with sources.open_file_source(file) as source:
        source.write_file(file, key, version)
    _print_catalog_file(Output(as_json), file)


@manage_catalog_files.command("info")
@click.argument("file", type=EXISTING_FILE)
@json_option
def show_catalog(file: Path, as_json: bool) -> None:
    """Show a catalog file's version and digest."""
    _print_catalog_file(Output(as_json), file)


@manage_catalog_files.command("apply")
@click.argument("file", type=EXISTING_FILE)
@_add_sync_options
@client_command
def apply_catalog(client: Client, output: Output, file: Path, **options: bool) -> None:
    """Sync a device to a signed catalog file, unless it has accepted a newer one."""
    result = SyncResult(client.apply_catalog_file(file, **options), sent_bytes=file.stat().st_size)
    _print_sync_result(output, result, f"{client.target}: ", {})


@manage_catalog_files.command("rollback")
@click.argument("change_id", type=ID_RANGE)
@client_command
def roll_back_catalog(client: Client, output: Output, change_id: int) -> None:
    """Undo a sync, unless it is already undone. Unlike `undo`, an operator may do this."""
    if change := client.roll_back_catalog(change_id):
        output.print_change(change)
    else:
        output.print_record({}, f"Change {change_id} was already undone.")


COMMANDS = [manage_catalog_files]
