"""The `plateful teach` and `plateful correct` commands."""

import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from plateful.cli.boxes import add_box_options, select_region
from plateful.cli.output import (
    EXISTING_FILE,
    Output,
    change_command,
    collect_images,
    message_to_dict,
    print_line,
    track_progress,
)
from plateful.cli.sample_collector import SampleCollector
from plateful.cli.spreadsheets import SpreadsheetOptions, add_spreadsheet_options
from plateful.cli.teach_names import teach_names
from plateful.client import Client
from plateful.client.photos import LabelledBoxes, PhotoSource
from plateful.domain import names
from plateful.domain.detections import Box
from plateful.v1.technician_pb2 import ClassReport, Flag, LearnResponse

_MAX_PRINTED_FLAGS = 20
"""A heuristic: about one screen."""
_Sample = tuple[str | LabelledBoxes, PhotoSource]


@click.command("teach")
@click.argument("arguments", metavar="PATHS...", nargs=-1, required=True, type=click.Path())
@click.option(
    "--label",
    metavar="NAME",
    help="Teach all the files and directories as this class: a label, id, SKU or barcode.",
)
@click.option(
    "--by-name",
    is_flag=True,
    help="Teach with no photos: PATHS are labels, or CSV or xlsx files with one in each row.",
)
@click.option(
    "--description",
    metavar="TEXT",
    help="With --by-name and one label: what it looks like, in any language.",
)
@click.option(
    "--menu",
    default="",
    metavar="NAME",
    help="With --by-name: also set this menu to these classes.",
)
@click.option("--request-id", default="", help="An idempotency key: a repeat has no effect.")
@add_box_options
@click.option(
    "--boxes-only",
    is_flag=True,
    help="The annotations omit some items, so do not treat the rest of an image as background.",
)
@click.option("--move", is_flag=True, help="Remove these images from any other class.")
@add_spreadsheet_options
@change_command
def teach_samples(
    client: Client,
    output: Output,
    arguments: tuple[str, ...],
    label: str | None,
    by_name: bool,
    description: str | None,
    menu: str,
    request_id: str,
    box: Box | None,
    tighten: bool,
    boxes_only: bool,
    spreadsheet_options: SpreadsheetOptions,
    **options: Any,
) -> None:
    """Teach a directory of class directories or annotated images, or one --label.

    Annotations are Pascal VOC, YOLO, COCO, CVAT XML or LabelMe files.

    The class "background" is for objects that are never an item: a tray, cutlery, an empty shelf.
    All samples are added as one change, which `plateful undo` reverts.
    """
    if by_name:
        if label is not None or box or tighten or boxes_only or options.pop("move"):
            raise click.UsageError("--by-name excludes --label, --move and the box options")
        teach_names(
            client,
            output,
            arguments,
            description,
            menu,
            spreadsheet_options,
            request_id=request_id,
            **options,
        )
        return
    if description is not None or menu or spreadsheet_options != SpreadsheetOptions():
        raise click.UsageError(
            "--description, --menu, --encoding, --sheet and --column need --by-name"
        )
    paths, collector = list(map(Path, arguments)), SampleCollector()
    if label is not None:
        collector.samples = [
            (names.normalize_name(label), image_path, box) for image_path in collect_images(paths)
        ]
    elif box:
        raise click.UsageError("--box needs --label")
    for root in paths if label is None else ():
        collector.add_directory(root, boxes_only)

    samples = _SamplesWithProgress(
        [
            (annotation, select_region(path, region, tighten))
            for annotation, path, region in collector.samples
        ]
    )
    response = LearnResponse()
    if collector.samples:
        response = client.learn(samples, request_id=request_id, skip_bad_photos=True, **options)
    if response.HasField("change"):
        print_learn_response(output, response)
        if not output.as_json and any(flag.is_conflict for flag in response.flags):
            _offer_move(client, output, list(samples))
    elif options["move"] and collector.samples and not response.skipped:
        print_line("Every image is already in its class, and in no other.", to_stderr=True)
    for file, reason, message in collector.skipped_files:
        output.print_file_error(names.format_path(file), reason, message)
    for skipped in response.skipped:
        output.print_file_error(skipped.name, skipped.error.reason, skipped.error.message)
    if unlisted_count := response.skipped_count - len(response.skipped):
        print_line(f"{unlisted_count} more were skipped.", to_stderr=True)
    if response.skipped or collector.skipped_files:
        sys.exit(1)


