"""The components that observe the Kiosk service's traffic, and their part of the status."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from plateful.domain.decisions import DecisionLogOptions
from plateful.errors import PlatefulError
from plateful.imaging.decode import ImageSource
from plateful.recognition.menu_warnings import list_menu_warnings
from plateful.server.decision_recorder import DecisionRecorder
from plateful.services.camera_monitor import CameraMonitor
from plateful.services.container import Services
from plateful.services.decision_log import DecisionLog
from plateful.storage import history
from plateful.v1.operator_pb2 import Status

_STATUS_TIMEOUT_SECONDS = 0.5
"""How long GetStatus waits for the log's buffer, so that a hung disk delays no monitor."""


class Observers:
    """The decision log and the camera monitor of the device `device_name`."""

    def __init__(self, services: Services, device_name: str, options: DecisionLogOptions) -> None:
        self.device_name, self._recognizer = device_name, services.recognizer
        self.log = DecisionLog(services.database, options)
        self.recorder = DecisionRecorder(self.log, services.recognizer, device_name)
        self._cameras = CameraMonitor(services.database.path.parent)
        self._flush_executor = ThreadPoolExecutor(1, "decision log flush")
        services.change_runner.purge_hooks.append(self.log.erase_images)
        revision = services.recognizer.snapshot.revision
        with suppress(PlatefulError), services.database.read_transaction() as db:
            if history.has_purge_after(db, revision - 1):  # A crash can have interrupted it.
                self.log.erase_images(revision)

    def observe_image(self, camera: str, source: ImageSource) -> None:
        """Offer a decodable image to the camera monitor. An unnamed camera is its caller."""
        self._cameras.offer_image(camera or history.current_actor.get(), source)

    async def wait_for_log(self, timeout: float = _STATUS_TIMEOUT_SECONDS) -> None:
        """Write the buffered decisions, and wait for that for at most `timeout` seconds."""
        if self.log.has_buffered_entries:
            flush = asyncio.wrap_future(self._flush_executor.submit(self.log.flush))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(flush, timeout)

    def complete_status(self, status: Status) -> None:
        """Add the device's name, the recent shares and the warnings to `status`."""
        counts = self.log.recent_counts
        status.device_name = self.device_name
        status.recent_bills, status.recent_items = counts["bills"], counts["items"]
        if counts["bills"]:
            status.flagged_share = counts["flagged"] / counts["bills"]
        if counts["items"]:
            status.unknown_share = counts["unknown"] / counts["items"]
        status.decision_image_days = self.log.options.image_days
        status.warnings.extend(self.log.get_warnings() + self._cameras.get_warnings())
        status.warnings.extend(list_menu_warnings(self._recognizer.snapshot))

    def close(self) -> None:
        """Write the buffered decisions."""
        self._flush_executor.shutdown(cancel_futures=True)
        self.log.close()
