"""The watcher's calls to the daemon, and what happens while it is away."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from plateful.camera import metrics
from plateful.camera.fridge import ShelfPair
from plateful.camera.outbox import FaultReporter
from plateful.client import Client, pixels
from plateful.domain.arrays import PixelArray
from plateful.errors import (
    BadInput,
    NotAllowed,
    NotFound,
    PlatefulError,
    Unavailable,
)
from plateful.v1.kiosk_pb2 import ClassifyItemsResponse, DiffShelvesResponse

T = TypeVar("T")
_RETRY_SECONDS, _PROBE_SECONDS = 1.0, 2.0
"""Heuristics."""
_REASON = "daemon_unavailable"
_PERMANENT_ERRORS = BadInput, NotAllowed, NotFound


class DaemonCalls:
    """Calls that report a failure as an alarm. They need only the role `kiosk`."""

    def __init__(
        self,
        client: Client,
        camera_name: str,
        options: dict[str, Any],
        report_fault: FaultReporter,
        stop: threading.Event,
    ) -> None:
        """`options` are the `menu` and `caution` of every call."""
        self._client, self._camera_name, self._options = client, camera_name, options
        self._report_fault, self._stop = report_fault, stop
        self._retry_time = float("-inf")
        self._has_call_failed = False

    def check_access(self) -> None:
        """Raise if the daemon is unavailable, or rejects the caller or the menu."""
        next(self._client.menu_items(self._options["menu"]), None)

    def monitor_daemon(self) -> None:
        """Report outages until the watcher stops, also while the counter is empty."""
        while not self._stop.is_set():
            try:
                self.check_access()
            except (PlatefulError, ValueError) as error:  # gRPC's error for a closed channel.
                if not self._stop.is_set():
                    self._report_fault(_REASON, str(error))
            else:
                if not self._has_call_failed:
                    self._report_fault(_REASON, None)
            self._stop.wait(_PROBE_SECONDS)

    def try_classify(self, image: PixelArray, tray_id: str) -> ClassifyItemsResponse | None:
        """Return the bill of `image`; None if this call or a very recent one failed."""
        if time.monotonic() < self._retry_time:
            return None
        return self._try_call(lambda: self._classify(image, tray_id), ())

    def classify_with_retries(
        self, image: PixelArray, tray_id: str
    ) -> ClassifyItemsResponse | None:
        """Return the bill of `image`, waiting for the daemon; None if the watcher stops first."""
        return self._call_with_retries(lambda: self._classify(image, tray_id), _PERMANENT_ERRORS)

    def diff_with_retries(self, pair: ShelfPair) -> DiffShelvesResponse | None:
        """Return the difference of `pair`, waiting for the daemon; None if the watcher stops."""
        shelves = [(pixels(pair.before, "RGB"), pixels(pair.after, "RGB"))]
        return self._call_with_retries(
            lambda: self._client.diff_shelves(shelves, **self._options), (BadInput,)
        )

    def _classify(self, image: PixelArray, tray_id: str) -> ClassifyItemsResponse:
        return self._client.classify_items(
            pixels(image, "RGB"), transaction_id=tray_id, camera=self._camera_name, **self._options
        )

    def _call_with_retries(
        self, call: Callable[[], T], fatal_errors: tuple[type[Exception], ...]
    ) -> T | None:
        while (response := self._try_call(call, fatal_errors)) is None:
            if self._stop.wait(_RETRY_SECONDS):
                break
        return response

    def _try_call(
        self, call: Callable[[], T], fatal_errors: tuple[type[Exception], ...]
    ) -> T | None:
        start_time = time.monotonic()
        try:
            response = call()
        except PlatefulError as error:
            if isinstance(error, fatal_errors):
                raise
            # A probe's success ends an outage, but not a failure of inference.
            self._has_call_failed = not isinstance(error, Unavailable)
            self._retry_time = time.monotonic() + _RETRY_SECONDS
            if not self._stop.is_set():
                self._report_fault(_REASON, str(error))
            return None
        metrics.CALL_SECONDS.observe(time.monotonic() - start_time)
        self._has_call_failed = False
        self._report_fault(_REASON, None)
        return response
