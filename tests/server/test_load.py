"""Overload, stalls and engine failures. A fault file blocks the engine, so nothing is timed."""

import asyncio
import json
import queue
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from plateful import errors, limits
from plateful.client import Client, pixels
from plateful.client.aio import AsyncClient
from plateful.imaging.synthetic_dishes import draw_dish
from plateful.v1.common_pb2 import Photo
from plateful.v1.kiosk_pb2 import ClassifyRequest
from plateful.v1.technician_pb2 import ListRequest
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    find_free_port,
    get_sample_counts,
    inject_engine_failure,
    wait_until,
)

HEALTH_REQUEST = health_pb2.HealthCheckRequest()
SERVING = health_pb2.HealthCheckResponse.SERVING
QUEUE_DEPTH_METRIC = "plateful_queue_depth classify"
INFERENCE_COUNT_METRIC = "plateful_stage_seconds_count network"


@pytest.fixture
def monitored_client(start_faulty_daemon, tmp_path):
    """Return the client of a daemon with samples, and a function that reads one of its metrics."""
    address = f"127.0.0.1:{find_free_port()}"
    with (tmp_path / "log").open("wb") as log:
        client = start_faulty_daemon("--metrics", address, "--log-format", "json", log=log).client
    client.learn(create_samples(*DISH_LABELS))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get_metric(name):
        text = opener.open(f"http://{address}/metrics").read().decode()
        samples = (
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        )
        return sum(
            sample.value
            for sample in samples
            if set(name.split()) <= {sample.name, *sample.labels.values()}
        )

    return client, get_metric


def test_full_queue_rejects_calls_and_cancelled_calls_never_run(monitored_client, fault_directory):
    client, get_metric = monitored_client
    (hang_path := fault_directory / "run.before.hang").touch()
    before, request = (
        get_metric(INFERENCE_COUNT_METRIC),
        ClassifyRequest(photo=Photo(encoded=create_jpeg("rice"))),
    )
    calls = [client._kiosk.Classify.future(request) for _ in range(200)]
    wait_until(lambda: sum(call.done() for call in calls) + get_metric(QUEUE_DEPTH_METRIC) == 200)
    pending_calls = [call for call in calls if not call.done()]
    thread_count = len(pending_calls) - limits.MAX_QUEUED_CALLS
    assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert 0 < thread_count < 200 - limits.MAX_QUEUED_CALLS
    assert health_pb2_grpc.HealthStub(client._channel).Check(HEALTH_REQUEST, 30).status == SERVING
    assert len(get_sample_counts(client)) == 3

    for call in pending_calls:
        call.cancel()
    wait_until(lambda: get_metric(QUEUE_DEPTH_METRIC) == 0)
    with Client(client.target, timeout=0.3) as short_timeout_client, pytest.raises(errors.TimedOut):
        short_timeout_client.classify(create_jpeg("rice"))
    wait_until(lambda: get_metric(QUEUE_DEPTH_METRIC) == 0)
    hang_path.unlink()
    assert client.classify(create_jpeg("rice")).label == "rice"
    assert get_metric(INFERENCE_COUNT_METRIC) - before <= thread_count + 1


def test_client_retries_through_overload_and_restart(start_daemon, tmp_path):
    address = f"unix:{tmp_path}/socket"
    daemon = start_daemon("--listen", address)
    with Client(address, 90, retry_for=90) as client, ThreadPoolExecutor(100) as pool:
        client.learn(create_samples(*DISH_LABELS))
        responses = pool.map(client.classify, [create_jpeg("rice")] * 200)
        assert {response.label for response in responses} == {"rice"}
        daemon.kill()
        learn_future = pool.submit(client.learn, create_samples("blueberries"))
        start_daemon("--listen", address)
        assert learn_future.result().change.id == 2


def test_change_with_lost_response_is_retried_and_applied_once(
    start_faulty_daemon, fault_directory, tmp_path
):
    address = f"unix:{tmp_path}/socket"
    daemon = start_faulty_daemon("--listen", address)
    with Client(address, retry_for=90) as client, ThreadPoolExecutor() as pool:
        client.learn(create_samples("rice"))
        (fault_directory / "change.after.die").touch()
        corrected = pool.submit(client.correct, create_jpeg("rice"), "rice")
        daemon.process.wait()
        start_faulty_daemon("--listen", address)
        assert (corrected.result().id, get_sample_counts(client)) == (2, {"rice": 5})


def test_stalled_streams_block_no_call_and_time_out(start_faulty_daemon, fault_directory):
    (fault_directory / "STREAM_TIMEOUT_SECONDS=2").touch()
    client, empty_queue = start_faulty_daemon().client, queue.Queue()
    client.learn(create_samples(*DISH_LABELS))
    methods = [client._technician.Learn.future, client._kiosk.ClassifyStream] * 100
    stalled_calls = [method(iter(empty_queue.get, None)) for method in methods]
    assert client.classify(create_jpeg("rice")).label == "rice"
    client.forget("pizza")
    assert {call.code() for call in stalled_calls[::2]} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    assert not any(call.done() for call in stalled_calls[1::2])  # ClassifyStream may be idle.
    for call in stalled_calls:
        call.cancel()
        empty_queue.put(None)


