"""The `plateful menu` commands."""

from typing import Any

import click

from plateful.cli.attributes import ATTRIBUTE_COLUMNS
from plateful.cli.output import Output, change_command, client_command, message_to_dict
from plateful.client import Client


@click.group("menu")
def manage_menus() -> None:
    """Manage menus: named subsets of the classes, such as today's dishes."""


@manage_menus.command("list")
@client_command
def list_menus(client: Client, output: Output) -> None:
    """List the menus."""
    output.print_table(
        client.menus(),
        message_to_dict,
        {
            "Menu": lambda menu: menu.name,
            "Default": lambda menu: "yes" if menu.is_default else "",
            "Classes": lambda menu: ", ".join(menu.labels),
        },
        "There are no menus.",
    )


@manage_menus.command("items")
@click.argument("name", default="")
@client_command
def list_menu_items(client: Client, output: Output, name: str) -> None:
    """List a menu's classes with their SKUs and prices, as a kiosk gets them."""
    output.print_table(
        client.menu_items(name),
        message_to_dict,
        {"Class": lambda item: item.label, **ATTRIBUTE_COLUMNS},
        "There are no classes.",
    )


@manage_menus.command("set")
@click.argument("name")
@click.argument("labels", nargs=-1, required=True)
@change_command
def set_menu(
    client: Client, output: Output, name: str, labels: tuple[str, ...], **options: Any
) -> None:
    """Create or replace a menu."""
    output.print_change(client.set_menu(name, labels, **options))


@manage_menus.command("add")
@click.argument("name")
@click.argument("labels", nargs=-1, required=True)
@change_command
def add_menu_items(
    client: Client, output: Output, name: str, labels: tuple[str, ...], **options: Any
) -> None:
    """Add classes to an existing menu."""
    output.print_change(client.update_menu(name, add=labels, **options))


@manage_menus.command("remove")
@click.argument("name")
@click.argument("labels", nargs=-1, required=True)
@change_command
def remove_menu_items(
    client: Client, output: Output, name: str, labels: tuple[str, ...], **options: Any
) -> None:
    """Remove classes from a menu."""
    output.print_change(client.update_menu(name, remove=labels, **options))


@manage_menus.command("default")
@click.argument("name", default="")
@click.option("--clear", is_flag=True, help="Use the synced catalog's default menu, if it has one.")
@change_command
def set_default_menu(
    client: Client, output: Output, name: str, clear: bool, **options: Any
) -> None:
    """Set the menu for requests that name none. The menu `*` then selects all classes."""
    if clear == bool(name):
        raise click.UsageError("expected either NAME or --clear; `plateful menu list` shows it")
    output.print_change(client.set_default_menu(name, **options))


@manage_menus.command("delete")
@click.argument("name")
@change_command
def delete_menu(client: Client, output: Output, name: str, **options: Any) -> None:
    """Delete a menu. Its classes are unchanged."""
    output.print_change(client.delete_menu(name, **options))


COMMANDS = [manage_menus]
