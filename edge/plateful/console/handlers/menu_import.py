"""The handlers that set a menu from a spreadsheet or from typed names, as one change."""

import csv
import io
import re
import shlex
from typing import Annotated

from google.protobuf.message import DecodeError
from msgspec import Meta, Struct

from plateful.client import Client
from plateful.console.handlers.base import ConditionalWriteHandler, Handler
from plateful.domain import names
from plateful.errors import BadRequest, BadTable
from plateful.formats import import_plan
from plateful.v1.technician_pb2 import NameReport, TeachNamesRequest, TeachNamesResponse

_COLUMN_OPTION_PATTERN = re.compile(r"""--column ((?:'[^']*'|"'")+|\w+=[\w@%+=:/.,-]*[\w%+])""")
"""Matches the result of `tables.format_column_option`."""


class MenuImportPreview(Struct):
    """What `ImportMenu` would do."""

    columns: list[import_plan.ColumnMapping]
    changes: list[import_plan.ValueChange]
    skipped_rows: list[import_plan.SkippedRow]
    warnings: list[str]
    new_labels: list[str]
    added_labels: list[str]
    removed_labels: list[str]
    row_count: int
    reports: list[NameReport]
    request: bytes
    """For `ImportMenu`, so that it applies what was previewed."""


class ListSheetHeadings(Handler):
    """A request for the headings of a spreadsheet, even one that cannot be imported as it is."""

    data: bytes
    encoding: str = ""
    sheet: str = ""

    def call_daemon(self, client: Client) -> list[str]:
        return import_plan.read_headings(self.data, self.encoding or None, self.sheet or None)


class PreviewMenuImport(Handler):
    """A request for the effect of setting the menu `name` to a spreadsheet's rows, or to `text`."""

    name: Annotated[str, Meta(min_length=1)]
    by_name: bool
    """Whether the classes that have no samples are taught by name."""
    data: bytes | None = None
    text: str = ""
    """Without `data`: one label on each line or, if it has tabs, pasted rows with headings."""
    columns: list[tuple[str, str]] = []  # noqa: RUF012
    encoding: str = ""
    sheet: str = ""

    def call_daemon(self, client: Client) -> MenuImportPreview:
        classes, menu_key = (
            list(client.classes(include_empty=True)),
            names.compute_name_key(self.name),
        )
        try:
            plan = import_plan.plan_import(
                _convert_text_to_table(self.text) if self.data is None else self.data,
                classes,
                device_currency=client.status().currency,
                encoding=self.encoding or None,
                sheet=self.sheet or None,
                columns=self.columns,
                require_attributes=False,
            )
        except BadTable as error:
            raise BadTable(_replace_option_names(str(error))) from None
        class_index, labels = import_plan.ClassIndex(classes), []
        for update in plan.updates:
            entry = class_index.find_class(update.label)
            labels.append(entry.label if entry else update.label)
            if "by_name" not in update.fields:
                # A class with samples is unchanged, so that it needs no text encoder.
                is_named = bool(entry and entry.attributes.by_name)
                update.attributes.by_name = is_named or (
                    self.by_name and not (entry and entry.samples)
                )
                update.fields.append("by_name")
        response = client.teach_by_name(plan.updates, menu=self.name, dry_run=True)
        old_labels = next(
            (
                menu.labels
                for menu in client.menus()
                if names.compute_name_key(menu.name) == menu_key
            ),
            (),
        )
        old_label_set, label_set = set(old_labels), set(labels)
        request = TeachNamesRequest(classes=plan.updates, menu=self.name)
        return MenuImportPreview(
            plan.columns,
            plan.changes,
            plan.skipped_rows,
            list(map(_replace_option_names, plan.warnings)),
            plan.new_labels,
            [label for label in labels if label not in old_label_set],
            [label for label in old_labels if label not in label_set],
            len(labels),
            list(response.classes),
            request.SerializeToString(deterministic=True),
        )


class ImportMenu(ConditionalWriteHandler):
    """A request to apply the `request` of a `MenuImportPreview`."""

    request: bytes

    def call_daemon(self, client: Client) -> TeachNamesResponse:
        try:
            request = TeachNamesRequest.FromString(self.request)
        except DecodeError:
            raise BadRequest("request is not that of a preview") from None
        return client.teach_by_name(request.classes, menu=request.menu, **self.get_change_options())


def _convert_text_to_table(text: str) -> bytes:
    """Return pasted rows as they are, and a list of labels as a CSV file with one column."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if any("\t" in line for line in lines):
        return text.encode()
    if not lines:
        raise BadTable("type at least one name, or choose a spreadsheet")
    csv.writer(table := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(
        [line] for line in ["Name", *lines]
    )
    return table.getvalue().encode()


def _replace_option_names(message: str) -> str:
    """Return `message` with the page's controls in place of the command line's options."""

    def describe_column_option(match: re.Match[str]) -> str:
        field, _, heading = "".join(shlex.split(match[1])).partition("=")
        return f"{field} for the column “{heading}”"

    message = _COLUMN_OPTION_PATTERN.sub(describe_column_option, message)
    message = re.sub(r"--(column|encoding|sheet)\b", r"the \1", message)
    return re.sub(
        r"\b([Pp])ass (?=\w+ for the column|the )",
        lambda m: "select " if m[1] == "p" else "Select ",
        message,
    )
