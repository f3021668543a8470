"""The Kiosk service."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, cast

from plateful.domain.catalog import BACKGROUND_LABEL
from plateful.errors import BadPhoto, Overloaded
from plateful.recognition.bill import Bill
from plateful.recognition.classification import ClassificationResult, ClassifyOptions
from plateful.recognition.shelf_diff import ShelfDiff
from plateful.server import failures, messages, paging, shelf_messages
from plateful.server.admission import RequestStream, Reservation
from plateful.server.corrections import handle_correction
from plateful.server.decision_recorder import FrameRun, check_caller_fields
from plateful.server.detector_wait import wait_for_detector
from plateful.server.executors import Executors
from plateful.server.observers import Observers
from plateful.server.shadow_requests import offer_prediction
from plateful.services.container import Services
from plateful.system import metrics
from plateful.v1.common_pb2 import ChangeResponse
from plateful.v1.kiosk_pb2 import (
    ClassifyItemsResponse,
    ClassifyRequest,
    ClassifyResponse,
    CorrectRequest,
    DiffShelvesRequest,
    DiffShelvesResponse,
    FrameResponse,
    ListMenuItemsRequest,
    ListMenuItemsResponse,
    MenuItem,
)
from plateful.v1.kiosk_pb2_grpc import KioskServicer

_LATENCY_WINDOW_SIZE = 200
"""How many recent Classify calls the status reports the median latency of; a heuristic."""
_MAX_UNANSWERED_TRANSACTION_IDS = 4096
"""How many skipped frames of a stream keep their transaction id for the echo; a heuristic."""


class KioskService(KioskServicer):
    """The handlers of the methods in kiosk.proto, which documents them."""

    def __init__(self, services: Services, executors: Executors, observers: Observers) -> None:
        self._observers, self._recorder = observers, observers.recorder
        self._services, self._executors = services, executors
        self.latencies: deque[float] = deque(maxlen=_LATENCY_WINDOW_SIZE)

    async def Classify(self, request: ClassifyRequest, context: object) -> ClassifyResponse:
        return await self._classify(request)

    async def _classify(
        self, request: ClassifyRequest, run: FrameRun | None = None
    ) -> ClassifyResponse:
        check_caller_fields(request)
        messages.check_view_count(request, detects_items=False)
        options, start = messages.parse_classify_options(request), time.perf_counter()
        result = await self._executors.classify(
            self._classify_views, request, options, run is not None
        )
        self.latencies.append(time.perf_counter() - start)
        _record_prediction(result)
        response = messages.build_classify_response(result)
        self._recorder.record_prediction(request, response, run)
        if not run or run.frame_count == 1:  # Later frames of a run repeat its first.
            offer_prediction(self._services, request, result, response.decision_id)
        return response

    async def ClassifyItems(self, request: ClassifyRequest, context: Any) -> ClassifyItemsResponse:
        messages.check_view_count(request, detects_items=True)
        check_caller_fields(request)
        options = messages.parse_classify_options(request)
        await wait_for_detector(self._services.recognizer, context.time_remaining())
        bill = await self._executors.classify(self._classify_items, request, options)
        _record_bill(bill)
        response = messages.build_items_response(bill)
        self._recorder.record_items(request, response)
        offer_prediction(self._services, request, bill, response.decision_id)
        return response

    async def DiffShelves(self, request: DiffShelvesRequest, context: Any) -> DiffShelvesResponse:
        shelf_messages.check_shelves(request)
        check_caller_fields(request)
        options = ClassifyOptions(
            menu=request.menu, caution=messages.parse_caution(request.caution)
        )
        await wait_for_detector(self._services.recognizer, context.time_remaining())
        diff = await self._executors.classify(self._diff_shelves, request, options)
        _record_bill(diff.build_bill(diff.removed))
        response = shelf_messages.build_diff_response(diff)
        self._recorder.record_bill(
            "DiffShelves",
            request,
            response,
            shelf_messages.build_decision_items(diff),
            [photo for shelf in request.shelves for photo in (shelf.before, shelf.after)],
            price=response.removed_totals.price,
            confidence=response.confidence,
            review_reasons=response.review_reasons,
        )
        return response

    async def ClassifyStream(
        self, request_iterator: AsyncIterator[ClassifyRequest], context: object
    ) -> AsyncIterator[FrameResponse]:
        frames = _LatestFrame(cast(RequestStream[ClassifyRequest], request_iterator))
        try:
            response_count, run = 0, FrameRun()
            while response := await self._classify_next_frame(frames, run):
                for index in range(response_count, response.index):
                    transaction_id = frames.transaction_ids.pop(index, "")
                    yield FrameResponse(index=index, skipped=True, transaction_id=transaction_id)
                yield response
                response_count = response.index + 1
        finally:
            frames.close()

    async def Correct(self, request: CorrectRequest, context: object) -> ChangeResponse:
        return await handle_correction(self._services, self._executors, self._recorder, request)

    async def ListMenuItems(
        self, request: ListMenuItemsRequest, context: object
    ) -> ListMenuItemsResponse:
        snapshot = self._services.recognizer.snapshot
        records = [record for record in snapshot.catalog if record.key != BACKGROUND_LABEL]
        if menu := snapshot.get_menu(request.menu):
            class_ids = set(menu.class_ids)
            records = [record for record in records if record.id in class_ids]
        items, token = paging.get_class_page(
            request,
            records,
            lambda record: MenuItem(
                class_id=record.uuid,
                label=record.label,
                attributes=record.attributes.resolve_price().to_message(),
            ),
        )
        return ListMenuItemsResponse(items=items, next_page_token=token, revision=snapshot.revision)

    async def _classify_next_frame(
        self, frames: "_LatestFrame", run: FrameRun
    ) -> FrameResponse | None:
        """Return the next response, or None at the end. An idle stream thus holds no frame."""
        if (frame := await frames.take_frame()) is None:
            return None
        transaction_id = frames.transaction_ids.pop(frame.index, "")
        try:
            if isinstance(frame.content, Overloaded):
                raise frame.content
            request, reservation = frame.content
            with reservation:
                response = await self._classify(request, run)
            return FrameResponse(
                index=frame.index,
                answer=response,
                decision_id=response.decision_id,
                transaction_id=response.transaction_id,
            )
        except (BadPhoto, Overloaded) as error:
            failures.report_failure("ClassifyStream", error)
            return FrameResponse(
                index=frame.index,
                error=messages.build_image_error(error),
                transaction_id=transaction_id,
            )

    # `parse_image_source` copies the pixels, so it runs on the worker: a queued request has one
    # copy.

    def _classify_views(
        self, request: ClassifyRequest, options: ClassifyOptions, is_frame: bool
    ) -> ClassificationResult:
        views = [
            messages.parse_image_source(view) for view in (request.photo, *request.other_views)
        ]
        result = self._services.recognizer.classify_item(views, options)
        self._observers.observe_image(request.camera, views[0])
        if not is_frame:  # Most frames of a stream show no item.
            self._services.review_collector.submit_item(views[0], result)
        return result

    def _diff_shelves(self, request: DiffShelvesRequest, options: ClassifyOptions) -> ShelfDiff:
        parse_source = messages.parse_image_source
        shelves = [(parse_source(s.before), parse_source(s.after)) for s in request.shelves]
        return self._services.recognizer.diff_shelves(shelves, options)

    def _classify_items(self, request: ClassifyRequest, options: ClassifyOptions) -> Bill:
        source = messages.parse_image_source(request.photo)
        bill = self._services.recognizer.compute_bill(source, options)
        self._observers.observe_image(request.camera, source)
        self._services.review_collector.submit_bill(source, bill)
        return bill


@dataclass(frozen=True)
class _Frame:
    """A stream's frame: its request and reservation, or the error that rejected it."""

    index: int
    content: tuple[ClassifyRequest, Reservation] | Overloaded


