"""Tests of the console's JSON API, against a real daemon."""

import base64
import json

import pytest
from console_helpers import send_request

from plateful import limits
from support.helpers import create_jpeg


@pytest.mark.parametrize(
    ("route", "body", "expected_status", "expected_reason"),
    [
        ("NormalizeImage", b"text", 400, "NOT_AN_IMAGE"),
        ("NormalizeImage", create_jpeg("rice")[:2000], 400, "DAMAGED_IMAGE"),
        ("ForgetClass", b"{", 400, "BAD_REQUEST"),
        ("ForgetClass", b'{"label": "\xff"}', 400, "BAD_REQUEST"),
        ("ForgetClass", {"label": "\ud800"}, 400, "BAD_REQUEST"),
        ("ForgetClass", {"label": "rice", "purge": True}, 400, "BAD_REQUEST"),
        ("ForgetClass", {"label": "cake"}, 404, "CLASS_NOT_FOUND"),
        ("Undo", {"change_id": 2**32}, 400, "BAD_REQUEST"),
        ("Learn", {"label": "cake", "images": [{"data": "AAAA"}]}, 400, "NOT_AN_IMAGE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_status_and_reason(
    console, route, body, expected_status, expected_reason
):
    response = send_request(console, f"/api/{route}", body)
    assert response.status == expected_status
    assert json.loads(response.body)["reason"] == expected_reason


def test_oversized_request_is_rejected(console):
    body = bytes(limits.MAX_MESSAGE_BYTES + 1)
    for route, expected_message in ("NormalizeImage", b"over 64 MiB"), ("Learn", b"fewer photos"):
        assert expected_message in send_request(console, f"/api/{route}", body).body


def test_small_jpeg_has_same_confidences_as_through_client(client, console):
    normalized_image = send_request(console, "/api/NormalizeImage", create_jpeg("rice")).body
    body = {"image": {"data": base64.b64encode(normalized_image).decode()}}
    prediction = json.loads(send_request(console, "/api/Classify", body).body)
    actual = [candidate["confidence"] for candidate in prediction["candidates"]]
    expected = [
        candidate.confidence for candidate in client.classify(create_jpeg("rice")).candidates
    ]
    assert actual == pytest.approx(expected)
