"""The ReviewService."""

from collections.abc import Sequence
from contextlib import closing
from sqlite3 import Connection
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from plateful import limits
from plateful.domain.review import QueueReason, ReviewEntry, ReviewItem
from plateful.errors import BadRequest
from plateful.server import messages, paging
from plateful.server.executors import Executors
from plateful.services.changes.base import ChangeRequest
from plateful.services.changes.review import AcceptEntries, RejectEntries
from plateful.services.container import Services
from plateful.services.review.queue import Relabelling
from plateful.storage import catalog, history, review_queue
from plateful.storage.spool import SampleSpool
from plateful.storage.transaction import Transaction
from plateful.v1 import common_pb2
from plateful.v1 import review_pb2 as pb
from plateful.v1.review_pb2_grpc import ReviewServiceServicer


class ReviewService(ReviewServiceServicer):
    """The handlers of the methods in review.proto, which documents them."""

    def __init__(self, services: Services, executors: Executors) -> None:
        self._services, self._executors = services, executors

    async def ListReviewEntries(
        self, request: pb.ListReviewEntriesRequest, context: object
    ) -> pb.ListReviewEntriesResponse:
        after_id, count = paging.parse_page_token(request), paging.get_page_size(request) + 1

        def read_page() -> pb.ListReviewEntriesResponse:
            with self._services.database.read_transaction() as db:
                entries, token = paging.get_page(
                    request,
                    review_queue.list_entries(db, request.cluster_id, after_id, count),
                    lambda entry: _build_entry_message(db, entry),
                    lambda entry: str(entry.id),
                )
                return pb.ListReviewEntriesResponse(
                    entries=entries, next_page_token=token, revision=history.get_revision(db)
                )

        return await self._executors.read(read_page)

    async def GetReviewImage(
        self, request: pb.GetReviewImageRequest, context: object
    ) -> pb.GetReviewImageResponse:
        def read_image() -> bytes:
            with self._services.database.read_transaction() as db:
                return review_queue.read_image(db, review_queue.require_entry(db, request.entry_id))

        return pb.GetReviewImageResponse(jpeg=await self._executors.read(read_image))

    async def AcceptReviewEntries(
        self, request: pb.AcceptReviewEntriesRequest, context: object
    ) -> pb.AcceptReviewEntriesResponse:
        entry_ids = _parse_entry_ids(request.entry_ids)
        tray = messages.parse_tray(request.tray) if request.HasField("tray") else None
        if tray is not None and (request.label or len(entry_ids) != 1):
            raise BadRequest("a request with a tray takes one entry id and no label")
        relabelling, prepared_ids = Relabelling(request.label, tray), set()
        prepare_samples = self._services.review_queue.prepare_samples
        with closing(SampleSpool(self._services.database.path.parent)) as spool:
            for entry_id in entry_ids:
                for sample in await self._executors.prepare(prepare_samples, entry_id, relabelling):
                    spool.append(sample)
                    prepared_ids.add(entry_id)
            change = AcceptEntries(entry_ids, relabelling, spool, prepared_ids)
            return pb.AcceptReviewEntriesResponse(change=await self._apply_change(change, request))

    async def RejectReviewEntries(
        self, request: pb.RejectReviewEntriesRequest, context: object
    ) -> pb.RejectReviewEntriesResponse:
        change = RejectEntries(_parse_entry_ids(request.entry_ids))
        return pb.RejectReviewEntriesResponse(change=await self._apply_change(change, request))

    async def _apply_change(self, change: ChangeRequest[Any], request: Any) -> common_pb2.Change:
        options = messages.parse_change_options(request)
        apply_change = self._services.change_runner.apply_change
        result = await self._executors.change(apply_change, change, options)
        return messages.build_change_response(result).change


def build_queue_reason(reason: QueueReason) -> common_pb2.QueueReason.ValueType:
    """Return the API's enum value for `reason`."""
    return common_pb2.QueueReason.Value(f"QUEUE_REASON_{reason.name}")


def _parse_entry_ids(entry_ids: Sequence[int]) -> list[int]:
    """Return `entry_ids` without repeats."""
    if not 1 <= len(entry_ids) <= limits.MAX_REVIEW_ENTRIES:
        raise BadRequest(
            f"expected 1 to {limits.MAX_REVIEW_ENTRIES} review entry ids, got {len(entry_ids)}"
        )
    return list(dict.fromkeys(entry_ids))


def _build_entry_message(db: Connection, entry: ReviewEntry) -> pb.ReviewEntry:
    content, transaction = entry.content, Transaction(db)

    def build_item_message(item: ReviewItem) -> pb.ReviewItem:
        message = pb.ReviewItem(
            price=item.price, confidence=item.confidence, is_unknown=item.is_unknown
        )
        if item.class_id:
            class_id = catalog.follow_merges(db, item.class_id)
            message.label = transaction.get_label(class_id)
            message.class_id = catalog.get_uuid(db, class_id)
        if item.box:
            box = message.box
            box.left, box.top, box.right, box.bottom = map(round, item.box)
        return message

    return pb.ReviewEntry(
        id=entry.id,
        time=Timestamp(seconds=entry.time),
        actor=entry.actor,
        reason=build_queue_reason(entry.reason),
        predicted=map(build_item_message, content.predicted or ()),
        claimed=map(build_item_message, content.claimed or ()),
        price_difference=content.price_difference,
        currency=content.currency,
        cluster_id=entry.cluster_id,
        is_tray=content.is_tray,
        width=content.width,
        height=content.height,
        change_id=entry.change_id,
        decision_id=content.decision_id,
    )
