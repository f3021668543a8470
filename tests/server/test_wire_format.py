"""The estimate of a request's memory from its wire format."""

import pytest
from google.protobuf.message import DecodeError

from plateful import limits
from plateful.errors import BadRequest
from plateful.server.wire_format import FIELD_BYTES, estimate_field_bytes
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Attributes, Photo


def estimate(message, max_bytes=limits.MAX_FIELD_BYTES):
    return estimate_field_bytes(message.SerializeToString(), message.DESCRIPTOR, max_bytes)


def test_estimate_counts_nested_fields_and_text_but_not_images():
    attributes = Attributes(kcal=1, custom={"a": "bc"})
    request = pb.LearnRequest(photo=Photo(encoded=bytes(2**21)), last=True, attributes=attributes)
    assert estimate(request) == 8 * FIELD_BYTES + 3


def test_estimate_counts_unknown_fields_without_their_contents():
    data = b"\x7a\x03\xff\xff\xff" + b"\x7d\x00\x00\x00\x00"
    assert estimate_field_bytes(data, pb.PurgeRequest.DESCRIPTOR, 1000) == 2 * FIELD_BYTES


@pytest.mark.parametrize(
    "message",
    [
        pb.UpdateAttributesRequest(updates=[{}] * 20_000),
        pb.SetMenuRequest(menu={"labels": [""] * 20_000}),
        pb.DeleteSamplesRequest(sample_ids=[1] * 20_000),
    ],
    ids=lambda message: message.DESCRIPTOR.name,
)
def test_estimate_rejects_too_many_entries(message):
    with pytest.raises(BadRequest, match="too many entries"):
        estimate(message)


def test_estimate_rejects_long_string_in_bulk_request():
    with pytest.raises(BadRequest, match="labels has 2097152 bytes"):
        estimate(pb.ExportSamplesRequest(labels=["x" * 2**21]), limits.MAX_BULK_FIELD_BYTES)


@pytest.mark.parametrize(
    "data", [b"\xff", b"\x0a\x05a", b"\x1a\x01\x0a\x00", b"\x0b", b"\x80" * 11]
)
def test_estimate_rejects_malformed_message(data):
    with pytest.raises(DecodeError):
        estimate_field_bytes(data, pb.LearnRequest.DESCRIPTOR, limits.MAX_FIELD_BYTES)


def test_bulk_request_over_default_field_limit_is_accepted(empty_client):
    updates = [
        pb.AttributesUpdate(label=f"dish {index}", attributes=Attributes(sku="1"))
        for index in range(10_000)
    ]
    assert len(empty_client.update_attributes(updates).untaught) == 10_000
