"""The `plateful samples` commands, and `plateful purge`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, get_args

import click

from plateful.cli.output import (
    ID_RANGE,
    Output,
    change_command,
    client_command,
    message_to_dict,
)
from plateful.client import Client
from plateful.client.samples import SampleSource
from plateful.system import files
from plateful.v1 import technician_pb2

_TIME_FORMATS = ["%Y-%m-%d"] + [
    f"%Y-%m-%d{separator}%H:%M{seconds}{offset}"
    for separator in "T "
    for seconds in ("", ":%S")
    for offset in ("", "%z")
]


def _parse_time(text: str) -> datetime:
    """Return an ISO 8601 date or time. With no offset it is UTC, as in the tables."""
    for time_format in _TIME_FORMATS:
        with suppress(ValueError):
            time = datetime.strptime(text, time_format)
            return time if time.tzinfo else time.replace(tzinfo=timezone.utc)
    raise ValueError(f"expected a time such as 2026-03-01 or 2026-03-01T14:30+01:00, got {text!r}")


def _parse_condition(text: str) -> str:
    """Return `text` unless it is empty, as an unset shell variable must not widen a filter."""
    if not text:
        raise ValueError("expected a name, got an empty string")
    return text


def _add_filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with the options that select samples."""
    options = [
        click.option(
            "--since",
            type=_parse_time,
            metavar="TIME",
            help="Added at or after this ISO 8601 date or time; UTC unless it has an offset.",
        ),
        click.option("--before", type=_parse_time, metavar="TIME", help="Added earlier than this."),
        click.option(
            "--actor", type=_parse_condition, metavar="NAME", help="Added by this caller."
        ),
        click.option(
            "--source", type=click.Choice(get_args(SampleSource)), help="How it was added."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command("purge")
@click.option("--yes", "is_confirmed", is_flag=True, help="Confirm the action without prompting.")
@change_command
def purge_images(client: Client, output: Output, is_confirmed: bool, **options: Any) -> None:
    """Erase the images of forgotten, deleted and undone samples, and the review queue."""
    if not (is_confirmed or options["dry_run"]):
        prompt = "Permanently erase the images of all removed samples, and the review queue?"
        click.confirm(prompt, abort=True)
    output.print_change(client.purge(**options))


@click.group("samples")
def manage_samples() -> None:
    """List, save, move and delete stored samples."""


@manage_samples.command("list")
@click.argument("label", default="")
@_add_filter_options
@client_command
def list_samples(
    client: Client, output: Output, label: str, actor: str | None, **conditions: Any
) -> None:
    """List all samples, or those of one class, that meet every given condition."""
    output.print_table(
        client.samples(label, actor=actor or "", **conditions),
        message_to_dict,
        {
            "Sample": lambda sample: sample.id,
            "Class": lambda sample: sample.label,
            "Change": lambda sample: sample.lesson,
            "Name": lambda sample: sample.name,
            "Time (UTC)": lambda sample: sample.time.ToDatetime(),
            "By": lambda sample: sample.actor,
            "Source": lambda sample: (
                technician_pb2.SampleSource.Name(sample.source)
                .removeprefix("SAMPLE_SOURCE_")
                .lower()
            ),
            "Unreviewed": lambda sample: "yes" if sample.unreviewed else "",
        },
        "No sample matches." if actor or any(conditions.values()) else "There are no samples.",
    )


@manage_samples.command("save")
@click.argument("sample_id", metavar="SAMPLE", type=ID_RANGE)
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@client_command
def save_sample(client: Client, output: Output, sample_id: int, file: str) -> None:
    """Write a sample's image to a new JPEG file."""
    jpeg = client.sample_photo(sample_id)
    if file == "-":
        sys.stdout.buffer.write(jpeg)
    else:
        files.create_new_file(Path(file), jpeg, 0o600)


@manage_samples.command("move")
@click.argument("sample_ids", metavar="IDS...", type=ID_RANGE, nargs=-1, required=True)
@click.option("--to", "label", required=True, metavar="LABEL")
@change_command
def move_samples(
    client: Client, output: Output, sample_ids: tuple[int, ...], label: str, **options: Any
) -> None:
    """Move samples to another class."""
    output.print_change(client.move_samples(sample_ids, label, **options))


@manage_samples.command("delete")
@click.argument("sample_ids", metavar="[IDS]...", type=ID_RANGE, nargs=-1)
@click.option("--label", type=_parse_condition, metavar="LABEL", help="Of this class.")
@_add_filter_options
@change_command
def delete_samples(
    client: Client, output: Output, sample_ids: tuple[int, ...], **options: Any
) -> None:
    """Delete samples by id, or those that meet every given condition. --dry-run counts them."""
    options = {name: value for name, value in options.items() if value is not None}
    if bool(sample_ids) == bool(options.keys() - {"dry_run", "expected_revision"}):
        raise click.UsageError(
            "expected either IDS, or conditions: --label, --since, --before, --actor, --source"
        )
    output.print_change(client.delete_samples(sample_ids, **options))


COMMANDS = [manage_samples, purge_images]
