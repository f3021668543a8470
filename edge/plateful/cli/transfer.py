"""The commands that export, import, back up and restore a device's data."""

from pathlib import Path
from typing import Any

import click

from plateful.cli.output import (
    EXISTING_FILE,
    Output,
    change_command,
    client_command,
    message_to_dict,
    print_line,
)
from plateful.cli.settings import config_option, data_option
from plateful.cli.teach import print_learn_response
from plateful.client import Client
from plateful.domain import names

_OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


@click.group("export")
def export_samples() -> None:
    """Export classes as a pack for other devices, or as directories for the trainer."""


def _print_export_summary(
    output: Output, output_path: Path, counts: dict[str, int], removed_count: int | None = None
) -> None:
    image_count, file = sum(counts.values()), names.format_path(output_path)
    labels = names.format_labels(list(counts)) or "no class"
    text = f"Wrote {names.format_count(image_count, 'image')} of {labels} to {file}."
    record = {"file": file, "classes": len(counts), "samples": image_count}
    if removed_count is not None:
        record["removed"] = removed_count
    if removed_count:
        text += f" Removed {names.format_count(removed_count, 'file')} of moved or deleted samples."
    output.print_record(record, text)


@export_samples.command("pack")
@click.argument("file", type=_OUTPUT_FILE)
@click.argument("labels", nargs=-1)
@client_command
def export_pack(client: Client, output: Output, file: Path, labels: tuple[str, ...]) -> None:
    """Write these classes, by default all, and their attributes to a pack."""
    _print_export_summary(output, file, client.export_pack(file, labels))


@export_samples.command("folders")
@click.argument("output_directory", type=click.Path(file_okay=False, path_type=Path))
@click.argument("labels", nargs=-1)
@client_command
def export_directories(
    client: Client, output: Output, output_directory: Path, labels: tuple[str, ...]
) -> None:
    """Write the images of these classes, by default all, into one directory per class.

    Several devices can share the directory. Each export updates the device's manifest there, and
    removes the files that only this device had and no longer has.
    """
    summary = client.export_directories(output_directory, labels)
    _print_export_summary(output, output_directory, summary.sample_counts, summary.removed_count)
    if summary.unlisted_count:
        print_line(
            f"Warning: kept {names.format_count(summary.unlisted_count, 'exported file')} that no "
            "manifest lists, which may have been deleted on a device. If this remains after every "
            "device's export, export into a new directory.",
            to_stderr=True,
        )


@click.command("import")
@click.argument("file", type=EXISTING_FILE)
@click.option(
    "--restore-deleted",
    is_flag=True,
    help="Also add samples that were deleted or moved on the device.",
)
@change_command
def import_pack(client: Client, output: Output, file: Path, **options: Any) -> None:
    """Import the samples and attributes of a pack that the device lacks, as one change.

    Where an attribute differs, the device keeps its own value, and the difference is reported.
    """
    response = client.import_pack(file, **options)
    if response.HasField("change") or output.as_json:
        print_learn_response(output, response)
    elif response.differences or response.deleted_count:
        print_line("Nothing was imported.")
    else:
        print_line("The device already has every sample.")
    if output.as_json:
        return
    if response.deleted_count:
        print_line(
            f"Skipped {names.format_count(response.deleted_count, 'sample')} deleted or moved on "
            "the device; --restore-deleted imports them."
        )
    if response.differences:
        print_line("The pack differs from the device, which keeps its own values:")
        output.print_table(
            response.differences,
            message_to_dict,
            {
                "Class": lambda difference: difference.label,
                "Field": lambda difference: difference.field,
                "Device": lambda difference: difference.device_value,
                "Pack": lambda difference: difference.request_value,
            },
        )


@click.command("backup")
@click.argument("file", type=_OUTPUT_FILE)
@client_command
def create_backup(client: Client, output: Output, file: Path) -> None:
    """Back up a running device: its samples, history and bundle.

    FILE is replaced only by a verified backup. If the device has corrupt data, the intact samples
    are saved to FILE.damaged and the exit status is 1.
    """
    client.back_up(file)
    name, size = names.format_path(file), file.stat().st_size
    output.print_record({"file": name, "bytes": size}, f"Wrote {name}, {size / 1e6:.1f} MB.")


@click.command("restore")
@click.argument("file", type=EXISTING_FILE)
@config_option
@data_option
@click.option("--replace", is_flag=True, help="Move the existing data to a subdirectory first.")
def restore_backup(file: Path, data: Path, replace: bool) -> None:
    """Create a data directory from a backup. Run it on the device, with the daemon stopped."""
    from plateful.device import backups
    from plateful.device.data_directory import DataDirectory

    restored, replaced_directory = backups.restore_backup(file, DataDirectory(data), replace)
    if replaced_directory:
        print_line(f"The previous data is now in {replaced_directory}.")
    if restored.skipped.is_bundle_corrupt:
        print_line(
            "Warning: the backup's bundle is corrupt, and was not restored. Start the daemon with "
            "--bundle FILE, or it uses the default bundle.",
            to_stderr=True,
        )
    if images := restored.skipped.images:
        sample_ids = " ".join(str(sample_id) for ids in images.values() for sample_id in ids)
        image_count = names.format_count(len(images), "corrupt image")
        print_line(
            f"Warning: skipped {image_count}; samples lost: {sample_ids or 'none'}.", to_stderr=True
        )
    print_line(f"Restored revision {restored.revision} into {data}. Start the daemon on it.")


COMMANDS = [export_samples, import_pack, create_backup, restore_backup]
