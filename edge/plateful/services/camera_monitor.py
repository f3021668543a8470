"""Warns of a camera that has gone dark, blurred or moved, from a sample of classified images."""

import logging
import queue
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
import numpy as np
from PIL import Image

from plateful import limits
from plateful.domain.arrays import FloatArray
from plateful.errors import PlatefulError
from plateful.imaging import fixed_edges
from plateful.imaging.decode import ImageRegion, ImageSource, RawFrame, decode_full_image
from plateful.imaging.quality import measure_image_quality
from plateful.system.files import write_file_atomically

log = logging.getLogger(__name__)

K = TypeVar("K")
V = TypeVar("V")
_Urgency = Literal["fault", "learning"] | None
ViewKey = tuple[str, int, int]
"""A camera's name, and the width and height of its images."""

REFERENCES_NAME = "cameras.msgpack"
# These constants are heuristics.
_MAX_CAMERAS = 16
_SAMPLE_SECONDS, _SAMPLE_CALLS = 10, 10
"""A healthy camera is sampled after this time or this many images, whichever comes first."""
_MAX_BURST_SAMPLES, _SECONDS_PER_SAMPLE = 100, 2
"""A token bucket, which bounds the CPU time for all cameras together."""
_MIN_TOKENS = {"time": -_MAX_CAMERAS, "fault": 1, "count": 30, "learning": 60}
"""The tokens that each reason for a sample leaves to the more important ones."""
_MAX_QUEUED_SAMPLES, _MAX_SAMPLE_BYTES = 4, 40 * limits.MIB
_DECODED_SIDE_PIXELS = 256
_FAULTY_STREAK, _HEALTHY_STREAK = 6, 2
"""The consecutive samples that raise a warning, and that clear it."""
_IDLE_SECONDS = _ADOPTION_SECONDS = 86_400
"""An unused camera's warnings end after this time, and a moved camera's pose is accepted."""


@dataclass
class _Camera:
    """The sampling state and the image quality of one camera."""

    sample_time: float = float("-inf")
    skipped_count: int = 0
    urgency: _Urgency = "learning"
    """Why every image is sampled: to confirm the start or end of a fault, or to learn the view."""
    faulty_count: int = 0
    healthy_count: int = 0
    fault: str = ""


@dataclass
class _View:
    """The pose of one camera at one image size."""

    reference: FloatArray | None = None
    window: fixed_edges.SceneWindow = field(default_factory=fixed_edges.SceneWindow)
    moved_time: float | None = None


