"""Gives each Kiosk response its decision id, and passes the decision to the log."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

from plateful import limits
from plateful.domain import decisions
from plateful.domain.catalog import BACKGROUND_LABEL, ClassRecord
from plateful.errors import BadRequest
from plateful.recognition.classification import ClassificationResult
from plateful.recognition.recognizer import Recognizer
from plateful.server import messages
from plateful.services.decision_log import DecisionLog
from plateful.storage import history
from plateful.system import logs
from plateful.v1 import kiosk_pb2
from plateful.v1.common_pb2 import Box, ChangeResponse, Photo
from plateful.v1.decisions_pb2 import Decision, DecisionItem

_MAX_LOGGED_CANDIDATES = 3


@dataclass
class FrameRun:
    """The latest decision of one stream, which further frames with the same `result` extend."""

    result: tuple[object, ...] = ()
    decision_id: str = ""
    start_time: int = 0
    frame_count: int = 0


def check_caller_fields(request: Any) -> None:
    """Raise `BadRequest` if a field that `request` passes to the log is malformed or too long."""
    for name in "transaction_id", "camera":
        if (length := len(getattr(request, name, ""))) > limits.MAX_NAME_LENGTH:
            raise BadRequest(
                f"{name} has at most {limits.MAX_NAME_LENGTH} characters, got {length}"
            )
    if decision_id := getattr(request, "decision_id", ""):
        decisions.parse_decision_id(decision_id)


def build_decision_item(prediction: kiosk_pb2.ClassifyResponse | kiosk_pb2.Item) -> DecisionItem:
    """Return the logged form of one item of a response."""
    attributes = prediction.attributes
    item = DecisionItem(
        class_id=prediction.class_id,
        label=prediction.label,
        sku=attributes.sku,
        price=attributes.price,
        quantity=1,
        unknown_reason=prediction.unknown_reason,
    )
    for candidate in prediction.candidates[:_MAX_LOGGED_CANDIDATES]:
        item.candidates.add(label=candidate.label, confidence=candidate.confidence)
    if prediction.candidates:
        first = prediction.candidates[0]
        item.confidence, item.candidates[0].class_id = first.confidence, first.class_id
    if isinstance(prediction, kiosk_pb2.Item):
        item.box.CopyFrom(prediction.box)
    return item


def _build_claimed_item(record: ClassRecord | None, box: Box | None) -> DecisionItem:
    """Return the logged form of an item that a correction gives the class `record`."""
    if record is None or record.key == BACKGROUND_LABEL:
        return DecisionItem(label=BACKGROUND_LABEL, box=box)
    attributes = record.attributes.resolve_price()
    return DecisionItem(
        class_id=record.uuid,
        label=record.label,
        sku=attributes.sku,
        price=attributes.price,
        quantity=1,
        box=box,
    )


class DecisionRecorder:
    """Each method sets the `decision_id` and `transaction_id` of its response, and does no I/O."""

    def __init__(self, log: DecisionLog, recognizer: Recognizer, device_name: str) -> None:
        self._log, self._recognizer, self._device_name = log, recognizer, device_name
        self._retains_images = log.options.image_days > 0

    def record_prediction(
        self,
        request: kiosk_pb2.ClassifyRequest,
        response: kiosk_pb2.ClassifyResponse,
        run: FrameRun | None = None,
    ) -> None:
        """Record the response of Classify or, with its stream's `run`, of a frame."""
        now, is_counted = time.time_ns() // 1000, True
        if run:
            outcome = response.class_id, response.unknown_reason, request.transaction_id
            result = outcome, response.revision, request.menu, request.caution, request.camera
            if result == run.result and 0 <= now - run.start_time < decisions.MAX_RUN_MICROSECONDS:
                run.frame_count += 1
                self._log.extend_run(run.decision_id, run.frame_count, now)
                response.decision_id = f"{run.decision_id}-{run.frame_count}"
                response.transaction_id = request.transaction_id
                return
            # An item is counted once however long it stays, and an empty counter is UNFAMILIAR.
            is_counted = (
                run.result[:1] != (outcome,) and response.unknown_reason != kiosk_pb2.UNFAMILIAR
            )
            run.result, run.start_time, run.frame_count = result, now, 1

        def build_decision() -> Decision:
            item = build_decision_item(response)
            return Decision(
                method="ClassifyStream" if run else "Classify",
                revision=response.revision,
                items=[item],
                price=item.price,
                confidence=item.confidence,
                needs_review=not item.label,
                frame_count=1 if run else 0,
            )

        photos = (request.photo, *request.other_views) if self._retains_images else ()
        self._record(build_decision, request, response, photos, now, is_counted)
        if run:
            run.decision_id = response.decision_id

    def record_items(
        self, request: kiosk_pb2.ClassifyRequest, response: kiosk_pb2.ClassifyItemsResponse
    ) -> None:
        """Record the response of ClassifyItems."""
        totals = response.totals
        self.record_bill(
            "ClassifyItems",
            request,
            response,
            map(build_decision_item, response.items),
            [request.photo],
            price=totals.price,
            confidence=totals.confidence,
            review_reasons=totals.review_reasons,
        )

    def record_bill(
        self,
        method: str,
        request: Any,
        response: Any,
        items: Iterable[DecisionItem],
        photos: Sequence[Photo],
        *,
        price: str,
        confidence: float,
        review_reasons: Sequence[kiosk_pb2.ReviewReason.ValueType],
    ) -> None:
        """Record a response of the RPC `method`. Another thread iterates `items` later."""
        build_decision = partial(
            Decision,
            method=method,
            revision=response.revision,
            items=items,
            price=price,
            confidence=confidence,
            needs_review=bool(review_reasons),
            review_reasons=review_reasons,
        )
        self._record(build_decision, request, response, photos, time.time_ns() // 1000)

    def record_correction(
        self,
        request: kiosk_pb2.CorrectRequest,
        response: ChangeResponse,
        prediction: ClassificationResult | None = None,
    ) -> None:
        """Record a Correct call, with the `prediction` for its single item if there is one.

        A dry run is not logged, and a retry is logged only once.
        """
        response.transaction_id = request.transaction_id
        if request.options.dry_run:
            return
        snapshot, photo = self._recognizer.snapshot, request.photo
        records = {record.uuid: record for record in snapshot.catalog}
        boxes: list[Box | None] = [item.box for item in request.tray.items]
        if not request.HasField("tray"):
            boxes = [photo.box if photo.HasField("box") else None]
        outcome = response.change.correction
        items = list(map(_build_claimed_item, map(records.get, outcome.class_ids), boxes))
        if prediction and items:
            predicted_item = build_decision_item(messages.build_classify_response(prediction))
            items[0].candidates.extend(predicted_item.candidates)
        prices = [Decimal(item.price) for item in items if item.price]
        decision = Decision(
            method="Correct",
            revision=snapshot.revision,
            items=items,
            price=f"{sum(prices, Decimal()):f}" if prices else "",
            overridden_decision_id=request.decision_id.strip().lower(),
            change_id=response.change.id,
            queued=not outcome.applied,
            whole_tray=request.HasField("tray"),
        )
        decision_id = request.request_id and decisions.derive_decision_id(request.request_id)
        self._record(
            lambda: decision, request, response, (), time.time_ns() // 1000, decision_id=decision_id
        )

    def _record(
        self,
        build_decision: Callable[[], Decision],
        request: Any,
        response: Any,
        photos: Sequence[Photo],
        now: int,
        is_counted: bool = True,
        decision_id: str = "",
    ) -> None:
        """Capture the call's context. The log keeps no reference to `request`, with its images."""
        snapshot = self._recognizer.snapshot
        response.decision_id = decision_id = decision_id or decisions.generate_decision_id(now)
        response.transaction_id = transaction_id = request.transaction_id
        context: dict[str, Any] = {
            "caller": history.current_actor.get(),
            "traceparent": logs.current_traceparent.get(),
            "device_name": self._device_name,
            "currency": snapshot.currency,
            "release": snapshot.extractor.bundle.manifest.release,
            "menu": getattr(request, "menu", None) or snapshot.default_menu,
            "caution": getattr(request, "caution", None),
            "camera": getattr(request, "camera", None),
        }

        def build_complete_decision() -> Decision:
            decision = build_decision()
            decision.MergeFrom(Decision(id=decision_id, transaction_id=transaction_id, **context))
            decision.time.seconds, decision.time.nanos = now // 10**6, now % 10**6 * 1000
            return decision

        if history.is_console_call():  # Its live camera would outnumber a day's sales in minutes.
            photos, is_counted = (), False
        images = list(map(messages.parse_image_content, photos)) if self._retains_images else ()
        self._log.append(build_complete_decision, now, images, is_counted)
