"""The JSON API's handlers. Each class is the schema of one request body, and calls the daemon."""

from plateful.console.handlers import (
    classes,
    decisions,
    device,
    menu_import,
    menus,
    recognition,
    review,
)
from plateful.console.handlers.base import Handler

HANDLERS: dict[str, type[Handler]] = {
    name: value
    for module in (classes, decisions, device, menu_import, menus, recognition, review)
    for name, value in vars(module).items()
    if isinstance(value, type)
    and issubclass(value, Handler)
    and value.__module__ == module.__name__
}
"""Every handler class of these modules, by route name."""
