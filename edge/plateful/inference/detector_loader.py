"""Loads the detector network in the background: a bundle's own, or else the default one."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from plateful.bundles.bundle import Bundle, read_detector_file, write_detector_file
from plateful.bundles.detector import DetectorModel
from plateful.engines import tensorrt
from plateful.errors import BadBundle, DetectorUnavailable, EngineFailed, PlatefulError
from plateful.inference.detector_network import DetectorNetwork, open_network
from plateful.inference.network_runner import Backend, Precision
from plateful.inference.weights import OWLVIT, compute_weights_sha256, fetch_weights, find_weights
from plateful.system import memory, scheduling
from plateful.system.files import compute_file_sha256

log = logging.getLogger(__name__)

DownloadTracker = Callable[[], AbstractContextManager[None]]
DETECTOR_FILE_NAME = "default.detector"
_RETRY_INTERVAL_SECONDS = 60
"""The minimum time between a failed load and the next attempt. A heuristic."""
_ABANDON_TIMEOUT_SECONDS = 3
"""A heuristic: enough for a load from the engine cache."""


class DetectorState(Enum):
    """The state of a `DetectorLoader`. The values are those of the API's `detector_state`."""

    UNLOADED = "unloaded"
    LOADING = "loading"
    DOWNLOADING = "downloading"
    READY = "ready"
    FAILED = "failed"


@dataclass(frozen=True)
class DefaultDetector:
    """The detector of the default weights, whose graph is written once, to `path`."""

    path: Path
    weights_directory: Path | None = None

    def read_stored_model(self) -> DetectorModel | None:
        """Return the model at `path`, or None if it is missing or corrupt."""
        with suppress(BadBundle):
            return read_detector_file(self.path)
        return None

    def get_weights_sha256(self) -> str:
        """Return the digest of the weights that `load_model` uses, with no download."""
        if model := self.read_stored_model():
            return model.settings.weights_sha256
        if self.weights_directory:
            with suppress(OSError):
                return compute_file_sha256(self.weights_directory / OWLVIT.name)
        return OWLVIT.sha256

    def fetch_weights(self, track_download: DownloadTracker = nullcontext) -> Path:
        """Return the weights' file. If no local one exists, download it within `track_download`."""
        if path := find_weights(OWLVIT, self.weights_directory):
            return path
        with track_download():
            return fetch_weights(OWLVIT)

    def load_model(self, track_download: DownloadTracker = nullcontext) -> DetectorModel:
        """Return the stored model, or else write it from `fetch_weights`."""
        if model := self.read_stored_model():
            with suppress(BadBundle):
                for blob in filter(None, (model.model, model.int8_model)):
                    blob.read()  # Verifies its digest.
                return model
        from plateful.inference import owlvit  # Importing onnx is slow.

        path = self.fetch_weights(track_download)
        digest = compute_weights_sha256(OWLVIT, path, self.weights_directory)
        return write_detector_file(self.path, owlvit.create_detector_model(path, digest))


