"""The daemon's memory under load, measured as the growth of its resident set."""

import json
import queue
import threading

import grpc
import pytest

from benchmarks import memory as loads
from plateful import errors, limits
from plateful.v1.common_pb2 import Photo
from plateful.v1.kiosk_pb2 import ClassifyRequest, CorrectRequest
from plateful.v1.operator_pb2 import StageRequest
from plateful.v1.technician_pb2 import LearnRequest, SetMenuRequest
from support.helpers import create_jpeg, create_samples, wait_until

RELEASED_MB = 100


@pytest.fixture
def daemon(start_faulty_daemon, tmp_path):
    with (tmp_path / "log").open("wb") as log:
        return start_faulty_daemon("--log-format", "json", log=log)


@pytest.fixture
def meter(daemon):
    daemon.client.learn(create_samples("rice"))
    return loads.MemoryMeter(daemon.process.pid)


def wait_until_released(meter):
    assert wait_until(lambda: meter.get_growth_mb() < RELEASED_MB)


def read_failures(log_path):
    """Return the logged failures, except those of the readiness poll, which may time out."""
    records = map(json.loads, log_path.read_text().splitlines())
    failures = [(record["method"], record["reason"]) for record in records if "reason" in record]
    return [failure for failure in failures if failure != ("GetStatus", "TIMED_OUT")]


@pytest.mark.parametrize(("method", "connection_count"), [("Classify", 1), ("Correct", 10)])
def test_concurrent_large_calls_stay_under_1_gb(daemon, meter, method, connection_count):
    image = loads.create_raw_photo(loads.SIZE_12_MP)
    request = (
        CorrectRequest(photo=image, label="rice")
        if method == "Correct"
        else ClassifyRequest(photo=image)
    )
    codes = loads.call_concurrently(
        daemon.client.target, request.SerializeToString(), 30, connection_count, f"Kiosk/{method}"
    )
    assert {"OK"} <= set(codes) <= {"OK", "RESOURCE_EXHAUSTED"}
    assert meter.get_peak_growth_mb() < 1000
    wait_until_released(meter)


def test_failed_calls_release_their_requests(daemon, meter):
    request = loads.create_raw_request(loads.SIZE_12_MP, menu="missing")
    assert loads.call_serially(daemon.client.target, request, 15) == {"NOT_FOUND": 15}
    assert meter.get_peak_growth_mb() < 400
    wait_until_released(meter)


def test_cancelled_calls_release_their_requests_while_workers_are_busy(
    daemon, meter, fault_directory
):
    (hang_path := fault_directory / "run.before.hang").touch()
    stub = daemon.client._kiosk.Classify
    small_request = ClassifyRequest(photo=Photo(encoded=create_jpeg("rice")))
    running_calls = [stub.future(small_request) for _ in range(limits.MAX_QUEUED_CALLS - 10)]
    request = ClassifyRequest(photo=loads.create_raw_photo(loads.SIZE_12_MP))
    daemon.client.status()
    queued_calls = [stub.future(request) for _ in range(8)]
    wait_until(lambda: any(call.done() for call in queued_calls))  # Only seven fit.
    for call in queued_calls:
        call.cancel()
    wait_until_released(meter)
    hang_path.unlink()
    assert {call.result().label for call in running_calls} == {"rice"}


def test_idle_streams_hold_no_frame_and_starve_no_call(daemon, meter):
    with loads.open_streams(daemon.client.target, 40) as send_frame:
        outcomes = send_frame(loads.create_raw_request(loads.SIZE_1080P))
        assert {"OK"} <= set(outcomes) <= {"OK", "OVERLOADED"}
        wait_until_released(meter)
        assert daemon.client.classify(create_jpeg("rice")).label == "rice"
        assert next(daemon.client.classify_stream([create_jpeg("rice")])).answer.label == "rice"
        assert set(send_frame(loads.create_raw_request((64, 64)))) <= {"OK", "OVERLOADED"}


def test_idle_learn_streams_hold_no_image(daemon, meter):
    request = LearnRequest(photo=Photo(encoded=bytes(36_000_000)), label="x", skip_bad_photos=True)
    sent, resume = threading.Barrier(7, timeout=90), threading.Event()

    def generate_requests():
        yield request
        sent.wait()  # gRPC asks for the next message once the daemon has read this one.
        resume.wait()
        yield LearnRequest(last=True)

    calls = [daemon.client._technician.Learn.future(generate_requests()) for _ in range(6)]
    try:
        sent.wait()
        wait_until_released(meter)
    finally:
        resume.set()
    assert [call.result().skipped_count for call in calls] == [1] * 6


