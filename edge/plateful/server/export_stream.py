"""Builds the messages of an ExportSamples stream."""

import time
from collections.abc import Generator
from dataclasses import replace

from google.protobuf.timestamp_pb2 import Timestamp

from plateful.domain.attributes import Attributes
from plateful.imaging.tray_annotations import embed_annotations
from plateful.server import messages
from plateful.storage import export
from plateful.storage.database import Database
from plateful.v1 import common_pb2
from plateful.v1 import technician_pb2 as pb


def generate_export(
    database: Database, request: pb.ExportSamplesRequest, device_name: str = ""
) -> Generator[pb.LearnRequest, None, None]:
    """Yield the messages that technician.proto specifies for `request`."""
    selection = export.select_export(database, request.labels)
    if request.include_catalog:
        yield pb.LearnRequest(
            export_source=pb.ExportSource(
                device_name=device_name,
                device_id=export.get_or_create_device_id(database),
                revision=selection.revision,
                time=Timestamp(seconds=int(time.time())),
                default_menu=selection.default_menu,
                removed_classes=selection.removed_classes,
            )
        )
    for record, sample_ids in selection.classes:
        attributes: common_pb2.Attributes | None = _remove_pin(record.attributes).to_message()
        name_embedding = selection.name_embeddings[record.id] or b""
        for sample, jpeg in export.read_samples(database, sample_ids):
            message = pb.LearnRequest(
                label=record.label,
                class_id=record.uuid,
                attributes=attributes,
                name_embedding=name_embedding,
                name=sample.name,
                time=Timestamp(seconds=sample.time),
                source=messages.SAMPLE_SOURCES[sample.source],
                unreviewed=sample.unreviewed,
            )
            if request.include_catalog:
                message.photo.encoded = jpeg
                message.boxes.extend(map(messages.build_box_message, sample.boxes))
            else:
                message.photo.encoded = embed_annotations(jpeg, sample.boxes)
            yield message
            attributes, name_embedding = None, b""
        if request.include_catalog and not sample_ids:
            yield pb.LearnRequest(
                label=record.label,
                class_id=record.uuid,
                attributes=attributes,
                name_embedding=name_embedding,
            )
    if request.include_catalog:
        class_uuids = {record.id: record.uuid for record, _ in selection.classes}
        for menu in selection.menus:
            class_ids = [class_uuids[class_id] for class_id in menu.class_ids]
            yield pb.LearnRequest(menu=pb.Menu(name=menu.name, class_ids=class_ids))


def _remove_pin(attributes: Attributes) -> Attributes:
    """Return `attributes` without the pinned price, or a currency that only describes that."""
    is_only_price = attributes.pinned_price and not attributes.price
    return replace(
        attributes, pinned_price="", currency="" if is_only_price else attributes.currency
    )
