"""Tuning of glibc's allocator. With another C library, these calls have no effect."""

import ctypes
import os
import time

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
"""The parameters of mallopt, from glibc's malloc.h."""

trim_requested_at = float("-inf")
"""The monotonic time of the last `request_trim`."""


def configure_daemon_allocator() -> None:
    """Configure allocation for a low resident set size (RSS). Call it before a thread starts."""
    # Per-thread malloc arenas retain freed memory and triple RSS.
    _set_malloc_option(_M_ARENA_MAX, 1)
    # oneDNN's default cache of 1,024 primitives outlives its engine, and pins 40 MB of heap pages.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def retain_freed_memory() -> None:
    """Make malloc reuse large freed buffers instead of mapping new pages for each allocation.

    Mapping them takes 40% of a training step on a CPU, and half of a client's time on a phone's
    image.
    """
    _set_malloc_option(_M_MMAP_THRESHOLD, 1 << 30)
    _set_malloc_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def _set_malloc_option(parameter: int, value: int) -> None:
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(parameter, value)


def trim_heap() -> None:
    """Return free heap pages to the kernel."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def request_trim() -> None:
    """Ask the daemon to call `trim_heap` once the current burst of allocations has ended."""
    global trim_requested_at
    trim_requested_at = time.monotonic()
