"""The handlers of the review queue."""

from plateful.client import Client
from plateful.console.handlers.base import Handler, PositiveUint32, WriteHandler
from plateful.console.handlers.recognition import ItemPayload
from plateful.v1.common_pb2 import Change
from plateful.v1.review_pb2 import ReviewEntry


class ListReviewEntries(Handler):
    """A request for the pending entries, oldest first."""

    def call_daemon(self, client: Client) -> list[ReviewEntry]:
        return list(client.list_review_entries())


class GetReviewImage(Handler):
    """A request for the JPEG of a pending entry."""

    entry_id: PositiveUint32

    def call_daemon(self, client: Client) -> bytes:
        return client.get_review_image(self.entry_id)


class AcceptReviewEntries(WriteHandler):
    """A request to store entries as samples. `label`, or a tray's `items`, replaces the claim."""

    entry_ids: list[PositiveUint32]
    label: str = ""
    items: list[ItemPayload] | None = None

    def call_daemon(self, client: Client) -> Change:
        label = self.label if self.items is None else [(i.label, i.box) for i in self.items]
        return client.accept_review_entries(self.entry_ids, label, request_id=self.request_id)


class RejectReviewEntries(WriteHandler):
    """A request to remove entries from the queue."""

    entry_ids: list[PositiveUint32]

    def call_daemon(self, client: Client) -> Change:
        return client.reject_review_entries(self.entry_ids, request_id=self.request_id)
