"""The DecisionService."""

import re
from collections.abc import Iterator
from datetime import date
from itertools import islice
from sqlite3 import Connection

from plateful import limits
from plateful.errors import BadRequest, ImageNotRetained
from plateful.recognition.recognizer import Recognizer
from plateful.server import messages, paging
from plateful.server.executors import Executors
from plateful.services.class_statistics import rank_classes
from plateful.services.decision_counts import list_recent_dates
from plateful.services.decision_log import DecisionLog
from plateful.storage import decisions
from plateful.v1 import decisions_pb2 as pb
from plateful.v1.decisions_pb2_grpc import DecisionServiceServicer

_DEFAULT_STATISTICS_DAYS = 7
_PAGE_TOKEN_PATTERN = re.compile(r"(-?[0-9]{1,18}):([0-9]{1,18})")


class DecisionService(DecisionServiceServicer):
    """The handlers of the methods in decisions.proto, which documents them."""

    def __init__(self, log: DecisionLog, recognizer: Recognizer, executors: Executors) -> None:
        self._log, self._recognizer, self._executors = log, recognizer, executors

    async def ListDecisions(
        self, request: pb.ListDecisionsRequest, context: object
    ) -> pb.ListDecisionsResponse:
        return await self._executors.decisions(
            self._log.run_query, lambda db: self._list_decisions(db, request)
        )

    async def GetDecisionImage(
        self, request: pb.GetDecisionImageRequest, context: object
    ) -> pb.GetDecisionImageResponse:
        jpeg = await self._executors.decisions(
            self._log.run_query,
            lambda db: decisions.find_image(db, request.decision_id, request.index),
        )
        if jpeg is None:
            raise ImageNotRetained(
                f"decision {request.decision_id!r} has no image at index={request.index}; the "
                f"daemon has --decision-image-days {self._log.options.image_days}"
            )
        return pb.GetDecisionImageResponse(jpeg=jpeg)

    async def ListClassStatistics(
        self, request: pb.ListClassStatisticsRequest, context: object
    ) -> pb.ListClassStatisticsResponse:
        if request.days > limits.MAX_STATISTICS_DAYS:
            raise BadRequest(
                f"statistics cover at most {limits.MAX_STATISTICS_DAYS} days, got {request.days}"
            )
        return await self._executors.decisions(
            self._log.run_query, lambda db: self._list_class_statistics(db, request)
        )

    def _list_decisions(
        self, db: Connection, request: pb.ListDecisionsRequest
    ) -> pb.ListDecisionsResponse:
        conditions, page_size = _parse_filter(request), paging.get_page_size(request)
        catalog = self._recognizer.snapshot.catalog
        prices = {r.uuid: r.attributes.pinned_price or r.attributes.price for r in catalog}
        cursors = []

        def generate_messages() -> Iterator[pb.Decision]:
            rows = decisions.list_decisions(db, conditions, _parse_cursor(request), page_size + 1)
            for cursor, decision in rows:
                cursors.append(cursor)
                decision.id = request.decision_id.strip().lower() or decision.id
                for item in decision.items:
                    if item.class_id in prices:
                        item.current_price = prices[item.class_id]
                yield decision

        page = messages.truncate_to_bytes(generate_messages())[:page_size]
        has_next_page = len(cursors) > len(page)
        return pb.ListDecisionsResponse(
            decisions=page,
            next_page_token=":".join(map(str, cursors[len(page) - 1])) if has_next_page else "",
            oldest_time=decisions.get_oldest_time(db),
            gaps=[*self._log.get_unwritten_gaps(), *decisions.list_gaps(db, conditions)],
        )

    def _list_class_statistics(
        self, db: Connection, request: pb.ListClassStatisticsRequest
    ) -> pb.ListClassStatisticsResponse:
        page_size, tokens = paging.get_page_size(request), []

        def generate_messages() -> Iterator[pb.ClassStatistics]:
            for token, entry in islice(self._generate_statistics(db, request), page_size + 1):
                tokens.append(token)
                yield entry

        page = messages.truncate_to_bytes(generate_messages())[:page_size]
        next_token = tokens[len(page)] if len(tokens) > len(page) else ""
        return pb.ListClassStatisticsResponse(classes=page, next_page_token=next_token)

    def _generate_statistics(
        self, db: Connection, request: pb.ListClassStatisticsRequest
    ) -> Iterator[tuple[str, pb.ClassStatistics]]:
        """Yield the entries from the page token on, each with the token that starts at it.

        A token is a date's ordinal and an offset in its ranking, so a page reads only its own days.
        """
        dates = list_recent_dates(request.days or _DEFAULT_STATISTICS_DAYS)
        start_ordinal, offset = _parse_cursor(request) or (date.max.toordinal(), 0)
        labels, catalog = decisions.read_labels(db), self._recognizer.snapshot.catalog
        for first, last in (
            zip(dates, dates, strict=True) if request.daily else [(dates[-1], dates[0])]
        ):
            ordinal = date.fromisoformat(last).toordinal()
            if request.daily and ordinal > start_ordinal:
                continue
            if counts := decisions.read_class_counts(db, first, last, request.daily):
                ranking = enumerate(rank_classes(counts, labels, catalog))
                for index, entry in islice(ranking, offset, None):
                    yield f"{ordinal}:{index}", entry
            offset = 0


def _parse_filter(request: pb.ListDecisionsRequest) -> decisions.DecisionFilter:
    times = {}
    try:
        if request.HasField("since"):
            times["since"] = request.since.ToMicroseconds()
        if request.HasField("before"):
            times["before"] = request.before.ToMicroseconds()
    except ValueError as error:
        raise BadRequest(f"since or before is invalid: {error}") from None
    return decisions.DecisionFilter(
        request.decision_id, request.transaction_id, price=request.price, **times
    )


def _parse_cursor(request: paging.PagedRequest) -> tuple[int, int] | None:
    if not request.page_token:
        return None
    if not (match := _PAGE_TOKEN_PATTERN.fullmatch(request.page_token)):
        raise BadRequest(f"page_token={request.page_token[:30]!r} is not from a previous response")
    return int(match[1]), int(match[2])
