"""The kinds of video source, and how each is opened with PyAV."""

import os
import re
import select
import shlex
import ssl
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

import av
from av.container import InputContainer

from plateful.camera.urls import parse_url, redact_urls
from plateful.errors import BadRequest

READ_TIMEOUT_SECONDS = 5.0
_OPEN_TIMEOUT_SECONDS = 15.0
"""Both are heuristics. Opening a stream includes the wait for its first keyframe."""
_URL_SCHEMES = "rtsp", "rtsps", "http", "https"
_DEFAULT_CAPTURE_SIZE = 1920, 1080
_CSI_PIPELINE = (
    "nvarguscamerasrc sensor-id={} ! video/x-raw(memory:NVMM),width={},height={} "
    "! nvvidconv ! video/x-raw,format=I420"
)
_PIPELINE_SINK = (
    "! queue leaky=downstream max-size-buffers=1 ! videoconvert ! video/x-raw,format=I420 "
    "! y4menc ! fdsink sync=false"
)
_PIPELINE_SECRET_PATTERN = re.compile(r"://\S*[@?]|(-pw|passw\w*|passphrase)\s*=", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A camera or a video file."""

    kind: Literal["file", "v4l2", "url", "gstreamer"]
    location: str = field(repr=False)
    """A path, a URL that may contain a password, or a pipeline."""
    default_name: str
    capture_size: tuple[int, int] = _DEFAULT_CAPTURE_SIZE

    def __str__(self) -> str:
        return redact_urls(self.location)

    @contextmanager
    def open_container(self) -> Iterator[InputContainer]:
        """Yield the open source. Raises `av.FFmpegError` or `OSError`; see `describe_error`."""
        if self.kind == "gstreamer":
            with (
                _PipelineReader(self.location) as reader,
                av.open(cast(Any, reader), "r", "yuv4mpegpipe") as video,
            ):
                yield video
            return
        with self._open_directly() as video:
            yield video

    def _open_directly(self) -> InputContainer:
        if self.kind == "file":
            return av.open(f"file:{self.location}")
        timeout = _OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS
        if self.kind == "url":
            scheme = self.location.partition(":")[0].lower()
            options = {"analyzeduration": "500000", "fpsprobesize": "0"}
            if scheme.startswith("rtsp"):
                options |= {"rtsp_transport": "tcp", "allowed_media_types": "video"}
            if scheme in ("rtsps", "https"):
                options["tls_verify"] = "1"
                if ca_file := ssl.get_default_verify_paths().cafile:
                    options["ca_file"] = ca_file
            return av.open(self.location, container_options=options, timeout=timeout)
        options = {"video_size": "{}x{}".format(*self.capture_size)}
        try:  # USB 2 cannot carry uncompressed 1080p at more than 5 frames a second.
            return av.open(self.location, "r", "v4l2", options | {"input_format": "mjpeg"})
        except av.FFmpegError:
            return av.open(self.location, "r", "v4l2", options)


def parse_source(text: str, capture_size: tuple[int, int] | None = None) -> Source:
    """Return the source that `text` names. `capture_size` applies to USB and CSI cameras."""
    size = capture_size or _DEFAULT_CAPTURE_SIZE
    if match := re.fullmatch(r"csi:(?://)?(\d+)", text):
        return Source("gstreamer", _CSI_PIPELINE.format(match[1], *size), f"csi{match[1]}")
    if text.startswith("gst:"):
        if _PIPELINE_SECRET_PATTERN.search(text):
            raise BadRequest(
                "the pipeline may contain a password, which the process list would show; "
                "give the camera's URL as the source instead"
            )
        try:
            shlex.split(text)
        except ValueError as error:
            raise BadRequest(f"cannot parse the pipeline: {error}") from None
        return Source("gstreamer", text.removeprefix("gst:"), f"gst-{_compute_checksum(text)}")
    if "://" in text:
        parts = parse_url(text, _URL_SCHEMES, "the source")
        host = redact_urls(text).partition("://")[2]
        return Source(
            "url", text, _to_name(f"{host}-{_compute_checksum(parts.path + parts.query)}")
        )
    path = Path(f"/dev/video{text}" if text.isdecimal() and not Path(text).exists() else text)
    if re.match(r"/dev/(video|v4l/)", str(path)) or path.is_char_device():
        return Source("v4l2", str(path), _to_name(path.name), size)
    if not path.exists() or path.is_dir():
        raise BadRequest(
            f"the source {text.rpartition('@')[2]!r} is not a file; expected a video file, "
            "/dev/videoN, csi:N, gst:PIPELINE, or an rtsp:// or http:// URL"
        )
    return Source("file", str(path), _to_name(path.stem))


def describe_error(error: Exception) -> str:
    """Return the cause of `error` without the URL that PyAV appends to it."""
    if isinstance(error, av.error.ExitError):
        return "timed out"
    return redact_urls(str(getattr(error, "strerror", None) or error))


def _compute_checksum(text: str) -> str:
    """Return 16 bits, which tell two streams apart but are too few to reveal a secret."""
    return f"{zlib.crc32(os.fsencode(text)) & 0xFFFF:04x}"


def _to_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-")[-64:] or "camera"


class _PipelineReader:
    """A file object with the YUV4MPEG2 output of a GStreamer child process.

    Neither PyAV's nor OpenCV's wheels include GStreamer, which a Jetson's CSI cameras require.
    """

    def __init__(self, pipeline: str) -> None:
        command = ["gst-launch-1.0", "--quiet", *shlex.split(f"{pipeline} {_PIPELINE_SINK}")]
        # The frames get their own pipe, because nvarguscamerasrc prints to stdout.
        self._descriptor, write_descriptor = os.pipe()
        try:
            self._process = subprocess.Popen(
                [*command, f"fd={write_descriptor}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[write_descriptor],
            )
        except OSError as error:
            os.close(self._descriptor)
            raise OSError(error.errno, f"cannot run gst-launch-1.0: {error.strerror}") from None
        finally:
            os.close(write_descriptor)

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes; none at the end of the stream, or after a timeout."""
        is_ready = select.select([self._descriptor], [], [], _OPEN_TIMEOUT_SECONDS)[0]
        return os.read(self._descriptor, size) if is_ready else b""

    def __enter__(self) -> "_PipelineReader":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
        self._process.kill()
        self._process.wait()
