"""Parsing, decoding and buffering of sources."""

import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from itertools import islice, pairwise

import numpy as np
import pytest
from PIL import Image

from benchmarks.synthetic_video import write_video
from plateful import limits
from plateful.camera.decoding import FrameConverter, LagMonitor, read_file_frames, read_live_frames
from plateful.camera.frames import Frame
from plateful.camera.freezing import FreezeDetector
from plateful.camera.live import FrameBacklog, LiveReader
from plateful.camera.sources import parse_source
from plateful.errors import BadRequest
from support.camera_scenes import create_video
from support.camera_servers import require_program, serve_http
from support.helpers import encode_image, wait_until


@pytest.mark.parametrize(
    ("text", "expected_kind", "expected_text"),
    [
        ("0", "v4l2", "/dev/video0"),
        ("csi:1", "gstreamer", "nvarguscamerasrc sensor-id=1"),
        ("rtsp://user:s3cret@x@camera:554/live", "url", "rtsp://camera:554"),
        ("http://camera/video?password=s3cret", "url", "http://camera"),
    ],
)
def test_parse_source_selects_kind_and_hides_secret(text, expected_kind, expected_text):
    source = parse_source(text)
    assert source.kind == expected_kind
    assert str(source).startswith(expected_text)
    assert "s3cret" not in f"{source} {source!r}"


@pytest.mark.parametrize(
    "text",
    [
        "missing.mp4",
        "ftp://user:s3cret@camera/",
        "rtsp://user:s3cret#1@camera/",
        "rtsp:/user:s3cret@camera/",
        "gst:rtspsrc location=rtsp://user:s3cret@camera",
    ],
)
def test_parse_source_rejects_invalid_text_without_quoting_secret(text):
    with pytest.raises(BadRequest) as error:
        parse_source(text)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("suffix", [".mp4", ".h264"])
def test_read_file_frames_samples_by_timestamp_and_crops_region(tmp_path, suffix):
    image = np.zeros((120, 160, 3), np.uint8)
    image[40:, 80:] = 200, 30, 30
    write_video(path := tmp_path / f"clip{suffix}", [image] * 30, 30)
    frames = list(read_file_frames(parse_source(str(path)), FrameConverter((80, 40, 999, 999))))
    assert all(0.09 < second.time - first.time < 0.13 for first, second in pairwise(frames))
    assert (len(frames), frames[0].load_pixels().shape) == (10, (80, 80, 3))
    assert np.abs(frames[0].thumbnail.mean(axis=(0, 1)) - (200, 30, 30)).max() < 6
    with pytest.raises(BadRequest, match="160x120 frame"):
        next(read_file_frames(parse_source(str(path)), FrameConverter((200, 0, 300, 99))))


def test_read_file_frames_rejects_file_that_is_no_video(tmp_path):
    (path := tmp_path / "clip.mp4").write_text("text")
    with pytest.raises(BadRequest, match="cannot read the video"):
        next(read_file_frames(parse_source(str(path)), FrameConverter(None)))


def test_read_live_frames_reads_gstreamer_pipeline():
    require_program("gst-launch-1.0")
    source = parse_source(
        "gst:videotestsrc is-live=true pattern=red ! video/x-raw,width=96,height=64"
    )
    with closing(read_live_frames(source, FrameConverter(None))) as frames:
        *_, frame = islice(frames, 2)
    assert frame.load_pixels().shape == (64, 96, 3)
    assert frame.thumbnail[..., 0].min() > 240


def test_live_reader_reconnects_to_mjpeg_camera():
    jpeg, stop, faults = encode_image(Image.new("RGB", (96, 64), "red")), threading.Event(), []

    class CameraHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not faults:
                self.send_error(503)
                return
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(
                jpeg
            )
            while not stop.wait(0.03):
                self.wfile.write(header + jpeg + b"\r\n")

    with serve_http(CameraHandler) as address:
        source = parse_source(f"http://user:s3cret@{address}/stream?key=s3cret")
        try:
            frame = next(iter(LiveReader(source, FrameConverter(None), faults.append, stop)))
        finally:
            stop.set()
    assert frame.thumbnail[..., 0].min() > 240
    assert faults[0].startswith(f"cannot read http://{address}: ")
    assert "s3cret" not in faults[0]
    assert faults[1] is None


def test_live_reader_reports_missing_usb_camera(tmp_path):
    stop, faults = threading.Event(), []
    source = parse_source(f"/dev/v4l/by-id/missing-{tmp_path.name}")
    threading.Thread(
        target=list, args=[LiveReader(source, FrameConverter(None), faults.append, stop)]
    ).start()
    try:
        assert "No such file" in wait_until(lambda: faults)[0]
    finally:
        stop.set()


def test_frame_backlog_keeps_thumbnails_and_releases_old_pixels():
    backlog = FrameBacklog()
    for index in range(300):
        backlog.append_frame(Frame(index / 10, None, object()))
    times = [frame.time for frame in backlog.frames if frame.load_pixels]
    assert len(backlog.frames) == 300
    assert times[0] >= 29.9 - limits.MAX_FRAME_AGE_SECONDS
    assert times[-3:] == [29.7, 29.8, 29.9]
    assert 15 < len(times) < 30
    popped_frames = list(iter(backlog.pop_frame, None))
    assert [frame.time for frame in popped_frames if frame.load_pixels] == times
    assert len(popped_frames) < 120


def test_lag_monitor_skips_to_keyframe_only_while_packets_are_waiting():
    monitor = LagMonitor()
    packets = [  # The timestamp, the read's start and end, and whether it is a keyframe.
        (0.0, 0.0, 0.5, True),
        (0.1, 0.6, 5.0, False),  # The process was preempted.
        (4.4, 5.0, 5.0, False),
        (4.5, 5.0, 5.0, True),
        *((4.6, 5.0 + index, 6.0 + index, True) for index in range(3)),
        (4.7, 8.0, 9.0, False),  # Every read waits, so the camera's timestamps are wrong.
    ]
    decisions = [
        monitor.should_decode(monitor.is_late(*packet[:3]), packet[3]) for packet in packets
    ]
    assert decisions == [True, False, False] + [True] * 5


@pytest.mark.parametrize(("noise", "is_frozen"), [(0, True), (6, False)])
def test_freeze_detector_tells_frozen_sensor_from_live_one_behind_encoder(
    tmp_path, noise, is_frozen
):
    video = create_video("textured", noise=noise, flicker=0)
    video.add_rest(3)
    write_video(path := tmp_path / "clip.mp4", video, video.frame_rate, {"g": "5", "qp": "20"})
    detector, frames = (
        FreezeDetector(1),
        read_file_frames(parse_source(str(path)), FrameConverter(None)),
    )
    assert list(map(detector.update, frames))[-5:] == [is_frozen] * 5
