"""A bound on the working memory of concurrent decodes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from plateful import limits
from plateful.system import memory

_UNMETERED_BYTES = 32 * limits.MIB
"""A decode up to this size, such as that of a 1080p frame, never waits."""


class DecodeBudget:
    """A semaphore of `limits.MAX_DECODE_BYTES` bytes. A larger reservation runs alone."""

    def __init__(self) -> None:
        self.reserved_bytes = 0
        self._released = threading.Condition()
        self._queue_lock = threading.Lock()  # Keeps smaller reservations from overtaking.

    @contextmanager
    def reserve(self, size_bytes: int) -> Iterator[None]:
        """Block until `size_bytes` bytes are available, and hold them until exit."""
        if size_bytes <= _UNMETERED_BYTES:
            yield
            return
        with self._queue_lock, self._released:
            while (
                self.reserved_bytes and self.reserved_bytes + size_bytes > limits.MAX_DECODE_BYTES
            ):
                self._released.wait()
            self.reserved_bytes += size_bytes
        try:
            yield
        finally:
            memory.request_trim()
            with self._released:
                self.reserved_bytes -= size_bytes
                self._released.notify()


decode_budget = DecodeBudget()