def test_idle_stage_streams_hold_no_chunk(start_daemon, release_factory):
    daemon = start_daemon(*release_factory.trust_arguments)
    meter = loads.MemoryMeter(daemon.process.pid)
    request = StageRequest(size=40_000_000, data=bytes(36_000_000))
    sent, resume = threading.Barrier(7, timeout=90), threading.Event()

    def generate_requests():
        yield request
        sent.wait()
        resume.wait()

    calls = [daemon.client._operator.Stage(generate_requests()) for _ in range(6)]
    try:
        sent.wait()
        wait_until_released(meter)
    finally:
        resume.set()
    assert all("declared size=40000000" in call.details() for call in calls)


def test_requests_of_millions_of_empty_entries_are_rejected_before_parsing(daemon, meter):
    empty_entries = b"\x0a\x00" * 8_000_000  # Field 1, with length 0.
    # A bytes field has the wire format of a message field with the same number.
    tray = b"\x22" + Photo(encoded=empty_entries).SerializeToString()[1:]
    for method, request in [
        ("Kiosk/Classify", b"\x32\x00" * 8_000_000),
        ("Kiosk/Correct", tray),
        ("Technician/DeleteSamples", Photo(encoded=bytes(40_000_000)).SerializeToString()),
        ("Technician/SetMenu", SetMenuRequest(request_id="x" * 2**21).SerializeToString()),
    ]:
        codes = loads.call_concurrently(daemon.client.target, request, 1, method=method)
        assert codes == {"INVALID_ARGUMENT": 1}
    assert meter.get_peak_growth_mb() < 200


def test_streams_that_send_at_once_are_shed_under_pressure(start_faulty_daemon, fault_directory):
    (fault_directory / f"RECEIVE_GROWTH_BYTES={50 * limits.MIB}").touch()
    client = start_faulty_daemon().client
    with loads.open_streams(client.target, 16) as send_frame:
        assert send_frame(loads.create_raw_request((64, 64))) == {"OK": 16}
        outcomes = send_frame(loads.create_raw_request(loads.SIZE_12_MP))
    assert {"OK", "RESOURCE_EXHAUSTED"} <= set(outcomes)


def test_unary_calls_that_send_nothing_starve_no_call(daemon, meter):
    requests = queue.SimpleQueue()
    with loads.open_channel(daemon.client.target) as channel:
        stub = channel.stream_unary("/plateful.v1.Kiosk/Classify")
        calls = [stub.future(iter(requests.get, None)) for _ in range(300)]
        try:
            assert daemon.client.classify(create_jpeg("rice")).label == "rice"
        finally:
            for _ in calls:
                requests.put(None)
        assert {call.code() for call in calls} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_concurrent_64_megapixel_images_are_decoded_one_at_a_time(daemon, meter):
    assert loads.call_concurrently(daemon.client.target, loads.create_png_request(), 2) == {"OK": 2}
    assert meter.get_peak_growth_mb() < 450
    wait_until_released(meter)


def test_three_raw_12_megapixel_views_are_classified_and_four_are_rejected(client):
    view = loads.create_raw_photo((4032, 3024))
    assert len(client.classify(view, other_views=[view] * 2).candidates) == 3
    with pytest.raises(errors.ImageTooLarge, match="4 views total 140 MiB"):
        client.classify(view, other_views=[view] * 3)


def test_every_failed_call_and_frame_is_logged(daemon, tmp_path):
    client = daemon.client
    with pytest.raises(errors.NotAnImage):
        client.classify(b"text")
    with pytest.raises(errors.MenuNotFound):
        client.classify_items(create_jpeg("rice"), menu="missing")
    assert [response.error.reason for response in client.classify_stream([b"text"])] == [
        "NOT_AN_IMAGE"
    ]
    assert loads.call_serially(client.target, b"\xff", 1) == {"INVALID_ARGUMENT": 1}
    assert read_failures(tmp_path / "log") == [
        ("Classify", "NOT_AN_IMAGE"),
        ("ClassifyItems", "MENU_NOT_FOUND"),
        ("ClassifyStream", "NOT_AN_IMAGE"),
        ("Classify", "BAD_REQUEST"),
    ]
    oversized_request = bytes(limits.MAX_REQUEST_BYTES + 1)
    assert loads.call_serially(client.target, oversized_request, 1) == {"RESOURCE_EXHAUSTED": 1}
    wait_until(lambda: len(read_failures(tmp_path / "log")) == 5)


def test_text_log_keeps_user_text_on_one_line(start_daemon, tmp_path):
    with (tmp_path / "log").open("wb") as log:
        client = start_daemon(log=log).client
    request = LearnRequest(
        photo=Photo(encoded=b"text"), label="x", name="a\nsecond_line", last=True
    )
    with pytest.raises(grpc.RpcError):
        client._technician.Learn(iter([request]))
    (line,) = (
        line for line in (tmp_path / "log").read_text().splitlines() if "second_line" in line
    )
    assert "WARNING Learn failed: NOT_AN_IMAGE" in line