class DetectorLoader:
    """The detector of `bundle`, or else `default`, loaded by `start` or at its first use.

    The extractors of consecutive releases share one; the last `release_reference` closes it.
    """

    def __init__(
        self,
        bundle: Bundle,
        default: DefaultDetector,
        cache_directory: Path,
        backend: Backend = "auto",
        precision: Precision = "auto",
    ) -> None:
        self._bundle, self._default = bundle, default
        self._engine_options = cache_directory, backend, precision
        self.cache_key = (
            bundle.detector.settings.weights_sha256
            if bundle.detector
            else default.get_weights_sha256()
        )[:24]
        """Identifies the weights, even before they are loaded."""
        self.state = DetectorState.UNLOADED
        self.network: DetectorNetwork | None = None
        """Set once the state is `READY`."""
        self.failure_type: type[Exception] | None = None
        """The type of the error of the latest failed load."""
        self._failure, self._failure_time = "", 0.0
        self._reference_count, self._is_closed = 0, False
        self._condition = threading.Condition()

    def can_serve(self, bundle: Bundle) -> bool:
        """Return whether this is, or is about to be, the detector that `bundle` would load."""
        if not (self._bundle.detector or bundle.detector):
            return self.state is not DetectorState.FAILED
        own, other = (b.detector and b.detector.model.sha256 for b in (self._bundle, bundle))
        return own == other and self.state is DetectorState.READY

    def start(self) -> None:
        """Start to load, unless that has begun or has failed recently. Never blocks."""
        with self._condition:
            is_retry_due = self.state is DetectorState.FAILED and (
                time.monotonic() > self._failure_time + _RETRY_INTERVAL_SECONDS
            )
            if not self._is_closed and (self.state is DetectorState.UNLOADED or is_retry_due):
                self._set_state(DetectorState.LOADING)
                threading.Thread(target=self._load, name="plateful-detector", daemon=True).start()

    def get_network(self) -> DetectorNetwork:
        """Return the network, or raise `DetectorUnavailable`. Wait for a load, not a download."""
        self.start()
        with self._condition:
            self._condition.wait_for(lambda: self.state is not DetectorState.LOADING)
            if self._is_closed:
                raise EngineFailed("the engine is closed")
            if not self.network:
                raise DetectorUnavailable(self.warnings[0])
            return self.network

    @property
    def warnings(self) -> list[str]:
        """The reason that the detector is unavailable, or for each fallback to a slower engine."""
        if self.network:
            return [f"the detector is {warning}" for warning in self.network.warnings]
        if self.state is DetectorState.DOWNLOADING and not self._failure:
            return ["the detector's weights are being downloaded; retry in a few minutes"]
        return [f"the detector is unavailable: {self._failure}"] if self._failure else []

    @property
    def engine_description(self) -> str:
        """The backend and the precision, or empty if the network is not loaded."""
        engine = self.network and self.network.engine
        return f"{engine.backend} ({engine.precision})" if engine else ""

    def _set_state(self, state: DetectorState) -> None:
        with self._condition:
            self.state = state
            self._condition.notify_all()

    @contextmanager
    def _track_download(self) -> Iterator[None]:
        self._set_state(DetectorState.DOWNLOADING)
        yield
        with self._condition:
            if self._is_closed:
                raise EngineFailed("the engine is closed")
            self._set_state(DetectorState.LOADING)

    def _open_network(self, model: DetectorModel) -> DetectorNetwork:
        with scheduling.cpu_contention.track_task():
            return open_network(self._bundle.share_engine_cache(model), *self._engine_options)

    def _open_stored_default(self) -> DetectorNetwork | None:
        """Return the stored default, if it opens, without reading a graph whose engine is cached.

        On a GPU, a corrupt graph would cause a fallback to the CPU instead of `BadBundle`.
        """
        if self._bundle.detector or tensorrt.is_gpu_present():
            return None
        if model := self._default.read_stored_model():
            with suppress(BadBundle):
                return self._open_network(model)
        return None

    def _load(self) -> None:
        try:
            network = self._open_stored_default() or self._open_network(
                self._bundle.detector or self._default.load_model(self._track_download)
            )
        except Exception as error:  # The waiting threads need a result, whatever the cause.
            self._failure, self._failure_time = str(error) or repr(error), time.monotonic()
            self.failure_type = type(error)
            is_unexpected = not isinstance(error, PlatefulError)
            log.error("the detector is unavailable: %s", self._failure, exc_info=is_unexpected)
            self._set_state(DetectorState.FAILED)
        else:
            self.network, self._failure = network, ""
            log.info("the detector runs on %s", self.engine_description)
            self._set_state(DetectorState.READY)
        memory.trim_heap()

    def abandon_load(self) -> bool:
        """Wait briefly for a load in progress, and return whether it had to be abandoned.

        An engine's build can take minutes, and cannot be cancelled. After True, the process must
        end with `os._exit`, because a normal exit can crash while a thread is in native code.
        """
        with self._condition:
            if self._condition.wait_for(
                lambda: self.state is not DetectorState.LOADING, _ABANDON_TIMEOUT_SECONDS
            ):
                return False
            self._failure, self._failure_time = "the daemon is stopping", math.inf
            self._set_state(DetectorState.FAILED)
            return True

    def add_reference(self) -> None:
        """Keep the network open until a matching `release_reference`."""
        with self._condition:
            self._reference_count += 1

    def release_reference(self) -> None:
        """Close the network if no reference remains."""
        with self._condition:
            self._reference_count -= 1
            if self._reference_count:
                return
            self._is_closed = True
            # A process that exits while a thread is in an engine's native code can crash.
            self._condition.wait_for(lambda: self.state is not DetectorState.LOADING)
        if self.network:
            self.network.engine.close()


def open_detector_network(cache_directory: Path) -> DetectorNetwork:
    """Return the default detector, whose graph is stored in `cache_directory`."""
    model = DefaultDetector(cache_directory / DETECTOR_FILE_NAME).load_model()
    return open_network(model, cache_directory)
