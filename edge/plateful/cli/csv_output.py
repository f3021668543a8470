"""The --csv option of the commands that export tables."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from plateful.cli.output import Output
from plateful.formats.csv_export import Cell, write_csv
from plateful.system.files import translate_write_errors, write_file_atomically

csv_option = click.option(
    "--csv",
    "csv_path",
    type=click.Path(dir_okay=False, allow_dash=True),
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write CSV to FILE, or to standard output.",
)


def export_csv(
    output: Output, path: str, headings: Sequence[str], rows: Iterable[Sequence[Cell]]
) -> None:
    """Write `rows` to the owner-only file `path`, or to stdout if that is "-"."""
    with open_export_file(output, path) as file:
        write_csv(file, headings, rows)


@contextmanager
def open_export_file(output: Output, path: str) -> Iterator[IO[bytes]]:
    """Yield the owner-only file `path`, which is replaced atomically, or stdout for "-"."""
    target = Path(path)
    if path == "-":
        if output.as_json:
            raise click.UsageError("with --json, the export needs a FILE")
        yield sys.stdout.buffer
    elif target.is_symlink() or (target.exists() and not target.is_file()):
        # Such as /dev/stdout or a FIFO, which a rename would replace.
        with translate_write_errors(target), target.open("wb") as stream:
            yield stream
    else:
        with write_file_atomically(target, 0o600) as file:
            yield file
        output.print_record({"file": path}, f"Wrote {path}.")
