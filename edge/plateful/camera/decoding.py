"""Decodes a source into `Frame`s at the analysis rate."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import cast

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from plateful.camera.frames import MIN_FRAME_INTERVAL_SECONDS, Frame, compute_thumbnail_size
from plateful.camera.sources import Source, describe_error
from plateful.domain.arrays import PixelArray
from plateful.domain.detections import Box
from plateful.errors import BadRequest

_MAX_LAG_SECONDS = 1.0
"""Further behind a live stream, only its keyframes are decoded. A heuristic."""
_MIN_WAIT_SECONDS, _MIN_WAIT_COUNT = 0.008, 4
"""If this many reads in a row block this long, no packet is queued. One slow read may only have
been preempted. Heuristics."""
_MIN_REGION_PIXELS = 32
_DEFAULT_FRAME_RATE = 25


class FrameConverter:
    """Crops decoded frames to a region of the upright image, and computes their thumbnails."""

    def __init__(self, region: Box | None) -> None:
        self._region, self._reformatter = region, VideoReformatter()
        self._thumbnail_size: tuple[int, int] | None = None
        self.last_frame: av.VideoFrame | None = None

    def convert_frame(self, video_frame: av.VideoFrame, frame_time: float) -> Frame:
        """Return the `Frame`. Only the thumbnail is computed now."""
        self.last_frame = video_frame
        width, height = get_upright_size(video_frame)
        left, top, right, bottom = box = self.clip_region(width, height)
        size = self._thumbnail_size or compute_thumbnail_size(right - left, bottom - top)
        self._thumbnail_size = size
        scale = size[0] / (right - left)
        reduced = self._reformatter.reformat(
            video_frame,
            max(round(video_frame.width * scale), 1),
            max(round(video_frame.height * scale), 1),
            "rgb24",
            interpolation="AREA",
            threads=1,
        )
        thumbnail = _crop(reduced, video_frame.rotation, [round(side * scale) for side in box])
        return Frame(
            frame_time,
            cast(PixelArray, cv2.resize(thumbnail, size, interpolation=cv2.INTER_AREA)),
            partial(load_pixels, video_frame, box),
        )

    def clip_region(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return the part of the region that is inside a frame of this size."""
        region = self._region or (0, 0, width, height)
        left, top, right, bottom = np.clip(region, 0, [width, height] * 2).astype(int).tolist()
        if min(right - left, bottom - top) < _MIN_REGION_PIXELS:
            raise BadRequest(
                f"expected at least {_MIN_REGION_PIXELS}x{_MIN_REGION_PIXELS} pixels of the region "
                f"{','.join(f'{side:g}' for side in region)} inside the {width}x{height} frame"
            )
        return left, top, right, bottom


def get_upright_size(video_frame: av.VideoFrame) -> tuple[int, int]:
    """Return the width and height after the frame's display rotation."""
    size = video_frame.width, video_frame.height
    return size[::-1] if round(video_frame.rotation / 90) % 2 else size


def load_pixels(video_frame: av.VideoFrame, box: tuple[int, int, int, int]) -> PixelArray:
    """Return the RGB pixels in `box` of the upright frame."""
    rgb_frame = VideoReformatter().reformat(video_frame, format="rgb24", threads=1)
    return _crop(rgb_frame, video_frame.rotation, list(box))


def _crop(rgb_frame: av.VideoFrame, rotation: float, box: list[int]) -> PixelArray:
    left, top, right, bottom = box
    pixels = np.rot90(rgb_frame.to_ndarray(), round(rotation / 90))
    return np.ascontiguousarray(pixels[top:bottom, left:right], np.uint8)


def read_file_frames(source: Source, converter: FrameConverter) -> Iterator[Frame]:
    """Yield a video file's frames, timed by its own timestamps from 0."""
    frame_count = 0
    try:
        with source.open_container() as container:
            stream = _select_stream(container)
            sampler = _TimestampSampler(1 / float(stream.average_rate or _DEFAULT_FRAME_RATE))
            is_intra_only = stream.codec_context.codec.intra_only
            for packet in container.demux(stream):
                if is_intra_only and not sampler.advance(_to_seconds(packet.pts, packet)):
                    continue
                for video_frame in _decode_packet(packet):
                    if is_intra_only or sampler.advance(video_frame.time):
                        frame_count += 1
                        yield converter.convert_frame(video_frame, sampler.time)
    except (av.FFmpegError, OSError) as error:
        raise BadRequest(f"cannot read the video {source}: {describe_error(error)}") from None
    if frame_count < 2:
        raise BadRequest(
            f"cannot read the video {source}: expected at least 2 frames, got {frame_count}. "
            "For a photograph, use `plateful classify --items`"
        )


