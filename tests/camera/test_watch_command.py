"""`plateful watch` as a process, with a real daemon, Mosquitto, an RTSP server and a webhook."""

import base64
import json
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from itertools import cycle
from pathlib import Path
from urllib.request import urlopen

import av
import numpy as np
import pytest
from click.testing import CliRunner
from paho.mqtt import client as paho
from standardwebhooks import Webhook

from benchmarks.synthetic_video import SyntheticVideo, write_video
from plateful.cli import main
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.testing.daemon_process import launch_daemon
from support import colour_detector
from support.camera_servers import run_mosquitto, run_rtsp_server, serve_http
from support.helpers import find_free_port, run_cli, wait_until
from support.trays import create_trays, draw_tray

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
PASSWORD = "s3cret-word"
COUNTER = np.full((360, 480, 3), colour_detector.TRAY_COLOUR, np.uint8)
LUNCH, SNACK = (
    np.asarray(draw_tray(*dishes, seed=9)[0].reduce(2)) for dishes in (("rice", "pizza"), ("rice",))
)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, bundle):
    options = "--bundle", bundle.path, "--review-queue", "trays"
    directory = tmp_path_factory.mktemp("data")
    with launch_daemon(directory, *options, program=colour_detector.PROGRAM) as daemon:
        daemon.client.learn(create_trays())
        prices = {"rice": "1.50", "pizza": "4.00"}.items()
        daemon.client.update_attributes(parse_attributes_update(k, {"price": v}) for k, v in prices)
        yield daemon


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PLATEFUL_WATCH_STATE", str(tmp_path / "state"))
    return tmp_path / "state"


@contextmanager
def start_watcher(*arguments):
    """Yield the process, and the list to which its records are appended."""
    command, records = (
        [sys.executable, "-m", "plateful", "watch", "--json", *map(str, arguments)],
        [],
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        reader = threading.Thread(
            target=lambda: [records.append(json.loads(x)) for x in process.stdout]
        )
        reader.start()
        try:
            yield process, records
        finally:
            process.terminate()
            log = process.stderr.read().decode()
            reader.join()
            print(log, *records, sep="\n")
    assert process.returncode == 0
    assert PASSWORD not in f"{log}{records}"


def select_records(records, **fields):
    return [record for record in records if fields.items() <= record.items()]


def get_labels(record):
    return sorted(item["label"] or "" for item in record["items"])


@contextmanager
def serve_webhook():
    """Yield the address, the verified events, and an event that makes the receiver respond."""
    events, is_up = [], threading.Event()

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            event, status = Webhook(SECRET).verify(body, dict(self.headers)), 503
            if is_up.is_set() and event["id"] == self.headers["webhook-id"]:
                events.append(event)
                status = 204
            self.send_response(status)
            self.end_headers()

    with serve_http(WebhookHandler) as address:
        yield address, events, is_up


@contextmanager
def subscribe_to_broker(port):
    """Yield a client with a persistent session, and its (topic, payload) messages."""
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, "till", clean_session=False)
    messages, is_subscribed = [], threading.Event()
    client.on_message = lambda _client, _data, m: messages.append((m.topic, m.payload.decode()))
    client.on_subscribe = lambda *_: is_subscribed.set()
    client.connect("127.0.0.1", port)
    client.subscribe("#", qos=1)
    client.loop_start()
    try:
        wait_until(is_subscribed.is_set)
        yield client, messages
    finally:
        client.disconnect()
        client.loop_stop()