def _is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _offer_move(client: Client, output: Output, samples: list[_Sample]) -> None:
    """Remove `samples` from their other classes if the user agrees, or else say how to."""
    print_line("An image that is a sample of two classes confuses them.")
    if not (_is_interactive() and click.confirm("Remove these images from the other classes?")):
        print_line("To keep only the new labels, repeat the command with --move.")
    elif (response := client.learn(samples, skip_bad_photos=True, move=True)).HasField("change"):
        output.print_change(response.change)


class _SamplesWithProgress(list[_Sample]):
    """A list, so that `Client.learn` can retry, whose iteration advances one progress bar."""

    def __init__(self, samples: list[_Sample]) -> None:
        super().__init__(samples)
        self._progress_bar = track_progress(samples, len(samples), "Teaching")
        self._reported_count = 0
        self._lock = threading.Lock()  # A failed attempt's thread can overlap the next one's.

    def __iter__(self) -> Iterator[_Sample]:
        for index, sample in enumerate(super().__iter__()):
            self._advance_progress_bar(index)
            yield sample
        self._advance_progress_bar(len(self))

    def _advance_progress_bar(self, index: int) -> None:
        with self._lock:
            if index == self._reported_count:
                self._reported_count += 1
                next(self._progress_bar, None)


def print_learn_response(output: Output, response: LearnResponse) -> None:
    """Print the report of each class, the flagged samples and the change."""
    if output.as_json:
        record = {"change": None} | message_to_dict(response)
        output.print_record({key: record[key] for key in record if "skipped" not in key}, "")
        return
    columns = {
        "Class": lambda report: report.label,
        "Added": lambda report: report.added,
        "Samples": lambda report: report.samples,
        "Expected recall": _format_recall,
        "Confused with": lambda report: ", ".join(
            f"{other.label} {other.share:.0%}" for other in report.confused_with
        ),
    }
    if response.classes:
        output.print_table(response.classes, message_to_dict, columns)
    for flag in response.flags[:_MAX_PRINTED_FLAGS]:
        relation = (
            f"duplicates sample {flag.other_sample_id} of"
            if flag.kind == Flag.DUPLICATE
            else "looks like"
        )
        print_line(f"Sample {flag.sample_id} ({flag.name}) {relation} {flag.other_label!r}.")
    if len(response.flags) > _MAX_PRINTED_FLAGS:
        print_line(
            f"{len(response.flags) - _MAX_PRINTED_FLAGS} more are flagged; --json lists them."
        )
    output.print_change(response.change)


def _format_recall(report: ClassReport) -> str:
    if names.compute_name_key(report.label) == "background":
        return ""
    return (
        f"{report.expected_recall:.0%}" if report.HasField("expected_recall") else "too few samples"
    )


@click.command("correct")
@click.argument("file", type=EXISTING_FILE)
@click.argument("label")
@click.option(
    "--reviewed", is_flag=True, help="Apply it at once, as a technician's. It needs that role."
)
@add_box_options
@change_command
def correct_prediction(
    client: Client,
    output: Output,
    file: Path,
    label: str,
    box: Box | None,
    tighten: bool,
    **options: Any,
) -> None:
    """Submit the true class of an image, as a kiosk does for a customer.

    LABEL is the label, id, SKU or barcode of an existing class. Without --reviewed, a correction
    that is not safe to apply waits for `plateful review`.
    """
    output.print_change(client.correct(select_region(file, box, tighten), label, **options))


COMMANDS = [teach_samples, correct_prediction]