class _LatestFrame:
    """Reads a stream continuously, and keeps only the newest frame that has not been taken."""

    def __init__(self, requests: RequestStream[ClassifyRequest]) -> None:
        self._requests = requests
        self._frame: _Frame | None = None
        self.transaction_ids: dict[int, str] = {}
        """By index, those of the frames that have no response yet."""
        self._changed = asyncio.Event()
        self._receiver = asyncio.create_task(self._receive_frames())
        self._receiver.add_done_callback(lambda _: self._changed.set())

    async def take_frame(self) -> _Frame | None:
        """Wait for a frame, whose reservation passes to the caller. Return None at the end."""
        while not self._frame and not self._receiver.done():
            self._changed.clear()
            await self._changed.wait()
        frame, self._frame = self._frame, None
        return frame or self._receiver.result()

    def close(self) -> None:
        """Stop reading, and release the buffered frame."""
        self._discard_frame()
        if not self._receiver.cancel() and not self._receiver.cancelled():
            self._receiver.exception()  # Retrieved, so that asyncio does not log it.
        del self._receiver  # Breaks the cycle through a failed task's traceback.

    async def _receive_frames(self) -> None:
        index = 0
        async for request in self._requests:
            self._discard_frame()
            check_caller_fields(request)
            if (
                request.transaction_id
                and len(self.transaction_ids) < _MAX_UNANSWERED_TRANSACTION_IDS
            ):
                self.transaction_ids[index] = request.transaction_id
            try:
                self._frame = _Frame(index, (request, self._requests.reserve_last_message()))
            except Overloaded as error:
                self._frame = _Frame(index, error.with_traceback(None))
            del request  # Otherwise it lives until the next frame arrives.
            self._changed.set()
            index += 1

    def _discard_frame(self) -> None:
        if self._frame and isinstance(self._frame.content, tuple):
            self._frame.content[1].release()
        self._frame = None


def _record_bill(bill: Bill) -> None:
    totals = bill.totals
    metrics.BILL_COUNT.labels("needs_review" if totals.needs_review else "complete").inc()
    metrics.BILL_CONFIDENCE.observe(totals.confidence)
    for reason in totals.review_reasons:
        metrics.REVIEW_REASON_COUNT.labels(reason.value).inc()
    for item in bill.items:
        _record_prediction(item.result)


def _record_prediction(result: ClassificationResult) -> None:
    metrics.PREDICTION_COUNT.labels(
        result.unknown_reason.value if result.unknown_reason else "labelled"
    ).inc()
