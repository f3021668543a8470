"""The handlers of the device's status and history."""

from itertools import islice

from plateful.client import Client
from plateful.console.handlers.base import ConditionalWriteHandler, Handler, PositiveUint32
from plateful.v1.common_pb2 import Change
from plateful.v1.operator_pb2 import Status


class CheckToken(Handler):
    """A request that succeeds if its session token is valid, even while the daemon is down."""

    def call_daemon(self, client: Client) -> None:
        return None


class GetStatus(Handler):
    """A request for the device's status."""

    def call_daemon(self, client: Client) -> Status:
        return client.status()


class ListChanges(Handler):
    """A request for the newest `limit` changes, newest first."""

    limit: PositiveUint32

    def call_daemon(self, client: Client) -> list[Change]:
        return list(islice(client.history(), self.limit))


class Undo(ConditionalWriteHandler):
    """A request to undo one change."""

    change_id: PositiveUint32

    def call_daemon(self, client: Client) -> Change:
        return client.undo(self.change_id, **self.get_change_options())


class Purge(ConditionalWriteHandler):
    """A request to permanently erase the images of removed samples."""

    def call_daemon(self, client: Client) -> Change:
        return client.purge(**self.get_change_options())