@contextmanager
def publish_stream(url, get_image):
    """Publish `get_image()` with noise to an RTSP server, at 10 frames a second."""
    stop = threading.Event()
    noise = np.random.default_rng(0).integers(0, 6, (3, *COUNTER.shape), np.uint8)

    def send_frames():
        with av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as container:
            options = {"preset": "ultrafast", "tune": "zerolatency", "g": "5"}
            stream = container.add_stream("libx264", 10, options)
            stream.codec_context.height, stream.codec_context.width, _ = COUNTER.shape
            for frame_noise in cycle(noise):
                image = np.maximum(get_image(), 5) - frame_noise
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
                if stop.wait(0.1):
                    return

    (thread := threading.Thread(target=send_frames)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_watch_bills_file_and_delivers_outbox_in_order_after_restart(
    daemon, tmp_path, state_directory
):
    video = SyntheticVideo(COUNTER, noise=2, flicker=0.01)
    video.add_rest(0.5)
    video.add_slide(0.4, (LUNCH, -1, 0))
    for tray in LUNCH, SNACK:
        video.add_rest(0.6, tray)
    video.add_slide(0.4, (SNACK, 0, 1))
    video.add_rest(0.2)
    write_video(tmp_path / "till.mp4", video, video.frame_rate)
    with serve_webhook() as (address, delivered_events, is_up):
        (config_path := tmp_path / "till.toml").write_text(
            f'source = "till.mp4"\nserver = "{daemon.client.target}"\ndepartures = true\n'
            f'webhook = "http://user:{PASSWORD}@{address}/sales"\nwebhook_secret = "{SECRET}"\n'
        )
        with start_watcher("--config", config_path) as (_, records):
            wait_until(lambda: select_records(records, type="departure"))
            wait_until(lambda: select_records(records, reason="webhook_unavailable", active=True))
        first, second, departure = events = [r for r in records if r["type"] != "alarm"]
        assert [get_labels(first), get_labels(second)] == [["pizza", "rice"], ["rice"]]
        assert [first["totals"]["price"], second["totals"]["price"]] == ["5.50", "1.50"]
        assert [(e["tray_id"], e["revision"]) for e in events] == [
            (first["tray_id"], n) for n in (1, 2, 2)
        ]
        assert (first["camera"], departure["type"]) == ("till", "departure")
        assert 0.9 < first["video_seconds"] <= 1.4
        assert {path.suffix for path in state_directory.rglob("*")} == {"", ".json"}

        is_up.set()
        options = "--region", "10,6,480,360", "--draw", tmp_path / "drawn"
        result = run_cli("watch", "--config", config_path, *options)
    assert result.returncode == 0, result.stderr
    assert "revision 2: 1 x rice, price 1.50" in result.stdout
    assert delivered_events[:3] == events
    assert len({event["id"] for event in delivered_events}) == len(delivered_events) == 6
    boxes = [event["items"][0]["box"] for event in (second, delivered_events[4])]
    assert np.abs(np.subtract(*boxes)).max() <= 4
    assert sorted(path.name[:5] for path in (tmp_path / "drawn").iterdir()) == [
        "bill-",
        "bill-",
        "lates",
    ]


def test_watch_survives_outages_of_camera_daemon_and_broker(daemon, tmp_path):
    rtsp_port, mqtt_port, metrics_port = (find_free_port() for _ in range(3))
    url, scene = f"rtsp://camera:{PASSWORD}@127.0.0.1:{rtsp_port}/counter", [LUNCH]
    socket_link = tmp_path / "daemon.sock"
    arguments = [url, "--name", "till", "--server", socket_link, "--frozen-seconds", 0]
    arguments += ["--mqtt", f"mqtt://till:{PASSWORD}@127.0.0.1:{mqtt_port}"]
    with ExitStack() as stack:
        with run_mosquitto(tmp_path, mqtt_port), subscribe_to_broker(mqtt_port):
            pass  # The broker now queues messages for this subscriber.
        stack.enter_context(run_rtsp_server(tmp_path, rtsp_port, PASSWORD))
        process, records = stack.enter_context(
            start_watcher(*arguments, "--metrics", f"127.0.0.1:{metrics_port}")
        )
        for reason in "camera_unavailable", "daemon_unavailable", "mqtt_unavailable":
            wait_until(lambda reason=reason: select_records(records, reason=reason, active=True))
        assert PASSWORD not in Path(f"/proc/{process.pid}/cmdline").read_text()
        with urlopen(f"http://127.0.0.1:{metrics_port}/metrics") as response:
            assert (
                'plateful_watch_alarm{reason="camera_unavailable"} 1.0' in response.read().decode()
            )

        with publish_stream(url, lambda: scene[-1]):
            wait_until(lambda: select_records(records, reason="camera_unavailable", active=False))
            socket_link.symlink_to(daemon.client.target.removeprefix("unix:"))
            wait_until(lambda: select_records(records, type="bill"))
        wait_until(lambda: select_records(records, reason="camera_unavailable")[-1]["active"])
        scene.append(SNACK)
        stack.enter_context(publish_stream(url, lambda: scene[-1]))
        wait_until(lambda: select_records(records, type="bill", revision=2))

        stack.enter_context(run_mosquitto(tmp_path, mqtt_port))
        _, messages = stack.enter_context(subscribe_to_broker(mqtt_port))
        wait_until(lambda: any('"revision": 2' in payload for _, payload in messages))
        process.terminate()
        wait_until(lambda: ("plateful/till/availability", "offline") in messages)
        process.wait()
    bills = select_records(records, type="bill")
    assert [get_labels(bill) for bill in bills] == [["pizza", "rice"], ["rice"]]
    assert select_records(records, reason="daemon_unavailable", active=False)
    events = [json.loads(payload) for topic, payload in messages if topic == "plateful/till/events"]
    assert select_records(events, type="bill") == bills
    config = json.loads(dict(messages)["homeassistant/sensor/plateful_till/price/config"])
    assert json.loads(dict(messages)[config["state_topic"]])["price"] == "1.50"


def test_watch_emits_shelf_difference_for_door_events(daemon, tmp_path):
    rtsp_port, mqtt_port, metrics_port = (find_free_port() for _ in range(3))
    url, scene = f"rtsp://camera:{PASSWORD}@127.0.0.1:{rtsp_port}/counter", [LUNCH]
    arguments = [url, "--server", daemon.client.target, "--frozen-seconds", 0]
    arguments += ["--mqtt", f"mqtt://127.0.0.1:{mqtt_port}", "--door-topic", "fridge/door"]
    arguments += ["--metrics", f"127.0.0.1:{metrics_port}"]

    def wait_for_frames(frame_count):
        def read_frame_count():
            with suppress(OSError), urlopen(f"http://127.0.0.1:{metrics_port}/metrics") as response:
                return float(
                    response.read().decode().split("\nplateful_watch_frames_total ")[1].split()[0]
                )
            return 0

        expected_count = read_frame_count() + frame_count
        wait_until(lambda: time.sleep(0.2) or read_frame_count() >= expected_count)

    with (
        run_mosquitto(tmp_path, mqtt_port),
        subscribe_to_broker(mqtt_port) as (sensor, messages),
        run_rtsp_server(tmp_path, rtsp_port, PASSWORD),
        publish_stream(url, lambda: scene[-1]),
        start_watcher(*arguments) as (_, records),
    ):
        wait_until(lambda: any(payload == "online" for _, payload in messages))
        wait_for_frames(12)
        sensor.publish("fridge/door", '{"contact": false}', qos=1).wait_for_publish()
        wait_for_frames(2)
        scene.append(SNACK)
        wait_for_frames(5)
        assert CliRunner().invoke(main, ["door", "closed"]).exit_code == 0
        (record,) = wait_until(lambda: select_records(records, type="shelf"))
    assert [(entry["label"], entry["count"]) for entry in record["removed"]] == [("pizza", 1)]
    assert "found none" in CliRunner().invoke(main, ["door", "open"]).output


def test_watch_sends_flagged_tray_to_review_queue(daemon, tmp_path):
    video = SyntheticVideo(COUNTER, noise=2, flicker=0.01)
    video.add_rest(0.5, np.roll(LUNCH, -80, axis=1))
    write_video(tmp_path / "cut-off.mp4", video, video.frame_rate)
    entry_count = len(list(daemon.client.list_review_entries()))
    result = run_cli("watch", tmp_path / "cut-off.mp4", "--json", "--server", daemon.client.target)
    assert json.loads(result.stdout)["totals"]["needs_review"]
    wait_until(lambda: len(list(daemon.client.list_review_entries())) > entry_count)


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ('webhook = "http://127.0.0.1:9/"', "needs webhook_secret"),
        (f'mqtt = "mqtt://till:{PASSWORD}#@127.0.0.1"', "Percent-encode"),
        ('door_topic = "door"', "needs --mqtt"),
        ('region = "9,9,1,1"', "LEFT < RIGHT"),
        ("settle_seconds = nan", "got nan"),
        ('name = "../till"', "ASCII letters"),
        ('metrics = "9464"', "loopback HOST:PORT"),
        ('menu = "missing"', "missing"),
    ],
)
def test_watch_rejects_invalid_settings(daemon, tmp_path, settings, expected_error):
    (tmp_path / "till.mp4").touch()
    (config_path := tmp_path / "till.toml").write_text(f'source = "till.mp4"\n{settings}')
    result = CliRunner().invoke(
        main, ["watch", "--config", str(config_path), "--server", daemon.client.target]
    )
    assert result.exit_code
    assert expected_error in result.output
    assert PASSWORD not in result.output
