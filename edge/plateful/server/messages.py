"""Converts between the API's protobuf messages and the internal types."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from plateful import limits
from plateful.domain.catalog import SampleFilter, SampleSource, TrayBox
from plateful.domain.changes import ChangeOptions, HistoryEntry
from plateful.domain.detections import Box, Detections
from plateful.errors import BadRequest, PlatefulError
from plateful.imaging.decode import ImageRegion, ImageSource, RawFrame
from plateful.recognition.bill import Bill, BillItem, ReviewReason, Totals
from plateful.recognition.classification import ClassificationResult, ClassifyOptions
from plateful.services.change_runner import ChangeResult
from plateful.storage.samples import Sample
from plateful.v1 import common_pb2, kiosk_pb2, technician_pb2

M = TypeVar("M", bound=Message | str)
SAMPLE_SOURCES: dict[SampleSource, technician_pb2.SampleSource.ValueType] = {
    "taught": technician_pb2.SAMPLE_SOURCE_TAUGHT,
    "corrected": technician_pb2.SAMPLE_SOURCE_CORRECTED,
}
_CAUTION_LOG_ODDS = {
    kiosk_pb2.CAUTION_NORMAL: 0.0,
    kiosk_pb2.CAUTION_LOW: -1.5,
    kiosk_pb2.CAUTION_HIGH: 1.3,
}
"""The offsets to the log-odds of the confidence threshold (docs/learner.md); heuristics."""
_ENTRY_OVERHEAD_BYTES = 8
"""An upper bound for the tag and the length prefix of a repeated field's entry."""


def parse_box(box: common_pb2.Box) -> Box:
    """Return `box` as (left, top, right, bottom)."""
    return box.left, box.top, box.right, box.bottom


def parse_tray(tray: common_pb2.Tray) -> Detections:
    """Return the labelled boxes of `tray`."""
    return Detections.from_labelled_boxes((item.label, parse_box(item.box)) for item in tray.items)


def parse_image_source(photo: common_pb2.Photo) -> ImageSource:
    """Return the undecoded image of `photo`, or its region if `box` or `tighten` is set."""
    content, box = (
        parse_image_content(photo),
        parse_box(photo.box) if photo.HasField("box") else None,
    )
    return ImageRegion(content, box, photo.tighten) if box or photo.tighten else content


def parse_image_content(photo: common_pb2.Photo) -> bytes | RawFrame:
    """Return the undecoded whole image of `photo`."""
    if not photo.HasField("raw"):
        return photo.encoded
    raw = photo.raw
    if raw.order not in (raw.RGB, raw.BGR):
        raise BadRequest(f"raw.order must be RGB or BGR, got order={raw.order}")
    return RawFrame(raw.data, raw.width, raw.height, raw.order == raw.BGR, raw.stride)


def parse_caution(caution: kiosk_pb2.Caution.ValueType) -> float:
    """Return the offset to the log-odds of a confidence threshold."""
    if caution not in _CAUTION_LOG_ODDS:
        raise BadRequest(f"caution={caution} is not a value of the Caution enum")
    return _CAUTION_LOG_ODDS[caution]


def check_view_count(request: kiosk_pb2.ClassifyRequest, detects_items: bool) -> None:
    """Raise `BadRequest` if `request` has too many images for a bill, or else for one item."""
    if detects_items and request.other_views:
        raise BadRequest("ClassifyItems takes one image; other_views is only for Classify")
    if len(request.other_views) >= limits.MAX_VIEWS:
        raise BadRequest(
            f"at most {limits.MAX_VIEWS} views are classified together, "
            f"got {1 + len(request.other_views)}"
        )


def parse_classify_options(request: kiosk_pb2.ClassifyRequest) -> ClassifyOptions:
    """Return the options of `request`, with defaults for its unset fields."""
    max_candidates = request.max_candidates or ClassifyOptions.max_candidates
    caution = parse_caution(request.caution)
    return ClassifyOptions(
        max_candidates, request.menu, caution, request.max_matches, request.rerank
    )


def build_classify_response(result: ClassificationResult) -> kiosk_pb2.ClassifyResponse:
    """Return the message for `result`; it has a label unless the result is unknown."""
    response = kiosk_pb2.ClassifyResponse(revision=result.revision)
    for class_record, confidence in result.candidates:
        attributes = class_record.attributes.resolve_price().to_message()
        response.candidates.add(
            label=class_record.label,
            confidence=confidence,
            attributes=attributes,
            class_id=class_record.uuid,
        )
    for sample_id, similarity in result.matches:
        response.matches.add(sample_id=sample_id, similarity=similarity)
    if result.unknown_reason:
        response.unknown_reason = kiosk_pb2.UnknownReason.Value(result.unknown_reason.name)
    else:
        response.label = response.candidates[0].label
        response.class_id = response.candidates[0].class_id
        response.attributes.CopyFrom(response.candidates[0].attributes)
    return response


def build_review_reasons(reasons: Iterable[ReviewReason]) -> list[kiosk_pb2.ReviewReason.ValueType]:
    """Return the API's enum value for each of `reasons`."""
    return [kiosk_pb2.ReviewReason.Value(f"REVIEW_REASON_{reason.name}") for reason in reasons]


def build_totals_message(totals: Totals) -> kiosk_pb2.Totals:
    """Return the message for `totals`."""
    converted: dict[str, Any] = {"review_reasons": build_review_reasons(totals.review_reasons)}
    return kiosk_pb2.Totals(**vars(totals) | converted)