class CameraMonitor:
    """Thread-safe. A background thread analyses the samples, and no image is stored.

    The file in `directory` has each camera's fixed edges, so that a camera that was moved while the
    device was off is noticed. It is a cache: if it is lost, they are learned again.
    """

    def __init__(self, directory: Path) -> None:
        self._path, self._lock = directory / REFERENCES_NAME, threading.Lock()
        self._cameras = OrderedDict[str, _Camera]()
        self._views = OrderedDict[ViewKey, _View]()
        self._tokens, self._refill_time = float(_MAX_BURST_SAMPLES), time.monotonic()
        self._samples = queue.SimpleQueue[tuple[str, bytes | RawFrame]]()
        self._load_references()
        threading.Thread(target=self._run_analyser, name="camera monitor", daemon=True).start()

    def offer_image(self, name: str, source: ImageSource) -> None:
        """Queue an image of the camera `name` if a sample is due. It does not copy or block."""
        source, now = source.source if isinstance(source, ImageRegion) else source, time.monotonic()
        size = len(source.data if isinstance(source, RawFrame) else source)
        with self._lock:
            camera = self._cameras.get(name) or _add_entry(self._cameras, name, _Camera())
            camera.skipped_count += 1
            reason: str | None = camera.urgency
            if now > camera.sample_time + _SAMPLE_SECONDS:
                reason = "time"
            elif reason != "fault" and camera.skipped_count >= _SAMPLE_CALLS:
                reason = "count"
            if not reason:
                return
            refill = (now - self._refill_time) / _SECONDS_PER_SAMPLE
            self._tokens, self._refill_time = min(self._tokens + refill, _MAX_BURST_SAMPLES), now
            queued_count = self._samples.qsize()
            has_space = (
                queued_count < _MAX_QUEUED_SAMPLES and size * queued_count < _MAX_SAMPLE_BYTES
            )
            if has_space and self._tokens >= _MIN_TOKENS[reason]:
                self._tokens -= 1
                camera.sample_time, camera.skipped_count = now, 0
                self._cameras.move_to_end(name)
                self._samples.put((name, source))

    def analyse_image(self, name: str, image: Image.Image, full_size: tuple[int, int]) -> None:
        """Update the state of the camera `name` with one sample. Only one thread may call it."""
        quality = measure_image_quality(image)
        faults = {
            "dark": quality.is_dark,
            "overexposed": quality.is_overexposed,
            "covered or very blurred": quality.is_occluded,
            "blurred": quality.is_blurred,
        }
        fault = next(filter(faults.get, faults), "")
        urgency = None if fault else self._update_view((name, *full_size), image)
        with self._lock:
            camera = self._cameras.get(name) or _add_entry(self._cameras, name, _Camera())
            camera.sample_time = time.monotonic()
            camera.faulty_count = camera.faulty_count + 1 if fault else 0
            camera.healthy_count = 0 if fault else camera.healthy_count + 1
            if camera.faulty_count >= _FAULTY_STREAK:
                camera.fault = fault
            elif camera.healthy_count >= _HEALTHY_STREAK:
                camera.fault = ""
            camera.urgency = "fault" if bool(fault) != bool(camera.fault) else urgency

    def get_warnings(self) -> list[str]:
        """Return a warning for each fault of a camera in use."""
        cutoff = time.monotonic() - _IDLE_SECONDS
        with self._lock:
            faults = {n: c.fault for n, c in self._cameras.items() if c.sample_time > cutoff}
            moved_names = {key[0] for key, view in self._views.items() if view.moved_time}
        return [
            f"the images of the camera {name!r} are {fault}; check its light, lens and focus"
            for name, fault in faults.items()
            if fault
        ] + [
            f"the camera {name!r} has moved; aim it as before, or teach images of its new view, "
            "which is accepted after a day"
            for name in faults
            if name in moved_names
        ]

    def _run_analyser(self) -> None:
        while True:
            try:
                self._analyse_sample(*self._samples.get())
            except Exception:
                log.exception("cannot analyse a camera's image")

    def _analyse_sample(self, name: str, source: bytes | RawFrame) -> None:
        decoded = decode_full_image(source, _DECODED_SIDE_PIXELS)
        self.analyse_image(name, decoded.image, decoded.full_size)

    def _update_view(self, key: ViewKey, image: Image.Image) -> _Urgency:
        """Add a sample to its view, and return why the next image should be sampled too."""
        with self._lock:
            view = self._views.get(key) or _add_entry(self._views, key, _View())
            # Eviction takes the first, so images of arbitrary sizes do not evict a reference.
            self._views.move_to_end(key, last=view.reference is not None)
        edge_map = fixed_edges.compute_edge_map(image)
        if not view.window.add_scene(edge_map):
            return None
        if view.window.is_full:
            self._compare_window(view)
        if view.reference is None:
            return None if view.window.is_full else "learning"
        retained_share = fixed_edges.measure_retained_share(view.reference, edge_map)
        is_displaced = retained_share < fixed_edges.MIN_RETAINED_SHARE
        return "fault" if is_displaced != bool(view.moved_time) else None

    def _compare_window(self, view: _View) -> None:
        mean, now = view.window.compute_mean(), time.monotonic()
        edges = fixed_edges.select_fixed_edges(mean)
        if view.reference is not None:
            share = fixed_edges.measure_retained_share(view.reference, mean)
            if share >= fixed_edges.MIN_RETAINED_SHARE:
                view.moved_time = None
            elif edges is not None:  # With no fixed edges, the images are not from one camera.
                view.moved_time = view.moved_time or now
        is_adopted = view.moved_time and now > view.moved_time + _ADOPTION_SECONDS
        if edges is not None and (view.reference is None or is_adopted):
            view.reference, view.moved_time = edges, None
            self._store_references()

    def _load_references(self) -> None:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            data = self._path.read_bytes()
            for key, values in msgspec.msgpack.decode(data, type=list[tuple[ViewKey, bytes]]):
                edges = np.frombuffer(values, np.float16).reshape(fixed_edges.EDGE_MAP_SHAPE)
                self._views[key] = _View(edges.astype(np.float32))

    def _store_references(self) -> None:
        references = [
            (key, view.reference.astype(np.float16).tobytes())
            for key, view in self._views.items()
            if view.reference is not None
        ]
        try:
            with write_file_atomically(self._path, 0o600) as file:
                file.write(msgspec.msgpack.encode(references))
        except PlatefulError as error:
            log.warning("%s", error)


def _add_entry(entries: OrderedDict[K, V], key: K, value: V) -> V:
    """Add `value` and return it, after evicting the first entry if `entries` is full."""
    if len(entries) >= _MAX_CAMERAS:
        entries.popitem(last=False)
    entries[key] = value
    return value
