"""The handlers that list and edit menus."""

from plateful.client import Client
from plateful.console.handlers.base import ConditionalWriteHandler, Handler
from plateful.v1.common_pb2 import Change
from plateful.v1.technician_pb2 import Menu


class ListMenus(Handler):
    """A request for all menus."""

    def call_daemon(self, client: Client) -> list[Menu]:
        return list(client.menus())


class SetMenu(ConditionalWriteHandler):
    """A request to create or replace the menu `name`."""

    name: str
    labels: list[str]

    def call_daemon(self, client: Client) -> Change:
        return client.set_menu(self.name, self.labels, **self.get_change_options())


class DeleteMenu(ConditionalWriteHandler):
    """A request to delete the menu `name`."""

    name: str

    def call_daemon(self, client: Client) -> Change:
        return client.delete_menu(self.name, **self.get_change_options())


class SetDefaultMenu(ConditionalWriteHandler):
    """A request to make `name` the menu of kiosks that name none."""

    name: str

    def call_daemon(self, client: Client) -> Change:
        return client.set_default_menu(self.name, **self.get_change_options())