class _TimestampSampler:
    """Turns a file's timestamps into a clock that never goes back, and selects frames by it."""

    def __init__(self, frame_seconds: float) -> None:
        self._frame_seconds, self.time = frame_seconds, -frame_seconds
        self._timestamp: float | None = None
        self._sampled_time = float("-inf")

    def advance(self, timestamp: float | None) -> bool:
        """Advance to the next frame, and return whether to analyse it."""
        # A raw stream has no timestamps, and those of concatenated files restart.
        step = 0 if timestamp is None or self._timestamp is None else timestamp - self._timestamp
        self.time += step if step > 0 else self._frame_seconds
        self._timestamp = timestamp
        if is_due := self.time - self._sampled_time >= MIN_FRAME_INTERVAL_SECONDS:
            self._sampled_time = self.time
        return is_due


def read_live_frames(source: Source, converter: FrameConverter) -> Iterator[Frame]:
    """Yield the frames of one connection to a camera, timed by their arrival."""
    with source.open_container() as container:
        if container.duration and source.location.lower().startswith("http"):
            raise BadRequest(f"{source} serves a recording, not a camera; download it first")
        stream, sampled_time = _select_stream(container), float("-inf")
        is_intra_only = stream.codec_context.codec.intra_only
        lag_monitor, packets = LagMonitor(), container.demux(stream)
        while True:
            read_time = time.monotonic()
            if (packet := next(packets, None)) is None:
                return
            now = time.monotonic()
            is_late = lag_monitor.is_late(_to_seconds(packet.dts, packet) or 0, read_time, now)
            is_due = now - sampled_time >= MIN_FRAME_INTERVAL_SECONDS
            if is_intra_only and not is_due:
                continue
            if not (is_intra_only or lag_monitor.should_decode(is_late, packet.is_keyframe)):
                continue
            if (video_frames := _decode_packet(packet)) and is_due:
                sampled_time = now
                yield converter.convert_frame(video_frames[-1], now)


class LagMonitor:
    """Detects that decoding is slower than a live stream, and skips packets to catch up."""

    def __init__(self) -> None:
        self._clock_offset = float("inf")
        self._wait_count, self._needs_keyframe = 0, False

    def is_late(self, timestamp: float, read_time: float, arrival_time: float) -> bool:
        """Return whether the packet with this stream `timestamp` had been waiting for too long."""
        offset = arrival_time - timestamp
        has_waited = arrival_time - read_time >= _MIN_WAIT_SECONDS
        self._wait_count = self._wait_count + 1 if has_waited else 0
        if offset < self._clock_offset or self._wait_count >= _MIN_WAIT_COUNT:
            self._clock_offset = offset
        return offset - self._clock_offset > _MAX_LAG_SECONDS

    def should_decode(self, is_late: bool, is_keyframe: bool) -> bool:
        """Return whether to decode a packet. After a skipped one, decoding needs a keyframe."""
        self._needs_keyframe = not is_keyframe and (is_late or self._needs_keyframe)
        return not self._needs_keyframe


def _to_seconds(ticks: int | None, packet: "av.Packet[av.VideoStream]") -> float | None:
    return None if ticks is None or not packet.time_base else float(ticks * packet.time_base)


def _select_stream(container: InputContainer) -> av.VideoStream:
    if not container.streams.video:
        raise OSError("it has no video stream")
    stream = container.streams.video[0]
    stream.codec_context.thread_count = 1  # More threads cost CPU time, and delay each frame.
    return stream


def _decode_packet(packet: "av.Packet[av.VideoStream]") -> list[av.VideoFrame]:
    with suppress(av.FFmpegError):  # A damaged packet loses only its own frame.
        return packet.decode()
    return []