def test_transient_engine_failure_causes_no_restart(monitored_client, fault_directory):
    client, get_metric = monitored_client
    (fault_directory / "run.before.fail").touch()
    with pytest.raises(errors.EngineFailed):
        client.classify(create_jpeg("rice"))
    assert client.classify(create_jpeg("rice")).label == "rice"
    assert get_metric("plateful_call_seconds_count Classify INTERNAL") == 1


@pytest.mark.parametrize("fault", ["hang", "fail"])
def test_failed_engine_reports_not_serving_and_recovers(
    start_faulty_daemon, fault_directory, fault
):
    (fault_directory / f"ENGINE_TIMEOUT_SECONDS={3 if fault == 'hang' else 60}").touch()
    client = start_faulty_daemon().client
    client.learn(create_samples(*DISH_LABELS))
    inject_engine_failure(client, fault_directory / f"run.before.{fault}")
    client.wait_until_ready()
    assert health_pb2_grpc.HealthStub(client._channel).Check(HEALTH_REQUEST).status == SERVING
    assert client.classify(create_jpeg("rice")).label == "rice"


def test_metrics_and_log_record_predictions_and_changes(monitored_client, tmp_path):
    client, get_metric = monitored_client
    client.classify(create_jpeg("rice"))
    client.classify(Image.new("RGB", (64, 64), "magenta"))
    client.rename("rice", label := '=1+1 "<b>"')
    client.correct(create_jpeg("rice"), label)
    assert get_metric("plateful_answers_total labelled") == 1
    assert (
        get_metric("plateful_answers_total")
        == get_metric("plateful_stage_seconds_count learner")
        == 2
    )
    assert (
        get_metric("plateful_changes_total correction")
        == get_metric("plateful_engine_info openvino")
        == 1
    )
    assert get_metric("plateful_samples") == 13
    assert get_metric("plateful_data_directory_bytes") > get_metric("plateful_storage_bytes") > 0
    *_, last_record = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert (last_record["kind"], last_record["actor"], last_record["change"]) == (
        "correction",
        "local",
        3,
    )
    assert label in last_record["message"]


def test_responses_stay_within_grpc_default_limit(empty_client):
    labels = [f"{index:03}" + "\U00020000" * 190 for index in range(80)]
    empty_client.learn((label, create_jpeg("rice")) for label in labels)
    for index in range(70):
        empty_client.set_menu(str(index), labels)
    page = empty_client._technician.ListMenus(ListRequest())
    assert page.ByteSize() < 4 * limits.MIB
    assert len(list(empty_client.menus())) == 70
    missing = [("rice", f"/missing/{index:0900}") for index in range(5000)]
    response = empty_client.learn(missing, skip_bad_photos=True)
    assert response.ByteSize() < 4 * limits.MIB
    assert response.skipped_count == 5000


def test_async_client_has_every_method_and_propagates_cancellation(
    monitored_client, fault_directory
):
    client, get_metric = monitored_client
    assert {name for name in dir(Client) if name[0] != "_"} == {
        name for name in dir(AsyncClient) if name[0] != "_"
    }

    async def generate_frames():
        yield draw_dish("salad", 99)

    async def run_calls():
        async with AsyncClient(client.target) as aio:
            await aio.learn(create_samples("blueberries"))
            assert len([record async for record in aio.classes()]) == 4
            response = await aio.classify(create_jpeg("rice"))
            assert response.candidates == client.classify(create_jpeg("rice")).candidates
            assert [
                response.answer.label async for response in aio.classify_stream(generate_frames())
            ] == ["salad"]
            with pytest.raises(errors.NotAnImage):
                await aio.classify(b"text")
            (fault_directory / "run.before.hang").touch()
            task = asyncio.create_task(aio.classify(create_jpeg("rice")))
            await asyncio.to_thread(wait_until, lambda: get_metric(QUEUE_DEPTH_METRIC) == 1)
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: get_metric(QUEUE_DEPTH_METRIC) == 0)
            (fault_directory / "run.before.hang").unlink()

    asyncio.run(run_calls())


def test_classify_accepts_every_image_type(client, tmp_path):
    image = draw_dish("rice", 99)
    (exif := Image.Exif())[0x0112] = 3
    image.rotate(180).save(path := tmp_path / "rotated.png", exif=exif)
    array = np.asarray(image)
    sources = [
        path,
        str(path),
        bytearray(path.read_bytes()),
        Image.open(path),
        image.convert("RGBA"),
    ]
    for source in [*sources, pixels(array, "RGB"), pixels(array[..., ::-1], "BGR")]:
        assert client.classify(source).candidates == client.classify(image).candidates
    with pytest.raises(errors.BadRequest, match="BGR"):
        client.classify(array)
