"""The `plateful stats` command."""

import click

from plateful import limits
from plateful.cli.csv_output import csv_option, export_csv
from plateful.cli.output import Output, client_command, message_to_dict
from plateful.client import Client
from plateful.domain import names
from plateful.formats.csv_export import Cell
from plateful.v1.decisions_pb2 import ClassStatistics

_FIELDS = ("date", "label", "class_id", "charged", "unknown", "flagged", "corrected", "missed")
_CSV_HEADINGS = (*_FIELDS, "corrected_to", "problem_rate", "remedy")


@click.command("stats")
@click.option(
    "--days",
    type=click.IntRange(1, limits.MAX_STATISTICS_DAYS),
    default=7,
    show_default=True,
    help="The number of days up to today, in the device's time zone.",
)
@click.option("--daily", is_flag=True, help="List each day separately.")
@csv_option
@client_command
def list_class_statistics(
    client: Client, output: Output, days: int, daily: bool, csv_path: str | None
) -> None:
    """List the classes, worst first, with their counts and the likely remedy."""
    entries = client.list_class_statistics(days, daily=daily)
    if csv_path:
        export_csv(output, csv_path, _CSV_HEADINGS, map(_build_row, entries))
        return
    output.print_table(
        entries,
        message_to_dict,
        {
            "Date": lambda entry: entry.date,
            "Class": lambda entry: entry.label,
            "Problems": lambda entry: f"{entry.problem_rate:.0%}",
            "Charged": lambda entry: entry.charged,
            "Unknown": lambda entry: entry.unknown,
            "Flagged": lambda entry: entry.flagged,
            "Missed": lambda entry: entry.missed or "",
            "Corrected": lambda entry: entry.corrected,
            "Corrected to": _format_targets,
            "Remedy": lambda entry: entry.remedy_description,
        },
        f"No item was classified in the last {names.format_count(days, 'day')}.",
    )


def _format_targets(entry: ClassStatistics) -> str:
    return ", ".join(f"{target.label} ({target.count})" for target in entry.corrected_to)


def _build_row(entry: ClassStatistics) -> list[Cell]:
    cells = [getattr(entry, name) for name in _FIELDS]
    return [*cells, _format_targets(entry), round(entry.problem_rate, 4), entry.remedy_description]


COMMANDS = [list_class_statistics]
