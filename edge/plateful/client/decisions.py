"""The client methods of the DecisionService."""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cached_property

from plateful.client.connection import Connection
from plateful.v1 import decisions_pb2 as pb
from plateful.v1.decisions_pb2_grpc import DecisionServiceStub


class DecisionCalls(Connection):
    """The decision log and its statistics."""

    @cached_property
    def _decision_service(self) -> DecisionServiceStub:
        return DecisionServiceStub(self._channel)

    def list_decisions(
        self,
        decision_id: str = "",
        *,
        transaction_id: str = "",
        since: datetime | None = None,
        before: datetime | None = None,
        price: str = "",
        on_page: Callable[[pb.ListDecisionsResponse], object] = lambda _: None,
    ) -> Iterator[pb.Decision]:
        """Yield the logged decisions that meet every given condition, newest first.

        A naive datetime is local time. `price` matches the total or any item. `on_page` receives
        each response, which also has the log's gaps and its oldest time.
        """
        request = pb.ListDecisionsRequest(
            decision_id=decision_id, transaction_id=transaction_id, price=price
        )
        for timestamp, time in (request.since, since), (request.before, before):
            if time:
                timestamp.FromDatetime(time.astimezone())
        while True:
            on_page(page := self._call_read_rpc(self._decision_service.ListDecisions, request))
            yield from page.decisions
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def get_decision_image(self, decision_id: str, index: int = 0) -> bytes:
        """Return a retained JPEG of a decision, or raise `ImageNotRetained`."""
        request = pb.GetDecisionImageRequest(decision_id=decision_id, index=index)
        return self._call_read_rpc(self._decision_service.GetDecisionImage, request).jpeg

    def list_class_statistics(
        self, days: int = 7, *, daily: bool = False
    ) -> Iterator[pb.ClassStatistics]:
        """Yield each class's counts over the last `days`, worst first; with `daily`, by day."""
        request = pb.ListClassStatisticsRequest(days=days, daily=daily)
        return self._iterate_pages(self._decision_service.ListClassStatistics, request, "classes")
