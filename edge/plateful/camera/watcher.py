"""Connects a source, a tracker, the daemon and the outputs."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import cv2

from plateful import limits
from plateful.camera import doors, metrics, state
from plateful.camera.daemon_calls import DaemonCalls
from plateful.camera.decoding import FrameConverter, read_file_frames
from plateful.camera.drawing import FrameDrawer
from plateful.camera.events import Bill, Departure, Event, MissedSale, ShelfDiff, flag_as_occluded
from plateful.camera.frames import Frame
from plateful.camera.fridge import FridgeTracker, ShelfPair
from plateful.camera.live import LiveReader
from plateful.camera.motion import MotionWindow
from plateful.camera.mqtt import MqttReceiver
from plateful.camera.outbox import Outbox, Receiver
from plateful.camera.publisher import Publisher
from plateful.camera.sources import Source
from plateful.camera.trays import TrayTracker
from plateful.camera.webhook import WebhookReceiver
from plateful.client import Client
from plateful.domain.detections import Box
from plateful.errors import BadInput, TimedOut, Unavailable

log = logging.getLogger(__name__)
_DRAIN_TIMEOUT_SECONDS, _SHUTDOWN_DRAIN_SECONDS = 20.0, 1.0
"""How long a receiver may make no progress at the end of a file, and after a signal. Heuristics."""


@dataclass(frozen=True)
class WatchSettings:
    """The options of `plateful watch`."""

    name: str
    state_directory: Path
    region: Box | None
    settle_seconds: float
    frozen_seconds: float
    menu: str
    caution: str
    departures: bool
    realtime: bool
    fridge: bool
    door_topic: str | None
    door_command: str | None = field(repr=False)
    webhook: str | None = field(repr=False)
    webhook_secret: str | None = field(repr=False)
    mqtt: str | None = field(repr=False)
    discovery_prefix: str
    outbox_events: int
    metrics: str | None
    draw: Path | None


class Watcher:
    """One camera's process. `run` returns at the end of a file, or once `stop` is set."""

    def __init__(
        self,
        source: Source,
        settings: WatchSettings,
        client: Client,
        publisher: Publisher,
        stop: threading.Event,
    ) -> None:
        self._source, self._settings, self._stop = source, settings, stop
        self._is_file = source.kind == "file"
        self._is_live = not self._is_file or settings.realtime or settings.fridge
        self._publisher = publisher
        options = {"menu": settings.menu, "caution": settings.caution}
        self._calls = DaemonCalls(
            client, settings.name, options, self._publisher.report_fault, stop
        )
        self._converter = FrameConverter(settings.region)
        self._drawer = FrameDrawer(settings.draw, self._converter) if settings.draw else None
        self._door_events: queue.SimpleQueue[tuple[bool, float]] = queue.SimpleQueue()

    def run(self) -> None:
        """Watch the source."""
        settings = self._settings
        cv2.setNumThreads(1)  # For a thumbnail, a thread pool costs more than it saves.
        with ExitStack() as stack:
            receivers = self._create_receivers()
            with suppress(*() if self._is_file else (Unavailable, TimedOut)):
                self._calls.check_access()
            if settings.metrics:
                metrics.start_metrics_server(settings.metrics)
            if receivers or settings.fridge:
                stack.enter_context(state.lock_state_directory(settings.state_directory))
            self._start_delivery(receivers, stack)
            stack.callback(self._stop.set)
            if not self._is_file:
                _start_thread(self._calls.monitor_daemon)
            if settings.fridge:
                self._watch_fridge(stack)
            else:
                self._watch_trays(is_persistent=bool(receivers) and not self._is_file)
            for outbox in self._publisher.outboxes:
                outbox.wait_until_empty(_DRAIN_TIMEOUT_SECONDS, self._stop)

    def _create_receivers(self) -> dict[str, Receiver]:
        settings, publisher = self._settings, self._publisher
        receivers: dict[str, Receiver] = {}
        if settings.webhook:
            receivers["webhook"] = WebhookReceiver(settings.webhook, settings.webhook_secret)
        if settings.mqtt:
            receivers["mqtt"] = publisher.mqtt = MqttReceiver(
                settings.mqtt, settings.name, settings.discovery_prefix, publisher.report_fault
            )
            if settings.door_topic:
                publisher.mqtt.subscribe_topic(settings.door_topic, self._queue_door_event)
        return receivers

    def _start_delivery(self, receivers: dict[str, Receiver], stack: ExitStack) -> None:
        settings, publisher, stop = self._settings, self._publisher, threading.Event()
        if publisher.mqtt:
            publisher.publish_state()
            publisher.mqtt.connect()
            stack.callback(publisher.mqtt.close)
        stack.callback(stop.set)
        for name, receiver in receivers.items():
            directory = settings.state_directory / f"{name}-outbox"
            outbox = Outbox(directory, settings.outbox_events, publisher.report_fault)
            publisher.outboxes.append(outbox)
            metrics.OUTBOX_EVENTS.labels(name).set_function(outbox.__len__)
            get_dropped_count = partial(getattr, outbox, "dropped_count")
            metrics.OUTBOX_DROPPED_EVENTS.labels(name).set_function(get_dropped_count)
            _start_thread(partial(outbox.deliver_events, receiver, f"{name}_unavailable", stop))
            stack.callback(_finish_delivery, outbox, stop)

    def _read_frames(self, window: MotionWindow) -> Iterator[Frame]:
        frames: Iterable[Frame] = read_file_frames(self._source, self._converter)
        if self._is_live:
            report_fault = partial(self._publisher.report_fault, "camera_unavailable")
            frames = LiveReader(self._source, self._converter, report_fault, self._stop)
        for frame in frames:
            if self._stop.is_set():
                return
            yield frame
            metrics.FRAME_COUNT.inc()
            if self._drawer:
                self._drawer.draw_latest(frame.time, window.moving)

    def _watch_trays(self, is_persistent: bool) -> None:
        settings, calls = self._settings, self._calls
        tracker = TrayTracker(
            calls.try_classify if self._is_live else calls.classify_with_retries,
            settings.settle_seconds,
            settings.frozen_seconds,
            state.load_open_bill(settings.state_directory) if is_persistent else None,
        )
        for event in tracker.process_frames(self._read_frames(tracker.window)):
            if settings.departures or not isinstance(event, Departure):
                self._publisher.publish_event(event)
            if is_persistent and isinstance(event, Bill | Departure):
                bill = (event.revision, event.response) if isinstance(event, Bill) else None
                state.save_open_bill(settings.state_directory, bill)
            if self._drawer and isinstance(event, Bill):
                self._drawer.draw_bill(event)

    def _queue_door_event(self, message: str) -> None:
        if (is_open := doors.parse_door_state(message)) is None:
            log.warning("ignoring the door message %.80r: expected open or closed", message)
        else:
            self._door_events.put((is_open, time.monotonic()))

    def _watch_fridge(self, stack: ExitStack) -> None:
        settings, publisher = self._settings, self._publisher
        stack.enter_context(
            doors.listen_for_door_states(settings.state_directory, self._queue_door_event)
        )
        if settings.door_command:
            report_fault = partial(publisher.report_fault, "door_unavailable")
            stack.enter_context(
                doors.run_door_command(settings.door_command, self._queue_door_event, report_fault)
            )
        tracker = FridgeTracker(settings.settle_seconds, settings.frozen_seconds)
        pairs: queue.SimpleQueue[ShelfPair | None] = queue.SimpleQueue()
        worker, clock_offset = _start_thread(partial(self._diff_pairs, pairs)), None
        for frame in self._read_frames(tracker.window):
            if clock_offset is None:
                clock_offset = time.monotonic() - frame.time if self._is_file else 0
            while not self._door_events.empty():
                is_open, event_time = self._door_events.get()
                tracker.process_door_event(is_open, event_time - clock_offset)
            for event in tracker.process_frame(frame):
                if not isinstance(event, ShelfPair):
                    publisher.publish_event(event)
                elif pairs.qsize() < limits.MAX_WAITING_SHELF_PAIRS:
                    pairs.put(event)
                else:
                    publisher.publish_event(
                        MissedSale(event.time, "too many sales wait for the daemon")
                    )
        pairs.put(None)
        worker.join()
        if tracker.has_open_sale:
            publisher.publish_event(MissedSale(None, "the watcher stopped during a sale"))

    def _diff_pairs(self, pairs: "queue.SimpleQueue[ShelfPair | None]") -> None:
        while pair := pairs.get():
            event: Event = MissedSale(pair.time, "the watcher stopped before the daemon responded")
            try:
                if response := self._calls.diff_with_retries(pair):
                    if pair.is_frozen:
                        flag_as_occluded(response, response.removed_totals, response.added_totals)
                    event = ShelfDiff(pair.time, response)
            except BadInput as error:
                event = MissedSale(pair.time, f"the daemon rejected the images: {error}")
            self._publisher.publish_event(event)


def _finish_delivery(outbox: Outbox, stop: threading.Event) -> None:
    outbox.wait_until_empty(_SHUTDOWN_DRAIN_SECONDS, stop)
    if len(outbox):
        log.warning(
            "undelivered events wait in %s for the next start: %d", outbox.directory, len(outbox)
        )


def _start_thread(function: Callable[[], None]) -> threading.Thread:
    (thread := threading.Thread(target=function, daemon=True)).start()
    return thread
