"""The options and the output, as text or JSON Lines, that the client commands share."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from plateful.client import Client
from plateful.domain import names
from plateful.domain.changes import FieldEdit
from plateful.errors import BadRequest
from plateful.formats import image_directories
from plateful.system.text import escape_control_characters
from plateful.v1.common_pb2 import Attributes, Change

T = TypeVar("T")


def message_to_dict(message: Message) -> dict[str, Any]:
    """Return `message` as a JSON object with the proto field names, including default values."""
    fields = MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    # The protobuf JSON mapping encodes 64-bit integers as strings.
    return {key: int(value) if key.endswith("_bytes") else value for key, value in fields.items()}


def print_line(text: str, to_stderr: bool = False) -> None:
    """Print `text` as one line, with control characters escaped against terminal injection."""
    print(escape_control_characters(text), file=sys.stderr if to_stderr else sys.stdout, flush=True)


def format_price(price: str, currency: str) -> str:
    """Return `price` with its currency, if that is specified; "" if there is no price."""
    return f"{price} {currency}".rstrip() if price else ""


def format_allergens(attributes: Attributes) -> str:
    """Return the allergens, "none" if there are stated to be none, or "" if nothing is stated."""
    return "none" if attributes.no_allergens else ", ".join(attributes.allergens)


def format_change_title(change: Change) -> str:
    """Return the line with a change's id and summary."""
    title = f"Change {change.id}" if change.id else "Dry run, nothing was changed"
    return f"{title}: {change.summary}."


def format_edits(change: Change, max_count: int | None = None) -> list[str]:
    """Return a phrase with the old and new value of each edit, and a count of the omitted ones."""
    phrases = [FieldEdit(**message_to_dict(edit)).describe() for edit in change.edits[:max_count]]
    omitted_count = change.edit_count - len(phrases)
    return [*phrases, f"and {omitted_count} more"] if omitted_count else phrases


@dataclass(frozen=True)
class Output:
    """A printer of results, as JSON Lines if `as_json` and otherwise as text."""

    as_json: bool

    def print_record(self, record: dict[str, Any], text: str) -> None:
        """Print `record` in JSON mode, and `text` otherwise."""
        print_line(json.dumps(record) if self.as_json else text)

    def print_change(self, change: Change) -> None:
        """Print a change, the edits of a dry run, and any data that a purge could not erase."""
        self.print_record(message_to_dict(change), format_change_title(change))
        if (entry_id := change.correction.review_entry_id) and not self.as_json:
            print_line(f"A technician can apply it with `plateful review accept {entry_id}`.")
        for phrase in () if self.as_json or change.id else format_edits(change):
            print_line(f"  {phrase}")
        for residual in () if self.as_json else change.residuals:
            sample_ids = " ".join(map(str, residual.sample_ids))
            remedy = f" Erase with `plateful samples delete {sample_ids}` and `plateful purge`."
            print_line(f"Not erased: {residual.description}.{remedy if sample_ids else ''}")

    def print_file_error(self, file: str, reason: str, message: str) -> None:
        """Print an input file's error to stderr, and in JSON mode also as a record."""
        if self.as_json:
            self.print_record({"file": file, "error": message, "reason": reason}, "")
        print_line(f"{file}: {message}", to_stderr=True)

    def print_table(
        self,
        rows: Iterable[T],
        to_record: Callable[[T], dict[str, Any]],
        columns: dict[str, Callable[[T], object]],
        empty_message: str = "",
    ) -> None:
        """Print `rows` as records or as a table without its empty columns."""
        if self.as_json:
            for row in rows:
                self.print_record(to_record(row), "")
            return
        cells = [
            [escape_control_characters(str(get_cell(row))) for get_cell in columns.values()]
            for row in rows
        ]
        if not cells:
            print_line(empty_message)
            return
        from rich.cells import cell_len

        visible_columns = [
            column for column in zip(columns, *cells, strict=True) if any(column[1:])
        ]
        widths = [max(map(cell_len, column)) for column in visible_columns]
        for line in zip(*visible_columns, strict=True):
            padded = (
                text + " " * (width - cell_len(text))
                for text, width in zip(line, widths, strict=True)
            )
            print_line("  ".join(padded).rstrip())


ID_RANGE = click.IntRange(1, 2**32 - 1)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object per line."
)
server_option = click.option(
    "--server",
    metavar="ADDR",
    help="HOST:PORT or unix:PATH. By default $PLATEFUL_SERVER, or else the default socket.",
)
identity_option = click.option(
    "--identity",
    type=EXISTING_FILE,
    help="Your identity file from `plateful certs issue`, for TLS. By default $PLATEFUL_IDENTITY.",
)


def client_command(command: Callable[..., None]) -> Callable[..., None]:
    """Add --server, --identity and --json, and pass `command` a `Client` and an `Output`."""

    @server_option
    @identity_option
    @json_option
    @functools.wraps(command)
    def run_with_client(
        server: str | None, identity: Path | None, as_json: bool, **arguments: Any
    ) -> None:
        with Client(server, identity=identity) as client:
            command(client, Output(as_json), **arguments)

    return run_with_client


def change_command(command: Callable[..., None]) -> Callable[..., None]:
    """Extend `client_command` with the options `dry_run` and `expected_revision` of a change."""
    dry_run_option = click.option(
        "--dry-run", is_flag=True, help="Validate and describe the change without making it."
    )
    revision_option = click.option(
        "--expected-revision",
        type=click.IntRange(0, ID_RANGE.max),
        metavar="REVISION",
        help="Fail if the device is not at this revision, which `plateful status` shows.",
    )
    return dry_run_option(revision_option(client_command(command)))


def collect_images(paths: Sequence[Path]) -> list[Path]:
    """Return the image files in `paths`, and report skipped files. Raise if there are none."""
    scan = image_directories.find_images(list(paths))
    report_scan(scan, paths)
    return scan.images


def report_scan(
    scan: image_directories.ScanResult, paths: Sequence[Path], are_documents_skipped: bool = True
) -> None:
    """Print what the `scan` of `paths` skipped. Raise `BadRequest` if it found no image."""
    for path in scan.symlink_loops:
        print_line(f"Warning: {names.format_path(path)}: skipped a symlink loop", to_stderr=True)
    if scan.documents and are_documents_skipped:
        file_count, example_path = (
            names.format_count(len(scan.documents), "file"),
            scan.documents[0],
        )
        print_line(
            f"Skipping {file_count} of other types, such as {names.format_path(example_path)}",
            to_stderr=True,
        )
    if not scan.images:
        raise BadRequest(f"there are no images in {', '.join(map(names.format_path, paths))}")


def track_progress(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Yield `items`, with a progress bar on stderr if that is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console, is_stdout_terminal = Console(stderr=True), sys.stdout.isatty()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=is_stdout_terminal
    ) as bar:
        yield from bar.track(items, total, description=description)
