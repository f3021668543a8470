"""Reads a live source on its own thread, so that a slow daemon never delays the camera."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import av

from plateful import limits
from plateful.camera.decoding import FrameConverter, read_file_frames, read_live_frames
from plateful.camera.frames import Frame
from plateful.camera.sources import READ_TIMEOUT_SECONDS, Source, describe_error

# These are heuristics.
_RECONNECT_SECONDS, _POLL_SECONDS = 1.0, 0.2
_MAX_BACKLOG_FRAMES, _CATCH_UP_FRAMES, _MAX_SKIPPED_FRAMES = 600, 60, 4
_RECENT_FRAME_COUNT, _RETAINED_INTERVAL_SECONDS = 5, 0.5


class FrameBacklog:
    """The frames that arrived during a call. Not thread-safe.

    Thumbnails are kept for a minute, so that the tracker sees arrivals and departures. Full-size
    pixels are thinned and then released, which bounds the memory and the age of a billed frame.
    """

    def __init__(self) -> None:
        self.frames: deque[Frame] = deque(maxlen=_MAX_BACKLOG_FRAMES)
        self._retained_frames: deque[Frame] = deque()

    def append_frame(self, frame: Frame) -> None:
        """Add the newest frame."""
        self.frames.append(frame)
        retained = self._retained_frames
        if len(self.frames) > _RECENT_FRAME_COUNT:
            older = self.frames[-_RECENT_FRAME_COUNT - 1]
            if not retained or older.time - retained[-1].time >= _RETAINED_INTERVAL_SECONDS:
                retained.append(older)
            elif older is not retained[-1]:
                older.load_pixels = None
        while retained and frame.time - retained[0].time > limits.MAX_FRAME_AGE_SECONDS:
            retained.popleft().load_pixels = None

    def pop_frame(self) -> Frame | None:
        """Remove and return the oldest frame. A long backlog skips some that have no pixels."""
        for _ in range(_MAX_SKIPPED_FRAMES):
            if len(self.frames) > _CATCH_UP_FRAMES and not self.frames[0].load_pixels:
                self.frames.popleft()
        return self.frames.popleft() if self.frames else None


class LiveReader:
    """Iterates over a camera's frames, and reconnects for ever. A file is played in real time."""

    def __init__(
        self,
        source: Source,
        converter: FrameConverter,
        report_fault: Callable[[str | None], None],
        stop: threading.Event,
    ) -> None:
        """`report_fault` gets the cause while the camera is unavailable, and None otherwise."""
        self._source, self._converter = source, converter
        self._report_fault, self._stop = report_fault, stop
        self._backlog, self._condition = FrameBacklog(), threading.Condition()
        self._frame_time = float("inf")
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[Frame]:
        thread = threading.Thread(target=self._read_source, name="camera", daemon=True)
        thread.start()
        while not self._stop.is_set():
            with self._condition:
                if not self._backlog.frames:
                    if not thread.is_alive():
                        break
                    self._condition.wait(_POLL_SECONDS)
                frame = self._backlog.pop_frame()
            if frame:
                yield frame
            elif time.monotonic() - self._frame_time > READ_TIMEOUT_SECONDS:
                self._report_fault(f"no frame from {self._source} for {READ_TIMEOUT_SECONDS:g} s")
        if self._error:
            raise self._error

    def _read_source(self) -> None:
        try:
            frames = self._play_file() if self._source.kind == "file" else self._read_camera()
            for frame in frames:
                if self._stop.is_set():
                    return
                self._frame_time = time.monotonic()
                self._report_fault(None)
                with self._condition:
                    self._backlog.append_frame(frame)
                    self._condition.notify()
        except Exception as error:
            self._error = error

    def _play_file(self) -> Iterator[Frame]:
        start_time = time.monotonic()
        for frame in read_file_frames(self._source, self._converter):
            self._stop.wait(start_time + frame.time - time.monotonic())
            yield frame

    def _read_camera(self) -> Iterator[Frame]:
        while not self._stop.is_set():
            cause = "the stream ended"
            try:
                yield from read_live_frames(self._source, self._converter)
            except (av.FFmpegError, OSError) as error:
                cause = describe_error(error)
            self._report_fault(f"cannot read {self._source}: {cause}")
            self._stop.wait(_RECONNECT_SECONDS)
