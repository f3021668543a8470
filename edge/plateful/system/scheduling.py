"""CPU scheduling: background tasks get half the cores while Classify is active, otherwise all.

A low-priority thread goes further: it starts an inference or a fit only while Classify is idle.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

CORE_COUNT = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
_THROTTLED_WORKER_COUNT = max(CORE_COUNT // 2, 1)
_FOREGROUND_ACTIVE_SECONDS = 5
"""How long background tasks are throttled after a foreground task. A heuristic."""
_CONTENTION_SECONDS = 0.1
"""How long the CPU counts as contended after two tasks overlap. A heuristic."""
_IDLE_SECONDS = 0.02
"""The time after a foreground task in which the next of a burst may arrive. A heuristic."""
_MAX_YIELD_SECONDS = 5
"""A low-priority task waits at most this long, which is far below the watchdog's timeout."""
_foreground_threads: set[int] = set()
_low_priority_threads = threading.local()
_throttle_semaphore = threading.Semaphore(_THROTTLED_WORKER_COUNT)
_last_foreground_time = float("-inf")


def run_foreground_task(function: Callable[..., T], *arguments: object) -> T:
    """Return `function(*arguments)`, and throttle background tasks from now on."""
    global _last_foreground_time
    _last_foreground_time = time.monotonic()
    _foreground_threads.add(threading.get_ident())
    try:
        return function(*arguments)
    finally:
        _last_foreground_time = time.monotonic()
        _foreground_threads.discard(threading.get_ident())


def wait_until_idle(timeout: float) -> bool:
    """Return True once no foreground task runs or has just ended; False after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while _foreground_threads or time.monotonic() < _last_foreground_time + _IDLE_SECONDS:
        if time.monotonic() > deadline:
            return False
        time.sleep(_IDLE_SECONDS)
    return True


def lower_thread_priority() -> None:
    """Make each `track_task` of the calling thread first wait for the foreground tasks."""
    _low_priority_threads.is_member = True


def get_background_worker_count() -> int:
    """Return the number of cores that background tasks may use now."""
    is_idle = time.monotonic() - _last_foreground_time > _FOREGROUND_ACTIVE_SECONDS
    return CORE_COUNT if is_idle else _THROTTLED_WORKER_COUNT


def run_background_task(function: Callable[..., T], *arguments: object) -> T:
    """Return `function(*arguments)`. While throttled, first wait for a background core."""
    if get_background_worker_count() == CORE_COUNT:
        return function(*arguments)
    with _throttle_semaphore:
        return function(*arguments)


class _ContentionTracker:
    """A detector of overlapping tasks.

    A task that is split over all cores waits for the busiest one, so that is faster only when no
    other task runs.
    """

    def __init__(self) -> None:
        self._lock, self._running_count, self.contended_until = threading.Lock(), 0, 0.0

    @contextmanager
    def track_task(self) -> Iterator[bool]:
        """Count a task as running until exit, and yield whether the CPU is uncontended."""
        if getattr(_low_priority_threads, "is_member", False):
            wait_until_idle(_MAX_YIELD_SECONDS)
        with self._lock:
            if self._running_count:
                self.contended_until = time.monotonic() + _CONTENTION_SECONDS
            is_uncontended = time.monotonic() >= self.contended_until
            self._running_count += 1
        try:
            yield is_uncontended
        finally:
            with self._lock:
                self._running_count -= 1


cpu_contention = _ContentionTracker()
