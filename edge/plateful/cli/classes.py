"""The commands that list, create, rename, merge and forget classes."""

from typing import Any

import click

from plateful.cli.attributes import ATTRIBUTE_COLUMNS, parse_assignments
from plateful.cli.output import Output, change_command, client_command, message_to_dict, print_line
from plateful.cli.teach_names import NAME_STATUS_TEXTS, warn_about_edited_names
from plateful.client import Client
from plateful.errors import AttributeConflict


@click.command("classes")
@click.option(
    "--all", "show_all", is_flag=True, help="Include the classes with no samples, and show ids."
)
@client_command
def list_classes(client: Client, output: Output, show_all: bool) -> None:
    """List the classes."""
    classes = list(client.classes(include_empty=True))
    listed_classes = [entry for entry in classes if entry.samples or entry.name_status or show_all]
    output.print_table(
        listed_classes,
        message_to_dict,
        {
            "Class": lambda entry: entry.label,
            "Samples": lambda entry: entry.samples,
            "By name": lambda entry: NAME_STATUS_TEXTS[entry.name_status],
            **ATTRIBUTE_COLUMNS,
            "Id": lambda entry: entry.id if show_all else "",
        },
        f"There are no classes{' with samples' if classes else ''}. Start with `plateful teach`.",
    )
    if (hidden_count := len(classes) - len(listed_classes)) and not output.as_json:
        print_line(
            f"Not shown: {hidden_count} with no samples. `plateful classes --all` lists them.",
            to_stderr=True,
        )


@click.command("create")
@click.argument("label")
@click.argument("assignments", metavar="[KEY=VALUE]...", nargs=-1)
@change_command
def create_class(
    client: Client, output: Output, label: str, assignments: tuple[str, ...], **options: Any
) -> None:
    """Create a class with no samples, with attributes as in `plateful attributes set`."""
    attributes = parse_assignments(label, assignments, client.status().currency).attributes
    output.print_change(change := client.create_class(label, attributes, **options))
    warn_about_edited_names(client, change)


@click.command("rename")
@click.argument("label")
@click.argument("new_label")
@change_command
def rename_class(
    client: Client, output: Output, label: str, new_label: str, **options: Any
) -> None:
    """Change a class's label."""
    output.print_change(change := client.rename(label, new_label, **options))
    warn_about_edited_names(client, change)


@click.command("merge")
@click.argument("label")
@click.argument("into")
@click.option("--force", is_flag=True, help="Keep the value of INTO where an attribute differs.")
@change_command
def merge_class(
    client: Client, output: Output, label: str, into: str, force: bool, **options: Any
) -> None:
    """Move a class's samples, menu entries, allergens and barcodes to the class INTO.

    If another attribute differs, the conflicts are shown, and nothing is merged without --force.
    """
    try:
        change = client.merge(label, into, **options)
    except AttributeConflict as error:
        if not force:
            raise AttributeConflict(f"{error} (--force)") from None
        print_line(f"Conflict: {error} (--force was given).", to_stderr=True)
        change = client.merge(label, into, force=True, **options)
    output.print_change(change)


@click.command("forget")
@click.argument("label")
@click.option("--purge", is_flag=True, help="Also erase its images; this cannot be undone.")
@change_command
def forget_class(client: Client, output: Output, label: str, purge: bool, **options: Any) -> None:
    """Remove a class, as if it had never been taught."""
    output.print_change(client.forget(label, purge=purge, **options))


COMMANDS = [list_classes, create_class, rename_class, merge_class, forget_class]
