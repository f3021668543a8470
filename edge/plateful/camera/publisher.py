"""Sends each event to the output, the metrics and the outboxes."""

import json
import threading
from collections.abc import Callable

from plateful.camera import home_assistant, metrics
from plateful.camera.events import Alarm, Bill, Event, Record, ShelfDiff
from plateful.camera.mqtt import MqttReceiver
from plateful.camera.outbox import Outbox

_DELIVERY_ALARM_REASONS = "webhook_unavailable", "mqtt_unavailable", "outbox_full", "outbox_failed"
"""These are not queued: they would arrive only when they have ended, and displace bills."""


class Publisher:
    """Publishes events in one order to every output. Thread-safe."""

    def __init__(
        self, build_record: Callable[[Event], Record], print_event: Callable[[Event, Record], None]
    ) -> None:
        self._build_record, self._print_event = build_record, print_event
        self._lock = threading.RLock()
        self._alarm_reasons: set[str] = set()
        self._last_sale: Record = {}
        self.outboxes: list[Outbox] = []
        self.mqtt: MqttReceiver | None = None

    def report_fault(self, reason: str, message: str | None) -> None:
        """Raise the alarm `reason`, or clear it if `message` is None. A repeat has no effect."""
        if (reason in self._alarm_reasons) != (message is not None):
            self.publish_event(Alarm(reason, message is not None, message=message or ""))

    def publish_event(self, event: Event) -> None:
        """Queue `event` durably for the receivers, and then print it."""
        with self._lock:
            record = self._build_record(event)
            if isinstance(event, Alarm):
                if (event.reason in self._alarm_reasons) == event.is_active:
                    return
                self._alarm_reasons ^= {event.reason}
                metrics.ALARM_STATE.labels(event.reason).set(event.is_active)
                metrics.ALARM_COUNT.labels(event.reason).inc(event.is_active)
            elif isinstance(event, Bill | ShelfDiff):
                self._last_sale = record
            metrics.EVENT_COUNT.labels(record["type"]).inc()
            if record.get("reason") not in _DELIVERY_ALARM_REASONS:
                for outbox in self.outboxes:
                    outbox.append_event(json.dumps(record).encode())
            self.publish_state()
            self._print_event(event, record)

    def publish_state(self) -> None:
        """Update the summary that the broker retains."""
        if self.mqtt:
            state = home_assistant.build_state(self._last_sale, sorted(self._alarm_reasons))
            self.mqtt.publish_state(state)