def build_items_response(bill: Bill) -> kiosk_pb2.ClassifyItemsResponse:
    """Return the message for `bill`, with the candidates truncated to the response limit."""
    totals = build_totals_message(bill.totals)
    response = kiosk_pb2.ClassifyItemsResponse(
        totals=totals, revision=bill.revision, width=bill.width, height=bill.height
    )
    max_item_bytes = (limits.MAX_RESPONSE_LIST_BYTES - totals.ByteSize()) // max(totals.count, 1)
    for item in bill.items:
        response.items.append(build_item_message(item, max_item_bytes))
    return response


def build_item_message(
    item: BillItem, max_bytes: int = limits.MAX_RESPONSE_LIST_BYTES
) -> kiosk_pb2.Item:
    """Return the message for `item`, with the candidates truncated to fit in `max_bytes`."""
    left, top, right, bottom = map(round, item.box)
    item_response = build_classify_response(item.result)
    message = kiosk_pb2.Item(
        box=common_pb2.Box(left=left, top=top, right=right, bottom=bottom),
        label=item_response.label or None,
        confidence=item_response.candidates[0].confidence if item_response.candidates else 0,
        attributes=item_response.attributes if item_response.label else None,
        unknown_reason=item_response.unknown_reason,
        matches=item_response.matches,
        class_id=item_response.class_id,
    )
    message.candidates.extend(
        truncate_to_bytes(item_response.candidates, max_bytes - message.ByteSize())
    )
    return message


def parse_change_options(request: Any) -> ChangeOptions:
    """Return the `request_id` and `options` of a request message."""
    options = request.options
    revision = options.expected_revision if options.HasField("expected_revision") else None
    return ChangeOptions(request.request_id, revision, options.dry_run)


def parse_sample_filter(message: technician_pb2.SampleFilter, label: str = "") -> SampleFilter:
    """Return the conditions of `message`; `label` is the default for its own."""
    since, before = (
        getattr(message, name).seconds if message.HasField(name) else None
        for name in ("since", "before")
    )
    source = parse_sample_source(message.source)
    return SampleFilter(message.label or label, since, before, message.actor, source)


def parse_sample_source(value: int) -> SampleSource | None:
    """Return the source for an enum value, or None if it is unspecified."""
    if value and value not in SAMPLE_SOURCES.values():
        raise BadRequest(f"source={value} is not a value of the SampleSource enum")
    return next((name for name, number in SAMPLE_SOURCES.items() if number == value), None)


def parse_tray_box(message: technician_pb2.SampleBox) -> TrayBox:
    """Return an exported box, without the sample id that it had on its device."""
    try:
        crop_digest = bytes.fromhex(message.crop_sha256)
    except ValueError:
        raise BadRequest(f"crop_sha256={message.crop_sha256[:70]!r} is not hexadecimal") from None
    box = message.left, message.top, message.right, message.bottom
    return TrayBox(box, crop_digest, label=message.label, class_uuid=message.class_id)


def build_box_message(box: TrayBox) -> technician_pb2.SampleBox:
    """Return the message for one box of a tray."""
    left, top, right, bottom = box.box
    return technician_pb2.SampleBox(
        left=left,
        top=top,
        right=right,
        bottom=bottom,
        crop_sha256=box.crop_digest.hex(),
        sample_id=box.sample_id,
        label=box.label,
        class_id=box.class_uuid,
    )


def build_sample_message(sample: Sample) -> technician_pb2.Sample:
    """Return the message for `sample`."""
    converted: dict[str, Any] = {
        "time": Timestamp(seconds=sample.time),
        "source": SAMPLE_SOURCES[sample.source],
        "boxes": map(build_box_message, sample.boxes),
    }
    return technician_pb2.Sample(**vars(sample) | converted)


def build_change_message(entry: HistoryEntry) -> common_pb2.Change:
    """Return the message for a change with its edits."""
    fields: dict[str, Any] = vars(entry.change) | {"time": Timestamp(seconds=entry.change.time)}
    return common_pb2.Change(
        **fields,
        edits=[common_pb2.FieldEdit(**vars(edit)) for edit in entry.edits],
        edit_count=entry.edit_count,
        class_ids=entry.class_ids,
        can_undo=not entry.undo_error,
        undo_error=entry.undo_error,
    )


def build_change_response(result: ChangeResult) -> common_pb2.ChangeResponse:
    """Return a response with the change and, after a purge, the data that it did not erase."""
    assert result.entry
    change = build_change_message(result.entry)
    if change.kind == "purge":
        for residual in msgspec.json.decode(result.outcome or b"[]"):
            change.residuals.add(**residual)
    return common_pb2.ChangeResponse(change=change)


def build_image_error(error: PlatefulError) -> common_pb2.PhotoError:
    """Return the message for an `error` that affects only one image."""
    return common_pb2.PhotoError(reason=error.reason(), message=str(error))


def truncate_to_bytes(
    items: Iterable[M], max_bytes: int = limits.MAX_RESPONSE_LIST_BYTES
) -> list[M]:
    """Return the longest prefix of `items` that fits in `max_bytes`, but at least one item."""
    prefix: list[M] = []
    for item in items:
        max_bytes -= _ENTRY_OVERHEAD_BYTES + (
            len(item.encode()) if isinstance(item, str) else item.ByteSize()
        )
        if max_bytes < 0 and prefix:
            break
        prefix.append(item)
    return prefix
