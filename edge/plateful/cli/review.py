"""The `plateful review` commands."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from plateful.cli.output import (
    EXISTING_FILE,
    ID_RANGE,
    Output,
    change_command,
    client_command,
    format_price,
    message_to_dict,
    print_line,
)
from plateful.client import Client
from plateful.client.photos import LabelledBoxes
from plateful.domain import names
from plateful.errors import BadTable, DamagedData, ReviewEntryNotFound
from plateful.formats import image_directories
from plateful.system import files
from plateful.v1.common_pb2 import QueueReason
from plateful.v1.review_pb2 import ReviewEntry, ReviewItem


@click.group("review")
def manage_review_queue() -> None:
    """List, accept and reject the corrections and images that wait for a technician."""


@manage_review_queue.command("list")
@click.option("--cluster", "cluster_id", type=ID_RANGE, metavar="ID", help="Only this cluster.")
@click.option(
    "--images",
    "image_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write each entry's image to DIR/entry-ID.jpg.",
)
@client_command
def list_entries(
    client: Client, output: Output, cluster_id: int | None, image_directory: Path | None
) -> None:
    """List the pending entries: corrections and trays, and then the clusters, largest first."""
    entries = list(client.list_review_entries(cluster_id or 0))
    sizes = Counter(entry.cluster_id for entry in entries)
    entries.sort(key=lambda e: (e.cluster_id > 0, -sizes[e.cluster_id], e.cluster_id))
    paths = _save_images(client, entries, image_directory) if image_directory else {}
    output.print_table(
        entries,
        lambda entry: message_to_dict(entry) | {"image": paths.get(entry.id, "")},
        {
            "Entry": lambda entry: entry.id,
            "Cluster": lambda entry: entry.cluster_id or "",
            "Time (UTC)": lambda entry: entry.time.ToDatetime(),
            "By": lambda entry: entry.actor,
            "Predicted": lambda entry: _format_items(entry.predicted),
            "Claimed": lambda entry: _format_items(entry.claimed) if entry.change_id else "",
            "Price difference": lambda entry: format_price(entry.price_difference, entry.currency),
            "Reason": lambda entry: (
                QueueReason.Name(entry.reason).removeprefix("QUEUE_REASON_").lower()
            ),
            "Image": lambda entry: paths.get(entry.id, ""),
        },
        f"Cluster {cluster_id} has no pending entry." if cluster_id else "The queue is empty.",
    )


def _save_images(client: Client, entries: list[ReviewEntry], directory: Path) -> dict[int, str]:
    """Write each entry's image to an owner-only file, and return the paths by entry id."""
    paths = {}
    for entry in entries:
        try:
            jpeg = client.get_review_image(entry.id)
        except (ReviewEntryNotFound, DamagedData) as error:
            print_line(str(error), to_stderr=True)
            continue
        with files.write_file_atomically(
            path := directory / f"entry-{entry.id}.jpg", 0o600
        ) as file:
            file.write(jpeg)
        paths[entry.id] = names.format_path(path)
    return paths


def _format_items(items: Sequence[ReviewItem]) -> str:
    def format_item(item: ReviewItem) -> str:
        text = f"{item.label} {item.confidence:.0%}" if item.confidence else item.label
        return (f"unknown ({text})" if text else "unknown") if item.is_unknown else text

    return ", ".join(map(format_item, items)) or "no items"


def _add_selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with the argument `entry_ids` and the option `cluster_ids`."""
    argument = click.argument("entry_ids", metavar="[IDS]...", type=ID_RANGE, nargs=-1)
    option = click.option(
        "--cluster",
        "cluster_ids",
        type=ID_RANGE,
        multiple=True,
        metavar="ID",
        help="Every pending entry of this cluster. May be repeated.",
    )
    return argument(option(command))


def _select_entries(
    client: Client, entry_ids: Sequence[int], cluster_ids: Sequence[int]
) -> list[int]:
    """Return `entry_ids` with those of the clusters."""
    if not (entry_ids or cluster_ids):
        raise click.UsageError("expected IDS or --cluster")
    selected_ids = list(entry_ids)
    for cluster_id in cluster_ids:
        if not (entries := list(client.list_review_entries(cluster_id))):
            raise ReviewEntryNotFound(f"cluster {cluster_id} has no pending entry")
        selected_ids += (entry.id for entry in entries)
    return selected_ids


def _read_annotation(path: Path) -> LabelledBoxes:
    """Return the boxes of the annotation file `path`, whose one image is beside it."""
    from plateful.formats.annotations import read_annotations
    from plateful.formats.annotations.orientation import ORIENTATION_FILE_NAME

    scan = image_directories.find_images([path.parent])
    scan.documents = [path, *path.parent.glob(ORIENTATION_FILE_NAME)]
    directory = read_annotations(path.parent, scan)
    for file, message in directory.errors:
        raise BadTable(f"{file}: {message}")
    if len(directory.annotations) != 1:
        raise BadTable(f"{path}: expected the boxes of 1 image, got {len(directory.annotations)}")
    for file, message in directory.warnings:
        print_line(f"Warning: {file}: {message}", to_stderr=True)
    return directory.annotations[0].detections


@manage_review_queue.command("accept")
@_add_selection_options
@click.option("--label", metavar="LABEL", help="Store them in this class, which may be new.")
@click.option(
    "--annotation",
    type=EXISTING_FILE,
    help="For one whole tray: an annotation file with all its items, beside the entry's image.",
)
@change_command
def accept_entries(
    client: Client,
    output: Output,
    entry_ids: tuple[int, ...],
    cluster_ids: tuple[int, ...],
    label: str | None,
    annotation: Path | None,
    **options: Any,
) -> None:
    """Teach entries as they were claimed, or with another label."""
    if label is not None and annotation:
        raise click.UsageError("expected --label or --annotation, got both")
    claim: str | LabelledBoxes = "" if label is None else names.normalize_name(label)
    if annotation:
        claim = _read_annotation(annotation)
    selected_ids = _select_entries(client, entry_ids, cluster_ids)
    output.print_change(client.accept_review_entries(selected_ids, claim, **options))


@manage_review_queue.command("reject")
@_add_selection_options
@change_command
def reject_entries(
    client: Client,
    output: Output,
    entry_ids: tuple[int, ...],
    cluster_ids: tuple[int, ...],
    **options: Any,
) -> None:
    """Remove entries from the queue, and learn nothing from them."""
    selected_ids = _select_entries(client, entry_ids, cluster_ids)
    output.print_change(client.reject_review_entries(selected_ids, **options))


COMMANDS = [manage_review_queue]
