"""The handler of Kiosk.Correct."""

import msgspec

from plateful.domain.review import CorrectionOutcome
from plateful.errors import BadRequest, WrongRole
from plateful.server import messages
from plateful.server.access import current_authorizer
from plateful.server.decision_recorder import DecisionRecorder, check_caller_fields
from plateful.server.executors import Executors
from plateful.server.review import build_queue_reason
from plateful.server.shadow_requests import offer_correction
from plateful.services.changes.review import SubmitCorrection
from plateful.services.container import Services
from plateful.services.review.corrections import Correction, prepare_correction
from plateful.v1.common_pb2 import ChangeResponse
from plateful.v1.kiosk_pb2 import CorrectRequest

_REVIEW_METHOD = "/plateful.v1.ReviewService/AcceptReviewEntries"
"""A caller that may accept a queued correction may mark one as reviewed."""


async def handle_correction(
    services: Services, executors: Executors, recorder: DecisionRecorder, request: CorrectRequest
) -> ChangeResponse:
    """Apply or queue `request`, and return its change, whose `correction` says which."""
    check_caller_fields(request)
    if request.HasField("tray") and request.label:
        raise BadRequest("a request with a tray takes no label; label its boxes")
    if request.create_classes and not request.reviewed:
        raise BadRequest("a correction with create_classes=true requires reviewed=true")
    if request.reviewed:
        try:
            current_authorizer.get()(_REVIEW_METHOD)
        except WrongRole:
            raise WrongRole(
                "a correction with reviewed=true requires the role technician"
            ) from None
    correction = await executors.prepare(_prepare_correction, services, request)
    options = messages.parse_change_options(request)
    decision_id = request.decision_id.strip().lower()
    snapshot = services.recognizer.snapshot
    result = await executors.change(
        services.change_runner.apply_change,
        SubmitCorrection(correction, services.review_queue, decision_id, request.create_classes),
        options,
    )
    outcome = msgspec.json.decode(result.outcome or b"{}", type=CorrectionOutcome)
    response = messages.build_change_response(result)
    message = response.change.correction
    message.applied, message.replaced = not outcome.queue_reason, outcome.is_replacement
    message.class_ids.extend(outcome.class_uuids)
    if outcome.queue_reason:
        message.queue_reason = build_queue_reason(outcome.queue_reason)
        message.review_entry_id = outcome.entry_id if response.change.id else 0
    evidence = correction.evidence
    recorder.record_correction(request, response, evidence.result if evidence else None)
    if not options.dry_run:
        offer_correction(
            services.shadow, snapshot, request, correction.image_key, list(outcome.class_uuids)
        )
    return response


def _prepare_correction(services: Services, request: CorrectRequest) -> Correction:
    claim = messages.parse_tray(request.tray) if request.HasField("tray") else request.label
    source = messages.parse_image_source(request.photo)
    return prepare_correction(services.preparer, source, claim, request.menu, request.reviewed)
