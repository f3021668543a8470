"""The handlers of the decision log and its statistics."""

from datetime import datetime
from itertools import islice
from typing import Annotated

from msgspec import Meta

from plateful.client import Client
from plateful.console.handlers.base import Handler, PositiveUint32
from plateful.domain.decisions import DECISION_ID_PATTERN
from plateful.errors import BadRequest
from plateful.v1.decisions_pb2 import ClassStatistics, ListDecisionsResponse

_MIN_YEAR, _MAX_YEAR = 1970, 9998
"""Within this range, a time can be converted to any time zone."""


class ListDecisions(Handler):
    """A request for the newest `limit` decisions that meet every given condition."""

    limit: PositiveUint32
    id: str = ""
    """A transaction id or, if no decision has it, a decision id."""
    since: datetime | None = None
    before: datetime | None = None
    price: str = ""

    def call_daemon(self, client: Client) -> ListDecisionsResponse:
        for time in filter(None, (self.since, self.before)):
            if not _MIN_YEAR <= time.year <= _MAX_YEAR:
                raise BadRequest(f"expected a year of {_MIN_YEAR} to {_MAX_YEAR}, got {time.year}")
        response = self._search_log(client, transaction_id=self.id)
        if not response.decisions and DECISION_ID_PATTERN.fullmatch(self.id.lower()):
            return self._search_log(client, decision_id=self.id)
        return response

    def _search_log(
        self, client: Client, decision_id: str = "", transaction_id: str = ""
    ) -> ListDecisionsResponse:
        """Return the first page, with the decisions of all pages up to `limit`."""
        pages: list[ListDecisionsResponse] = []
        matches = client.list_decisions(
            decision_id,
            transaction_id=transaction_id,
            since=self.since,
            before=self.before,
            price=self.price.replace(",", "."),
            on_page=pages.append,
        )
        decisions = list(islice(matches, self.limit))
        pages[0].ClearField("decisions")
        pages[0].decisions.extend(decisions)
        return pages[0]


class GetDecisionImage(Handler):
    """A request for one retained JPEG of a decision."""

    decision_id: str
    index: Annotated[int, Meta(ge=0, lt=2**32)]

    def call_daemon(self, client: Client) -> bytes:
        return client.get_decision_image(self.decision_id, self.index)


class ListClassStatistics(Handler):
    """A request for each class's counts over the last `days`, worst first."""

    days: PositiveUint32

    def call_daemon(self, client: Client) -> list[ClassStatistics]:
        return list(client.list_class_statistics(self.days))
