"""A durable queue of events for one receiver, and the thread that delivers them in order."""

import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from plateful import limits
from plateful.errors import PlatefulError, Unavailable
from plateful.system import files

log = logging.getLogger(__name__)

FaultReporter = Callable[[str, str | None], None]
"""Takes an alarm's reason, and its message or None once the fault has ended."""
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 5.0
"""Heuristics."""


class Receiver(Protocol):
    """A destination of events."""

    def deliver_event(self, body: bytes) -> None:
        """Return once the JSON `body` is acknowledged, or raise `Unavailable`."""


@dataclass(frozen=True)
class OutboxEntry:
    """One event in the queue."""

    path: Path
    byte_count: int
    unsaved_body: bytes | None = None
    """The event, if its file could not be written."""


class Outbox:
    """A first-in, first-out queue with one file for each event. Thread-safe.

    Delivery is at least once: an event is deleted only after its receiver has acknowledged it.
    """

    def __init__(self, directory: Path, max_events: int, report_fault: FaultReporter) -> None:
        self.directory, self._max_events, self._report_fault = directory, max_events, report_fault
        with files.translate_write_errors(directory):
            files.create_directory(directory, 0o700)
            for path in directory.glob(files.TEMPORARY_FILE_PATTERN):
                path.unlink()
            paths = sorted(directory.glob("[0-9]" * 16 + ".json"))
            self._entries = deque(OutboxEntry(path, path.stat().st_size) for path in paths)
        self._next_number = int(paths[-1].stem) + 1 if paths else 0
        self._byte_count = sum(entry.byte_count for entry in self._entries)
        self._condition = threading.Condition()
        self.dropped_count = 0

    def __len__(self) -> int:
        return len(self._entries)

    def append_event(self, body: bytes) -> None:
        """Store `body` durably, and drop the oldest events that exceed the limits."""
        failure = None
        with self._condition:
            path = self.directory / f"{self._next_number:016}.json"
            self._next_number += 1
            try:
                with files.write_file_atomically(path, 0o600) as file:
                    file.write(body)
            except PlatefulError as error:
                failure = f"{error}; events wait in memory, and a restart loses them"
            self._entries.append(OutboxEntry(path, len(body), body if failure else None))
            self._byte_count += len(body)
            initial_dropped_count = self.dropped_count
            while len(self) > self._max_events or self._byte_count > limits.MAX_OUTBOX_BYTES:
                self._remove_entry(self._entries[0])
                self.dropped_count += 1
            self._condition.notify_all()
        self._report_fault("outbox_failed", failure)
        if self.dropped_count > initial_dropped_count:
            message = f"{self.directory} is full, so its oldest events are dropped"
            self._report_fault("outbox_full", message)

    def deliver_events(self, receiver: Receiver, fault_reason: str, stop: threading.Event) -> None:
        """Deliver every event until `stop` is set. A failed one is retried before the next."""
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while not stop.is_set():
            with self._condition:
                if not self._condition.wait_for(self.__len__, _INITIAL_BACKOFF_SECONDS):
                    continue
                entry = self._entries[0]
                body = self._read_entry(entry)
            try:
                if body:
                    receiver.deliver_event(body)
            except Unavailable as error:
                self._report_fault(fault_reason, str(error))
                stop.wait(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
                continue
            backoff_seconds = _INITIAL_BACKOFF_SECONDS
            self._report_fault(fault_reason, None)
            if self.dropped_count:
                self._report_fault("outbox_full", None)
            self._remove_entry(entry)

    def wait_until_empty(self, timeout_seconds: float, stop: threading.Event) -> None:
        """Wait until all is delivered, `stop` is set, or there is no progress for the timeout."""
        event_count, progress_time = len(self), time.monotonic()
        while len(self) and time.monotonic() - progress_time < timeout_seconds:
            if stop.wait(0.05):
                return
            if len(self) < event_count:
                event_count, progress_time = len(self), time.monotonic()

    def _read_entry(self, entry: OutboxEntry) -> bytes | None:
        with suppress(OSError, ValueError, TypeError):
            if "id" in json.loads(body := entry.unsaved_body or entry.path.read_bytes()):
                return body
        log.error("dropping %s, which is missing or damaged", entry.path)
        self.dropped_count += 1
        return None

    def _remove_entry(self, entry: OutboxEntry) -> None:
        with self._condition:
            if self._entries and self._entries[0] is entry:  # An overflow may have dropped it.
                self._byte_count -= self._entries.popleft().byte_count
                with suppress(OSError):  # The event is then delivered again after a restart.
                    entry.path.unlink()
