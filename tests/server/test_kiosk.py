"""Classify and corrections, through a real daemon."""

import queue

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_status import rpc_status
from PIL import Image

from plateful import errors
from plateful.client import pixels
from plateful.imaging.synthetic_dishes import draw_dish
from plateful.v1 import kiosk_pb2, kiosk_pb2_grpc
from plateful.v1.common_pb2 import Photo, RawPixels
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    encode_image,
    get_predictions,
    get_sample_counts,
)


def test_classify_ranks_one_candidate_per_class(client):
    for label in DISH_LABELS:
        response = client.classify(create_jpeg(label))
        confidences = [candidate.confidence for candidate in response.candidates]
        assert response.label == response.candidates[0].label == label
        assert sorted(candidate.label for candidate in response.candidates) == list(DISH_LABELS)
        assert confidences == sorted(confidences, reverse=True)
    assert len(client.classify(create_jpeg("rice"), candidates=2).candidates) == 2
    assert response.revision == client.status().revision


def test_classify_handles_zero_and_one_class(empty_client):
    response = empty_client.classify(create_jpeg("rice"))
    assert not response.HasField("label")
    assert (response.unknown_reason, list(response.candidates)) == (kiosk_pb2.NO_CLASSES, [])
    empty_client.learn(create_samples("rice", seeds=[0]))
    assert empty_client.classify(create_jpeg("rice", 0)).label == "rice"
    outlier = empty_client.classify(encode_image(Image.new("RGB", (300, 300), "blue")))
    assert (outlier.label, outlier.unknown_reason) == ("", kiosk_pb2.UNFAMILIAR)
    assert outlier.candidates[0].label == "rice"


def test_classify_gives_same_result_for_raw_and_encoded_image(client):
    image = draw_dish("salad", 50)
    expected, array = client.classify(encode_image(image, "PNG")).candidates, np.asarray(image)
    assert client.classify(pixels(array, "RGB")).candidates == expected
    assert client.classify(pixels(array[..., ::-1], "BGR")).candidates == expected
    with pytest.raises(errors.BadRequest, match="order"):
        client.classify(Photo(raw=RawPixels(data=bytes(3), width=1, height=1)))
    with pytest.raises(errors.BadRequest, match="uint8"):
        pixels(array / 255, "RGB")


def test_classify_accepts_image_over_grpc_default_limit(client):
    large_image = encode_image(draw_dish("pizza", 50).resize((2400, 1920)), "BMP")
    assert len(large_image) > 12_000_000
    assert client.classify(large_image).label == "pizza"


def test_matches_identify_stored_samples(client):
    ids = [sample.id for sample in client.samples("rice")]
    matches = client.classify(create_jpeg("rice", 2), matches=3).matches
    assert matches[0].sample_id == ids[2]
    assert matches[0].similarity > matches[1].similarity > matches[2].similarity


def test_menu_restricts_candidates(client):
    client.set_menu("Lunch", ["PIZZA", "salad"])
    assert client.classify(create_jpeg("pizza"), menu="lunch").label == "pizza"
    off_menu = client.classify(create_jpeg("rice"), menu="lunch")
    assert (off_menu.label, off_menu.unknown_reason) == ("", kiosk_pb2.OFF_MENU)
    assert {candidate.label for candidate in off_menu.candidates} == {"pizza", "salad"}
    client.forget("pizza")
    client.forget("salad")
    assert (
        client.classify(create_jpeg("pizza"), menu="lunch").unknown_reason == kiosk_pb2.NO_CLASSES
    )
    with pytest.raises(errors.MenuNotFound):
        client.classify(create_jpeg("pizza"), menu="dinner")


def test_classify_stream_continues_after_invalid_frame(client):
    frames = queue.SimpleQueue()
    responses = client.classify_stream(iter(frames.get, None))
    outcomes = []
    for frame in (create_jpeg("rice"), b"junk", create_jpeg("salad")):
        frames.put(frame)
        response = next(responses)
        outcomes.append((response.index, response.answer.label or response.error.reason))
    frames.put(None)
    assert outcomes == [(0, "rice"), (1, "NOT_AN_IMAGE"), (2, "salad")]
    assert list(responses) == []


def test_classify_stream_skips_to_newest_frame(client):
    responses = list(client.classify_stream([create_jpeg("rice")] * 200 + [create_jpeg("salad")]))
    assert [response.index for response in responses] == list(range(201))
    assert any(response.skipped for response in responses)
    assert responses[-1].answer.label == "salad"


def test_classify_stream_fails_with_error_reason(client):
    with pytest.raises(errors.MenuNotFound):
        list(client.classify_stream([create_jpeg("rice")], menu="none"))


def test_correction_is_idempotent_and_reversible(client):
    before, soup = get_predictions(client), create_jpeg("tomato soup")
    change = client.correct(soup, "Salad", reviewed=True, request_id="till 1, sale 7")
    assert client.correct(soup, "Salad", reviewed=True, request_id="till 1, sale 7") == change
    assert (change.kind, get_sample_counts(client)["salad"]) == ("correction", 5)
    assert client.classify(soup).candidates[0].label == "salad"
    client.undo(change.id)
    assert get_predictions(client) == before
    with pytest.raises(errors.ClassNotFound):
        client.correct(soup, "soup")


def test_generic_client_gets_codes_reasons_health_and_reflection(empty_client):
    with grpc.insecure_channel(empty_client.target) as channel:
        with pytest.raises(grpc.RpcError) as failure:
            kiosk_pb2_grpc.KioskStub(channel).Classify(kiosk_pb2.ClassifyRequest())
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        rpc_status.from_call(failure.value).details[0].Unpack(info := ErrorInfo())
        assert (info.domain, info.reason) == ("plateful", "NOT_AN_IMAGE")
        for service in ("", "plateful.v1.Kiosk"):
            response = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
            assert response.status == response.SERVING
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        assert "Learn" in pool.FindServiceByName("plateful.v1.Technician").methods_by_name
