"""Offers the Kiosk service's requests to shadow mode, which repeats them on another snapshot."""

from functools import partial

from plateful.recognition.bill import Bill
from plateful.recognition.classification import ClassifyOptions
from plateful.recognition.recognizer import Recognizer
from plateful.recognition.snapshot import Snapshot
from plateful.server import messages
from plateful.services.container import Services
from plateful.services.gate.shadow import Result, ShadowJob, ShadowRunner
from plateful.services.review.images import get_whole_image
from plateful.v1.kiosk_pb2 import ClassifyRequest, CorrectRequest


def predict_request(request: ClassifyRequest, is_bill: bool, recognizer: Recognizer) -> Result:
    """Return the result of ClassifyItems if `is_bill`, and otherwise that of Classify."""
    options = messages.parse_classify_options(request)
    views = list(map(messages.parse_image_source, (request.photo, *request.other_views)))
    if is_bill:
        return recognizer.compute_bill(views[0], options)
    return recognizer.classify_item(views, options)


def offer_prediction(
    services: Services, request: ClassifyRequest, result: Result, decision_id: str
) -> None:
    """Offer a request for which the active release has just given `result`."""
    shadow, active = services.shadow, services.recognizer.snapshot
    is_bill = isinstance(result, Bill)
    predict = partial(predict_request, request, is_bill)
    if result.revision == active.revision:  # Otherwise a change was published during the call.
        shadow.offer_request(
            lambda: ShadowJob(active, predict, is_bill, request.ByteSize(), result, decision_id)
        )


def offer_correction(
    shadow: ShadowRunner,
    active: Snapshot,
    request: CorrectRequest,
    image_key: bytes,
    class_uuids: list[str],
) -> None:
    """Offer a correction to `class_uuids`, which the snapshot `active` has not learnt."""
    is_bill = request.HasField("tray")

    def predict(recognizer: Recognizer) -> Result:
        source = messages.parse_image_source(request.photo)
        options = ClassifyOptions(menu=request.menu)
        if is_bill:
            return recognizer.compute_bill(get_whole_image(source), options)
        return recognizer.classify_item([source], options)

    shadow.offer_correction(
        image_key,
        lambda: ShadowJob(
            active, predict, is_bill, request.ByteSize(), claimed_class_uuids=class_uuids
        ),
    )
